"""Word features: `word_pos` is the index of a token's word, `morph_depth` the token's index within that word."""

import numpy as np

from stepfeed.documents import Array, offsets_of

WORD_FEATURES = ("word_pos", "morph_depth")
_SPACES = [code for code in range(0x3001) if chr(code).isspace()]


def word_features(chars: Array, offsets: Array) -> dict[str, Array]:
    """A token that starts where the last one stopped continues its word. A negative start marks a special token,
    which keeps the current word's index and ends the word. `offsets` bound the documents.
    """
    starts, stops = chars.T
    lengths, places = np.diff(offsets), np.arange(len(starts))
    special = starts < 0
    continues = np.append(False, (starts[1:] == stops[:-1]) & ~special[:-1])[: len(starts)] & ~special
    continues[offsets[:-1][lengths > 0]] = False
    words = offsets_of(~continues & ~special)
    word_pos = np.maximum(words[1:] - np.repeat(words[offsets[:-1]], lengths) - 1, 0)
    morph_depth = places - np.maximum.accumulate(np.where(continues, 0, places))
    return {"word_pos": word_pos.astype(np.int32), "morph_depth": morph_depth.astype(np.int32)}


def without_spaces(chars: Array, text: str) -> Array:
    """Tokenizers count spaces into tokens, which would make a sentence one word. Tokens that share a character
    are also made to meet, so that they continue its word.
    """
    places = np.arange(len(text) + 1)
    spaces = np.isin(np.frombuffer(text.encode("utf-32-le"), "<u4"), _SPACES)
    next_solid = np.minimum.accumulate(np.where(np.append(spaces, False), len(text), places)[::-1])[::-1]
    last_solid = np.maximum.accumulate(np.where(np.append(False, spaces), 0, places))
    starts, stops = chars.T
    starts = np.minimum(next_solid[starts], stops)
    stops = np.maximum(last_solid[stops], starts)
    starts[1:] = np.maximum(starts[1:], stops[:-1])
    return np.stack([starts, stops], axis=1)
