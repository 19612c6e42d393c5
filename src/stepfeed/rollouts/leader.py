"""Rank 0's side of a run, as the trainer's thread sees it."""

import resource
import uuid
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, TypeVar

from stepfeed.documents import Documents
from stepfeed.durable import lock_folder
from stepfeed.engines.background import Background
from stepfeed.errors import StepfeedWarning
from stepfeed.notices import Notices
from stepfeed.rollouts.ahead import ProducerAhead
from stepfeed.rollouts.connectors import Updates
from stepfeed.rollouts.fleet import Fleet
from stepfeed.rollouts.journal import JournalEntry
from stepfeed.rollouts.producer import Producer
from stepfeed.rollouts.ranks import LeaderStatus, StatusPublisher
from stepfeed.rollouts.run import Run
from stepfeed.rollouts.scheduler import PromptPosition
from stepfeed.rollouts.weights.broadcast import Broadcast
from stepfeed.rollouts.weights.proof import Proof
from stepfeed.workers.threads import result_of

T = TypeVar("T")

_NOTICE_SECONDS = 1.0
_THREADS = 4
_FILES_PER_EPISODE = 3  # its request to a server, and both ends of its agent's connection
_OTHER_FILES = 1024


class StartingPoint(NamedTuple):
    """The point at which a leader starts."""

    position: PromptPosition
    last_id: str | None  # of the journal's entry for the step before
    reuses_groups: bool  # whether the journal's finished groups may still be trained on
    name: str | None  # the name by which the other ranks recognize this start, or None with a single rank
    adapts_towers: bool  # whether the policy is known to have a LoRA of its vision tower


class Leader:
    """The owner of rank 0's journal lock, servers, fleet and producer. It starts them, waits for them and ends them."""

    def __init__(self, run: Run, notices: Notices, start: StartingPoint) -> None:
        self._run = run
        self._notices = notices
        self._step = start.position.step
        self._stack = ExitStack()
        self._status = LeaderStatus(start.name or "")
        self._publisher: StatusPublisher | None = None
        self._next_entry: Future[JournalEntry | None] | None = None
        try:
            self._start(start)
        except BaseException as error:
            self._tell_followers(error)
            self.close()
            raise

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine in the background and return its result. Ctrl-C cancels the coroutine."""
        future = self._background.submit(work)
        try:
            return result_of(future)
        finally:
            future.cancel()

    def take(self) -> JournalEntry | None:
        """Wait for the next step, or return None at the end. A call after Ctrl-C goes on waiting for the same step."""
        if self._next_entry is None:
            self._next_entry = self._background.submit(self.producer.take_step(self._step))
        try:
            while not wait([self._next_entry], _NOTICE_SECONDS).done and not self._next_entry.cancelled():
                self._notices.warn_pending()  # the notices may explain why the step is late
            entry = result_of(self._next_entry)
        except StepfeedWarning:
            raise
        except Exception as error:
            self._next_entry = None
            self._tell_followers(error)
            raise
        self._next_entry = None
        if entry is None:
            self._status.end = self._step
        else:
            self._step += 1
        return entry

    def prune(self) -> None:
        """Remove the steps that the journal need not keep. Images take a scan of all steps, so they go less often."""
        if keep := self._run.keep_steps:
            self._run.journal.prune(self._step - keep, self._run.setup.settings_digest, self._step % keep == 0)

    def close(self) -> None:
        self._stack.close()
        if self._publisher is not None:
            self._status.closed = True
            self._publisher.publish()

    def _start(self, start: StartingPoint) -> None:
        run = self._run
        setup = run.setup
        self._stack.enter_context(lock_folder(run.journal.folder, "run_dir"))
        position, last_id, finished = self._rewind(start)
        episodes = setup.rules.max_running * setup.group_size
        allow_open_files(episodes)
        self._background = background = Background(_THREADS)
        background.allow_threads(episodes)
        servers = self._stack.enter_context(ExitStack())  # launched servers must outlive the background's last call
        self._stack.callback(background.close)
        if start.name is not None:
            self._publisher = StatusPublisher(run.journal, self._status, background)
        proof = Proof(run.proof_tokens, run.max_logprob_gap, self._notices) if run.proof_tokens else None
        limits = run.engines.model.vocabulary, run.engines.retries
        self.fleet = Fleet(background, run.transport, setup.generation.sampling, *limits, self._notices, proof)
        kind = ProducerAhead if run.is_reproducible else Producer
        self.producer = kind(setup, background, self.fleet, run.journal, self._notices, position, last_id, finished)
        background.at_stop(self.fleet.close)
        adapters = setup.rules.max_staleness + 1 if run.transport.adapter_only else 0
        updates = Updates(adapters, start.adapts_towers, isinstance(run.transport, Broadcast))
        for connector in run.engines.start(run.journal.folder.parent / "servers", setup.generation, updates, servers):
            self.run(self.fleet.add(connector))

    def _rewind(self, start: StartingPoint) -> tuple[PromptPosition, str | None, dict[int, Documents]]:
        """Take the journal back. Return where generating goes on, the id of the step before, and the groups left."""
        run = self._run
        position, last_id = start.position, start.last_id
        versions = range(0)
        if start.reuses_groups and not run.is_reproducible:
            versions = range(self._step - run.setup.rules.max_staleness, self._step + 1)
        elif start.reuses_groups and (entries := run.steps_ahead(position, last_id)):
            position, last_id = entries[-1].after, entries[-1].id
        finished = run.journal.rewind(position, run.setup.settings_digest, versions, is_expected=start.reuses_groups)
        return position, last_id, finished

    def _tell_followers(self, error: BaseException) -> None:
        self._status.error = (self._step, uuid.uuid4().hex, str(error))


def allow_open_files(episodes: int) -> None:
    """Raise this process's limit on open files, which is often 1,024, for so many episodes at once."""
    count = _OTHER_FILES + _FILES_PER_EPISODE * episodes
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
