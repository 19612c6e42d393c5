"""The commands that read all of a recipe's data: `init`, `check`, `report` and `prepare`."""

import dataclasses
import json
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stepfeed.checks import check_choice
from stepfeed.cli.arguments import (
    AsJson,
    BatchSize,
    Output,
    Overrides,
    Sample,
    SeqLen,
    State,
    Target,
    Tokenizer,
    inspect_recipe,
    load_recipe,
    require_batch_shape,
)
from stepfeed.cli.terminal import BOLD, GREEN, RED, YELLOW, progress_bar, say
from stepfeed.errors import ConfigError, StorageError, printable

if TYPE_CHECKING:
    from stepfeed.report.figures import Findings

_REPORT_EXAMPLES = 20
_ADVICE_STYLES = {"stop": RED, "warning": YELLOW, "note": ""}


def init(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A data file, folder, glob or URL.")],
    model: Annotated[str, typer.Option(help="The Hub name or the folder of the model to fine-tune.")],
    chat_template: Annotated[str | None, typer.Option(help="A file, another model, or chatml.")] = None,
    subset: Annotated[str | None, typer.Option(help="The subset of a data set that has several.")] = None,
    drafter: Annotated[bool, typer.Option("--drafter", help="Train a drafter for the model, from prompts.")] = False,
    family: Annotated[str | None, typer.Option(help="Of the drafter: eagle3, the default, or dflash.")] = None,
    server: Annotated[str | None, typer.Option(help="For the drafter: vllm, the default, or sglang.")] = None,
    output: Output = Path("recipe.yaml"),
) -> None:
    """Write a short recipe that fits the data.

    \b
    stepfeed init chats.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct
    stepfeed init prompts.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --drafter
    """
    from stepfeed.report.drafter_starter import drafter_recipe
    from stepfeed.report.starter import starter_recipe

    if (family or server) and not drafter:
        raise ConfigError("--family and --server describe a drafter. Add --drafter.")
    if output.exists() or output.suffix not in (".yaml", ".yml"):
        raise ConfigError(f"{printable(str(output))} exists, or does not end in .yaml. Name another with --output.")
    _check_output_path(output)
    if drafter:
        family = check_choice("--family", family or "eagle3", ("eagle3", "dflash"))
        server = check_choice("--server", server or "vllm", ("vllm", "sglang"))
        text = drafter_recipe(data, subset, model, chat_template, output, family, server)
    else:
        with progress_bar("reading") as progress:
            text = starter_recipe(data, subset, model, chat_template, output, progress)
    _write_output(output, text.encode())
    for line in text.splitlines():
        say(line)
    say()
    say(f"Wrote {output}.")


def check(
    target: Target,
    sample: Sample = 0,
    examples: Annotated[int, typer.Option(min=0, help="How many files and lines to name for each finding.")] = 5,
    as_json: AsJson = False,
    overrides: Overrides = None,
    tokenizer: Tokenizer = None,
    seq_len: SeqLen = None,
    batch_size: BatchSize = None,
) -> None:
    """Count what is in the data, and say what to mend. Fails on what would stop training.

    \b
    stepfeed check recipe.yaml
    stepfeed check data/ --tokenizer openai-community/gpt2 --seq-len 2048 --batch-size 64
    stepfeed check recipe.yaml --sample 10000 --json
    """
    from stepfeed.report.check import check_recipe
    from stepfeed.report.scan import ScanOptions

    inspected = inspect_recipe(target, overrides, tokenizer, seq_len, batch_size)
    with progress_bar("checking") as progress:
        findings = check_recipe(inspected, ScanOptions(sample or None, examples, progress))
    if as_json:
        print(json.dumps({"ok": findings.ok, **dataclasses.asdict(findings)}, indent=1))
    else:
        _print_findings(findings)
    if not findings.ok:
        raise typer.Exit(1)


def report(
    target: Target,
    output: Output = Path("report.html"),
    sample: Sample = 200_000,
    state: State = None,
    overrides: Overrides = None,
    tokenizer: Tokenizer = None,
    seq_len: SeqLen = None,
    batch_size: BatchSize = None,
) -> None:
    """Write one HTML file about the data, its steps, and the run if there is one.

    \b
    stepfeed report recipe.yaml
    stepfeed report runs/recipe -o run.html
    stepfeed report chats.jsonl --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --seq-len 1024 --batch-size 8
    """
    from stepfeed.report.check import check_recipe
    from stepfeed.report.page import make_page
    from stepfeed.report.scan import ScanOptions

    inspected = inspect_recipe(target, overrides, tokenizer, seq_len, batch_size, state)
    _check_output_path(output)
    with progress_bar("checking") as progress:
        findings = check_recipe(inspected, ScanOptions(sample or None, _REPORT_EXAMPLES, progress))
    if not findings.sources and not (inspected.run_folder and inspected.run_folder.is_dir()):
        raise ConfigError(findings.advice[0].text)
    title = "/".join(Path(target.partition("?")[0]).parts[-2:]) or target  # a URL's query may hold a secret
    page = make_page(inspected, findings, title)
    _write_output(output, page)
    say(f"Wrote {output}, {len(page) / 1e3:,.0f} kB." + ("" if findings.ok else " It shows what would stop training."))


def prepare(
    target: Target,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster, or `auto`.")] = None,
    workers: Annotated[int | None, typer.Option(help="Processes on this machine. Default: one per core.")] = None,
    overrides: Overrides = None,
    tokenizer: Tokenizer = None,
    seq_len: SeqLen = None,
    batch_size: BatchSize = None,
) -> None:
    """Cache all the encoded data, and a teacher's hidden states. After a kill, it continues where it stopped.

    \b
    stepfeed prepare recipe.yaml
    stepfeed prepare recipe.yaml --ray auto --set data.cache_dir=s3://bucket/cache
    """
    from stepfeed.prepare import run

    recipe = load_recipe(target, overrides, tokenizer, seq_len, batch_size)
    if (teacher := recipe.teacher()) is not None:
        require_batch_shape(recipe)
    # A feed needs a seq_len and a batch_size, but no chunk depends on their values.
    recipe.sections["data"] = {"seq_len": 2048, "batch_size": 1} | recipe.section("data", None)
    start_time = time.monotonic()
    with progress_bar("encoding") as progress:
        counts = run.prepare(recipe, workers=workers, ray=ray, progress=progress)
    print(
        f"{counts['documents']:,} documents and {counts['tokens']:,} tokens are ready in {counts['chunks']:,} chunks. "
        f"Encoded {counts['encoded']:,} of these in {time.monotonic() - start_time:.1f} s."
        + (f" Skipped {counts['bad']:,} bad record(s)." if counts["bad"] else "")
    )
    if teacher is not None and not teacher.cache:
        print("No hidden states were prepared. To have them, set teacher.cache.")
    elif teacher is not None:
        from stepfeed.prepare.states import fill_teacher_cache

        start_time = time.monotonic()
        with progress_bar("hidden states") as progress:
            counts = fill_teacher_cache(recipe, teacher, progress)
        print(
            f"The hidden states of {counts.total():,} spans are ready. "
            f"Generated {counts['generated']:,} of these in {time.monotonic() - start_time:.1f} s."
        )


def _print_findings(findings: "Findings") -> None:
    from stepfeed.report.figures import TALLY_LABELS
    from stepfeed.report.wording import describe_run, describe_source

    for source in findings.sources:
        say(source.label, BOLD)
        for name, value in describe_source(source).items():
            say(value, prefix=f"  {name:20}")
        for kind, tally in source.tallies().items():
            if kind != "overlap" or source.split == "val":
                say(f"{tally.count:,}", YELLOW if tally.count else "", f"  {TALLY_LABELS[kind]:20}")
            for example in tally.examples:
                say(f"{example.place}  {example.note}", prefix=" " * 4)
        say()
    if run_figures := describe_run(findings):
        say("The run", BOLD)
        for name, value in run_figures.items():
            say(value, prefix=f"  {name:20}")
        say()
    for advice in findings.advice:
        say(advice.text, _ADVICE_STYLES[advice.level], f"{advice.level + ':':9}", wrap_prefix=" " * 9)
    if findings.ok:
        say("Nothing was found that would stop training.", GREEN)
    else:
        say("Training would stop.", RED)


def _check_output_path(path: Path) -> None:
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise ConfigError(f"--output {printable(str(path))} is not a file in a folder that exists. Name another.")


def _write_output(path: Path, data: bytes) -> None:
    try:
        path.write_bytes(data)
    except OSError as error:
        raise StorageError(f"Cannot write {printable(str(path))} ({error.strerror}). Name another --output.") from None
