"""A recipe opened for inspection: as a single rank, without its teacher, and with the amendments of its run."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepfeed.config.recipe import Recipe
from stepfeed.errors import ConfigError, StateMismatchError, printable, warn
from stepfeed.feed.cursor import Cursor
from stepfeed.feed.feed import Feed, cursor_of
from stepfeed.feed.state import parse_state
from stepfeed.pipeline.counts import load_counts, save_counts
from stepfeed.pipeline.pipeline import Pipeline
from stepfeed.report.spans import StepReader
from stepfeed.train.manifest import FEED_STATE, current_checkpoint

if TYPE_CHECKING:
    from stepfeed.rollouts import Rollouts

_ONE_RANK: dict[str, Any] = {"tensors": "numpy", "rank": 0, "world_size": 1}


class InspectedRecipe:
    """A recipe and its run, if it has one. `follows_run` is false if flags have made the recipe differ from the run."""

    def __init__(self, recipe: Recipe, state: Path | None = None, follows_run: bool = True) -> None:
        self.recipe = recipe
        self._state = state
        self.is_rollouts = bool(recipe.sections.get("rollouts"))
        self.run_folder: Path | None = None  # the output folder, whether or not there is a run in it
        if follows_run and (recipe.sections.get("train") or self.is_rollouts):
            self.run_folder = Path(recipe.output_dir())
        if state is not None and current_checkpoint(state):
            self.run_folder = state
        self.mismatch: str | None = None  # why the run cannot resume with this recipe; set by `resumed_cursor`
        self.amendment_warning: str | None = None  # set by `resumed_cursor` if the run resumes only with --amend

    def resumed_cursor(self, **overrides: Any) -> Cursor:
        """Open the training data at the run's latest checkpoint, with the amendments of that run."""
        cursor = self.fresh_cursor(**overrides)
        if self._state is not None:
            cursor.load_state_dict(_read_state(self._state), amend=True)  # the run may have been amended since
        elif self.run_folder is not None and (checkpoint := current_checkpoint(self.run_folder)):
            run = printable(str(self.run_folder))
            try:
                saved = _read_state(checkpoint)
                cursor.load_state_dict(saved, amend=True)
            except (ConfigError, StateMismatchError) as error:
                self.mismatch = f"The run in {run} cannot go on with this recipe. {error}"
                warn(f"This shows the recipe as it is, not the run in {run}. {error}")
            if cursor.resumed is not None and cursor.resumed.amendments != parse_state(saved).amendments:
                self.amendment_warning = f"This differs from the run in {run}. Train with --amend."
        return cursor

    def fresh_cursor(self, **overrides: Any) -> Cursor:
        cursor = cursor_of(Feed.from_recipe(self.recipe, **overrides | _ONE_RANK, teacher=None))
        cursor.pipeline.streams.skipped.is_quiet = "on_bad_record" in overrides  # the user did not ask for skipping
        return cursor

    @contextmanager
    def pipeline(self, **overrides: Any) -> Iterator[Pipeline]:
        """Open a pipeline that seeks quickly: it loads the row counts that the cache has, and saves its own."""
        with closing(self.resumed_cursor(**overrides).pipeline) as pipeline:
            load_counts(pipeline.streams)
            yield pipeline
            save_counts(pipeline.streams)

    @contextmanager
    def steps(self, **feed_overrides: Any) -> Iterator[StepReader]:
        """Open the steps of the recipe's files, or of its journal."""
        if not self.is_rollouts:
            with self.pipeline(**feed_overrides) as pipeline:
                yield StepReader(pipeline.rows, pipeline.tokenizer, pipeline.config.skipped_steps)
            return
        from stepfeed.rollouts.rollouts import run_of
        from stepfeed.rollouts.window import EpisodeWindow, entry_of

        with self.rollouts() as rollouts:
            journal, encoding = run_of(rollouts).journal, run_of(rollouts).encoding
            yield StepReader(
                lambda step: EpisodeWindow(journal, entry_of(journal, step)).step_rows(), encoding.tokenizer
            )

    def rollouts(self) -> "Rollouts":
        from stepfeed.rollouts import Rollouts

        return Rollouts.from_recipe(self.recipe, **_ONE_RANK)


def _read_state(path: Path) -> Any:
    try:
        path = current_checkpoint(path) or path
        return json.loads((path / FEED_STATE if path.is_dir() else path).read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"--state {printable(str(path))} holds no feed state ({error}). Check the path.") from None
