"""Puts tokenizers that split off every digit (SmolLM2, StarCoder) on fastokens' fast path, ten times faster.

Their pre-tokenizer isolates each numeric character, then applies GPT-2's pattern to what lies between. Added tokens
cut a text in just that way, so the first step is replaced by one added token per numeric character. Most such
characters are several real tokens: they get ids above the vocabulary, which are spelled out afterwards.
"""

import unicodedata

import numpy as np
import tokenizers

from stepfeed.documents import Ragged, offsets_of, ranges
from stepfeed.encode.tokenizer.definition import AddedToken, Definition, canonical

_SPLITS_DIGITS = {
    "type": "Sequence",
    "pretokenizers": [{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel", "use_regex": True}],
}


class DigitsAsTokens:
    @staticmethod
    def fits(definition: Definition) -> bool:
        """Whether the rewrite is exact. Unusual added tokens could compete with ours for a character."""
        return (
            definition.normalizer is None
            and canonical(definition.pre_tokenizer) == _SPLITS_DIGITS
            and all(digit in definition.vocabulary for digit in "0123456789")
            and not any(
                token.normalized or token.single_word or token.lstrip or token.rstrip or token.content[:1].isnumeric()
                for token in definition.added_tokens
            )
        )

    def __init__(self, definition: Definition) -> None:
        self.characters = _numeric_characters()
        self._first = max(*definition.vocabulary.values(), *(token.id for token in definition.added_tokens)) + 1
        added = [AddedToken(definition.vocabulary[digit], digit) for digit in "0123456789"]
        added += [AddedToken(number, char) for number, char in enumerate(self.characters, self._first)]
        self.json = definition.to_json(
            pre_tokenizer=definition.pre_tokenizer["pretokenizers"][1], added_tokens=definition.added_tokens + added
        )

    def spell_out(self, ids: Ragged, spellings: Ragged) -> Ragged:
        """`spellings` are the real tokens of `characters`."""
        places = np.flatnonzero(ids.values >= self._first)
        if not len(places):
            return ids
        characters = ids.values[places] - self._first
        sizes = np.ones(len(ids.values), np.int64)
        sizes[places] = np.diff(spellings.offsets)[characters]
        values, moved = np.repeat(ids.values, sizes), offsets_of(sizes)
        spelled = spellings.values[ranges(spellings.offsets[characters], sizes[places])]
        values[ranges(moved[places], sizes[places])] = spelled
        return Ragged(values, moved[ids.offsets])


def _numeric_characters() -> list[str]:
    """Beyond ASCII. Asks the real pre-tokenizer, whose Unicode tables may be newer than Python's."""
    candidates = [char for char in map(chr, range(0x80, 0x20000)) if unicodedata.category(char) in _MAYBE_NUMERIC]
    splitter = tokenizers.pre_tokenizers.Digits(individual_digits=True)
    pieces = splitter.pre_tokenize_str("a" + "a".join(candidates) + "a")
    return [piece for piece, _ in pieces if "a" not in piece]


_MAYBE_NUMERIC = {"Nd", "Nl", "No", "Cn"}
