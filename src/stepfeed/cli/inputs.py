"""The arguments that commands share: a recipe, or a data path with the few options that it needs."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import typer

from stepfeed.errors import ConfigError

if TYPE_CHECKING:
    from stepfeed.recipe import Recipe

RecipePath: TypeAlias = Annotated[Path, typer.Argument(metavar="RECIPE", help="A YAML recipe.")]
Target: TypeAlias = Annotated[
    str, typer.Argument(metavar="RECIPE_OR_DATA", help="A YAML recipe; or a data file, folder, glob or URL.")
]
Overrides: TypeAlias = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in data.seq_len=512.")
]
Tokenizer: TypeAlias = Annotated[str | None, typer.Option(help="A Hub name, a folder or a file.")]
SeqLen: TypeAlias = Annotated[int | None, typer.Option(help="Positions per row.")]
BatchSize: TypeAlias = Annotated[int | None, typer.Option(help="Rows per step, over all ranks.")]


def recipe_of(
    target: str, overrides: list[str] | None, tokenizer: str | None, seq_len: int | None, batch_size: int | None
) -> "Recipe":
    from stepfeed.recipe import Recipe

    if tokenizer is not None and os.path.exists(tokenizer):
        tokenizer = os.path.abspath(tokenizer)  # on a command line, paths start at the working folder
    options: dict[str, Any] = {"tokenizer": tokenizer, "seq_len": seq_len, "batch_size": batch_size}
    data = {name: value for name, value in options.items() if value is not None}
    if target.lower().endswith((".yaml", ".yml")):
        recipe = Recipe.load(target, overrides or ())
        recipe.sections["data"] = {**recipe.section("data", None), **data}
        return recipe
    return Recipe.of(Path("command line").absolute(), {"data": {"sources": target, **data}}, overrides or ())


def require(recipe: "Recipe", *names: str) -> None:
    for name in names:
        if name not in recipe.section("data", None):
            raise ConfigError(f"{name} is missing. Pass --{name.replace('_', '-')}, or set data.{name} in a recipe.")
