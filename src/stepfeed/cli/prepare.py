"""`stepfeed prepare`."""

import time
from typing import Annotated

import typer

from stepfeed.cli.inputs import BatchSize, Overrides, SeqLen, Target, Tokenizer, recipe_of, require
from stepfeed.cli.progress import progress_bar


def prepare(
    target: Target,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster, or `auto`.")] = None,
    workers: Annotated[int | None, typer.Option(help="Processes on this machine. Default: one per core.")] = None,
    overrides: Overrides = None,
    tokenizer: Tokenizer = None,
    seq_len: SeqLen = None,
    batch_size: BatchSize = None,
) -> None:
    """Encode all the data into the cache, and fill a teacher's. After a kill, it continues where it stopped.

    \b
    stepfeed prepare recipe.yaml
    stepfeed prepare recipe.yaml --ray auto --set data.cache_dir=s3://bucket/cache
    """
    from stepfeed.prepare import run

    recipe = recipe_of(target, overrides, tokenizer, seq_len, batch_size)
    if (teacher := recipe.teacher()) is not None:
        require(recipe, "seq_len", "batch_size")
    # No chunk depends on these two.
    recipe.sections["data"] = {"seq_len": 2048, "batch_size": 1} | recipe.section("data", None)
    began = time.monotonic()
    with progress_bar("encoding") as show:
        counts = run.prepare(recipe, workers=workers, ray=ray, progress=show)
    print(
        f"{counts['documents']:,} documents and {counts['tokens']:,} tokens are ready in {counts['chunks']:,} chunks. "
        f"Encoded {counts['encoded']:,} of these in {time.monotonic() - began:.1f} s."
        + (f" Skipped {counts['bad']:,} bad record(s)." if counts["bad"] else "")
    )
    if teacher is not None and not teacher.cache:
        print("No hidden states were prepared. To have them, set teacher.cache.")
    elif teacher is not None:
        from stepfeed.prepare.states import fill_cache

        began = time.monotonic()
        with progress_bar("hidden states") as show:
            counts = fill_cache(recipe, teacher, show)
        print(
            f"The hidden states of {counts.total():,} spans are ready. "
            f"Generated {counts['generated']:,} of these in {time.monotonic() - began:.1f} s."
        )
