"""Maps step numbers to rows of windows. All it needs to know of a window is how many rows it has."""

import bisect
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from stepfeed.errors import ConfigError, DataError, StateMismatchError
from stepfeed.plan.windows import Windows

RowCount: TypeAlias = Callable[[int, int], int]
"""(epoch, window) to the number of rows."""


class Position(NamedTuple):
    """The first unread row."""

    epoch: int = 0
    window: int = 0
    row: int = 0


class Run(NamedTuple):
    """Consecutive rows of one window."""

    window: int
    start: int
    stop: int


class Step(NamedTuple):
    epoch: int
    runs: list[Run]
    """Empty once the last pass is over."""
    after: Position
    dropped_rows: int
    """Rows that `drop_last` passed over on the way here."""


class Timeline:
    """Remembers a position per window seen, so that going back to a step, or on from a saved one, walks little."""

    def __init__(self, windows: Windows, batch_size: int, epochs: float, drop_last: bool) -> None:
        self._windows, self._batch_size, self._epochs, self._drop_last = windows, batch_size, epochs, drop_last
        self._landmarks = [(0, Position())]

    def remember(self, step: int, position: Position) -> None:
        at = bisect.bisect_left(self._landmarks, (step,))
        if at == len(self._landmarks) or self._landmarks[at][0] != step:
            self._landmarks.insert(at, (step, position))

    def take(self, step: int, position: Position, rows_in: RowCount) -> Step:
        """The rows of `step`, which starts at `position`. Looks at no window beyond them."""
        dropped = 0
        start = position
        while start.epoch < self._epochs:
            runs, after, rows = self._within_pass(start, rows_in)
            if rows == self._batch_size or (rows and not self._drop_last):
                if after[:2] != position[:2]:
                    self.remember(step + 1, after)
                return Step(start.epoch, runs, after, dropped)
            if start == Position(start.epoch):
                raise self._no_steps(rows)
            start, dropped = after, dropped + rows
        return Step(start.epoch, [], start, dropped)

    def seek(self, step: float, rows_in: RowCount) -> tuple[int, Position]:
        """The position before `step`; or, if the passes end sooner, their number of steps and the last position."""
        at, position = self._landmarks[bisect.bisect_left(self._landmarks, (step + 1,)) - 1]
        while at < step and position.epoch < self._epochs:
            inside = (rows_in(position.epoch, position.window) - position.row - 1) // self._batch_size
            if (jump := int(min(inside, step - at))) > 0:
                at, position = at + jump, position._replace(row=position.row + jump * self._batch_size)
                continue
            taken = self.take(at, position, rows_in)
            if not taken.runs:
                break
            at, position = at + 1, taken.after
        return at, position

    def _within_pass(self, start: Position, rows_in: RowCount) -> tuple[list[Run], Position, int]:
        epoch, window, row = start
        runs, rows = [], 0
        while rows < self._batch_size and epoch == start.epoch:
            size = rows_in(epoch, window)
            if row and row >= size:
                raise StateMismatchError(
                    f"The saved state stands at row {row} of a window that has {size} rows, so the data has changed. "
                    "Restore the files, or start a new run."
                )
            stop = min(size, row + self._batch_size - rows)
            if stop > row:
                runs.append(Run(window, row, stop))
                rows += stop - row
            row = stop
            if stop == size:
                (epoch, window), row = self._windows.after(epoch, window), 0
        return runs, Position(epoch, window, row), rows

    def _no_steps(self, rows: int) -> Exception:
        if rows:
            return ConfigError(
                f"A pass has only {rows} rows, so drop_last=True leaves no step of batch_size={self._batch_size}. "
                "Lower batch_size or seq_len, or set drop_last=False."
            )
        return DataError(
            "No document is left to train on: each one was too long, or has no target within seq_len. "
            "Raise seq_len, or check the records."
        )
