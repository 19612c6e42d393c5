"""Sets a run up from its recipe, resumes it, trains and exports."""

import math
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from stepfeed.config.recipe import Recipe
from stepfeed.documents import LEFT_OUT_PAIRS
from stepfeed.durable import lock_folder
from stepfeed.errors import ConfigError, printable
from stepfeed.train import provenance
from stepfeed.train.checkpoints import Checkpoints
from stepfeed.train.display import Display
from stepfeed.train.export import export
from stepfeed.train.learner import Learner
from stepfeed.train.loop import Loop, Outcome
from stepfeed.train.manifest import current_checkpoint
from stepfeed.train.metrics import Metrics
from stepfeed.train.objectives.base import TrainContext, build_objective
from stepfeed.train.settings import Settings
from stepfeed.train.sharding import Sharding
from stepfeed.train.sources import BatchSource, FeedSource, RolloutsSource
from stepfeed.train.world import World


class _Run(NamedTuple):
    """The parts of a run that training and exporting share."""

    settings: Settings
    world: World
    display: Display
    source: BatchSource
    learner: Learner
    checkpoints: Checkpoints
    checkpoint: Path | None  # to go on from


def train(
    recipe: Recipe, *, amend: bool = False, resume_from: Path | None = None, stop_at: int | None = None
) -> Outcome:
    """Train, going on from the latest checkpoint in the output folder if there is one."""
    with ExitStack() as stack:
        settings, world, display, source, learner, checkpoints, checkpoint = _set_up(recipe, resume_from, stack)
        if checkpoint is not None:
            step = checkpoints.load(checkpoint, source.batches, amend)
            display.say(f"Resuming at step {step} from {printable(str(checkpoint))}.")
        metrics = None
        with world.sharing_errors():
            source.open_validation(stack)
            decay_steps = _decay_steps(settings, source)
            if not world.rank:
                provenance.write(Path(settings.output_dir), recipe)
                metrics = Metrics(Path(settings.output_dir), source.batches.step, settings)
                stack.callback(metrics.close)
        explain = ["stepfeed", "explain", str(recipe.path)]
        for override in recipe.overrides:
            explain += ["--set", override]
        loop = Loop(settings, world, source, learner, checkpoints, metrics, display, decay_steps, explain)
        outcome = loop.run(math.inf if stop_at is None else stop_at)
        display.close()
        _report_left_out(source.batches.stats() | {"lost_tokens": loop.lost_tokens}, display)
        if not outcome.finished:
            again = "The same command" if outcome.signal else "Without --stop-at, the same command"
            display.say(f"Stopped and saved before step {outcome.step}. {again} goes on from there.")
        elif settings.export:
            folder = export(learner, settings, world)
            display.say(f"Finished after {outcome.step} steps. The model is in {printable(str(folder))}.")
        else:
            display.say(f"Finished after {outcome.step} steps.")
        return outcome


def export_checkpoint(recipe: Recipe, checkpoint: Path | None) -> None:
    with ExitStack() as stack:
        run = _set_up(recipe, checkpoint, stack)
        if run.checkpoint is None:
            raise ConfigError(f"{printable(run.settings.output_dir)} has no checkpoint. Run `stepfeed train` first.")
        step = run.checkpoints.load(run.checkpoint, None, amend=True)
        folder = export(run.learner, run.settings, run.world)
        run.display.say(f"The model after {step} steps is in {printable(str(folder))}.")


def _set_up(recipe: Recipe, checkpoint: Path | None, stack: ExitStack) -> _Run:
    settings = Settings.of(recipe)
    world = stack.enter_context(closing(World(settings.device)))
    display = stack.enter_context(closing(Display(shown=not world.rank)))
    sharding = Sharding.for_run(settings, world)
    with world.sharing_errors():
        source = (RolloutsSource if recipe.sections.get("rollouts") else FeedSource)(recipe, settings, world)
        stack.callback(source.batches.close)
        if not world.rank:
            stack.enter_context(lock_folder(Path(settings.output_dir), "train.output_dir"))
        resumes = bool(checkpoint or current_checkpoint(settings.output_dir))
        objective = build_objective(TrainContext(recipe, settings, source, world, sharding, resumes))
    learner = Learner(objective, settings, world, sharding)
    checkpoints = Checkpoints(settings, world, learner)
    chosen_by_rank_0 = world.gather(str(checkpoint or checkpoints.latest() or ""))[0]
    checkpoint = Path(chosen_by_rank_0) if chosen_by_rank_0 else None
    return _Run(settings, world, display, source, learner, checkpoints, checkpoint)


def _decay_steps(settings: Settings, source: BatchSource) -> int:
    if settings.schedule == "constant" or settings.decay_steps:
        return settings.decay_steps or 0
    if source.batches.progress() is None:
        raise ConfigError(f"A {settings.schedule} schedule needs an end. Set max_steps or train.decay_steps.")
    return source.batches.num_steps()


def _report_left_out(stats: dict[str, Any], display: Display) -> None:
    kinds = (
        "bad_records",
        "filtered",
        "undesirable",
        *LEFT_OUT_PAIRS,
        "truncated",
        "dropped",
        "dropped_rows",
        "lost_tokens",
        "rejected",
        "stale",
        "untrained_tokens",
        "lost_replies",
        "cut_by_server",
    )
    if counts := [f"{kind.replace('_', ' ')}: {stats[kind]:,}" for kind in kinds if stats.get(kind)]:
        display.say(f"Left out or cut since this start: {', '.join(counts)}.")
