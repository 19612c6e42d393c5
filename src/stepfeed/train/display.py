"""The progress bar; or, where the output is a log, a line every few seconds."""

import time
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

_LINE_SECONDS = 10.0
_SMOOTHING = 0.8  # the weight that the sums of earlier steps keep at each new step


def headline(figures: Mapping[str, Any]) -> str:
    """Return a step's main figures as text: its reward, or its loss and any accuracy. A drafter has several."""
    if "reward" in figures:
        return f"reward {figures['reward']:.3f}"
    if "block_acceptance" in figures:
        return f"loss {figures['loss']:.4f}  block acceptance {figures['block_acceptance']:.2f}"
    names = [name for name in figures if name == "accuracy" or name.startswith("full_acc_")]
    accuracies = [f"{figures[name]:.0%}" for name in names]
    return f"loss {figures['loss']:.4f}" + (f"  accuracy {' '.join(accuracies)}" if accuracies else "")


class Display:
    """A run's output on stderr. It prints nothing unless `shown`, so that only one rank speaks."""

    def __init__(self, shown: bool) -> None:
        self._console = Console(
            stderr=True, quiet=not shown, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn()
        self._bar = Progress(*columns, console=self._console, disable=not (shown and self._console.is_terminal))
        self._task = self._bar.add_task("starting", total=None)
        self._printed_at = -_LINE_SECONDS
        self._pending_line = ""  # the latest line that was held back, which `close` prints
        self._tokens = self._seconds = self._waited = 0.0

    def say(self, text: str) -> None:
        self._console.print(text)

    def show(self, row: Mapping[str, Any], done: float | None) -> None:
        """Show a step's row of metrics. `done` is the finished share of the run, or None if the run has no end."""
        self._tokens = _SMOOTHING * self._tokens + row["tokens"]
        self._seconds = _SMOOTHING * self._seconds + row["seconds"]
        self._waited = _SMOOTHING * self._waited + row["seconds"] * row["data_wait"]
        text = (
            f"step {row['step']}  {headline(row)}  {self._tokens / self._seconds:,.0f} tokens/s  "
            f"data wait {self._waited / self._seconds:.1%}" + ("" if done is None else f"  {done:.0%} done")
        )
        if not self._bar.disable:
            self._bar.start()
            self._bar.update(self._task, description=text, total=None if done is None else 1, completed=done)
        elif time.monotonic() - self._printed_at >= _LINE_SECONDS:
            self._printed_at = time.monotonic()
            self._pending_line = ""
            self.say(text)
        else:
            self._pending_line = text

    def close(self) -> None:
        if self._pending_line:
            self.say(self._pending_line)
            self._pending_line = ""
        if not self._bar.disable:
            self._bar.stop()
