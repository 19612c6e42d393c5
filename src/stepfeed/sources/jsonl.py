"""JSON Lines, read by byte range."""

from collections.abc import Iterator

import numpy as np

from stepfeed.sources.files import File
from stepfeed.sources.records import Record, parse_record

_BLOCK = 1 << 20


class JsonLines:
    def __init__(self, file: File) -> None:
        self._file = file
        self._newlines = [0]  # before each multiple of _BLOCK, as far as anyone has asked

    def records(self, start: int, stop: int) -> Iterator[tuple[int, Record]]:
        with self._file.open() as stream:
            if start:
                # The line that runs into this range belongs to an earlier one. Bounded, as it may be a whole book.
                stream.seek(start - 1)
                start += len(stream.readline(stop - start + 1)) - 1
            lines = stream.read(stop - start).split(b"\n")
            if lines[-1]:
                lines[-1] += stream.readline()
            else:
                lines.pop()
        for line, data in enumerate(lines):
            if (record := parse_record(data, line)) is not None:
                yield line, record

    def lines_before(self, start: int) -> int:
        if not start:
            return 0
        blocks, rest = divmod(start - 1, _BLOCK)
        newlines = self._newlines.copy()  # threads may be here together
        with self._file.open() as stream:
            stream.seek(min(len(newlines) - 1, blocks) * _BLOCK)
            while len(newlines) <= blocks:
                newlines.append(newlines[-1] + _count_newlines(stream.read(_BLOCK)))
            self._newlines = newlines
            return 1 + newlines[blocks] + _count_newlines(stream.read(rest))


def _count_newlines(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
