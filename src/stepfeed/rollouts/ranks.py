"""The protocol by which the other ranks follow rank 0 through the journal's folder, with no collective.

The journal may hold steps of a killed run, which rank 0 is about to take back. So a follower first leaves a note, and
reads no step until a live rank 0, which has rewound the journal to the same position, removes the note.
"""

import asyncio
import os
import sys
import time
import uuid
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from stepfeed.batch.rows import RankInfo
from stepfeed.config.ranks import data_parallel_rank, find_rank
from stepfeed.durable import write_atomically
from stepfeed.engines.background import Background
from stepfeed.errors import EngineError, StorageError, printable
from stepfeed.rollouts.journal import Journal, JournalEntry

_PROGRAM_ID = uuid.uuid4().hex[:8]
_POLL_SECONDS = 0.02
_BEAT_SECONDS = 0.25
_START_SECONDS = 3600.0  # how long the status may stand still before rank 0 has accepted the follower
_SILENT_SECONDS = 300.0  # how long it may stand still afterwards
_CLOSED_SECONDS = 3.0  # how long a closed status must stand still before a late follower trusts it


class Seat(NamedTuple):
    """A process's part in a run."""

    data: RankInfo  # whose rows it gets
    process: int  # its number among all processes that take batches
    is_alone: bool

    @property
    def leads(self) -> bool:
        return self.process == 0


def find_seat(rank: int | None, world_size: int | None, data_parallel: Any) -> Seat:
    """Find this process's seat. Under tensor parallelism, several have the same rows, and the job's first leads."""
    data = find_rank(*data_parallel_rank(rank, world_size, data_parallel))
    job = data if data_parallel is None else find_rank(None, None)
    if job.world_size < data.world_size:  # the group is not one of torch's
        job = data
    return Seat(data, job.rank, job.world_size == 1)


class LeaderStatus(msgspec.Struct):
    """The contents of `ranks/status.json`, which rank 0 writes and the other ranks read."""

    start: str  # the name of rank 0's start, which followers that start from the same state compute too
    beat: int = 0
    end: int | None = None  # the number of steps, once the prompts are used up
    error: tuple[int, str, str] | None = None  # the latest error's step, random id and message
    closed: bool = False


class StatusPublisher:
    """Rank 0's side of the protocol. It rewrites the status file on every beat, and removes the followers' notes."""

    def __init__(self, journal: Journal, status: LeaderStatus, background: Background) -> None:
        self._folder = journal.folder / "ranks"
        self._status = status
        self._accepted_followers: set[str] = set()
        self._folder.mkdir(exist_ok=True)
        self.publish()
        background.job(self._keep_publishing())

    def publish(self) -> None:
        self._status.beat += 1
        with suppress(OSError):  # the followers then time out
            write_atomically(self._folder / "status.json", msgspec.json.encode(self._status))
            for note in self._folder.glob(f"{self._status.start}-*.note"):
                follower, _, _ = note.name.rpartition("-")
                if follower not in self._accepted_followers:  # a follower's second note is meant for the next run
                    note.unlink(missing_ok=True)
                    self._accepted_followers.add(follower)

    async def _keep_publishing(self) -> None:
        while True:
            await asyncio.sleep(_BEAT_SECONDS)
            self.publish()


class Follower:
    """The side of a rank other than 0. It polls the journal for the steps that rank 0 makes."""

    def __init__(self, journal: Journal, start: str, rank: int) -> None:
        self._journal = journal
        self._start = start
        self._folder = journal.folder / "ranks"
        self._note = self._folder / f"{start}-{rank}-{_PROGRAM_ID}{os.getpid()}-{uuid.uuid4().hex}.note"
        self._accepted = False
        self._raised_error_id = ""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._note.touch()
        except OSError as error:
            message = f"Cannot write to {printable(str(self._folder))} ({error.strerror}). Set run_dir."
            raise StorageError(message) from None

    def take(self, step: int) -> JournalEntry | None:
        """Wait for the step, or return None if the prompts ended before it. Each error of rank 0 is raised once."""
        previous_status = self._read_status()
        last_change = time.monotonic()
        while True:
            status = self._read_status()  # before the journal is read, or the last step could be missed
            if status != previous_status:
                previous_status = status
                last_change = time.monotonic()
            self._accepted = self._accepted or self._is_accepted(status, time.monotonic() - last_change)
            if self._accepted:
                entry = self._journal.read_entry(step)
                if entry is not None or (status is not None and status.end is not None):
                    return entry
                if self._journal.was_pruned(step):
                    raise EngineError(f"Rank 0 has removed step {step} before this rank read it. Raise keep_steps.")
                if status is not None:
                    self._raise_if_failed(status, step)
            if time.monotonic() - last_change > (_SILENT_SECONDS if self._accepted else _START_SECONDS):
                raise EngineError(
                    f"Rank 0 does not answer in {printable(str(self._folder))}. It must be running, from the same "
                    "state, with a run_dir that all ranks share."
                )
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        with suppress(OSError):
            self._note.unlink()

    def _raise_if_failed(self, status: LeaderStatus, step: int) -> None:
        if status.error is not None:
            error_step, error_id, message = status.error
            if error_step == step and error_id != self._raised_error_id:
                self._raised_error_id = error_id
                raise EngineError(f"On rank 0: {message}")
        if status.closed:
            raise EngineError(f"Rank 0 closed its rollouts before step {step}.")

    def _is_accepted(self, status: LeaderStatus | None, silent_seconds: float) -> bool:
        with suppress(FileNotFoundError):
            if self._note.name not in os.listdir(self._folder):
                return self._read_status() == status  # otherwise `status` may still be the killed run's
        distributed = getattr(sys.modules.get("torch"), "distributed", None)
        if status is None or (distributed is not None and distributed.is_initialized()):
            return False
        # Without a process group, nothing kept rank 0 from finishing before this rank began.
        return status.closed and status.start == self._start and silent_seconds > _CLOSED_SECONDS

    def _read_status(self) -> LeaderStatus | None:
        with suppress(OSError, ValueError):
            return msgspec.json.decode((self._folder / "status.json").read_bytes(), type=LeaderStatus)
        return None
