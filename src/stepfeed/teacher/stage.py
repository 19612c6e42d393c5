"""Puts a teacher's hidden states into batches, and turns the spans that have none into padding."""

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from stepfeed.batch.arrays import SpanBounds, as_numpy, as_torch, empty_host_array
from stepfeed.batch.batch import HIDDEN_STATES, LAST_STATES, Batch, lose_spans
from stepfeed.batch.rows import RankInfo, StepRows
from stepfeed.documents import Array
from stepfeed.engines.engine import Failure, Unavailable
from stepfeed.errors import ConfigError, EngineError, brief, printable, warn
from stepfeed.notices import Notices
from stepfeed.once import Once
from stepfeed.plan.shuffle import key_of
from stepfeed.teacher.fetcher import ORIGINS, HiddenStateFetcher, Missing, requests_for
from stepfeed.teacher.samples import is_finite
from stepfeed.teacher.teacher import Teacher, identity_of

_KINDS = (*ORIGINS, "missing", "failed", "retries", "damaged_files", "unwritten_files")
_SERVER_STEPS_AHEAD = 64  # only a server has a few very slow answers to hide
_LOCAL_STEPS_AHEAD = 4


@dataclass(eq=False)
class TeacherStage:
    """The `BatchStage` that adds a teacher's hidden states to the batches of one feed."""

    teacher: Teacher
    seed: int
    cache_folder: Path
    threads: int
    tokenizer_mismatch: Once[str | None]  # lazy, because it may download the teacher's tokenizer
    notices: Notices = field(default_factory=Notices)
    counts: Counter[str] = field(default_factory=Counter)
    failure_streak: int = 0  # how many spans in a row have failed
    _fetcher: HiddenStateFetcher | None = None

    def steps_ahead(self, positions: int) -> int:
        teacher = self.teacher
        batch_bytes = positions * (len(teacher.layers) + 1) * teacher.model.hidden * teacher.dtype.itemsize
        return min(teacher.prefetch_bytes // batch_bytes, _SERVER_STEPS_AHEAD if teacher.urls else _LOCAL_STEPS_AHEAD)

    def start(self, batch: Batch, rows: StepRows, rank: RankInfo) -> "PendingStates":
        self.check_tokenizer()
        # Threads start at first need, and again after `close` or a fork.
        if self._fetcher is None or not self._fetcher.background.usable:
            self._fetcher = HiddenStateFetcher(
                self.teacher, self.cache_folder, self.threads, rows.seq_len, self.notices
            )
        return PendingStates(self, self._fetcher, batch, rows, rows.rows_of(rank))

    def check_tokenizer(self) -> None:
        if mismatch := self.tokenizer_mismatch.get():
            raise ConfigError(f"The feed's tokenizer is not the teacher's. {mismatch}")

    def identity(self) -> dict[str, Any]:
        return identity_of(self.teacher)

    def stats(self) -> dict[str, int]:
        counts = self.counts + self.notices.counts
        return {kind: counts[kind] for kind in _KINDS}

    def stop(self) -> None:
        if self._fetcher is not None:
            self._fetcher.background.stop()

    def close(self) -> None:
        if self._fetcher is not None:
            self._fetcher.background.close()


class PendingStates:
    """A `PendingBatch` whose hidden states are being fetched."""

    def __init__(
        self, stage: TeacherStage, fetcher: HiddenStateFetcher, batch: Batch, step: StepRows, rows: range
    ) -> None:
        self._stage = stage
        self._fetcher = fetcher
        self._batch = batch
        self._places = batch.places()
        self._arrays = _StateArrays(stage.teacher, batch, (stage.seed, "transform", batch.step), rows.start)
        self._writers = [_SpanWriter(self._arrays, place) for place in self._places]
        self._requests = requests_for(batch, step.spans(rows), [writer.deliver for writer in self._writers])
        self._futures = self._fetcher.submit(self._requests)

    @property
    def usable(self) -> bool:
        return self._fetcher.background.usable

    @property
    def done(self) -> bool:
        return all(future.done() for future in self._futures)

    def retry_outages(self) -> bool:
        failed = [
            number
            for number, future in enumerate(self._futures)
            if future.done() and not future.cancelled() and isinstance(future.exception(), Unavailable)
        ]
        for number, future in zip(failed, self._fetcher.submit([self._requests[n] for n in failed]), strict=True):
            self._futures[number] = future
        return bool(failed)

    def cancel(self) -> None:
        """Cancel the requests, and release the arrays, which a failure's traceback would keep until a collection."""
        if self.usable:
            for future, writer in zip(self._futures, self._writers, strict=True):
                future.cancel()
                writer.detach()

    def finish(self) -> Batch:
        """Wait for all spans. Nothing changes until the last has come, so after Ctrl-C this can be called again."""
        stage = self._stage
        streak = stage.failure_streak
        counts = Counter[str]()
        lost: dict[int, EngineError | None] = {}  # by the span's number; None if it was not waited for
        fatal = None
        for number, future in enumerate(self._futures):
            # After a fatal failure, each unfinished span could take all its timeouts.
            outcome = None if fatal and not future.done() else self._wait_for(number, future)
            if isinstance(outcome, str):
                counts[outcome] += 1
                if outcome == "generated" or stage.teacher.on_missing != "generate":
                    streak = 0  # where states are generated, a cache hit does not show that the server works
                continue
            lost[number] = outcome
            counts["missing" if isinstance(outcome, Missing) else "failed"] += 1
            if isinstance(outcome, Failure):
                streak += 1
                if streak >= stage.teacher.max_failures:
                    last_loss = self._describe_loss(number, outcome)
                    fatal = f"{streak} spans in a row got no hidden states. The last was {last_loss}"
        stage.notices.warn_pending()
        self._warn(lost, fatal)
        self.cancel()
        lose_spans(self._batch, [self._places[number] for number in lost])
        self._batch.failure = fatal
        stage.failure_streak = streak
        stage.counts += counts
        self._arrays.attach_to(self._batch)
        return self._batch

    def _wait_for(self, number: int, future: Future[str]) -> str | Missing | Failure:
        teacher = self._stage.teacher
        outcome = self._fetcher.outcome(future)
        if isinstance(outcome, Missing) and (teacher.on_missing == "raise" or teacher.strict):
            remedy = 'Run `stepfeed prepare`, or set on_missing="generate".'
            raise EngineError(f"Step {self._batch.step} has {self._describe_loss(number, outcome)} {remedy}")
        if isinstance(outcome, Failure) and teacher.strict:
            raise EngineError(f"Step {self._batch.step} has {self._describe_loss(number, outcome)}")
        return outcome

    def _describe_loss(self, number: int, error: EngineError) -> str:
        span = self._requests[number].span.locate()
        return f"a span of {printable(span.file)}:{span.line} without states: {str(error).rstrip('.')}."

    def _warn(self, lost: dict[int, EngineError | None], fatal: str | None) -> None:
        silent = Missing if self._stage.teacher.on_missing == "skip" else ()
        reported = [(number, error) for number, error in lost.items() if error and not isinstance(error, silent)]
        if fatal:
            warn(f"Step {self._batch.step} is fatal, and training should stop. {fatal}")
        elif reported:
            example = self._describe_loss(*reported[0])
            warn(f"{len(lost)} span(s) of step {self._batch.step} became padding, among them {example}")


class _StateArrays:
    """A batch's two arrays of states, which worker threads write."""

    def __init__(self, teacher: Teacher, batch: Batch, key: tuple[Any, ...], first_row: int) -> None:
        ids = batch["input_ids"]
        widths = {HIDDEN_STATES: len(teacher.layers) * teacher.model.hidden, LAST_STATES: teacher.model.hidden}
        self._arrays = {
            name: empty_host_array(ids, (*ids.shape, width), teacher.dtype) for name, width in widths.items()
        }
        self._views = [as_numpy(array) for array in self._arrays.values()]
        self._teacher = teacher
        self._key = key  # with a span's place in the step, it seeds the transform
        self._first_row = first_row
        self._convert: Callable[[Array], Any] = np.asarray if isinstance(ids, np.ndarray) else as_torch

    def write(self, place: SpanBounds, values: Array) -> None:
        teacher = self._teacher
        states, last = (view[place.at] for view in self._views)
        states.reshape(len(values), len(teacher.layers), values.shape[2])[:] = values[:, : len(teacher.layers)]
        last[:] = values[:, -1]
        if teacher.transform is not None:
            rng = np.random.Generator(np.random.PCG64(key_of(*self._key, self._first_row + place.row, place.start)))
            try:
                changed = as_numpy(teacher.transform(self._convert(states), rng))
            except Exception as error:  # the function is the user's, and can raise anything
                raise ConfigError(f"The teacher's transform raised {brief(error, 300)}. Mend it.") from error
            if changed.shape != states.shape:
                raise ConfigError(
                    f"The teacher's transform must return states of shape {states.shape}, not {changed.shape}."
                )
            with np.errstate(all="ignore"):
                states[:] = changed
            if not is_finite(states):
                raise ConfigError("The teacher's transform returned non-finite values. Mend it.")

    def attach_to(self, batch: Batch) -> None:
        padding = ~as_numpy(batch.token_mask)
        for view in self._views:
            view.view(np.uint8)[padding] = 0
        batch.update(self._arrays)


@dataclass(eq=False)
class _SpanWriter:
    """One span's access to the arrays. It is detached before the caller gets the batch, so no late span writes."""

    arrays: _StateArrays | None
    place: SpanBounds
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def deliver(self, values: Array) -> None:
        with self._lock:
            if self.arrays is not None:
                self.arrays.write(self.place, values)

    def detach(self) -> None:
        with self._lock:
            self.arrays = None
