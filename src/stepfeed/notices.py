"""What went wrong in the background and was mended. Each kind is warned of once, in the caller's thread."""

import threading
from collections import Counter

from stepfeed.errors import warn


class Notices:
    def __init__(self) -> None:
        self.counts, self._unsaid, self._lock = Counter[str](), list[str](), threading.Lock()

    def add(self, kind: str, message: str) -> None:
        with self._lock:
            self.counts[kind] += 1
            if self.counts[kind] == 1:
                self._unsaid.append(message)

    def say(self) -> None:
        while self._unsaid:
            warn(f"{self._unsaid.pop(0)} More of these are only counted.")
