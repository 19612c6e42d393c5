"""Finds equal documents by their hashes, exactly, and in memory that does not grow with the corpus."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stepfeed.documents import Array
from stepfeed.errors import StorageError, printable

ENTRY = np.dtype([("hash", "u8"), ("start", "i8"), ("line", "u4"), ("file", "u4")])
"""`file` is the caller's number, and `line` counts from the chunk at byte `start`."""
MOST_HELD = 1 << 20
_BITS = 6  # of the hash, by which entries are parted on disk


class Repeats(NamedTuple):
    """Entries, and for each the first that has its hash."""

    entries: Array
    firsts: Array


class Hashes(ExitStack):
    def __init__(self, folder: Path, used_bits: int = 0) -> None:
        super().__init__()
        self._parent, self._used_bits = folder, used_bits
        self._held: list[Array] = []
        self._count = 0
        self._folder: Path | None = None

    def add(self, entries: Array) -> None:
        self._held.append(entries)
        self._count += len(entries)
        if self._count > MOST_HELD:
            self._spill()

    def repeats(self, is_val: Array) -> Iterator[tuple[Repeats, Repeats]]:
        """Part by part: repeats within a split, and validation entries that training has too. `is_val` is by file."""
        for entries in self._parts():
            entries = entries[entries["hash"].argsort()]
            same = entries["hash"][1:] == entries["hash"][:-1]
            entries = entries[np.append(same, False) | np.append(False, same)] if len(entries) else entries
            entries = entries[np.lexsort([entries[name] for name in ("line", "start", "file", "hash")])]
            val, numbers = is_val[entries["file"]], np.arange(len(entries))
            first = entries["hash"].searchsorted(entries["hash"])  # training files have the lower numbers
            own = np.maximum.accumulate(np.where((first == numbers) | (val != np.roll(val, 1)), numbers, 0))
            later, leaked = own != numbers, val & ~val[first]
            yield Repeats(entries[later], entries[own[later]]), Repeats(entries[leaked], entries[first[leaked]])

    def _parts(self) -> Iterator[Array]:
        if self._folder is None:
            yield np.concatenate([np.empty(0, ENTRY), *self._held])
            return
        self._spill()
        for path in sorted(self._folder.iterdir()):
            entries = np.memmap(path, ENTRY, "r")
            if len(entries) <= MOST_HELD or self._used_bits >= 3 * _BITS:  # then it is one document, many times
                yield np.array(entries)
                continue
            with Hashes(self._folder.parent, self._used_bits + _BITS) as finer:
                for start in range(0, len(entries), MOST_HELD):
                    finer.add(entries[start : start + MOST_HELD])
                yield from finer._parts()

    def _spill(self) -> None:
        entries, self._held, self._count = np.concatenate([np.empty(0, ENTRY), *self._held]), [], 0
        parts = (entries["hash"] >> np.uint64(self._used_bits)).astype(np.uint8) % (1 << _BITS)
        try:
            if self._folder is None:
                self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="check-", dir=self._parent)))
            for part in np.unique(parts).tolist():
                with open(self._folder / str(part), "ab") as stream:
                    stream.write(entries[parts == part].data)
        except OSError as error:
            raise StorageError(
                f"Cannot write to {printable(str(self._parent))} ({error.strerror}), where finding duplicates takes "
                f"{ENTRY.itemsize} bytes a document. Free some space, set cache_dir, or use --sample."
            ) from error
