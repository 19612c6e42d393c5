"""A transformers tokenizer that is written in Python, called as it is."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stepfeed.documents import Ragged, digest
from stepfeed.encode.tokenizer.base import Backend, Located, Tokenizer
from stepfeed.encode.tokenizer.probe import PROBE
from stepfeed.errors import ConfigError


class WrappedTokenizer(Tokenizer):
    def __init__(self, tokenizer: Any, named_tokens: Mapping[str, str], chat_templates: Mapping[str, str]) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()  # nothing says that such code is safe in threads
        self._vocabulary: dict[str, int] = tokenizer.get_vocab()
        self.named_tokens, self.chat_templates = dict(named_tokens), chat_templates
        self.special_tokens = dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=False))
        bare, framed = tokenizer.encode("a b", add_special_tokens=False), tokenizer.encode("a b")
        start = next(at for at in range(len(framed)) if framed[at : at + len(bare)] == bare)
        self.prefix, self.suffix = framed[:start], framed[start + len(bare) :]
        self.identity = digest(self._vocabulary, self.prefix, self.suffix, self.encode(PROBE).values.tolist())

    def size(self) -> int:
        return max(self._vocabulary.values()) + 1

    def token_id(self, token: str) -> int | None:
        return self._vocabulary.get(token)

    def backend(self, sample: list[str], source: str) -> Backend:
        return self

    def encode(self, texts: list[str]) -> Ragged:
        with self._lock:
            lists = [self._tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]
        return Ragged.of(lists, np.uint32)

    def decode(self, ids: Sequence[int]) -> str:
        with self._lock:
            return str(self._tokenizer.decode(ids))

    def locate(self, texts: list[str]) -> Located:
        raise ConfigError(
            f"{type(self._tokenizer).__name__} gives no character offsets, which loss masks, word_positions and "
            "escape_special_tokens need. Use a tokenizer that has a tokenizer.json, or give records of token ids."
        )

    locate_marked = locate
