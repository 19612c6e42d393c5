"""One record per line: JSONL, or plain text."""

import functools
import io
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from stepfeed.errors import BadRecord
from stepfeed.sources.decoding import Content
from stepfeed.sources.files import File
from stepfeed.sources.formats.reader import Cuttable, Piece, Reader
from stepfeed.sources.records import MOST_BYTES, Record, Records

Parse: TypeAlias = Callable[[bytes], Record | BadRecord | None]

_BLOCK = 4 << 20
_OVERRUN = 16 << 10  # read past a chunk in the same request, for the end of its last line


class Lines(Cuttable):
    def __init__(self, file: File, parse: Parse) -> None:
        super().__init__(file)
        self._parse = parse
        self._newlines = [0]  # before each multiple of _BLOCK, as far as anyone has asked

    def records(self, start: int, stop: int) -> Records:
        begin = max(start - 1, 0)
        data, last = self.file.read(begin, stop - begin + _OVERRUN), stop - 1 - begin
        # The line that runs into this range belongs to an earlier one.
        first = data.find(b"\n", 0, last) + 1 if start else 0
        if start and not first:
            return ()
        while (end := data.find(b"\n", last)) < 0:
            last, wanted = len(data), min(len(data), stop - begin + MOST_BYTES + 1 - len(data))
            if not (more := self.file.read(begin + last, wanted)):
                end = last
                break
            data += more
        return _parsed(data[first:end], 0, self._parse)

    def lines_before(self, start: int) -> int:
        if not start:
            return 0
        blocks, rest = divmod(start - 1, _BLOCK)
        newlines = self._newlines.copy()  # threads may be here together
        while len(newlines) <= blocks:
            newlines.append(newlines[-1] + _newlines(self.file.read((len(newlines) - 1) * _BLOCK, _BLOCK)))
        self._newlines = newlines
        return 1 + newlines[blocks] + _newlines(self.file.read(blocks * _BLOCK, rest))


class StreamedLines(Reader):
    def __init__(self, content: Content, parse: Parse) -> None:
        super().__init__(content.file)
        self._content, self._parse, self.compressed = content, parse, bool(content.decompressor)

    def pieces(self, start: int, stop: int, size: int) -> Iterator[Piece]:
        stream, line = self._content.open(), 0
        while data := stream.read(size):
            if not data.endswith(b"\n"):
                data += read_line(stream)
            yield Piece(len(data), functools.partial(_parsed, data, line, self._parse))
            line += _newlines(data)


def read_line(stream: io.BufferedReader) -> bytes:
    """A line past the limit is cut just after it, where the parser refuses it."""
    line = rest = stream.readline(MOST_BYTES + 1)
    while rest and not rest.endswith(b"\n"):
        rest = stream.readline(_BLOCK)
    return line if rest is line or not rest else line + b"\n"


def _parsed(data: bytes, first: int, parse: Parse) -> Records:
    for line, text in enumerate(io.BytesIO(data), first):  # finds the ends several times as fast as `split`
        if (record := parse(text)) is not None:
            yield line, record


def _newlines(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
