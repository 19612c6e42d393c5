"""The `stepfeed` command. An expected failure is one message and a non-zero exit."""

import io
import sys
import warnings
from typing import Annotated, Any

import typer

import stepfeed
from stepfeed.cli import cache, check, explain, init, prepare, report, train
from stepfeed.errors import StepfeedError, StepfeedWarning

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_COMMANDS: dict[Any, str] = {
    init.init: "Write a recipe that fits the data.",
    check.check: "Count what is in the data, and say what to mend.",
    explain.explain: "Show a step as text, or find a record's steps.",
    report.report: "Write one HTML file about the data and the run.",
    prepare.prepare: "Encode all the data into the cache.",
    train.train: "Train a model, or go on training it.",
    train.export: "Write a checkpoint as a model.",
    train.acceptance: "Measure a drafter by speculative decoding.",
}
for command, summary in _COMMANDS.items():
    app.command(short_help=summary)(command)
app.add_typer(cache.app, name="cache")


def _version(asked: bool) -> None:
    if asked:
        print(stepfeed.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Packed training batches from raw files, as a pure function of the recipe and the step number.

    \b
    stepfeed init chats.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct
    stepfeed check recipe.yaml
    stepfeed explain recipe.yaml --step 0
    stepfeed train recipe.yaml
    stepfeed report runs/recipe
    """


def main() -> None:
    usual = warnings.formatwarning

    def plainly(message: Warning | str, category: type[Warning], *place: Any) -> str:
        return f"warning: {message}\n" if issubclass(category, StepfeedWarning) else usual(message, category, *place)

    warnings.formatwarning = plainly  # type: ignore[assignment]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a record need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="stepfeed")
    except StepfeedError as error:
        sys.exit(f"error: {error}")
