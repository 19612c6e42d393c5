"""The `fastokens` back end: some fifty times faster than `tokenizers`, but without offsets."""

import os
import unicodedata
from collections.abc import Callable

import numpy as np

from stepfeed.documents import Array, Ragged, offsets_of
from stepfeed.encode.tokenizer.base import Backend, Located
from stepfeed.encode.tokenizer.definition import Definition, canonical
from stepfeed.encode.tokenizer.digits import DigitsAsTokens
from stepfeed.once import Once


class Fast:
    @staticmethod
    def load(definition: Definition, exact: Callable[[], Backend]) -> "Fast | None":
        """None where fastokens has no wheel, or does not know this kind of tokenizer."""
        try:
            return Fast(definition, exact)
        except (ImportError, ValueError, RuntimeError):
            return None

    def __init__(self, definition: Definition, exact: Callable[[], Backend]) -> None:
        # Chunks are already encoded in parallel. The library's own threads would only spin beside ours, on every rank.
        os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
        import fastokens

        self._exact = exact
        self._digits = digits = DigitsAsTokens(definition) if DigitsAsTokens.fits(definition) else None
        self._tokenizer = fastokens.Tokenizer.from_json_str(digits.json if digits else definition.to_json())
        self._spellings = Once(lambda: exact().encode(digits.characters if digits else []))
        self._widths = Once(lambda: _widths(definition))
        self._composes = definition.normalizer is not None

    def encode(self, texts: list[str]) -> Ragged:
        try:
            values, offsets = self._tokenizer.encode_batch_flat(texts)
        except (ValueError, RuntimeError):  # its regex engine has limits that the other's has not
            return self._exact().encode(texts)
        ids = Ragged(np.frombuffer(values, "<u4"), np.frombuffer(offsets, "<i8"))
        return self._digits.spell_out(ids, self._spellings.get()) if self._digits else ids

    def locate(self, texts: list[str]) -> Located:
        """Adds up token widths. A text that they do not add up to lost characters, and is located the slow way."""
        if (table := self._widths.get()) is None:
            return self._exact().locate(texts)
        ids = self.encode(texts)
        widths, continues = table[ids.values].T
        edges = offsets_of(widths)
        stops = edges[1:] - np.repeat(edges[ids.offsets[:-1]], np.diff(ids.offsets))
        located = Located(ids, np.stack([stops - widths - continues, stops], axis=1))
        unsure = [
            i
            for i, (text, width) in enumerate(zip(texts, np.diff(edges[ids.offsets]).tolist(), strict=True))
            if width != len(text) or (self._composes and not unicodedata.is_normalized("NFC", text))
        ]
        return located.replace(unsure, self._exact().locate([texts[i] for i in unsure])) if unsure else located


def _widths(definition: Definition) -> Array | None:
    """Per id: the characters that begin in the token, and whether it starts within one. Byte-level only."""
    pre_tokenizer = canonical(definition.pre_tokenizer) or {}
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    kinds = [step.get("type") for step in steps]
    if (
        kinds.count("ByteLevel") != 1
        or not set(kinds) <= {"ByteLevel", "Split", "Digits"}
        or any(step.get("add_prefix_space") for step in steps)
        or canonical(definition.normalizer) not in (None, {"type": "NFC"})
        or set(definition.model_options()) - {"ignore_merges"}
    ):
        return None
    vocabulary, added = definition.vocabulary, definition.added_tokens
    symbols = np.frombuffer("".join(vocabulary).encode("utf-32-le"), "<u4")
    # UTF-8's continuation bytes 0x80 to 0xBF, as the byte-level alphabet spells them.
    continuing = ((symbols >= 0x122) & (symbols <= 0x143)) | ((symbols >= 0xA1) & (symbols <= 0xBF))
    edges, ids = offsets_of(list(map(len, vocabulary))), list(vocabulary.values())
    table = np.zeros((max(*ids, *(token.id for token in added)) + 1, 2), np.int32)
    table[ids, 0] = np.diff(offsets_of(~continuing)[edges])
    table[ids, 1] = np.append(continuing, False)[edges[:-1]]
    for token in added:
        table[token.id] = len(token.content), 0
    return table
