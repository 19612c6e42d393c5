"""A progress bar; or, where the output is a log, a line every few seconds."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LINE_SECONDS = 10.0


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the share done."""
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    console, printed = Console(stderr=True), time.monotonic()
    bar = Progress(*Progress.get_default_columns(), TimeElapsedColumn(), console=console)
    task = bar.add_task(label, total=1)

    def show(done: float) -> None:
        nonlocal printed
        bar.update(task, completed=done)
        if console.is_terminal:
            bar.start()
        elif time.monotonic() - printed >= _LINE_SECONDS:
            printed = time.monotonic()
            console.print(f"{label}: {done:.0%}")

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
