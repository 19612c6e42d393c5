"""Plain text: a file is one record, or each of its paragraphs is."""

import functools
from collections.abc import Iterator

from stepfeed.errors import BadRecord
from stepfeed.sources.decoding import Content
from stepfeed.sources.formats.lines import read_line
from stepfeed.sources.formats.reader import Piece, Reader
from stepfeed.sources.records import MOST_BYTES, Record, Records, parse_text


class Text(Reader):
    def __init__(self, content: Content) -> None:
        super().__init__(content.file)
        self._content, self.compressed = content, bool(content.decompressor)

    def pieces(self, start: int, stop: int, size: int) -> Iterator[Piece]:
        stream, data = self._content.open(), bytearray()
        while len(data) <= MOST_BYTES and (block := stream.read(size)):
            data += block
        yield Piece(len(data), functools.partial(_parsed, [(0, data)]))


class Paragraphs(Text):
    """Blank lines part them."""

    def pieces(self, start: int, stop: int, size: int) -> Iterator[Piece]:
        paragraphs: list[tuple[int, bytearray]] = []
        taken, inside = 0, False
        for number, line in enumerate(iter(functools.partial(read_line, self._content.open()), b"")):
            taken += len(line)
            if line.isspace():
                inside = False
                if taken >= size:
                    yield Piece(taken, functools.partial(_parsed, paragraphs, b"\r\n"))
                    paragraphs, taken = [], 0
            elif not inside:
                inside = True
                paragraphs.append((number, bytearray(line)))
            elif len(paragraphs[-1][1]) <= MOST_BYTES + 2:
                paragraphs[-1][1].extend(line)
        if paragraphs:
            yield Piece(taken, functools.partial(_parsed, paragraphs, b"\r\n"))


def parse_line(data: bytes) -> Record | BadRecord | None:
    return parse_text(data.removesuffix(b"\n").removesuffix(b"\r"))


def _parsed(texts: list[tuple[int, bytearray]], ending: bytes = b"") -> Records:
    for line, data in texts:
        if (record := parse_text(bytes(data).rstrip(ending))) is not None:
            yield line, record
