"""`stepfeed report` and `stepfeed init`."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

from stepfeed.cli.inputs import BatchSize, Overrides, SeqLen, State, Target, Tokenizer, subject_of
from stepfeed.cli.progress import progress_bar
from stepfeed.cli.terminal import say
from stepfeed.errors import ConfigError, StepfeedWarning, StorageError, printable

_EXAMPLES = 20


def report(
    target: Target,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("report.html"),
    sample: Annotated[
        int, typer.Option(min=0, metavar="RECORDS", help="Read about so many of each source. 0 reads all.")
    ] = 200_000,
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
    from stepfeed.report.check import check
    from stepfeed.report.page import make_page

    subject = subject_of(target, overrides, tokenizer, seq_len, batch_size, state)
    _check_place(output)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Bad records are being skipped", StepfeedWarning)
        with progress_bar("checking") as show:
            findings = check(subject, sample or None, _EXAMPLES, show)
        if not findings.sources and not (subject.run and subject.run.is_dir()):
            raise ConfigError(findings.advice[0].text)
        _write(
            output, page := make_page(subject, findings, "/".join(Path(target.partition("?")[0]).parts[-2:]) or target)
        )
    say(f"Wrote {output}, {len(page) / 1e6:.1f} MB." + " It shows what would stop training." * (not findings.ok))


def init(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A data file, folder, glob or URL.")],
    model: Annotated[str, typer.Option(help="The Hub name or the folder of the model to fine-tune.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("recipe.yaml"),
) -> None:
    """Write a short recipe that fits the data.

    \b
    stepfeed init chats.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from stepfeed.report.starter import starter

    if output.exists() or output.suffix not in (".yaml", ".yml"):
        raise ConfigError(f"{printable(str(output))} exists, or does not end in .yaml. Name another with --output.")
    _check_place(output)
    with progress_bar("reading") as show, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Bad records are being skipped", StepfeedWarning)
        text = starter(data, model, output, show)
    _write(output, text.encode())
    for line in text.splitlines():
        say(line)
    say()
    say(f"Wrote {output}.")


def _check_place(path: Path) -> None:
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise ConfigError(f"--output {printable(str(path))} is not a file in a folder that exists. Name another.")


def _write(path: Path, data: bytes) -> None:
    try:
        path.write_bytes(data)
    except OSError as error:
        raise StorageError(f"Cannot write {printable(str(path))} ({error.strerror}). Name another --output.") from None
