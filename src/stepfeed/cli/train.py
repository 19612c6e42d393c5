"""`stepfeed train` and `stepfeed export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stepfeed.cli.inputs import Overrides, RecipePath
from stepfeed.errors import optional

if TYPE_CHECKING:
    from stepfeed.recipe import Recipe


def train(
    recipe: RecipePath,
    overrides: Overrides = None,
    amend: Annotated[
        bool,
        typer.Option("--amend", help="Accept new weights, sources, batch_size, seq_len or learning rates on resume."),
    ] = False,
    resume_from: Annotated[Path | None, typer.Option(help="A checkpoint's folder, instead of the latest.")] = None,
    stop_at: Annotated[int | None, typer.Option(metavar="STEP", min=0, help="Save and stop before this step.")] = None,
) -> None:
    """Train a model, going on from its latest checkpoint. Ctrl-C saves and exits. Launch many ranks with torchrun."""
    loaded = _checked(recipe, overrides)
    from stepfeed.train import run

    if number := run.train(loaded, amend=amend, resume_from=resume_from, stop_at=stop_at).signal:
        raise typer.Exit(128 + number)  # a script or a scheduler must not take the run for finished


def export(
    recipe: RecipePath,
    overrides: Overrides = None,
    checkpoint: Annotated[Path | None, typer.Option(help="A checkpoint's folder, instead of the latest.")] = None,
) -> None:
    """Write a checkpoint in transformers' format, to `model` in the output folder."""
    loaded = _checked(recipe, overrides)
    from stepfeed.train import run

    run.export_checkpoint(loaded, checkpoint)


def _checked(path: Path, overrides: list[str] | None) -> "Recipe":
    """A mistyped key fails before the seconds that torch and transformers take to import."""
    from stepfeed.recipe import Recipe
    from stepfeed.train.settings import Settings

    recipe = Recipe.load(path, overrides or ())
    Settings.of(recipe)
    for module in ("torch", "transformers"):
        optional(module, "Training", "train")
    return recipe
