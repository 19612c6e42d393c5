"""Groups a pass's chunks into windows, from their number and total size alone."""

import numpy as np

from stepfeed.documents import Array
from stepfeed.plan.shuffle import key_of, spread

DEFAULT_WINDOW_BYTES = 128 << 20
_FIRST_WINDOW_BYTES = 4 << 20
_FIRST_WINDOW_CHUNKS = (16, 256)
_MOST_CHUNKS = 2048  # each is a memory map, and a process has some 65,000


class Windows:
    """The first pass starts with a small window, so that the first batch comes at once, and doubles it up to
    `window_bytes`. The remaining chunks are shared evenly, so that no pass ends in a small, poorly mixed window.
    """

    def __init__(self, chunks: int, total_bytes: int, window_bytes: int, seed: int | None) -> None:
        """`seed=None` keeps the chunks in order."""
        self._chunks, self._seed = chunks, seed
        self._full = min(max(window_bytes * chunks // total_bytes, 1), _MOST_CHUNKS)
        fewest, most = _FIRST_WINDOW_CHUNKS
        size = min(max(_FIRST_WINDOW_BYTES * chunks // total_bytes, fewest), most)
        self._ramp = [0]
        while size < self._full and self._ramp[-1] + 2 * size <= chunks:
            self._ramp.append(self._ramp[-1] + size)
            size *= 2

    def count(self, epoch: int) -> int:
        ramp = self._ramp_of(epoch)
        return len(ramp) - 1 + -((ramp[-1] - self._chunks) // self._full)

    def start(self, epoch: int, window: int) -> int:
        """How many chunks of the pass come before this window."""
        ramp = self._ramp_of(epoch)
        ramped = len(ramp) - 1
        if window <= ramped:
            return ramp[window]
        return ramp[-1] + (self._chunks - ramp[-1]) * (window - ramped) // (self.count(epoch) - ramped)

    def after(self, epoch: int, window: int) -> tuple[int, int]:
        return (epoch, window + 1) if window + 1 < self.count(epoch) else (epoch + 1, 0)

    def chunks(self, epoch: int, window: int) -> Array:
        positions = np.arange(self.start(epoch, window), self.start(epoch, window + 1))
        if self._seed is None:
            return positions
        return spread(key_of(self._seed, "chunks", epoch), self._chunks, positions)

    def key(self, epoch: int, window: int) -> int | None:
        """What shuffles the window's documents and rows."""
        return None if self._seed is None else key_of(self._seed, "window", epoch, window)

    def _ramp_of(self, epoch: int) -> list[int]:
        return self._ramp if epoch == 0 else [0]
