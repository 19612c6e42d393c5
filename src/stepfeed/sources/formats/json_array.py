"""JSON whose records span lines: an array, or indented objects one after another. A record's line is its number."""

import functools
import itertools
import re
from collections.abc import Iterator

import numpy as np

from stepfeed.documents import Array
from stepfeed.errors import BadRecord, DataError
from stepfeed.once import Once
from stepfeed.sources.decoding import Content
from stepfeed.sources.formats.reader import Cuttable, Piece, Reader
from stepfeed.sources.records import MOST_BYTES, TOO_LARGE, Records, parse_json

_BLOCK = 1 << 20
_ESCAPE = re.compile(rb'\\[\\"]')
_DEPTH = np.zeros(256, np.int8)
_DEPTH[list(b"[{")], _DEPTH[list(b"]}")] = 1, -1
_MARKS = bytes(byte in b'[]{},"' for byte in range(256))


class JsonArray(Cuttable):
    """Read by byte range, after one scan for the commas between its records."""

    def __init__(self, content: Content) -> None:
        super().__init__(content.file)
        self._edges = Once(lambda: np.concatenate([edges for _, edges in _scan(content)]))

    def records(self, start: int, stop: int) -> Records:
        edges = self._edges.get()[self.lines_before(start) : self.lines_before(stop) + 1].tolist()
        return _parsed(self.file.read(edges[0], edges[-1] - edges[0]), edges, 0) if edges else ()

    def lines_before(self, start: int) -> int:
        return int(np.searchsorted(self._edges.get()[:-1], start))


class StreamedJson(Reader):
    def __init__(self, content: Content) -> None:
        super().__init__(content.file)
        self._content, self.compressed = content, bool(content.decompressor)

    def pieces(self, start: int, stop: int, size: int) -> Iterator[Piece]:
        held, held_from, line = bytearray(), 0, 0
        edges: list[int] = []

        def piece() -> Piece:
            data = bytes(held[edges[0] - held_from : edges[-1] - held_from])
            return Piece(len(data), functools.partial(_parsed, data, edges, line))

        for block, found in _scan(self._content):
            held += block
            for edge in found.tolist():
                edges.append(edge)
                if edge - edges[0] >= size:
                    yield piece()
                    del held[: edge - held_from]
                    held_from, line, edges = edge, line + len(edges) - 1, [edge]
        if len(edges) > 1:
            yield piece()


def _parsed(data: bytes, edges: list[int], first: int) -> Records:
    for line, (start, stop) in enumerate(itertools.pairwise(edges), first):
        text = data[start - edges[0] : stop - edges[0]].rstrip()
        if text in (b"]", b""):  # an empty array, or a comma after the last record
            continue
        record = parse_json(text[:-1] if text.endswith((b",", b"]")) else text)
        yield line, BadRecord("there is nothing between two commas. Remove one.") if record is None else record


def _scan(content: Content) -> Iterator[tuple[bytes, Array]]:
    """Each block, and the offsets in the content just after each bracket or comma that begins or ends a record."""
    in_array, stream = content.head.lstrip().startswith(b"["), content.open()
    offset = depth = quoted = records = latest = 0

    def broken(what: str) -> DataError:
        return DataError(what, content.file.path, max(records, 1))

    if not in_array:
        records = 1
        yield b"", np.zeros(1, np.int64)
    advice = "Check the brackets and quotes here. A file holds one array of objects, or one object per line."
    while block := stream.read(_BLOCK):
        while block.endswith(b"\\") and (more := stream.read(4096)):  # never part an escape
            block += more
        plain = _ESCAPE.sub(b"__", block)
        places = np.flatnonzero(np.frombuffer(plain.translate(_MARKS), np.bool_))
        marks = np.frombuffer(plain, np.uint8)[places]
        inside = (quoted + np.cumsum(marks == ord('"'))) & 1
        steps = np.where(inside, 0, _DEPTH[marks])
        depths = depth + np.cumsum(steps)
        closing = (depths == 0) & (steps == -1)
        parting = (depths == 1) & ((steps == 1) | ((marks == ord(",")) & (inside == 0)))
        edges = places[closing | (parting & in_array)] + 1
        if in_array and closing.any():
            end = int(places[closing][0]) + 1
            records += int(np.count_nonzero(edges < end))
            if block[end - 1] != ord("]") or (block[end:] + stream.read(_BLOCK)).strip(b" \t\r\n\x1a"):
                raise broken(f"more follows the end of the JSON array. {advice}")
            yield block, offset + edges
            return
        yield block, offset + edges
        records, latest = records + len(edges), offset + int(edges[-1]) if len(edges) else latest
        offset += len(block)
        if offset - latest > MOST_BYTES:
            raise broken(f"{TOO_LARGE} {advice}")
        if len(places):
            depth, quoted = int(depths[-1]), int(inside[-1])
    if in_array or depth or quoted:
        raise broken(f"the JSON never closes, so the file may be truncated. {advice}")
    yield b"", np.array([offset])  # whatever follows the last object is a record too, unless it is blank
