"""The second half of `prepare`, which caches a teacher's hidden states for every span of a run."""

import copy
import dataclasses
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing
from typing import Any

from stepfeed.config.recipe import Recipe
from stepfeed.errors import EngineError, StorageError, printable
from stepfeed.feed.feed import Feed, cursor_of
from stepfeed.feed.validation import validation_reads
from stepfeed.notices import Notices
from stepfeed.pipeline.pipeline import Pipeline
from stepfeed.teacher.fetcher import HiddenStateFetcher, HiddenStateRequest, requests_for
from stepfeed.teacher.teacher import Teacher


def fill_teacher_cache(recipe: Recipe, teacher: Teacher, progress: Callable[[float], None]) -> Counter[str]:
    """Return the number of spans by the origin of their hidden states. Under torchrun, each rank does a share."""
    counts = Counter[str]()
    failures: list[str] = []
    notices = Notices()
    teacher = copy.copy(teacher)
    teacher.on_missing = "generate"
    for overrides in [*validation_reads(recipe), {}]:
        with closing(_open_pipeline(recipe, overrides)) as pipeline:
            failures_in_a_row = 0
            threads = pipeline.streams.loading.workers
            fetcher = HiddenStateFetcher(
                teacher, pipeline.cache.folder, threads, pipeline.config.terms.seq_len, notices
            )
            requests = _requests(recipe, pipeline, progress)
            with closing(fetcher.background):
                for request, future in _submit_ahead(fetcher, requests, 4 * teacher.concurrency):
                    outcome = fetcher.outcome(future)
                    if isinstance(outcome, str):
                        counts[outcome] += 1
                        failures_in_a_row = 0
                    else:
                        failures_in_a_row += 1
                        span = request.span.locate()
                        failures.append(f"{printable(span.file)}:{span.line}, as {outcome}")
                        if teacher.strict or failures_in_a_row >= teacher.max_failures:
                            raise _incomplete_error(failures)
                    notices.warn_pending()
                    if fetcher.cache is not None and fetcher.cache.limit.was_hit:
                        raise StorageError("The states do not fit in teacher.cache_limit. Raise it, or set cache_fp8.")
    if failures:
        raise _incomplete_error(failures)
    return counts


def _open_pipeline(recipe: Recipe, overrides: dict[str, Any]) -> Pipeline:
    """Return a pipeline whose first pass has every span. Rows that `drop_last` leaves out of it are in later passes."""
    pipeline = cursor_of(Feed.from_recipe(recipe, **overrides | {"teacher": None, "tensors": "numpy"})).pipeline
    if pipeline.config.drop_last and not _is_recut(pipeline):
        return Pipeline(dataclasses.replace(pipeline.config, drop_last=False))
    return pipeline


def _is_recut(pipeline: Pipeline) -> bool:
    """Return whether each pass has other spans, as it does where documents run on across rows."""
    return any(pool.packing == "concat" for pool in pipeline.pools)


def _requests(recipe: Recipe, pipeline: Pipeline, progress: Callable[[float], None]) -> Iterator[HiddenStateRequest]:
    """Yield a request for each of this rank's spans, until the run ends or its spans begin to repeat."""
    config = pipeline.config
    is_recut = _is_recut(pipeline)
    if is_recut and pipeline.is_endless:
        raise recipe.error('an endless run with packing "concat" has endless spans. Set data.max_steps or packing.')
    rank = config.rank_info()
    has_weight = [any(share for _, share in schedule) for schedule in config.terms.weights or [((0, 1.0),)]]
    for step in itertools.count():
        try:
            batch, rows = pipeline.gather(step, rank)
        except IndexError:
            return
        yield from requests_for(batch, rows.spans(rows.rows_of(rank)))
        passes_per_stream = pipeline.passes_per_stream(step + 1, pipeline.positions_before(step + 1))
        passes = min(itertools.compress(passes_per_stream, has_weight))
        progress(min(max((step + 1) / pipeline.max_steps, passes / (config.epochs if is_recut else 1)), 1))
        if passes >= 1 and not is_recut:
            return


def _submit_ahead(
    fetcher: HiddenStateFetcher, requests: Iterator[HiddenStateRequest], count: int
) -> Iterator[tuple[HiddenStateRequest, Future[str]]]:
    """Yield each request with its future, while `count` later requests are under way."""
    started = deque[tuple[HiddenStateRequest, Future[str]]]()
    for request in requests:
        started.append((request, fetcher.submit([request])[0]))
        if len(started) > count:
            yield started.popleft()
    yield from started


def _incomplete_error(failures: list[str]) -> EngineError:
    return EngineError(
        f"{len(failures):,} span(s) got no hidden states. The last is of {failures[-1].rstrip('.')}. What is cached "
        "stays: mend the cause, and run the same command again."
    )
