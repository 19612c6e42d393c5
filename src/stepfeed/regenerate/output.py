"""The output file and its log, from which a killed run continues with no record lost or doubled.

Records are written in the order of the source. The log, `<output>.log`, begins with the run's settings, and then has a
line for each record: its counts and the output's size after it, or why it failed. Only what both files have counts.
"""

import fcntl
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from stepfeed.errors import ConfigError, StateMismatchError, StorageError, printable
from stepfeed.feed.resume import differences

_LOG_VERSION = 1
_LONGEST_ENTRY = 1 << 16


class Entry(msgspec.Struct, omit_defaults=True):
    """A line of the log."""

    end: int  # the size of the output after this record
    counts: dict[str, int]
    is_last: bool = False  # whether a run has finished with this record
    limit: int | None = None  # in a last entry, the records done, if the sources have more
    failure: str | None = None  # the record's file and line, and the reason


class Output:
    """The two open files. `done` counts the source's records that they cover. The run ends when it is `total`."""

    def __init__(self, path: Path, settings: Mapping[str, Any], available: int, limit: int | None) -> None:
        self.log_path = _log_of(path)
        self.total = available if limit is None else min(limit, available)
        self._available = available
        self.done = 0
        self.counts = Counter[str]()
        self.first_failure: str | None = None
        self._name = printable(str(path))
        if path.suffix != ".jsonl":
            raise ConfigError(f"The output {self._name} must end in .jsonl.")
        if path.exists() and not self.log_path.exists():
            raise ConfigError(f"{self._name} exists, and has no log of a run to continue. Name another output.")
        with ExitStack() as files, self._writing():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._log = files.enter_context(self.log_path.open("a+b"))
            self._lock()
            if not path.exists():
                self._log.truncate(0)
            self._records = files.enter_context(path.open("ab"))
            self._continue({"version": _LOG_VERSION, **settings})
            if self.done >= self.total and not last_entry(path).is_last:  # a killed run had got beyond this limit
                self._write_entry(Entry(self._records.tell(), {}), self.done)
            self.close = files.pop_all().close

    def add(self, record: Mapping[str, Any], counts: Mapping[str, int]) -> None:
        with self._writing():
            self._records.write(msgspec.json.encode(record) + b"\n")
            self._records.flush()
        self._add_entry(Entry(self._records.tell(), {"records": 1, **counts}))

    def add_failure(self, failure: str) -> None:
        self._add_entry(Entry(self._records.tell(), {"failed": 1}, failure=failure))

    def _add_entry(self, entry: Entry) -> None:
        with self._writing():
            self._write_entry(entry, self.done + 1)
        self._count(entry)

    def _write_entry(self, entry: Entry, done: int) -> None:
        entry.is_last = done >= self.total
        if entry.is_last and done < self._available:
            entry.limit = done
        self._log.write(msgspec.json.encode(entry) + b"\n")
        self._log.flush()

    def _count(self, entry: Entry) -> None:
        self.done += bool(entry.counts)
        self.counts.update(entry.counts)
        self.first_failure = self.first_failure or entry.failure

    def _lock(self) -> None:
        try:
            fcntl.flock(self._log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another run is writing {self._name}. Stop it, or name another output.") from None
        except OSError:
            pass  # the file system has no locks

    def _continue(self, settings: Mapping[str, Any]) -> None:
        """Count the records that both files have whole, and cut off what follows them."""
        self._log.seek(0)
        head = self._log.readline()
        size = self._records.tell()
        if not size and not self._log.readline():  # nothing was done, so any settings will do
            self._log.truncate(0)
            self._log.write(json.dumps(settings).encode() + b"\n")
            self._log.flush()
            return
        self._check_settings(head, json.loads(json.dumps(settings)))
        log_end = self._log.seek(len(head))
        end = 0
        for line in self._log:
            try:
                entry = msgspec.json.decode(line, type=Entry)
            except ValueError:
                break
            if not line.endswith(b"\n") or entry.end > size:
                break
            self._count(entry)
            log_end += len(line)
            end = entry.end
        for stream, kept in ((self._log, log_end), (self._records, end)):
            stream.truncate(kept)
            stream.seek(kept)

    def _check_settings(self, head: bytes, settings: Mapping[str, Any]) -> None:
        try:
            changes = differences(msgspec.json.decode(head, type=dict[str, Any]), settings)
        except ValueError:
            changes = ["its log is damaged"]
        if changes:
            raise StateMismatchError(
                f"{self._name} was begun with other settings: {'; '.join(changes)}. Restore them, or remove the file."
            )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"Cannot write {self._name} ({error.strerror}). Mend that, and run again.") from None


def last_entry(path: Path) -> Entry:
    """Return how far the output has got. One that was copied without its log counts as complete."""
    unfinished = Entry(0, {})
    if not path.exists():
        return unfinished
    try:
        with _log_of(path).open("rb") as log:
            log.seek(max(log.seek(0, 2) - _LONGEST_ENTRY, 0))
            return msgspec.json.decode(log.readlines()[-1], type=Entry)
    except FileNotFoundError:
        return Entry(0, {}, is_last=True)
    except (OSError, ValueError, IndexError):
        return unfinished


def _log_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.log")
