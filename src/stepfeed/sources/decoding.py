"""A file's content as UTF-8, whatever compresses or encodes it."""

import codecs
import io
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from stepfeed.errors import DataError
from stepfeed.sources.files import File

_BLOCK = 1 << 20
_HEAD = 16 << 10


class _Inflater:
    """zlib, behind the interface that the other three decompressors share."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(16 + zlib.MAX_WBITS)
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, most: int) -> bytes:
        output = self._zlib.decompress(self._zlib.unconsumed_tail + data, most)
        self.needs_input, self.eof, self.unused_data = len(output) < most, self._zlib.eof, self._zlib.unused_data
        return output


def _zstd() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31})  # for `--long=31`


def _bz2() -> Any:
    import bz2

    return bz2.BZ2Decompressor()


def _xz() -> Any:
    import lzma

    return lzma.LZMADecompressor(lzma.FORMAT_XZ)


_DECOMPRESSORS: dict[tuple[bytes, ...], Callable[[], Any]] = {
    (b"\x1f\x8b",): _Inflater,
    (b"\x28\xb5\x2f\xfd", *(bytes([0x50 + skippable]) + b"\x2a\x4d\x18" for skippable in range(16))): _zstd,
    tuple(b"BZh%d%s" % (level, start) for level in range(1, 10) for start in (b"1AY&SY", b"\x17rE8P\x90")): _bz2,
    (b"\xfd7zXZ\0",): _xz,
}
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Content(NamedTuple):
    file: File
    decompressor: Callable[[], Any] | None
    encoding: str | None
    """None for UTF-8."""
    returns: bool
    """Whether lines end in a carriage return alone."""
    head: bytes
    """The first bytes, as `open` gives them but without a byte-order mark."""

    @staticmethod
    def of(file: File) -> "Content":
        head = file.read(0, _HEAD)
        decompressor = next((make for magic, make in _DECOMPRESSORS.items() if head.startswith(magic)), None)
        if decompressor:
            head = io.BufferedReader(_Blocks(_decompressed(file, decompressor, 4 * _HEAD))).read(_HEAD)
        if encoding := _encoding(head):
            head = head.decode(encoding, "ignore").encode()
        returns = b"\r" in head[:-1] and b"\n" not in head
        head = head.replace(b"\r", b"\n") if returns else head
        return Content(file, decompressor, encoding, returns, head.removeprefix(codecs.BOM_UTF8))

    @property
    def is_plain(self) -> bool:
        """Whether the file's bytes are the content."""
        return not (self.decompressor or self.encoding or self.returns)

    def open(self) -> io.BufferedReader:
        file = self.file
        blocks = _decompressed(file, self.decompressor, _BLOCK) if self.decompressor else _raw(file, _BLOCK)
        if self.encoding:
            blocks = _transcoded(blocks, self.encoding, file)
        if self.returns:
            blocks = (block.replace(b"\r", b"\n") for block in blocks)
        return io.BufferedReader(_Blocks(blocks), 64 << 10)


def _encoding(head: bytes) -> str | None:
    """Without a mark, UTF-16 shows by a zero beside each of its first characters."""
    for mark, encoding in _BOMS.items():
        if head.startswith(mark):
            return encoding
    for zeros, encoding in ((1, "utf-16-le"), (0, "utf-16-be")):
        if head[zeros:8:2] == bytes(4) and all(9 <= byte < 127 for byte in head[1 - zeros : 8 : 2]):
            return encoding
    return None


def _raw(file: File, size: int) -> Iterator[bytes]:
    return (file.read(start, size) for start in range(0, file.size, size))


def _decompressed(file: File, make: Callable[[], Any], size: int) -> Iterator[bytes]:
    """Python's own bz2 and lzma files stop without a word at a damaged member, and at the padding between two."""
    decompressor = None
    for data in _raw(file, size):
        while data or (decompressor and not decompressor.needs_input):
            if decompressor is None:
                if not (data := data.lstrip(b"\0")):
                    break
                decompressor = make()
            try:
                block, data = decompressor.decompress(data, size), b""
            except Exception as error:  # each library has its own
                raise DataError(f"the compressed data is damaged ({error}). Copy the file again.", file.path) from None
            if decompressor.eof:
                data, decompressor = decompressor.unused_data, None
            yield block
    if decompressor is not None:
        raise DataError("the archive is truncated: it ends in the middle of its data. Copy it again.", file.path)


def _transcoded(blocks: Iterator[bytes], encoding: str, file: File) -> Iterator[bytes]:
    try:
        yield from (text.encode() for text in codecs.iterdecode(blocks, encoding))
    except UnicodeError as error:
        reason = f"the file begins as {encoding.upper()}, but is truncated or damaged ({error}). Save it again."
        raise DataError(reason, file.path) from None


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = filter(None, blocks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size
