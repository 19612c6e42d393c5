"""Copies rows of windows into fresh arrays.

This is the whole cost of a warm step, about 0.1 ms for 16,000 tokens, so it runs in the caller's thread: handing a
batch from one thread to another would cost as much again.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from stepfeed.batch.batch import padding
from stepfeed.batch.window import Window
from stepfeed.documents import IGNORE, Array, offsets_of

_KEYS = ("input_ids", "labels", "position_ids", "document_ids")


class Part(NamedTuple):
    """Rows `start:stop` of a window."""

    window: Window
    start: int
    stop: int

    @property
    def spans(self) -> range:
        return range(self.window.row_spans[self.start], self.window.row_spans[self.stop])

    @property
    def row_lengths(self) -> Array:
        return np.diff(self.window.row_tokens[self.start : self.stop + 1])

    @property
    def targets(self) -> int:
        return int(self.window.row_targets[self.stop] - self.window.row_targets[self.start])


def share(parts: Sequence[Part], first: int, count: int) -> list[Part]:
    """Rows `first:first + count` of a step, as far as it has them."""
    shared = []
    for window, start, stop in parts:
        low, high = max(start, start + first), min(stop, start + first + count)
        if low < high:
            shared.append(Part(window, low, high))
        first -= stop - start
    return shared


def pick(parts: Sequence[Part], places: Array, first: int, count: int) -> tuple[list[Part], Array]:
    """As `share`, where the parts' rows go to `places` in the step. Also gives the order that puts them there."""
    own = np.flatnonzero((places >= first) & (places < first + count))
    edges = offsets_of([stop - start for _, start, stop in parts])
    bounds = own.searchsorted(edges).tolist()
    picked = [
        Part(window, start + int(own[low] - edge), start + int(own[high - 1] - edge) + 1)
        for (window, start, _), edge, low, high in zip(parts, edges, bounds, bounds[1:], strict=False)
        if low < high
    ]
    return picked, np.append(np.argsort(places[own]), np.arange(len(own), count))


def gather(
    parts: Sequence[Part], rows: int, width: int, pad_id: int, extras: Mapping[str, DTypeLike]
) -> dict[str, Array]:
    """`[rows, width]` arrays. Rows beyond the parts are empty."""
    pieces = [_real_tokens(part, extras) for part in parts]
    if len(pieces) == 1 and len(pieces[0]["input_ids"]) == rows * width:
        return {name: flat.reshape(rows, width) for name, flat in pieces[0].items()}
    fills = padding(pad_id)
    arrays = {
        name: np.zeros((rows, width), dtype) for name, dtype in (dict.fromkeys(_KEYS, np.int64) | dict(extras)).items()
    }
    for name in arrays.keys() & fills.keys():
        arrays[name][:] = fills[name]
    row = 0
    for part, piece in zip(parts, pieces, strict=True):
        real = _counting(width) < part.row_lengths[:, None]
        for name, flat in piece.items():
            arrays[name][row : row + len(real)][real] = flat
        row += len(real)
    return arrays


def _real_tokens(part: Part, extras: Mapping[str, DTypeLike]) -> dict[str, Array]:
    """The part's spans end to end, without padding."""
    window, spans = part.window, part.spans
    places = window.places[spans.start : spans.stop].tolist()
    edges = window.span_tokens[spans.start : spans.stop + 1]
    starts, lengths = edges[:-1] - edges[0], edges[1:] - edges[:-1]
    narrow = window.join("input_ids", places)
    # Widening twice is faster than copying the wide array.
    ids = narrow.astype(np.int64)
    labels = (window.join("labels", places) if "labels" in window.names else narrow).astype(np.int64)
    if "loss_mask" in window.names:
        np.copyto(labels, IGNORE, where=~window.join("loss_mask", places))
    labels[starts] = IGNORE
    positions = starts.repeat(lengths)
    np.subtract(_counting(1 << len(ids).bit_length())[: len(ids)], positions, out=positions)
    documents = window.slots[spans.start : spans.stop].repeat(lengths)
    arrays = {"input_ids": ids, "labels": labels, "position_ids": positions, "document_ids": documents}
    for name, dtype in extras.items():
        arrays[name] = window.join(name, places).astype(dtype)
    return arrays


@functools.lru_cache(maxsize=32)
def _counting(size: int) -> Array:
    return np.arange(size)
