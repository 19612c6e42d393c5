"""Rank 0's work in the background: it keeps groups running, writes them to the journal, and makes the steps."""

import asyncio
import sys
import uuid
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from stepfeed.documents import Documents, digest
from stepfeed.engines.background import Background
from stepfeed.engines.engine import Unavailable
from stepfeed.errors import DataError, EngineError, printable
from stepfeed.notices import Notices
from stepfeed.plan.shuffle import key_of
from stepfeed.rollouts.client import Client
from stepfeed.rollouts.endpoint.server import Endpoint
from stepfeed.rollouts.episode import Episode, Rejected, prompt_of, sequences_of
from stepfeed.rollouts.fleet import Fleet
from stepfeed.rollouts.generating import GenerationSettings
from stepfeed.rollouts.groups import EpisodeTask, Player, gather_or_cancel
from stepfeed.rollouts.journal import Journal, JournalEntry, Rejection
from stepfeed.rollouts.prompts import Prompt, Prompts
from stepfeed.rollouts.scheduler import PlannedStep, PromptPosition, Scheduler, SchedulingRules
from stepfeed.rollouts.steps import documents_of, fingerprint_of, have_no_advantage, versions_in

_REMEDIES = {
    "reward": "Mend it: it is called as reward(record, episode).",
    "filtered": "Ease the task or the filter, or raise max_rejections.",
}
_GROUPS_OF_ONE = (
    "Each group of a step has one episode, so all advantages are 0. Raise group_size, unless you compute advantages "
    "yourself from the rewards in batch.fields."
)


class ProducerSettings(NamedTuple):
    """The checked arguments from which a producer makes groups and steps."""

    prompts: Prompts
    generation: GenerationSettings
    task: EpisodeTask
    rules: SchedulingRules
    group_size: int
    max_rejections: int
    packing: str
    seed: int
    settings_digest: str  # a digest of all that a group depends on, besides the weights


@dataclass(eq=False)
class Producer:
    """The driver that carries out the scheduler's decisions, on the background's event loop."""

    setup: ProducerSettings
    background: Background
    fleet: Fleet
    journal: Journal
    notices: Notices
    start: PromptPosition
    last_id: str | None  # of the journal's entry for the last step that was made
    finished: dict[int, Documents]  # the groups that wait for a step; at first, the groups that an earlier run left

    def __post_init__(self) -> None:
        oldest_versions = {group: min(versions_in(documents)) for group, documents in self.finished.items()}
        self._scheduler = Scheduler(self.setup.rules, self.start, oldest_versions)
        self._endpoint = Endpoint(self.background)
        self._player = Player(self.setup.task, self._endpoint, self.notices)
        self.background.at_stop(self._player.close)
        self._running: dict[int, asyncio.Task[None]] = {}
        self._rejected_since_step: list[Rejection] = []
        self._rejected_in_a_row: list[Rejection] = []
        self._failure: Exception | None = None  # no group starts while this is set
        self._changed = asyncio.Event()
        self._counts = Counter(accepted=0, rejected=0, stale=0, reused=len(self.finished))
        self.rejections = Counter[str]()  # by kind

    def counters(self) -> dict[str, int]:
        scheduler = self._scheduler
        now = {"enqueued": scheduler.enqueued, "running": len(scheduler.running), "waiting": len(scheduler.finished)}
        return {**now, **self._counts, "untrained_tokens": self._player.untrained_tokens}

    async def set_version(self, version: int) -> None:
        """Start the groups that may run now that the engines have this version of the weights."""
        self._scheduler.version = version
        self._start_groups()

    async def take_step(self, step: int) -> JournalEntry | None:
        """Return the entry of the trainer's next step once it is in the journal, or return None at the end."""
        return await self._make_step()

    async def catch_up(self, before: int = sys.maxsize) -> None:
        """Wait for the work that only the engines' present weights can do. Only a reproducible run has any."""

    async def _make_step(self) -> JournalEntry | None:
        plan = await self._wait_for_plan()
        if plan is None:
            return None
        groups = {group: self.finished[group] for group in plan.groups}
        if have_no_advantage(groups.values()):
            self.notices.add("groups of one", _GROUPS_OF_ONE)
        is_reproducible = self.setup.generation.cohort_size
        entry = JournalEntry(
            id=digest(self.last_id, *map(fingerprint_of, groups.values())) if is_reproducible else uuid.uuid4().hex,
            before=self.last_id,
            terms=self.setup.settings_digest,
            seq_len=self.setup.generation.seq_len,
            packing=self.setup.packing,
            key=key_of(self.setup.seed, "step", self._scheduler.step),
            after=plan.after,
            rejected=sorted(self._rejected_since_step, key=lambda rejection: rejection.group),
        )
        await self.background.blocking(self.journal.commit, entry, groups)
        self.last_id = entry.id
        self._scheduler.close(plan)
        del self._rejected_since_step[: len(entry.rejected)]  # more may have come during the commit
        stale = self._scheduler.expire()
        self._counts["stale"] += len(stale)
        for group in (*plan.groups, *stale):
            self.finished.pop(group, None)
            if task := self._running.pop(group, None):
                task.cancel()
        self.journal.discard(stale)
        self._start_groups()
        return entry

    async def evaluate(self, prompts: list[Prompt], samples: int, seed: int) -> list[Episode | Rejected | None]:
        """Play `samples` episodes for each prompt, outside the schedule and the journal."""
        slots = asyncio.Semaphore(self.setup.rules.max_running * self.setup.group_size)
        generation = self.setup.generation._replace(cohort_size=0)
        run_seed = key_of(self.setup.seed, "evaluate", seed) if seed else self.setup.seed

        async def play(number: int, prompt: Prompt, sample: int) -> Episode | Rejected | None:
            key = run_seed, -1 - sample, number  # no group has a negative number
            async with slots:
                try:
                    client = Client(generation, self.fleet, prompt, key, self._endpoint)
                    return await self._player.play_episode(prompt.record, client)
                except Rejected as rejected:
                    return rejected

        plays = (play(*numbered, sample) for numbered in enumerate(prompts) for sample in range(samples))
        return await gather_or_cancel(list(map(self.background.job, plays)))

    async def _wait_for_plan(self) -> PlannedStep | None:
        self._failure = None  # its cause may be gone by now
        while True:
            if plan := self._scheduler.plan():
                return plan
            if self._scheduler.is_over:
                if self._scheduler.step == 0 and self._rejected_in_a_row:
                    raise self._too_many_rejections()
                return None
            if self._failure is not None:
                self._rejected_in_a_row = []
                if isinstance(self._failure, Unavailable):
                    remedy = "No prompt is lost: start one, and go on."
                    raise EngineError(f"No server can generate: {self._failure}. {remedy}")
                raise self._failure
            self._start_groups()
            self._changed.clear()
            await self._changed.wait()

    def _start_groups(self) -> None:
        """Start every group that the scheduler admits, and wake `_wait_for_plan`."""
        if self._failure is None:
            for group in iter(self._scheduler.admit, None):
                self._running[group] = self.background.job(self._run_group(group))
        self._changed.set()

    async def _run_group(self, group: int) -> None:
        try:
            prompt = await self.background.blocking(self.setup.prompts.at, group)
            if prompt is None:
                self._scheduler.past_end(group)
            else:
                await self._play_and_store(group, prompt)
        except Exception as failure:  # the trainer's thread raises it
            if self._running.get(group) is not asyncio.current_task():  # the group was cancelled and has restarted
                return
            self._scheduler.put_back(group)
            self._failure = self._failure or failure
        del self._running[group]
        self._start_groups()

    async def _play_and_store(self, group: int, prompt: Prompt) -> None:
        keys = [(self.setup.seed, group, number) for number in range(self.setup.group_size)]
        clients = [Client(self.setup.generation, self.fleet, prompt, key, self._endpoint) for key in keys]
        try:
            episodes = await self._player.play_group(prompt.record, clients)
        except Rejected as error:
            self._reject(Rejection(group, printable(prompt.file), prompt.line, error.kind, printable(error.reason)))
            return
        documents = documents_of(group, prompt, episodes)
        images: dict[str, bytes] = {}
        for episode in episodes:
            for media in filter(None, (prompt_of(sequence).media for sequence in sequences_of(episode))):
                images.update(zip(media.names, media.data, strict=True))
        await self.background.blocking(self.journal.add_group, group, self.setup.settings_digest, documents, images)
        self.finished[group] = documents
        self._rejected_in_a_row = []
        self._scheduler.finish(group, self._oldest_version(group))
        self._counts["accepted"] += 1

    def _oldest_version(self, group: int) -> int:
        """Return the version by which the scheduler counts a finished group's age."""
        return min(versions_in(self.finished[group]))

    def _reject(self, rejection: Rejection) -> None:
        self._scheduler.reject(rejection.group)
        self._rejected_since_step.append(rejection)
        self._rejected_in_a_row.append(rejection)
        self._counts["rejected"] += 1
        self.rejections[rejection.kind] += 1
        if rejection.kind != "filtered":
            message = f"The group of {rejection.file}:{rejection.line} is rejected: {rejection.reason.rstrip('.')}."
            self.notices.add(f"rejected {rejection.kind}", message)
        if len(self._rejected_in_a_row) >= self.setup.max_rejections and self._failure is None:
            self._failure = self._too_many_rejections()

    def _too_many_rejections(self) -> DataError:
        last = self._rejected_in_a_row[-1]
        kinds = Counter(rejection.kind for rejection in self._rejected_in_a_row)
        cause = f"{kinds.total()} groups in a row were rejected ({dict(kinds)}), this one since {last.reason}"
        remedy = _REMEDIES.get(last.kind, "Mend that, or raise max_rejections.")
        return DataError(f"{cause.rstrip('.')}. {remedy}", last.file, last.line)
