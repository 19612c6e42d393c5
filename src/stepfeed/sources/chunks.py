"""Cuts files into chunks from their sizes alone, with no scan. The cuts are part of the order."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from stepfeed.documents import digest, offsets_of
from stepfeed.errors import BadRecord, DataError
from stepfeed.once import Once
from stepfeed.sources.files import File
from stepfeed.sources.formats import reader_for
from stepfeed.sources.records import Reader, Record

_SMALLEST, _LARGEST = 64 << 10, 1 << 20
_SAMPLED_FILES = 16


class Chunk(NamedTuple):
    """The records that begin in `start:stop` of a file."""

    source: int
    file: File
    start: int
    stop: int


def _chunks_in(size: int) -> int:
    """Chunks grow with the root of the size: a small corpus mixes well, and a huge one has fewer cache files."""
    return -(-size // min(max(math.isqrt(size << 12), _SMALLEST), _LARGEST))


class Chunks:
    """All chunks of some sources' files, numbered in file order."""

    def __init__(self, sources: Sequence[Sequence[File]]) -> None:
        self.files = [file for files in sources for file in files]
        self.total_bytes = sum(file.size for file in self.files)
        self._sources = [source for source, files in enumerate(sources) for _ in files]
        self._firsts = offsets_of([_chunks_in(file.size) for file in self.files])
        self._source_firsts = self._firsts[offsets_of([len(files) for files in sources])]
        self._readers: dict[File, Reader] = {}
        self._versions: dict[File, str] = {}
        self.identity = Once(self._identity)
        """The same for a copy of the data in another folder: for saved states."""

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, number: int) -> Chunk:
        at = int(self._firsts.searchsorted(number, "right")) - 1
        file, part = self.files[at], number - int(self._firsts[at])
        parts = _chunks_in(file.size)
        return Chunk(self._sources[at], file, file.size * part // parts, file.size * (part + 1) // parts)

    def of_source(self, source: int) -> range:
        return range(self._source_firsts[source], self._source_firsts[source + 1])

    def records(self, chunk: Chunk) -> Iterator[tuple[int, Record]]:
        return self._reader(chunk.file).records(chunk.start, chunk.stop)

    def first_line(self, chunk: Chunk) -> int:
        """The file's line for the chunk's line 0. May read the file up to there, so only errors and `explain` ask."""
        return self._reader(chunk.file).lines_before(chunk.start) + 1

    @contextmanager
    def blaming(self, chunk: Chunk) -> Iterator[None]:
        """Gives a bad record its file and line."""
        try:
            yield
        except BadRecord as bad:
            raise DataError(bad.reason, chunk.file.path, self.first_line(chunk) + bad.line) from None

    def version(self, chunk: Chunk) -> str:
        """Changes when the chunk's bytes may have: for cache keys."""
        file = chunk.file
        if file not in self._versions:
            path = os.fsencode(os.path.realpath(file.path))
            self._versions[file] = digest(path, file.size, file.modified, file.sample())
        return digest(self._versions[file], chunk.start, chunk.stop)

    def _identity(self) -> str:
        sampled = np.unique(np.arange(_SAMPLED_FILES) * (len(self.files) - 1) // (_SAMPLED_FILES - 1))
        names = [(os.fsencode(os.path.basename(file.path)), file.size) for file in self.files]
        return digest(names, [self.files[at].sample() for at in sampled])

    def _reader(self, file: File) -> Reader:
        return self._readers.get(file) or self._readers.setdefault(file, reader_for(file))
