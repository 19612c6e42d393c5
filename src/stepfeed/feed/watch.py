"""Looks, before a step is gathered, whether something has written over its chunks since they were verified."""

import time
from collections.abc import Sequence

from stepfeed.errors import warn
from stepfeed.feed.explain import spans_in
from stepfeed.feed.loader import Loaded
from stepfeed.plan.steps import Step

_SHARE = 0.01  # of the time, at most. Only a consumer that does next to nothing outruns that.


class Watch:
    def __init__(self) -> None:
        self._due = 0.0

    def finds_damage(self, step: Step, windows: Sequence[Loaded], rank: int, world_size: int) -> bool:
        if time.perf_counter() < self._due:
            return False
        began, count = time.thread_time(), -(-step.phase.batch_size // world_size)
        spans = spans_in(step, windows, range(rank * count, (rank + 1) * count))
        checks = {loaded.window.chunks[loaded.window.places[span, 0]].is_intact for _, loaded, span in spans}
        if not all(check() for check in checks if check is not None):
            warn("A cached chunk was written over while it was in use, so the windows are loaded again.")
            return True
        self._due = time.perf_counter() + (time.thread_time() - began) / _SHARE
        return False
