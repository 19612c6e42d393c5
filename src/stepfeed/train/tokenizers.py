"""Notices data that is encoded with another tokenizer than the model's own, which trains without any error."""

from contextlib import suppress

from stepfeed.encode.tokenizer.loading import load_tokenizer
from stepfeed.errors import ConfigError, printable
from stepfeed.feed.feed import Feed


def other_tokenizer(model: str | None, feed: Feed) -> str | None:
    """The warning, if there is one. Added tokens make no difference."""
    tokenizer, cache = feed._tokenizer, feed._streams.loading.cache.folder
    if model is None or tokenizer is None or model == feed._arguments["tokenizer"] or feed._encoding.processor:
        return None
    with suppress(ConfigError):  # a model need not bring a tokenizer
        if (own := load_tokenizer(model, None, cache)).identity != tokenizer.identity:
            size = min(own.size(), tokenizer.size())
            if own.decode(ids := list(range(size // 4, size // 2, size // 200 + 1))) != tokenizer.decode(ids):
                return f"The tokenizer's ids mean other text to {printable(model)}. Use the model's own tokenizer."
    return None
