"""A file as it was when listed, and its bytes."""

import io
import os
import weakref
from dataclasses import dataclass

import numpy as np
import xxhash

from stepfeed.documents import Array, digest
from stepfeed.errors import DataError
from stepfeed.sources.mapping import map_file

_SAMPLE_BLOCKS, _SAMPLE_BLOCK_BYTES = 8, 16 << 10
_mapped: "weakref.WeakValueDictionary[File, Array]" = weakref.WeakValueDictionary()


@dataclass(eq=False, slots=True)
class File:
    """A local file. No descriptor is held between reads, so any number can be in use, also across a fork."""

    path: str
    size: int
    modified: int | str
    index: "File | None" = None
    """The `.idx` beside a Megatron `.bin`."""

    def read(self, start: int, size: int) -> bytes:
        """Shorter only at the end of the file. Fails unless the file is still as listed."""
        try:
            with open(self.path, "rb") as stream:
                stream.seek(start)
                data = stream.read(max(min(size, self.size - start), 0))
                self._compare(os.fstat(stream.fileno()))
        except OSError as error:
            raise unreadable(self.path, error) from error
        return data

    def view(self, start: int, size: int) -> Array:
        """As `read`, but shared with the page cache where that is possible."""
        if type(self) is not File:
            return np.frombuffer(self.read(start, size), np.uint8)
        try:
            if (data := _mapped.get(self)) is None:
                data = _mapped[self] = map_file(self.path)
            self._compare(os.stat(self.path))
        except OSError as error:
            raise unreadable(self.path, error) from error
        return data[start : start + size]

    def open(self) -> io.RawIOBase:
        return _Cursor(self)

    def sample(self) -> str:
        """A digest of evenly spaced blocks, which cover a small file whole. The same for any copy of the file."""
        hasher = xxhash.xxh3_128()
        if self.size <= _SAMPLE_BLOCKS * _SAMPLE_BLOCK_BYTES:
            hasher.update(self.read(0, self.size))
        else:
            for block in range(_SAMPLE_BLOCKS):
                start = (self.size - _SAMPLE_BLOCK_BYTES) * block // (_SAMPLE_BLOCKS - 1)
                hasher.update(self.read(start, _SAMPLE_BLOCK_BYTES))
        return digest(hasher.hexdigest(), self.index and self.index.sample())

    def version(self) -> str:
        """Changes when the bytes may have. The sample catches a rewrite within one tick of the clock."""
        path = os.fsencode(os.path.realpath(self.path))
        return digest(path, self.size, self.modified, self.sample(), self.index and self.index.modified)

    def changed(self) -> DataError:
        return DataError("the file changed during the run. Finish writing it first, or train on a copy.", self.path)

    def _compare(self, now: os.stat_result) -> None:
        if (now.st_size, now.st_mtime_ns) != (self.size, self.modified):
            raise self.changed()


class _Cursor(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(self._at, self._file.size if size < 0 else size)
        self._at += len(data)
        return data

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def unreadable(path: str, error: OSError) -> DataError:
    return DataError(f"cannot be read ({error.strerror}). Check that it is there and that you may read it.", path)


def signature(path: str) -> str:
    """Changes when a file comes, or is written or made readable."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_mode}"
