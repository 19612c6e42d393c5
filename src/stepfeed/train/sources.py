"""`BatchSource`: where the loop's batches come from, with all that differs between files and rollouts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any

from stepfeed.config.recipe import Recipe
from stepfeed.encode.tokenizer.matching import find_mismatch_between
from stepfeed.errors import ConfigError, brief, warn
from stepfeed.feed.feed import Feed, cursor_of
from stepfeed.feed.validation import ValidationFeeds
from stepfeed.pipeline.counts import save_counts
from stepfeed.pipeline.pipeline import EncodingInfo
from stepfeed.rollouts.rollouts import Rollouts, run_of
from stepfeed.teacher import Teacher
from stepfeed.train.settings import Settings
from stepfeed.train.tokenizers import tokenizer_mismatch_warning
from stepfeed.train.world import World

Evaluate = Callable[[Iterable[Feed]], dict[str, Any]]


class BatchSource(ABC):
    """A feed or rollouts, as the loop sees them. Both iterate, save and count alike, through `batches`."""

    batches: Feed | Rollouts
    encoding: EncodingInfo
    teacher: Teacher | None = None
    temperature = 1.0  # at which the tokens were sampled
    publishes_adapters = False  # whether servers get a LoRA as it is, and not merged
    has_preferences = False
    has_validation = False
    validates_first = False  # whether a new run validates before its first step
    remedy_for_bad_step: str
    why_idle: str | None = None  # the usual cause of steps without a gradient

    def __init__(self, recipe: Recipe, settings: Settings, world: World) -> None:
        self._recipe = recipe
        self._settings = settings
        self._world = world
        self._overrides = {"rank": world.rank, "world_size": world.size, "tensors": "torch"}

    @abstractmethod
    def open_validation(self, stack: ExitStack) -> None: ...

    @abstractmethod
    def validate(self, evaluate: Evaluate) -> dict[str, Any]:
        """Return the figures of the held-out data. `evaluate` gives the model's mean figures over some feeds."""

    @abstractmethod
    def source_names(self) -> list[str]:
        """Return the names that the last batch's `sources` may hold, in the same order on all ranks."""

    def after_update(self, model: Any) -> None:  # noqa: B027
        """React to the model's weights, before the first step and after each. All ranks call this together."""

    def after_save(self) -> None:  # noqa: B027
        """React to a checkpoint."""


class FeedSource(BatchSource):
    """Batches from the files of a recipe's `data` section."""

    remedy_for_bad_step = "To go on without it, add it to data.skip_steps."
    _has_warned = False  # of sources without validation data

    def __init__(self, recipe: Recipe, settings: Settings, world: World) -> None:
        super().__init__(recipe, settings, world)
        self.batches = Feed.from_recipe(recipe, **self._overrides)
        self.teacher = self.batches.teacher
        self._pipeline = cursor_of(self.batches).pipeline
        self.encoding = self._pipeline.encoding_info()
        self.has_preferences = self._pipeline.encoding.preferences
        if not world.rank:
            self._compare_tokenizers()

    def _compare_tokenizers(self) -> None:
        model = self._settings.model
        mismatch = tokenizer_mismatch_warning(model, self._pipeline)
        if self._settings.objective == "distill":
            if model and self.teacher and self.encoding.tokenizer is None:
                mismatch = find_mismatch_between(self.teacher.model.name, model, self._pipeline.cache.folder)
            if mismatch:
                raise ConfigError(f"The student and the teacher must have one vocabulary. {mismatch}")
        elif mismatch:
            warn(mismatch)

    def open_validation(self, stack: ExitStack) -> None:
        if (overrides := self._recipe.validation()) is not None:
            teacher = self.teacher and self.teacher.without_transform()
            feeds = ValidationFeeds(self._recipe, overrides | self._overrides | {"teacher": teacher})
            self._validation = stack.enter_context(closing(feeds))
            self.has_validation = True

    def validate(self, evaluate: Evaluate) -> dict[str, Any]:
        feeds = self._validation
        figures = evaluate(self._each_alone(feeds.names) if feeds.is_mixture else [feeds.whole])
        if not figures and feeds.is_mixture and not any(map(feeds.of_source, feeds.names)):
            return evaluate([feeds.whole])  # raises the error that says why no document is left
        losses = figures.get("source_loss")
        if losses is None:
            return figures
        if not feeds.is_mixture and feeds.whole.step == feeds.max_steps:
            unreached = [name for name in feeds.names if name not in losses]
            losses |= evaluate(self._each_alone(unreached)).get("source_loss", {})
        absent = [name for name in feeds.names if name not in losses]
        if absent and not self._has_warned and not self._world.rank:
            self._has_warned = True
            warn(
                f"Validation has no target of the source(s) {brief(absent, 300)}, so val_source_loss leaves them out. "
                "Raise data.val_fraction, or give them data in train.val_sources."
            )
        return figures

    def _each_alone(self, names: Iterable[str]) -> Iterator[Feed]:
        """Yield the validation feeds of these sources. Each is closed in turn, so only one holds its windows."""
        for name in names:
            with self._world.sharing_errors():
                feed = self._validation.of_source(name)
            if feed is not None:
                with feed:
                    yield feed

    def source_names(self) -> list[str]:
        return list(self._pipeline.config.sources)

    def after_save(self) -> None:
        if not self._world.rank:
            save_counts(self._pipeline.streams)


class RolloutsSource(BatchSource):
    """Batches of the episodes that the model itself generates, by a recipe's `rollouts` section."""

    batches: Rollouts
    validates_first = True
    remedy_for_bad_step = "Lower train.lr."
    why_idle = "in each group, all rewards are equal"

    def __init__(self, recipe: Recipe, settings: Settings, world: World) -> None:
        super().__init__(recipe, settings, world)
        self.batches = Rollouts.from_recipe(recipe, **self._overrides)
        run = run_of(self.batches)
        sampling = run.setup.generation.sampling
        self.encoding = run.encoding._replace(stop_ids=sorted(sampling.stop_ids))
        self.temperature = sampling.temperature or 1.0
        self.publishes_adapters = run.transport.adapter_only
        if run.is_reproducible and run.keep_steps and run.keep_steps <= 2 * settings.save_every:
            raise recipe.error(  # a checkpoint is written while training goes on
                "a reproducible run resumes from the journal's steps after its last checkpoint. Raise "
                "rollouts.keep_steps to more than twice train.save_every."
            )

    def open_validation(self, stack: ExitStack) -> None:
        if self._settings.val_sources is not None:
            self._held_out = self._recipe.sources(self._settings.val_sources)
            self.has_validation = True

    def validate(self, evaluate: Evaluate) -> dict[str, Any]:
        settings = self._settings
        with self._world.sharing_errors():
            evaluation = self.batches.evaluate(self._held_out, settings.val_prompts, samples=settings.val_samples)
        if not evaluation:
            return {}
        figures = evaluation.summary()
        sources = figures.pop("sources")
        for name in [name for name in figures if name == "reward" or name.startswith("pass@")]:
            figures[f"source_{name}"] = {source: own[name] for source, own in sources.items() if name in own}
        return figures

    def source_names(self) -> list[str]:
        return list(self.batches.stats()["sources"])

    def after_update(self, model: Any) -> None:
        with self._world.sharing_errors():  # every rank takes part in the collectives of a publish, also after an error
            self.batches.publish(model)
