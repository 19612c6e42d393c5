"""The `tokenizers` back end: what transformers itself runs, and so the judge of the fast one."""

from collections.abc import Sequence

import numpy as np
import tokenizers

from stepfeed.documents import Ragged
from stepfeed.encode.tokenizer.base import MARK, Located
from stepfeed.encode.tokenizer.definition import AddedToken, Definition
from stepfeed.errors import ConfigError


class Exact:
    def __init__(self, definition: Definition, *, marked: bool = False) -> None:
        added = [_with_mark(token) if marked and token.special else token for token in definition.added_tokens]
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(
                definition.to_json(added_tokens=added, decoder=definition.decoder)
            )
        except Exception as error:  # the library raises nothing narrower
            raise ConfigError(f"The tokenizer cannot be loaded ({error}). Check its tokenizer.json.") from error
        # The library numbers added tokens afresh, which shifts them once marks have changed their text.
        loaded = {self._tokenizer.token_to_id(token.content): token.id for token in added}
        self._true_ids = loaded if marked else {}
        self._stripping = {token.id for token in added if token.lstrip or token.rstrip}

    def encode(self, texts: list[str]) -> Ragged:
        return Ragged.of([encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)], np.uint32)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def locate(self, texts: list[str]) -> Located:
        located = []
        for text, encoding in zip(texts, self._tokenizer.encode_batch(texts), strict=True):
            ids, chars = encoding.ids, encoding.offsets
            if self._true_ids:
                ids = [self._true_ids.get(token, token) for token in ids]
            if self._stripping:
                # A header token that swallows the answer's leading space must not count as part of the answer.
                chars = [_trimmed(text, *c) if i in self._stripping else c for i, c in zip(ids, chars, strict=True)]
            located.append((ids, chars))
        return Located.of(located)


def _with_mark(token: AddedToken) -> AddedToken:
    return AddedToken(token.id, MARK + token.content, False, token.lstrip, token.rstrip, False, True)


def _trimmed(text: str, start: int, stop: int) -> tuple[int, int]:
    covered = text[start:stop]
    start += len(covered) - len(covered.lstrip())
    return start, start + len(covered.strip())
