"""A value that is computed on first use, by one thread."""

import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Once(Generic[T]):
    def __init__(self, compute: Callable[[], T]) -> None:
        self._compute = compute
        self._value: list[T] = []
        # One lock per process: a fork may copy a lock that a vanished thread holds.
        self._locks: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[object, ...]:
        """Another process computes its own."""
        return Once, (self._compute,)

    def get(self) -> T:
        self._fill(wait=True)
        return self._value[0]

    def start(self) -> None:
        """Compute the value, unless another thread is at it already."""
        self._fill(wait=False)

    def _fill(self, *, wait: bool) -> None:
        if self._value:
            return
        lock = self._locks.setdefault(os.getpid(), threading.Lock())
        if lock.acquire(blocking=wait):
            try:
                if not self._value:
                    self._value.append(self._compute())
            finally:
                lock.release()
