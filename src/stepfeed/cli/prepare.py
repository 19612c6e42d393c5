"""`stepfeed prepare`."""

import time
from typing import Annotated

import typer

from stepfeed.cli.inputs import BatchSize, Overrides, SeqLen, Target, Tokenizer, recipe_of

_LINE_SECONDS = 10.0


def prepare(
    target: Target,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster, or `auto`.")] = None,
    workers: Annotated[int | None, typer.Option(help="Processes on this machine. Default: one per core.")] = None,
    overrides: Overrides = None,
    tokenizer: Tokenizer = None,
    seq_len: SeqLen = None,
    batch_size: BatchSize = None,
) -> None:
    """Encode all the data into the cache, ahead of training. After a kill, it continues where it stopped."""
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress, TimeElapsedColumn

    from stepfeed.prepare import run

    recipe = recipe_of(target, overrides, tokenizer, seq_len, batch_size)
    recipe.sections["data"] = {"seq_len": 2048, "batch_size": 1} | recipe.section(
        "data", None
    )  # no chunk depends on them
    console, began = Console(stderr=True), time.monotonic()
    columns = *Progress.get_default_columns(), DownloadColumn(), TimeElapsedColumn()
    bar, printed = Progress(*columns, console=console), began
    task = bar.add_task("encoding", total=None)

    def show(done: int, total: int) -> None:
        nonlocal printed
        bar.update(task, completed=done, total=total)
        if console.is_terminal:
            bar.start()
        elif time.monotonic() - printed >= _LINE_SECONDS:
            printed = time.monotonic()
            console.print(f"encoding: {done / total:.0%}")

    try:
        counts = run.prepare(recipe, workers=workers, ray=ray, progress=show)
    finally:
        if bar.live.is_started:
            bar.stop()
    print(
        f"{counts['documents']:,} documents and {counts['tokens']:,} tokens are ready in {counts['chunks']:,} chunks. "
        f"Encoded {counts['encoded']:,} of these in {time.monotonic() - began:.1f} s."
        + (f" Skipped {counts['bad']:,} bad record(s)." if counts["bad"] else "")
    )
