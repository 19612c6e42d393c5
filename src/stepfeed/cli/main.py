"""The `stepfeed` command. An expected failure prints one message and exits with a non-zero status."""

import io
import sys
import warnings
from typing import Annotated, Any

import typer

import stepfeed
from stepfeed.cli import cache, data, explain, regenerate, train
from stepfeed.errors import StepfeedError, StepfeedWarning

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_COMMANDS: dict[Any, str] = {
    data.init: "Write a recipe that fits the data.",
    data.check: "Count what is in the data, and say what to mend.",
    explain.explain: "Show a step as text, or find a record's steps.",
    data.report: "Write one HTML file about the data and the run.",
    regenerate.regenerate: "Replace the answers of chats with a teacher's own.",
    data.prepare: "Encode all the data into the cache.",
    train.train: "Train a model, or go on training it.",
    train.export: "Write a checkpoint as a model.",
    train.acceptance: "Measure a drafter by speculative decoding.",
}
for command, summary in _COMMANDS.items():
    app.command(short_help=summary)(command)
app.add_typer(cache.app, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        print(stepfeed.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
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
    default = warnings.formatwarning

    def format_warning(message: Warning | str, category: type[Warning], *place: Any) -> str:
        return f"warning: {message}\n" if issubclass(category, StepfeedWarning) else default(message, category, *place)

    warnings.formatwarning = format_warning  # type: ignore[assignment]
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal's encoding may lack a record's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="stepfeed")
    except StepfeedError as error:
        sys.exit(f"error: {error}")
