"""Places a window's documents in rows, from their lengths alone."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stepfeed.documents import Array, offsets_of, ranges
from stepfeed.plan.best_fit import best_fit
from stepfeed.plan.shuffle import key_of, permutation

PACKINGS = ("concat", "whole", "none")
TOO_LONG = ("truncate", "drop", "raise")


class Rows(NamedTuple):
    """Spans in row order: row `r` holds spans `offsets[r]:offsets[r + 1]`."""

    offsets: Array
    documents: Array
    starts: Array
    lengths: Array

    @property
    def size(self) -> int:
        return len(self.offsets) - 1


@dataclass(frozen=True)
class Packer:
    seq_len: int
    packing: str
    too_long: str

    def kept(self, lengths: Array, first_targets: Array) -> Array:
        """How many tokens of each document get a place. 0 drops it."""
        if self.packing == "concat":
            return lengths
        kept = np.minimum(lengths, self.seq_len)
        dropped = first_targets >= kept
        if self.too_long == "drop":
            dropped |= kept < lengths
        return np.where(dropped, 0, kept)

    def count(self, kept: Array, key: int | None) -> int:
        if self.packing == "concat":
            return -(-int(kept.sum()) // self.seq_len)
        return self.pack(kept, key).size

    def pack(self, kept: Array, key: int | None) -> Rows:
        """Shuffle the documents, pack them, and shuffle the rows. `key=None` shuffles nothing."""
        documents = np.flatnonzero(kept)
        if key is not None:
            documents = documents[permutation(key_of(key, "documents"), len(documents))]
        lengths = kept[documents]
        if self.packing == "concat":
            rows = _concat(documents, lengths, self.seq_len)
        elif self.packing == "whole":
            offsets, order = best_fit(lengths, self.seq_len)
            rows = Rows(offsets, documents[order], np.zeros_like(lengths), lengths[order])
        else:
            rows = Rows(np.arange(len(documents) + 1), documents, np.zeros_like(lengths), lengths)
        return rows if key is None else _reorder(rows, permutation(key_of(key, "rows"), rows.size))


def _concat(documents: Array, lengths: Array, seq_len: int) -> Rows:
    """Lay the documents end to end and cut at every multiple of `seq_len`."""
    edges = offsets_of(lengths)
    first_rows = edges[:-1] // seq_len
    pieces = (edges[1:] - 1) // seq_len - first_rows + 1
    owners = np.repeat(np.arange(len(lengths)), pieces)
    rows = ranges(first_rows, pieces)
    begins = np.maximum(edges[owners], rows * seq_len)
    offsets = offsets_of(np.bincount(rows))
    return Rows(offsets, documents[owners], begins - edges[owners], np.diff(begins, append=edges[-1]))


def _reorder(rows: Rows, order: Array) -> Rows:
    sizes = np.diff(rows.offsets)[order]
    spans = ranges(rows.offsets[order], sizes)
    return Rows(offsets_of(sizes), rows.documents[spans], rows.starts[spans], rows.lengths[spans])
