"""A JSON array of records, read by byte range after one scan for the commas between them."""

import re
from collections.abc import Iterator

import numpy as np

from stepfeed.documents import Array
from stepfeed.errors import BadRecord, DataError
from stepfeed.once import Once
from stepfeed.sources.files import File
from stepfeed.sources.records import Record, parse_record

_BLOCK = 4 << 20
_ESCAPE = re.compile(rb'\\[\\"]')
_DEPTH = np.zeros(256, np.int8)
_DEPTH[list(b"[{")], _DEPTH[list(b"]}")] = 1, -1
_MARKS = bytes(byte in b'[]{},"' for byte in range(256))


class JsonArray:
    """A record's line is its number in the array."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._separators = Once(self._scan)

    def records(self, start: int, stop: int) -> Iterator[tuple[int, Record]]:
        separators = self._separators.get()
        edges = separators[self.lines_before(start) : self.lines_before(stop) + 1].tolist()
        with self._file.open() as stream:
            stream.seek(edges[0])
            data = stream.read(edges[-1] - edges[0])
        for line in range(len(edges) - 1):
            record = parse_record(data[edges[line] + 1 - edges[0] : edges[line + 1] - edges[0]], line)
            if record is not None:
                yield line, record
            elif edges[line + 1] != separators[-1]:
                raise BadRecord("there is nothing between two commas of the array. Remove one.", line)

    def lines_before(self, start: int) -> int:
        return int(np.searchsorted(self._separators.get()[:-1], start))

    def _scan(self) -> Array:
        """The offsets of the opening bracket, the commas between records, and the closing bracket."""
        found = []
        offset = depth = quoted = 0
        with self._file.open() as stream:
            while block := stream.read(_BLOCK):
                while block.endswith(b"\\") and (more := stream.read(4096)):  # never part an escape
                    block += more
                plain = _ESCAPE.sub(b"__", block)
                places = np.flatnonzero(np.frombuffer(plain.translate(_MARKS), np.bool_))
                marks = np.frombuffer(plain, np.uint8)[places]
                inside = (quoted + np.cumsum(marks == ord('"'))) & 1
                steps = np.where(inside, 0, _DEPTH[marks])
                depths = depth + np.cumsum(steps)
                wanted = (depths == 1) & ((steps == 1) | ((marks == ord(",")) & (inside == 0)))
                closing = places[(depths == 0) & (steps == -1)]
                if len(closing):
                    end = int(closing[0])
                    found += [offset + places[wanted & (places < end)], np.array([offset + end])]
                    if block[end] != ord("]") or block[end + 1 :].strip() or stream.read(_BLOCK).strip():
                        raise self._broken("more follows the end of the JSON array", sum(map(len, found)) - 1)
                    return np.concatenate(found)
                found.append(offset + places[wanted])
                offset += len(block)
                if len(places):
                    depth, quoted = int(depths[-1]), int(inside[-1])
        raise self._broken("the JSON array never closes, so the file may be cut short", sum(map(len, found)))

    def _broken(self, what: str, record: int) -> DataError:
        advice = "Check the brackets and quotes here. A file holds one array of objects, or one object per line."
        return DataError(f"{what}. {advice}", self._file.path, record)
