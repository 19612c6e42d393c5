"""The `stepfeed` command. An expected failure is one message and a non-zero exit."""

import sys
import warnings
from typing import Annotated, Any

import typer

import stepfeed
from stepfeed.cli import cache, explain, prepare, train
from stepfeed.errors import StepfeedError, StepfeedWarning

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (train.train, train.export, train.acceptance, prepare.prepare, explain.explain):
    app.command()(command)
app.add_typer(cache.app, name="cache")


def _version(asked: bool) -> None:
    if asked:
        print(stepfeed.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Packed training batches from raw files, as a pure function of the recipe and the step number."""


def main() -> None:
    usual = warnings.formatwarning

    def plainly(message: Warning | str, category: type[Warning], *place: Any) -> str:
        return f"warning: {message}\n" if issubclass(category, StepfeedWarning) else usual(message, category, *place)

    warnings.formatwarning = plainly  # type: ignore[assignment]
    try:
        app(prog_name="stepfeed")
    except StepfeedError as error:
        sys.exit(f"error: {error}")
