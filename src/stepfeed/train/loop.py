"""The training loop. Every decision in it is made by all ranks together."""

import shlex
import signal
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepfeed.batch.batch import Batch, sides_of
from stepfeed.batch.preferences import Side
from stepfeed.errors import ConfigError, EngineError, StepfeedError
from stepfeed.feed.feed import Feed, cursor_of
from stepfeed.train.checkpoints import Checkpoints
from stepfeed.train.display import Display, headline
from stepfeed.train.learner import Learner
from stepfeed.train.memory import memory_report
from stepfeed.train.metrics import Metrics
from stepfeed.train.settings import Settings
from stepfeed.train.sources import BatchSource
from stepfeed.train.span_losses import SourceSums, source_losses
from stepfeed.train.world import World

_MOST_EMPTY_STEPS = 10
_MOST_IDLE_STEPS = 2


class Outcome(NamedTuple):
    """How a run ended."""

    step: int  # the next to train
    finished: bool
    signal: int  # the number of the signal that stopped the run, or 0


@dataclass
class Loop:
    """Trains on the batches of a source, and saves, validates and logs on the way."""

    settings: Settings
    world: World
    source: BatchSource
    learner: Learner
    checkpoints: Checkpoints
    metrics: Metrics | None
    display: Display
    decay_steps: int
    explain_command: list[str]
    lost_tokens: int = 0
    _empty_steps: int = 0  # in a row, that lost all their targets
    _idle_steps: int = 0  # in a row, without a gradient
    _has_learned: bool = False
    _last_stats: dict[str, Any] = field(default_factory=dict)

    def run(self, stop_at: float) -> Outcome:
        settings = self.settings
        feed = self.source.batches
        self.source.after_update(self.learner.objective.model)
        if self.source.validates_first and not feed.step:
            self._validate(0)
        batches: Iterator[Batch] = feed.__iter__()
        caught_signal = [0]
        step = saved_at = validated_at = learned_until = feed.step
        self._last_stats = feed.stats()
        with _catching_signals(caught_signal):
            try:
                while True:
                    began = time.perf_counter()
                    with self.world.sharing_errors():
                        batch = self._next(batches) if step < stop_at else None
                        waited = time.perf_counter() - began
                    waited, stop, failed = self.world.maximum([waited, caught_signal[0], self.checkpoints.has_failed])
                    if failed:
                        self.checkpoints.wait()  # raises the error
                    if batch is None or stop:
                        break
                    self._train(batch, began, waited)
                    step = batch.step + 1
                    if self._empty_steps:
                        continue
                    learned_until = step
                    self.source.after_update(self.learner.objective.model)
                    if step // settings.save_every > saved_at // settings.save_every:
                        saved_at = step
                        self._save(step)
                    if step // settings.val_every > validated_at // settings.val_every:
                        validated_at = step
                        self._validate(step)
                if self._empty_steps and not self._has_learned:
                    raise self._all_lost()
            except StepfeedError:
                # All ranks are here, with the weights of the last whole step. Later, empty steps can be made up.
                self._save_last(learned_until, saved_at)
                raise
            self._save_last(step, saved_at)
        finished = batch is None and (step < stop_at or feed.progress() == 1)
        if finished and step > validated_at:
            self._validate(step)
        return Outcome(step, finished, 0 if finished else int(stop))

    def _next(self, batches: Iterator[Batch]) -> Batch | None:
        batch = next(batches, None)
        if batch is not None:
            if batch.fatal:
                raise EngineError(
                    f"The run stops before step {batch.step}. {batch.failure} Mend that, and run the command again."
                )
            self.learner.objective.check(batch)
        return batch

    def _count_lost(self, batch: Batch) -> None:
        """Correct the batch's counts by the targets that any rank has lost."""
        batch.lost_tokens = int(self.world.total([batch.lost_tokens])[0])
        batch.loss_tokens -= batch.lost_tokens
        batch.loss_divisor = max(batch.loss_tokens, 1) / self.world.size
        self.lost_tokens += batch.lost_tokens
        if batch.lost_tokens and self.source.has_preferences:
            preferences = sum(side != Side.REJECTED for side in sides_of(batch))
            batch.pair_divisor = max(self.world.total([preferences])[0], 1) / self.world.size

    def _save(self, step: int) -> None:
        with self.world.sharing_errors():  # reproducible rollouts may have to sample first
            state = self.source.batches.state_dict(step)
        self.checkpoints.save(state)
        self.source.after_save()

    def _save_last(self, step: int, saved_at: int) -> None:
        if step > saved_at:
            self._save(step)
        self.checkpoints.wait()

    def _train(self, batch: Batch, began: float, waited: float) -> None:
        self._count_lost(batch)
        self._empty_steps = self._empty_steps + 1 if batch.lost_tokens and not batch.loss_tokens else 0
        if self._empty_steps == _MOST_EMPTY_STEPS:
            raise self._all_lost()
        if self._empty_steps:  # AdamW would move the weights all the same
            self.display.say(f"step {batch.step}  is not learned from: all its targets were lost")
            return
        self._has_learned = True
        objective = self.learner.objective
        rate = self.settings.learning_rate(batch.step, self.decay_steps)
        update = self.learner.learn(batch, rate)
        figures = objective.figures(update.tallies)
        if "loss" not in figures:
            raise ConfigError(f"The objective logs {list(figures)}. Add a tally or a figure named 'loss'.")
        if not update.was_made:
            raise self._not_finite(batch.step, figures["loss"], update.gradient_norm)
        self._idle_steps = 0 if update.gradient_norm else self._idle_steps + 1
        if self._idle_steps == _MOST_IDLE_STEPS and self.source.why_idle:
            self.display.say(f"step {batch.step}  nothing is being learned: {self.source.why_idle}")
        spans = update.spans
        for _ in range(objective.updates_per_step - 1):
            further = self.learner.learn(batch, rate)
            if not further.was_made:
                break
            figures = objective.figures(further.tallies)
            spans = further.spans
        if self.source.has_preferences:
            figures["preferences"] = int(update.tallies.get("targets", 0))
        figures |= {"lr": rate, "grad_norm": update.gradient_norm}
        # The ranks exchange the spans' figures on the host, while the device makes the update.
        span_figures = {} if spans is None else spans.figures(self.source.source_names(), self.world)
        self._log(batch, figures | span_figures, time.perf_counter() - began, waited)

    def _log(self, batch: Batch, figures: dict[str, Any], seconds: float, waited: float) -> None:
        if self.metrics is None:
            return
        before = self._last_stats
        stats = self._last_stats = self.source.batches.stats()
        tokens = stats["tokens"] - before["tokens"]
        row = {
            "step": batch.step,
            "epoch": batch.epoch,
            **figures,
            **stats.get("last_step", {}),
            **{name: stats[name] for name in ("enqueued", "running", "accepted", "rejected") if name in stats},
            "tokens": tokens,
            "loss_tokens": batch.loss_tokens,
            "lost_tokens": batch.lost_tokens,
            "seconds": seconds,
            "tokens_per_second": tokens / seconds,
            "data_wait": min(waited / seconds, 1.0),
            "fill": tokens / (stats["positions"] - before["positions"]),
            "source_tokens": {
                name: source["tokens"] - before["sources"][name]["tokens"] for name, source in stats["sources"].items()
            },
            "memory": memory_report(self.world.device),
        }
        self.metrics.write(row)
        self.display.show(row, self.source.batches.progress())

    def _validate(self, step: int) -> None:
        if not self.source.has_validation:
            return
        figures = self.source.validate(self._evaluate)
        if not figures:
            self.display.say(f"step {step - 1}  no validation: nothing of its data is left")
        elif self.metrics is not None:
            self.metrics.write({"step": step - 1, **{f"val_{name}": value for name, value in figures.items()}})
            self.display.say(f"step {step - 1}  validation {headline(figures)}")

    def _evaluate(self, feeds: Iterable[Feed]) -> dict[str, Any]:
        """Return the objective's figures over all targets of some feeds, each counted once."""
        sums = Counter[str]()
        by_source: SourceSums = {}
        targets = 0
        for feed in feeds:
            names = list(cursor_of(feed).pipeline.config.sources)
            for batch in self._checked_batches(feed):
                tallies, spans = self.learner.evaluate(batch)
                sums.update(tallies)
                targets += batch.loss_tokens
                if spans is not None:
                    for name, step_sums in spans.by_source(names, self.world).items():
                        by_source[name] = by_source.get(name, 0) + step_sums
        if not targets:
            return {}
        figures: dict[str, Any] = self.learner.objective.figures(sums) | {"loss_tokens": targets}
        return figures | {"source_loss": source_losses(by_source)} if by_source else figures

    def _checked_batches(self, feed: Feed) -> Iterator[Batch]:
        batches = iter(feed)
        while True:
            with self.world.sharing_errors():
                batch = self._next(batches)
            if batch is None:
                return
            self._count_lost(batch)
            yield batch

    def _all_lost(self) -> StepfeedError:
        return StepfeedError(
            f"The last {self._empty_steps} step(s) lost all their targets, so the run stops before them. The warnings "
            "say why. If there are none, teacher.on_missing is skip, and this teacher has no stored or cached states."
        )

    def _not_finite(self, step: int, loss: float, norm: float) -> StepfeedError:
        command = shlex.join([*self.explain_command, "--step", str(step)])
        return StepfeedError(
            f"Step {step} has the loss {loss} and the gradient norm {norm}, so it was not learned from. "
            f"To see its records:\n  {command}\n{self.source.remedy_for_bad_step}"
        )


@contextmanager
def _catching_signals(caught: list[int]) -> Iterator[None]:
    """Note a signal's number in `caught`, so that the step can finish. A second Ctrl-C ends the run at once."""

    def note(number: int, frame: object) -> None:
        if caught[0] == number == signal.SIGINT:
            raise KeyboardInterrupt
        caught[0] = number

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
