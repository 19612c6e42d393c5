"""`Feed`: every step's batch, as a pure function of the arguments and the step number."""

import inspect
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from stepfeed.batch.arrays import import_torch
from stepfeed.batch.batch import Batch
from stepfeed.batch.notebook import table
from stepfeed.checks import check_choice, check_count, check_flag, check_fraction, check_int
from stepfeed.config import schedules
from stepfeed.config.feed import FeedConfig
from stepfeed.config.ranks import data_parallel_rank, find_rank
from stepfeed.config.recipe import Recipe
from stepfeed.documents import Span
from stepfeed.encode.decontamination.evaluation import evaluation_sources
from stepfeed.encode.images.encoder import MOST_PIXELS
from stepfeed.encode.options import EncodingOptions
from stepfeed.errors import brief
from stepfeed.feed.cursor import Cursor
from stepfeed.feed.iteration import Iteration
from stepfeed.feed.stats import ContaminatedRecord
from stepfeed.pipeline.bad_records import SkippedRecord
from stepfeed.pipeline.pipeline import Pipeline
from stepfeed.plan.windows import DEFAULT_WINDOW_BYTES
from stepfeed.sources.source import Sources, named_sources

if TYPE_CHECKING:
    from stepfeed.feed.dataset import FeedDataset
    from stepfeed.teacher import Teacher


class Feed:
    """Packed batches from raw files. docs/feed.md describes each argument.

    Threads, timing, the cache, the number of ranks and restarts never change a batch. `batch_size` counts rows over
    all ranks. Use a feed from one thread at a time.
    """

    def __init__(
        self,
        sources: Sources,
        *,
        tokenizer: Any = None,
        eos_token: str | None = None,
        pad_id: int | None = None,
        seq_len: int,
        batch_size: int | Mapping[int, int],
        seed: int = 0,
        shuffle: bool = True,
        shuffle_window: int = DEFAULT_WINDOW_BYTES,
        epochs: float | None = None,
        max_steps: int | None = None,
        max_tokens: int | str | None = None,
        skip_steps: Iterable[int | range | str] = (),
        packing: str = "auto",
        too_long: str = "truncate",
        drop_last: bool = False,
        pad_to_multiple_of: int | None = None,
        val_fraction: float = 0.0,
        split: str = "train",
        decontaminate: Sources | None = None,
        on_bad_record: str = "raise",
        error_budget: float = 0.05,
        drop_unknown: bool = False,
        escape_special_tokens: bool = False,
        chat_template: str | os.PathLike[str] | None = None,
        template_args: Mapping[str, Any] | None = None,
        role_markers: bool | Mapping[str, str] = False,
        train_on: str = "assistant",
        split_turns: bool = True,
        preferences: bool = False,
        word_positions: bool = False,
        keep_fields: Sequence[str] = (),
        processor: Any = None,
        image_root: str | os.PathLike[str] | None = None,
        allow_images_from: Sequence[str | os.PathLike[str]] = (),
        max_image_pixels: int = MOST_PIXELS,
        teacher: "Teacher | None" = None,
        rank: int | None = None,
        world_size: int | None = None,
        data_parallel: Any = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
        prepared_only: bool = False,
        workers: int | None = None,
        prefetch: int = 1,
        tensors: str = "torch",
    ) -> None:
        rank, world_size = data_parallel_rank(rank, world_size, data_parallel)
        find_rank(rank, world_size)
        named = named_sources(sources)
        terms = schedules.first_terms(named, batch_size, seq_len)
        most_epochs, most_steps = schedules.run_length(epochs, max_steps, terms.weights is not None, max_tokens)
        if pad_to_multiple_of is not None:
            pad_to_multiple_of = check_int("pad_to_multiple_of", pad_to_multiple_of, 1)
        encoding = EncodingOptions(
            drop_unknown=drop_unknown,
            word_positions=word_positions,
            keep_fields=keep_fields,
            escape_special_tokens=escape_special_tokens,
            chat_template=chat_template,
            template_args=template_args,
            role_markers=role_markers,
            train_on=train_on,
            split_turns=split_turns,
            preferences=preferences,
            val_fraction=val_fraction,
            split=split,
            decontaminate=evaluation_sources(decontaminate, held_out=[*named.values()] if split == "val" else []),
            image_root=image_root,
            allow_images_from=allow_images_from,
            max_image_pixels=max_image_pixels,
        )
        config = FeedConfig(
            sources=named,
            encoding=encoding,
            tokenizer=tokenizer,
            eos_token=eos_token,
            processor=processor,
            skips_bad_records=check_choice("on_bad_record", on_bad_record, ("raise", "skip")) == "skip",
            error_budget=check_fraction("error_budget", error_budget),
            terms=terms,
            seed=check_int("seed", seed),
            shuffle=check_flag("shuffle", shuffle),
            shuffle_window=check_int("shuffle_window", shuffle_window, 1),
            packing=packing,
            too_long=too_long,
            drop_last=check_flag("drop_last", drop_last),
            epochs=most_epochs,
            max_steps=most_steps,
            max_tokens=math.inf if max_tokens is None else check_count("max_tokens", max_tokens, 1),
            skipped_steps=schedules.SkippedSteps(skip_steps),
            pad_id=None if pad_id is None else check_int("pad_id", pad_id, 0),
            pad_to_multiple_of=pad_to_multiple_of,
            teacher=teacher,
            tensors=check_choice("tensors", tensors, ("torch", "numpy")),
            rank=rank,
            world_size=world_size,
            cache_dir=cache_dir,
            cache_limit=cache_limit,
            prepared_only=check_flag("prepared_only", prepared_only),
            workers=None if workers is None else check_int("workers", workers, 0),
            prefetch=check_int("prefetch", prefetch, 0),
        )
        self._pipeline = Pipeline(config)
        self._cursor = Cursor(self._pipeline)

    @classmethod
    def from_recipe(cls, path: str | os.PathLike[str] | Recipe, **overrides: Any) -> Self:
        """Make the feed that a recipe's `data` and `teacher` sections describe."""
        recipe = path if isinstance(path, Recipe) else Recipe.load(path)
        return cls(**recipe.data(inspect.signature(cls), overrides))

    @property
    def step(self) -> int:
        """The number of the next step: it follows the last batch handed out, or comes from a loaded state."""
        return self._cursor.step

    @property
    def seq_len(self) -> int:
        """The positions in a row of the next step."""
        return self._cursor.phase.seq_len

    @property
    def batch_size(self) -> int:
        """The rows of the next step, over all ranks."""
        return self._cursor.phase.batch_size

    @property
    def tokens_per_step(self) -> int:
        """The positions in the next step over all ranks, padding included."""
        return self.batch_size * self.seq_len

    @property
    def rank(self) -> int:
        return self._pipeline.config.rank_info().rank

    @property
    def world_size(self) -> int:
        return self._pipeline.config.rank_info().world_size

    @property
    def teacher(self) -> "Teacher | None":
        stage = self._pipeline.teacher_stage
        return None if stage is None else stage.teacher

    def __iter__(self) -> Iteration:
        """Start at step 0. The first iteration after `load_state_dict` starts at the saved step."""
        return Iteration(self._cursor)

    def seek(self, step: int) -> None:
        """Make the next iteration start at `step`."""
        positions = self._pipeline.positions_before(step)
        self._cursor.move_to(int(step), positions)

    def __getitem__(self, step: int) -> Batch:
        """Return this rank's batch of any step. The position does not move."""
        return self._pipeline.batch(step, self._pipeline.config.rank_info())

    def explain(self, step: int) -> list[Span]:
        """Return the spans of the whole step, over all ranks, each with its file and line."""
        return self._pipeline.rows(step).explain()

    def num_steps(self) -> int:
        """Count the steps exactly, including those in `skip_steps`.

        This encodes whatever is not cached yet, unless only a number of steps or of tokens ends the run.
        """
        return self._pipeline.num_steps()

    def num_updates(self) -> int:
        """Count the batches that an iteration from step 0 gives: `num_steps()`, less the steps in `skip_steps`."""
        steps = self.num_steps()
        return steps - self._pipeline.config.skipped_steps.count_before(steps)

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """Return the position after the last batch handed out, or just before `step`: JSON, equal on all ranks."""
        return self._cursor.state_dict(step)

    def load_state_dict(self, state: Mapping[str, Any], *, amend: bool = False) -> None:
        """Make the next iteration start at the saved step, on any number of ranks.

        `amend=True` accepts new weights, weighted sources, `batch_size`, `seq_len` or a teacher from that step on.
        """
        self._cursor.load_state_dict(state, amend)

    def bad_records(self) -> list[SkippedRecord]:
        """Return the records skipped so far under `on_bad_record="skip"`, each once, sorted by file and line."""
        return self._pipeline.streams.skipped.records()

    def contaminated_records(self) -> list[ContaminatedRecord]:
        """Return the records that `decontaminate` has dropped from iteration so far, sorted by file and line."""
        return self._cursor.stats.contaminated_records()

    def stats(self) -> dict[str, Any]:
        """Return counts of what this feed's iteration has covered so far, over all ranks."""
        pipeline = self._pipeline
        streams = zip(pipeline.stream_pools, self._cursor.passes_per_stream(), strict=True)
        passes = {name: passes for pool, passes in streams if pool is not None for name in pool.names}
        report = self._cursor.stats.report(passes, pipeline.streams.skipped.counts())
        report["encoded_chunks"] = pipeline.streams.encoded_chunks
        if pipeline.teacher_stage is not None:
            report["teacher"] = pipeline.teacher_stage.stats()
        return report

    def progress(self) -> float | None:
        """Estimate the share of the run that is over, without encoding ahead. An endless feed gives None."""
        pipeline = self._pipeline
        if pipeline.is_endless:
            return None
        passes = self._cursor.passes_per_stream()
        share_of_data = min(passes[stream] / most for stream, most in pipeline.timeline.last_passes().items())
        return min(max(self.step / pipeline.max_steps, share_of_data), 1.0)

    def as_dataset(self) -> "FeedDataset":
        """Return the feed as a PyTorch `IterableDataset` of ready batches, for `DataLoader(..., batch_size=None)`."""
        import_torch()
        from stepfeed.feed.dataset import FeedDataset

        return FeedDataset(self._cursor)

    def close(self) -> None:
        """Stop the threads and release the windows. Using the feed again starts new threads."""
        self._cursor.stats.settle()
        self._pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        names = brief(list(self._pipeline.config.sources))
        return f"Feed({names}, seq_len={self.seq_len}, batch_size={self.batch_size}, step={self.step})"

    def _repr_html_(self) -> str:
        """Show in a notebook what the feed can say of itself without reading any data."""
        config = self._pipeline.config
        passes = max(self._pipeline.timeline.last_passes().values())
        limits = {"pass(es)": passes, "steps": self._pipeline.max_steps}
        tokenizer = getattr(config.tokenizer, "name_or_path", config.tokenizer)
        facts: dict[str, object] = {
            "a step": f"{self.batch_size:,} rows of {self.seq_len:,}, over {self.world_size} rank(s)",
            "length": " or ".join(f"{most:,} {unit}" for unit, most in limits.items() if most < math.inf) or "endless",
            "next step": self.step,
            "tokenizer": tokenizer or (self._pipeline.tokenizer and "the processor's"),
            "teacher": self.teacher,
        }
        stats = self._cursor.stats
        if stats.steps:
            waited = f"{stats.seconds_waited:.1f} s waited"
            facts["so far"] = f"{stats.steps:,} steps, {stats.loss_tokens:,} targets, {waited}"
        weights = self._cursor.phase.weights or ()
        for number, stream in self._pipeline.streams.numbered():
            pool = stream.pool
            share = f", {weights[number] / sum(weights):.1%} of the rows" if number < len(weights) else ""
            for name, files in zip(pool.names, pool.files, strict=True):
                size = sum(file.size for file in files) / 1e6
                facts[f"source {name}"] = f"{len(files):,} file(s), {size:,.1f} MB, packing {pool.packing}{share}"
        return table("Feed", {name: value for name, value in facts.items() if value is not None})


def cursor_of(feed: Feed) -> Cursor:
    """Return a feed's cursor, and so its pipeline, for stepfeed's own packages. Neither is public."""
    return feed._cursor  # noqa: SLF001
