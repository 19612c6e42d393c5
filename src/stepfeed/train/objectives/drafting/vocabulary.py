"""The draft vocabulary: the teacher's ids that the drafter can propose, in ascending order."""

import itertools
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from stepfeed.batch.batch import Batch
from stepfeed.batch.rows import RankInfo
from stepfeed.documents import Array
from stepfeed.errors import ConfigError, StepfeedWarning, brief, printable
from stepfeed.feed.feed import Feed, cursor_of
from stepfeed.pipeline.pipeline import Pipeline
from stepfeed.train.objectives.base import TrainContext
from stepfeed.train.objectives.options import Dflash, Eagle3

_ENOUGH_TARGETS = 20_000_000


def draft_vocabulary(options: Eagle3 | Dflash, context: TrainContext, earlier: Array | None) -> Array:
    """Return the teacher's ids that the drafter can predict. `earlier` are those of a drafter that it starts from."""
    assert context.teacher is not None
    vocabulary = context.teacher.model.vocabulary
    size = min(options.draft_vocab_size or vocabulary, vocabulary)
    if earlier is not None:
        return earlier
    if options.vocabulary is not None:
        return _read_d2t(context.recipe.resolve(options.vocabulary), vocabulary)
    if context.resumes or size == vocabulary:  # a checkpoint brings its own ids
        return np.arange(size)
    one_pass = {"epochs": None, "max_steps": None, "max_tokens": None, "rank": 0, "world_size": 1}
    with Feed.from_recipe(context.recipe, teacher=None, tensors="numpy", **one_pass) as feed:
        return _commonest_targets(_batches_without_pixels(cursor_of(feed).pipeline), size, vocabulary)


def _batches_without_pixels(pipeline: Pipeline) -> Iterator[Batch]:
    with suppress(IndexError):
        for step in itertools.count():
            yield pipeline.gather(step, RankInfo())[0]


def _commonest_targets(batches: Iterable[Batch], size: int, vocabulary: int) -> Array:
    """Return the `size` commonest target ids at the start of the first pass. Lower ids win ties, also if never seen."""
    counts = np.zeros(vocabulary, np.int64)
    counted = 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", StepfeedWarning)  # training will give the same warnings
        for batch in batches:
            if batch.epoch or counted >= _ENOUGH_TARGETS:
                break
            targets = batch["input_ids"][batch.loss_mask]
            counts += np.bincount(targets[targets < vocabulary], minlength=vocabulary)
            counted += batch.loss_tokens
    return np.sort(np.argsort(-counts, kind="stable")[:size])


def _read_d2t(path: str, vocabulary: int) -> Array:
    """Return the ids in a `d2t` file of the speculators library, which holds each id minus its index."""
    try:
        offsets = np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise ConfigError(f"{printable(path)} is no .npy file ({brief(error, 200)}). Name a d2t-<size>.npy.") from None
    if isinstance(offsets, np.ndarray) and offsets.ndim == 1 and offsets.size and offsets.dtype.kind in "iu":
        kept: Array = offsets.astype(np.int64) + np.arange(len(offsets))
        if kept[0] >= 0 and kept[-1] < vocabulary and (np.diff(kept) > 0).all():
            return kept
    raise ConfigError(
        f"{printable(path)} does not hold offsets into a vocabulary of {vocabulary}. Name the d2t file, not the t2d."
    )
