"""Packs whole documents into rows, working on the histogram of their lengths.

A row starts with the longest document left, takes further ones as they come, and closes its gap with the best fit.
Taking them as they come gives a document new row-mates in every epoch, which best-fit-decreasing would not where
lengths are mostly distinct. Each such pattern of lengths then fills as many rows as the histogram allows, so the
Python loop runs about once per distinct length, however many documents there are.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator

import numpy as np

from stepfeed.documents import Array, offsets_of

_TRIES = 32


def best_fit(lengths: Array, seq_len: int) -> tuple[Array, Array]:
    """Row offsets, and the indices into `lengths` in row order. Every length is in 1…seq_len."""
    if not len(lengths):
        return np.zeros(1, np.int64), np.empty(0, np.int64)
    stock = _Stock(lengths)
    places, sizes, repeats = [], [], []
    while stock.lengths:
        pattern = stock.fill_row(seq_len)
        rows = 1 + stock.repeat(pattern)
        places += pattern * rows
        sizes.append(len(pattern))
        repeats.append(rows)
    # The n-th document of some length takes the n-th place of that length. Narrow keys sort by radix.
    narrow = np.min_scalar_type(seq_len)
    order = np.empty(len(lengths), np.int64)
    order[np.argsort(np.array(places, narrow), kind="stable")] = np.argsort(lengths.astype(narrow), kind="stable")
    return offsets_of(np.repeat(sizes, repeats)), order


class _Stock:
    """The documents that have no row yet."""

    def __init__(self, lengths: Array) -> None:
        histogram = np.bincount(lengths)
        self.lengths: list[int] = np.flatnonzero(histogram).tolist()
        self._left: dict[int, int] = dict(zip(self.lengths, histogram[self.lengths].tolist(), strict=True))
        self._size = len(lengths)
        self._all = lengths
        self._restock()

    def fill_row(self, seq_len: int) -> list[int]:
        row = [self._take(self.lengths[-1])]
        gap = seq_len - row[0]
        while self.lengths and self.lengths[0] <= gap:
            row.append(self._take(self._choose(gap)))
            gap -= row[-1]
        return row

    def repeat(self, pattern: list[int]) -> int:
        """Take the same lengths again as often as possible."""
        needs = Counter(pattern)
        times = min(self._left.get(length, 0) // need for length, need in needs.items())
        if times:
            for length, need in needs.items():
                self._take(length, need * times)
        return times

    def _choose(self, gap: int) -> int:
        if 2 * self._size < self._stocked:
            self._restock()
        left = self._left
        tries = []
        for length in itertools.islice(self._coming, _TRIES):
            if length in left:
                if gap - length >= 2 * self._median:  # what remains is still easy to fill exactly
                    return length
                tries.append(length)
        if gap in left:
            return gap
        for length in tries:
            if left.get(gap - length, 0) > (2 * length == gap):
                return length
        return self.lengths[bisect.bisect_right(self.lengths, gap) - 1]

    def _take(self, length: int, count: int = 1) -> int:
        self._size -= count
        self._left[length] -= count
        if not self._left[length]:
            del self._left[length], self.lengths[bisect.bisect_left(self.lengths, length)]
        return length

    def _restock(self) -> None:
        """Forget the lengths that have run out, so that most tries find a document."""
        self._all = self._all[np.isin(self._all, self.lengths)]
        sample: list[int] = self._all[:4096].tolist()
        self._coming: Iterator[int] = itertools.cycle(sample)
        self._median = sorted(sample)[len(sample) // 2]
        self._stocked = self._size
