"""Decides in closed form which source fills global row n.

The sources are halved again and again, and each split deals its rows to the two halves as evenly as whole numbers
allow. Over any run of rows, a source's count is therefore within one row per split of its share. Shares have 64
bits, so a tiny one is never rounded away, and nothing here depends on how large n is.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import numpy as np

from stepfeed.documents import Array

_BITS = 64
_ONE = 1 << _BITS


class _Split(NamedTuple):
    share: int
    """The left half's, of `_ONE`."""
    left: "_Node"
    right: "_Node"

    def lefts(self, rows: int) -> int:
        """How many of the split's first rows go left."""
        return (rows * self.share + _ONE // 2) >> _BITS


_Node: TypeAlias = _Split | int


class Mixture:
    def __init__(self, weights: Sequence[float]) -> None:
        self._size = len(weights)
        self._root = _tree([(source, Fraction(weight)) for source, weight in enumerate(weights) if weight])

    def counts(self, rows: int) -> list[int]:
        """How many of the first `rows` rows each source fills."""
        counts = [0] * self._size
        pending = [(self._root, rows)]
        for node, size in pending:
            if isinstance(node, int):
                counts[node] = size
            else:
                lefts = node.lefts(size)
                pending += [(node.left, lefts), (node.right, size - lefts)]
        return counts

    def deal(self, first: int, rows: int) -> list[tuple[int, Array]]:
        """Each source that fills some of these rows, with those rows counted from `first`."""
        dealt = []
        pending = [(self._root, first, np.arange(rows))]
        for node, start, places in pending:
            if isinstance(node, int):
                dealt.append((node, places))
                continue
            # A row goes left when adding the share to the running remainder carries.
            share, remainder = np.uint64(node.share), np.uint64((start * node.share + _ONE // 2) % _ONE)
            left = np.arange(1, len(places) + 1, dtype=np.uint64) * share + remainder < share
            before = node.lefts(start)
            halves = (node.left, before, places[left]), (node.right, start - before, places[~left])
            pending += [half for half in halves if len(half[2])]
        return sorted(dealt, key=lambda pair: pair[0])


def _tree(weights: list[tuple[int, Fraction]]) -> _Node:
    if len(weights) == 1:
        return weights[0][0]
    left, right = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    share = sum(weight for _, weight in left) * _ONE // sum(weight for _, weight in weights)
    return _Split(min(max(share, 1), _ONE - 1), _tree(left), _tree(right))
