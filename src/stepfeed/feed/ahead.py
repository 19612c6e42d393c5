"""Keeps the batches of the coming steps on their way, so that a teacher works while the model trains."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from stepfeed.batch.batch import Batch
from stepfeed.errors import ConfigError, StepfeedError, brief
from stepfeed.feed.explain import spans_of
from stepfeed.feed.loader import Loaded
from stepfeed.feed.streams import Loading
from stepfeed.plan.steps import Step

if TYPE_CHECKING:
    from stepfeed.feed.feed import Feed
    from stepfeed.teacher.attach import Filling


class Ahead:
    def __init__(self, teacher: object, training: bool, seed: int, loading: Loading) -> None:
        from stepfeed.teacher import Teacher
        from stepfeed.teacher.attach import Attacher

        if not isinstance(teacher, Teacher):
            raise ConfigError(
                f"teacher must be a stepfeed.teacher.Teacher, not {brief(teacher)}. In a recipe, it is a section."
            )
        teacher = teacher if training else teacher.without_transform()
        self.attacher = Attacher(teacher, seed, loading.cache.folder, loading.workers)
        self._started: dict[tuple[int, int, int], Filling] = {}

    def alone(self, batch: Batch, step: Step, windows: Sequence[Loaded], rank: int) -> Batch:
        filling = self._start(batch, step, windows, rank)
        try:
            return filling.finish()
        finally:
            filling.cancel()

    def in_turn(
        self,
        feed: "Feed",
        batch: Batch,
        step: Step,
        windows: Sequence[Loaded],
        place: tuple[int, int],
        later: Iterable[int],
    ) -> Batch:
        """`place` is the rank and the world size. `later` gives the steps that will be asked for next."""
        now, count = (batch.step, *place), self.attacher.steps_ahead(len(batch["input_ids"]) * step.phase.seq_len)
        wanted = [now, *((number, *place) for _, number in zip(range(count), later, strict=False))]
        self.keep(wanted)
        mended = now in self._started and self._started[now].mend()
        if now not in self._started:
            self._started[now] = self._start(batch, step, windows, place[0])
        with suppress(IndexError, StepfeedError):  # the end; or an error, which its own step will raise
            for key in wanted:
                if key not in self._started:
                    self._started[key] = self._start(*feed._planned(*key), place[0])
        try:
            batch = self._started[now].finish()
        except Exception:
            self.keep(())  # asking again tries again
            raise
        self.keep(() if batch.fatal else wanted[1:])
        for filling in self._started.values() if mended and not batch.lost_tokens else ():
            filling.mend()
        return batch

    def keep(self, wanted: Sequence[tuple[int, int, int]]) -> None:
        for key in [key for key, filling in self._started.items() if key not in wanted or not filling.usable]:
            self._started.pop(key).cancel()

    def close(self) -> None:
        self.keep(())
        self.attacher.close()

    def _start(self, batch: Batch, step: Step, windows: Sequence[Loaded], rank: int) -> "Filling":
        rows = range(rank * len(batch["input_ids"]), (rank + 1) * len(batch["input_ids"]))
        return self.attacher.start(batch, rows.start, lambda: spans_of(step, windows, rows))
