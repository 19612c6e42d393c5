"""A chunk file that is in use. stepfeed never writes over one, but a `cp` into the cache does, and a map shows it."""

import os
from pathlib import Path

from stepfeed.cache.format import Damaged, deserialize
from stepfeed.documents import Array
from stepfeed.sources.mapping import map_file


class Mapped:
    def __init__(self, path: Path, key: str) -> None:
        self._path, self._key, self._status = str(path), key, os.stat(path)
        self.data: Array = map_file(path)

    def is_intact(self) -> bool:
        """A file that was removed or replaced is, since the map keeps the old one."""
        try:
            status = os.stat(self._path)
        except OSError:
            return True
        if status.st_ino != self._status.st_ino or status.st_mtime_ns == self._status.st_mtime_ns:
            return True
        if status.st_size != len(self.data):  # reading past its end would kill the process
            return False
        try:
            deserialize(self._key, self.data, tokens=True)
        except Damaged:
            return False
        self._status = status
        return True
