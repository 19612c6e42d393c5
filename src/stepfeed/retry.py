"""The one retry policy: exponential back-off with jitter, for errors that can pass."""

import os
import random
import time
from collections.abc import Callable
from typing import TypeVar

from stepfeed.errors import ConfigError, brief, warn

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE, _QUIET_SECONDS = 0.05, 10.0, 10.0
_jitter = random.SystemRandom()  # the global generator belongs to the training run


def retry(call: Callable[[], T], can_pass: Callable[[Exception], bool], what: str) -> T:
    """Raises the last error once `$STEPFEED_RETRY_SECONDS` are over."""
    began, failures, warned = time.monotonic(), 0, False
    while True:
        try:
            return call()
        except Exception as error:
            waited, patience = time.monotonic() - began, _patience()
            if not can_pass(error) or waited >= patience:
                raise
            if waited > _QUIET_SECONDS and not warned:
                warned = True
                warn(f"{what} keeps failing ({brief(error, 200)}). Trying again for up to {patience:g} s in all.")
        time.sleep(min(pause(failures), patience - waited))
        failures += 1


def pause(earlier: int, first: float = _FIRST_PAUSE, longest: float = _LONGEST_PAUSE) -> float:
    """The seconds to wait after a failure that follows `earlier` others."""
    return min(first * 2.0 ** min(earlier, 30), longest) * _jitter.uniform(0.5, 1)


def _patience() -> float:
    given = os.environ.get("STEPFEED_RETRY_SECONDS", "300")
    try:
        return float(given)
    except ValueError:
        raise ConfigError(f"STEPFEED_RETRY_SECONDS must be a number, not {brief(given)}.") from None
