"""Documents: encoded records, as flat arrays plus offsets. Every stage speaks this one type."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

Array: TypeAlias = NDArray[Any]

IGNORE = -100
"""The label of a position that is not a target."""


class Ragged(NamedTuple):
    """Lists of unequal length: list `i` is `values[offsets[i]:offsets[i + 1]]`."""

    values: Array
    offsets: Array

    @staticmethod
    def of(lists: Sequence[ArrayLike], dtype: type[np.generic]) -> "Ragged":
        arrays = [np.asarray(values, dtype) for values in lists]
        return Ragged(np.concatenate([np.empty(0, dtype), *arrays]), offsets_of([len(array) for array in arrays]))

    def at(self, i: int) -> Array:
        return self.values[self.offsets[i] : self.offsets[i + 1]]

    def where(self, keep: Array) -> "Ragged":
        """The same lists, less the values at which `keep` is false."""
        return Ragged(self.values[keep], offsets_of(keep)[self.offsets])


class Extent(NamedTuple):
    """What is known of a strand's chunk only once it has been read."""

    size: int
    """In bytes, after decompression."""
    last: bool


@dataclass(frozen=True)
class Documents:
    """The documents of one chunk."""

    offsets: Array
    """Document `i` is `offsets[i]:offsets[i + 1]` of each per-token array."""
    lines: Array
    """Where each document's record is, counted from 0 at the start of the chunk."""
    first_targets: Array
    """Each document's first supervised token after token 0; or its last, if it has images. Truncation must keep it."""
    tokens: Mapping[str, Array]
    """Aligned per-token arrays: `input_ids`, and any others. Without `loss_mask`, every token is supervised."""
    attachments: Ragged | None = None
    """One JSON object per document, as bytes, for what is not per token."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """The number of records, and what encoding left out, by kind."""
    bad: Sequence[tuple[int, str]] = ()
    """The line and the reason of each bad record."""
    extent: Extent | None = None
    watched: Mapping[str, str] = field(default_factory=dict)
    """The image files that made records bad, each with its `signature`. Mending one outdates the chunk."""
    special: Sequence[tuple[int, str]] = ()
    """The line of each record that spells out a special token without escaping, and its first one."""
    is_intact: Callable[[], bool] | None = None
    """For arrays that are mapped from the cache: whether they still hold what was verified."""

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def lengths(self) -> Array:
        lengths: Array = self.offsets[1:] - self.offsets[:-1]
        return lengths


@dataclass(frozen=True)
class Span:
    """`length` tokens at `start` of `row`, which are those from `token_offset` of a record's document."""

    row: int
    start: int
    length: int
    source: str
    file: str
    line: int
    token_offset: int


def column_of(tokens: Mapping[str, Array], name: str) -> Array:
    """A per-token array, or what its absence stands for: every token supervised, and labels equal to the ids."""
    if name in tokens:
        return tokens[name]
    ids = tokens["input_ids"]
    return np.broadcast_to(True, ids.shape) if name == "loss_mask" else ids


def offsets_of(lengths: ArrayLike) -> Array:
    """Running sums that start with 0."""
    sizes = np.asarray(lengths)
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, dtype=np.int64, out=offsets[1:])
    return offsets


def ranges(starts: Array, lengths: Array) -> Array:
    """`arange(start, start + length)` for each pair, joined."""
    offsets = offsets_of(lengths)
    joined: Array = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)
    return joined


def digest(*parts: object) -> str:
    """A name for JSON-like values. States and cache keys store it, so it can never change."""
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(parts, order="sorted"))
