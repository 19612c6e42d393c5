"""Warnings about faults that background threads met and recovered from."""

import threading
from collections import Counter

from stepfeed.errors import warn


class Notices:
    """A count of faults by kind. `warn_pending` warns of the first fault of each kind, in the thread that calls it."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        self._pending: list[str] = []
        self._lock = threading.Lock()

    def add(self, kind: str, message: str) -> None:
        with self._lock:
            self.counts[kind] += 1
            if self.counts[kind] == 1:
                self._pending.append(message)

    def mark_told(self, kind: str) -> None:
        """Count a fault of which the caller has warned, so that nobody warns of its kind again."""
        with self._lock:
            self.counts[kind] += 1

    def warn_pending(self) -> None:
        while self._pending:
            warn(f"{self._pending.pop(0)} More of these are only counted.")
