"""Finds a source's files and reads their bytes."""

import glob
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import xxhash

from stepfeed.errors import ConfigError, DataError, brief, printable, warn

_DATA_SUFFIXES = (".jsonl", ".ndjson", ".json")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice)(\.(md|txt|rst))?|.*\.md|_success|(dataset_(infos?|dict)|state)\.json", re.IGNORECASE
)
_SAMPLE_BLOCKS, _SAMPLE_BLOCK_BYTES = 8, 16 << 10


class File(NamedTuple):
    """A file as it was when listed."""

    path: str
    size: int
    modified: int

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Fails unless the file is still as listed once the reading is done."""
        try:
            with open(self.path, "rb") as stream:
                yield stream
                now = os.fstat(stream.fileno())
        except OSError as error:
            raise _unreadable(self.path, error) from error
        if (now.st_size, now.st_mtime_ns) != (self.size, self.modified):
            raise DataError(
                "the file changed during the run. Finish writing it first, or train on a copy.", self.path
            )

    def sample(self) -> str:
        """A digest of evenly spaced blocks, which cover a small file whole."""
        last = max(self.size - _SAMPLE_BLOCK_BYTES, 0)
        blocks = min(_SAMPLE_BLOCKS, self.size // _SAMPLE_BLOCK_BYTES + 1)
        hasher = xxhash.xxh3_128()
        with self.open() as stream:
            for block in range(blocks):
                stream.seek(last * block // max(blocks - 1, 1))
                hasher.update(stream.read(_SAMPLE_BLOCK_BYTES))
        return hasher.hexdigest()


def list_files(path: str) -> list[File]:
    """The files that a path, a folder or a glob names, sorted."""
    if "://" in path:
        raise ConfigError(f"{brief(path)} is a URL, and only local files can be read. Download or mount it first.")
    path = os.path.expanduser(path)
    # An existing name wins over the pattern that its brackets would make.
    if os.path.isdir(path):
        found = _data_files(path)
    elif os.path.lexists(path):
        found = [path]
    elif glob.has_magic(path):
        found = _matches(path)
    else:
        raise ConfigError(f"{printable(os.path.abspath(path))} does not exist. Check the source's path.")
    if not found:
        raise ConfigError(
            f"{printable(os.path.abspath(path))} has no data files ({', '.join(_DATA_SUFFIXES)}). "
            "Check the path, or name the files with a glob."
        )
    return [_describe(name) for name in sorted(set(map(os.path.abspath, found)))]


def _matches(pattern: str) -> list[str]:
    folder = os.path.dirname(pattern)
    while glob.has_magic(folder) and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    matches = glob.glob(glob.escape(folder) + pattern[len(folder) :], recursive=True)
    files = [name for name in matches if not os.path.isdir(name) and not _NOT_DATA.fullmatch(os.path.basename(name))]
    return files or [name for match in matches if os.path.isdir(match) for name in _data_files(match)]


def _data_files(folder: str) -> list[str]:
    def fail(error: OSError) -> None:
        raise _unreadable(error.filename, error) from error

    found, others, seen = [], [], set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        real = os.path.realpath(parent)
        folders[:] = [] if real in seen else sorted(name for name in folders if not name.startswith("."))
        if real not in seen:
            seen.add(real)
            for name in names:
                if not name.startswith(".") and not _NOT_DATA.fullmatch(name):
                    (found if name.lower().endswith(_DATA_SUFFIXES) else others).append(os.path.join(parent, name))
    if found and others:
        warn(
            f"{len(others)} file(s) in {printable(folder)} are not read, such as {printable(min(others))}: a folder "
            f"gives its {', '.join(_DATA_SUFFIXES)} files. Use a glob to choose the files yourself."
        )
    return found


def _describe(path: str) -> File:
    try:
        status = os.stat(path)
    except OSError as error:
        raise _unreadable(path, error) from error
    if not stat.S_ISREG(status.st_mode):
        raise DataError("this is a pipe or a device, which cannot be read twice. Save it to a file first.", path)
    return File(path, status.st_size, status.st_mtime_ns)


def _unreadable(path: str, error: OSError) -> DataError:
    return DataError(f"cannot be read ({error.strerror}). Check that it is there and that you may read it.", path)
