"""Token ids as Megatron and NumPy store them. A record's line is its number."""

import bisect
import io
import struct
from abc import abstractmethod

import numpy as np

from stepfeed.documents import Array, Ragged
from stepfeed.errors import DataError, brief
from stepfeed.once import Once
from stepfeed.sources.files import File
from stepfeed.sources.formats.reader import Cuttable
from stepfeed.sources.records import Records

_MEGATRON_HEAD = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, document edges
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_BLOCK = 1 << 16
_SCAN = 64 * _BLOCK


class TokenArray(Cuttable):
    _dtype: np.dtype[np.generic]
    _offset = 0

    def ids(self, start: int, stop: int) -> Ragged:
        """The documents that begin within these bytes. From a local file, nothing is copied."""
        edges = self._edges(start, stop)
        return Ragged(self._tokens(int(edges[0]), int(edges[-1])), edges - edges[0])

    def records(self, start: int, stop: int) -> Records:
        ids = self.ids(start, stop)
        return ((line, {"input_ids": ids.at(line).tolist()}) for line in np.flatnonzero(np.diff(ids.offsets)).tolist())

    @abstractmethod
    def _edges(self, start: int, stop: int) -> Array:
        """In tokens: where those documents begin, and where the last one ends."""

    def _tokens(self, start: int, stop: int) -> Array:
        width = self._dtype.itemsize
        return self.file.view(self._offset + start * width, (stop - start) * width).view(self._dtype)


class Megatron(TokenArray):
    def __init__(self, file: File, index: File) -> None:
        super().__init__(file)
        head = index.read(0, _MEGATRON_HEAD.size).ljust(_MEGATRON_HEAD.size)
        magic, version, code, self._sequences, self._documents = _MEGATRON_HEAD.unpack(head)
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
            raise DataError("this is not a Megatron index of whole numbers (MMIDIDX, version 1). Check it.", index.path)
        self._dtype, self._index = np.dtype(_MEGATRON_TYPES[code]), index
        if index.size < _MEGATRON_HEAD.size + 12 * self._sequences + 8 * self._documents:
            raise DataError("the index is truncated. Copy it again.", index.path)
        last = _MEGATRON_HEAD.size + 4 * (self._sequences - 1)
        length = int.from_bytes(index.read(last, 4), "little") * self._dtype.itemsize
        expected = int.from_bytes(index.read(last + 8 * self._sequences - 4, 8), "little") + length
        if not self._sequences or expected != file.size:
            raise DataError(
                f"the file has {file.size:,} bytes and its index expects {expected:,}, so it is truncated, or the "
                "two do not belong together. Copy both again.",
                file.path,
            )
        self._tables = Once(self._read_tables)

    def lines_before(self, start: int) -> int:
        # `searchsorted` would copy the tables, which the format leaves unaligned.
        pointers, firsts = self._tables.get()
        return bisect.bisect_left(firsts, bisect.bisect_left(pointers, start)) if start else 0

    def _edges(self, start: int, stop: int) -> Array:
        pointers, firsts = self._tables.get()
        sequences = firsts[self.lines_before(start) : self.lines_before(stop) + 1]
        inside = (sequences >= 0) & (sequences < self._sequences)
        edges: Array = np.where(inside, pointers[np.where(inside, sequences, 0)], self.file.size)
        if not len(edges) or edges[0] < 0 or edges[-1] > self.file.size or (np.diff(edges) < 0).any():
            raise DataError("the index is damaged: its documents are not in order. Copy it again.", self._index.path)
        return edges // self._dtype.itemsize

    def _read_tables(self) -> tuple[Array, Array]:
        """Each sequence's byte offset, and each document's first sequence."""
        start, count = _MEGATRON_HEAD.size + 4 * self._sequences, self._sequences + self._documents
        tables = self._index.view(start, 8 * count).view("<i8")
        pointers, firsts = tables[: self._sequences], tables[self._sequences :]
        if not len(firsts) or firsts[0] or firsts[-1] != self._sequences:
            raise DataError("the index's documents do not cover its sequences. Write it again.", self._index.path)
        return pointers, firsts


class Npy(TokenArray):
    """A row of a 2-D array is a record. A flat array is cut after each EOS, and after each block without one."""

    def __init__(self, file: File, eos: int | None) -> None:
        super().__init__(file)
        head = io.BytesIO(file.read(0, 16 << 10))
        try:
            old = np.lib.format.read_magic(head) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            shape, by_column, self._dtype = read(head)
        except Exception as error:  # NumPy lets those of Python's parser through
            raise DataError(f"the .npy header is damaged ({brief(str(error))}). Copy it again.", file.path) from None
        if self._dtype.kind not in "iu" or len(shape) not in (1, 2) or by_column:
            raise DataError(
                f"the array is {self._dtype} of shape {shape}{' in Fortran order' * by_column}. Save token ids as "
                "whole numbers, flat or with one row per record.",
                file.path,
            )
        self._offset, self._count, self._eos = head.tell(), int(np.prod(shape)), eos
        self._row = max(shape[1], 1) if len(shape) == 2 else _BLOCK if eos is None else None
        self._before = [0]  # the records that begin before each multiple of _SCAN, as far as anyone has asked
        if file.size != (expected := self._offset + self._count * self._dtype.itemsize):
            reason = f"the file has {file.size:,} bytes and its header expects {expected:,}, so it may be truncated."
            raise DataError(f"{reason} Copy it again.", file.path)

    def lines_before(self, start: int) -> int:
        token = self._token(start)
        if self._row:
            return -(-token // self._row)
        before = self._before.copy()  # threads may be here together
        while len(before) <= token // _SCAN:
            before.append(before[-1] + len(self._cuts((len(before) - 1) * _SCAN, len(before) * _SCAN)) - 1)
        self._before = before
        return before[token // _SCAN] + len(self._cuts(token - token % _SCAN, token)) - 1

    def _edges(self, start: int, stop: int) -> Array:
        return self._cuts(self._token(start), self._token(stop))

    def _token(self, byte: int) -> int:
        return max(byte - self._offset, 0) // self._dtype.itemsize

    def _cuts(self, start: int, stop: int) -> Array:
        if self._row:
            cuts = np.arange(-(-start // self._row), -(-stop // self._row) + 1) * self._row
            return np.minimum(cuts, self._count)
        low, high = max(start - 1, 0) // _BLOCK * _BLOCK, min((stop // _BLOCK + 2) * _BLOCK, self._count)
        ends = low + np.flatnonzero(self._tokens(low, high) == self._eos)
        bare = np.setdiff1d(np.arange(low // _BLOCK, high // _BLOCK), ends // _BLOCK)
        cuts = np.unique(np.concatenate([[0, self._count], ends + 1, (bare + 1) * _BLOCK]))
        return cuts[cuts.searchsorted(start) : cuts.searchsorted(stop) + 1]
