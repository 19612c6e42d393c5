"""A window that is ready to be read: its chunks, and where in them each row's spans lie."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from stepfeed.documents import Array, Documents, column_of, offsets_of
from stepfeed.plan.packing import Rows


class Window:
    def __init__(self, chunks: Sequence[Documents], rows: Rows) -> None:
        """`rows` numbers the documents through all of `chunks`."""
        self.chunks, self.rows = chunks, rows.size
        self.row_spans = rows.offsets
        sizes = list(map(len, chunks))
        chunk_of = np.repeat(np.arange(len(chunks), dtype=np.int32), sizes)[rows.documents]
        begins = np.concatenate([chunk.offsets[:-1] for chunk in chunks])[rows.documents] + rows.starts

        self.places = np.stack([chunk_of, begins, begins + rows.lengths], axis=1, dtype=np.int32)
        """Per span: its chunk, and its start and stop in that chunk's per-token arrays."""
        self.documents = (rows.documents - offsets_of(sizes)[chunk_of]).astype(np.int32)
        """Per span: its document's number in its chunk."""
        self.slots = np.arange(len(begins)) - np.repeat(rows.offsets[:-1], np.diff(rows.offsets))
        """Per span: its number in its row."""
        self.span_tokens = offsets_of(rows.lengths)

        self.names = {name for chunk in chunks for name in chunk.tokens}
        self.row_tokens = self.span_tokens[rows.offsets]
        self.row_targets = offsets_of(self.targets())[rows.offsets]
        self._columns: dict[str, tuple[list[Any], np.dtype[Any] | None]] = {}

    def join(self, name: str, places: list[list[int]]) -> Array:
        """One per-token array of some spans, end to end. Read-only."""
        if name not in self._columns:
            arrays = [column_of(chunk.tokens, name) for chunk in self.chunks]
            alike = all(array.dtype == arrays[0].dtype and array.flags.c_contiguous for array in arrays)
            self._columns[name] = ([array.data for array in arrays], arrays[0].dtype) if alike else (arrays, None)
        columns, dtype = self._columns[name]
        pieces = [columns[chunk][start:stop] for chunk, start, stop in places]
        # Joining bytes costs half as much per piece.
        return np.concatenate(pieces) if dtype is None else np.frombuffer(b"".join(pieces), dtype)

    def attachments(self, span: int) -> dict[str, Any]:
        attachments = self.chunks[self.places[span, 0]].attachments
        return {} if attachments is None else json.loads(attachments.at(self.documents[span]).tobytes())

    def targets(self) -> Array:
        """Per span. Its first token is never a target: nothing of its document comes before it."""
        chunk_of, begins, stops = self.places.T
        targets: Array = stops - begins - 1
        if "loss_mask" in self.names:
            order, edges = np.argsort(chunk_of), offsets_of(np.bincount(chunk_of, minlength=len(self.chunks)))
            for number, chunk in enumerate(self.chunks):
                if "loss_mask" in chunk.tokens:
                    spans, before = order[edges[number] : edges[number + 1]], offsets_of(chunk.tokens["loss_mask"])
                    targets[spans] = before[stops[spans]] - before[begins[spans] + 1]
        return targets
