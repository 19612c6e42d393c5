"""Keeps strands open between windows, so that each is read through once."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError

from stepfeed.documents import Extent
from stepfeed.errors import StateMismatchError
from stepfeed.sources.chunks import Chunk, Chunks
from stepfeed.sources.formats.reader import Piece

_EMPTY = Piece(0, tuple)


class OpenStrands:
    def __init__(self, chunks: Chunks, most: int, is_wanted: Callable[[], bool]) -> None:
        self._chunks, self._most, self._is_wanted = chunks, most, is_wanted
        # A strand's next part, that piece, and those after it. Taken out while a thread reads it.
        self._open: dict[Chunk, tuple[int, Piece, Iterator[Piece]]] = {}

    def read(self, chunk: Chunk) -> tuple[Piece, Extent]:
        """A strand that is not open at or before this part is read again from its start."""
        assert chunk.part is not None
        strand = chunk._replace(part=0)
        found = self._open.pop(strand, None)
        if found is None or found[0] > chunk.part:
            pieces = self._chunks.pieces(strand)
            found = 0, next(pieces, _EMPTY), pieces
        part, piece, pieces = found
        while (following := next(pieces, None)) is not None and part < chunk.part:
            if not self._is_wanted():
                raise CancelledError
            part, piece = part + 1, following
        if part < chunk.part:
            raise StateMismatchError(
                f"The saved state stands beyond the end of {chunk.file.path!r}, so the data has changed. "
                "Restore the file, or start a new run."
            )
        if following is not None:
            self._open[strand] = part + 1, following, pieces
            for stale in list(self._open)[: -self._most]:
                self._open.pop(stale, None)
        return piece, Extent(piece.size, following is None)
