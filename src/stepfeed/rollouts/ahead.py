"""The producer of a reproducible run, in which nothing that a step holds depends on timing.

Step `s` is sampled wholly by version `max(s - max_staleness, 0)`. So this makes one step at a time, as a synchronous
run does, but that many steps ahead of the trainer. Each step goes to the journal as soon as it is complete: after a
resume, the weights that sampled the next steps are gone.
"""

import asyncio
import sys

from stepfeed.rollouts.journal import JournalEntry
from stepfeed.rollouts.producer import Producer
from stepfeed.rollouts.scheduler import Scheduler


class ProducerAhead(Producer):
    """A producer whose `start` may lie past the trainer's step, after the steps that an earlier run has made."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._scheduler = Scheduler(self.setup.rules._replace(max_staleness=0), self.start, {})
        self._last_allowed = -1  # the last step that the engines' weights may sample
        self._is_over = False
        self._task: asyncio.Task[None] | None = None
        self._made_step = asyncio.Event()

    async def set_version(self, version: int) -> None:
        self._last_allowed = version + self.setup.rules.max_staleness
        self._go_on()

    async def take_step(self, step: int) -> JournalEntry | None:
        await self._wait_until(step + 1)
        return await self.background.blocking(self.journal.read_entry, step)

    async def catch_up(self, before: int = sys.maxsize) -> None:
        await self._wait_until(min(self._last_allowed + 1, before))

    async def _wait_until(self, step: int) -> None:
        """Wait until the steps before `step` are in the journal, or the prompts have ended."""
        while self._scheduler.step < step and not self._is_over:
            self._go_on()
            await self._made_step.wait()
            self._made_step.clear()
            if self._task is not None and self._task.done():
                task, self._task = self._task, None
                task.result()  # raises once; the next call tries again

    def _go_on(self) -> None:
        has_succeeded = self._task is not None and self._task.done() and not self._task.exception()
        if self._task is None or has_succeeded:
            self._task = self.background.job(self._make_steps())
            self._task.add_done_callback(lambda _: self._made_step.set())

    async def _make_steps(self) -> None:
        while self._scheduler.step <= self._last_allowed and not self._is_over:
            self._scheduler.version = self._scheduler.step  # which admits the groups of this step, and no others
            self._is_over = await self._make_step() is None
            self._made_step.set()

    def _oldest_version(self, group: int) -> int:
        return self._scheduler.step
