"""The commands that need torch: `train`, `export` and `acceptance`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stepfeed.checks import check_int
from stepfeed.cli.arguments import AsJson, Overrides, RecipePath
from stepfeed.cli.terminal import say
from stepfeed.errors import optional, warn

if TYPE_CHECKING:
    from stepfeed.config.recipe import Recipe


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
    """Train a model, going on from its latest checkpoint. Ctrl-C saves and exits.

    \b
    stepfeed train recipe.yaml --set train.lr=1e-4
    torchrun --nproc-per-node 4 -m stepfeed train recipe.yaml
    """
    checked_recipe = _load_for_training(recipe, overrides)
    _check_regenerated(checked_recipe)
    from stepfeed.train import run

    outcome = run.train(checked_recipe, amend=amend, resume_from=resume_from, stop_at=stop_at)
    if outcome.signal:
        raise typer.Exit(128 + outcome.signal)  # a script or a scheduler must not take the run for finished


def export(
    recipe: RecipePath,
    overrides: Overrides = None,
    checkpoint: Annotated[Path | None, typer.Option(help="A checkpoint's folder, instead of the latest.")] = None,
) -> None:
    """Write a checkpoint as a model that others can load, to `model` in the output folder.

    \b
    stepfeed export recipe.yaml
    """
    checked_recipe = _load_for_training(recipe, overrides)
    from stepfeed.train import run

    run.export_checkpoint(checked_recipe, checkpoint)


def acceptance(
    recipe: RecipePath,
    overrides: Overrides = None,
    prompts: Annotated[int, typer.Option(min=1, help="How many, from the validation data.")] = 50,
    max_new_tokens: Annotated[int, typer.Option(min=2, help="For each prompt.")] = 128,
    depths: Annotated[int | None, typer.Option(min=1, help="Tokens in a draft. Default: as trained.")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure the exported drafter by speculative decoding, and compare the output with the teacher's own.

    \b
    stepfeed acceptance recipe.yaml --prompts 20
    """
    checked_recipe = _load_for_training(recipe, overrides)
    from stepfeed.train.objectives.drafting.acceptance import measure

    result = measure(checked_recipe, prompts, max_new_tokens, depths)
    if as_json:
        print(json.dumps(result))
        return
    say(f"Acceptance length {_describe_acceptance(result)}.")
    for name, figures in result["sources"].items() if len(result["sources"]) > 1 else ():
        say(f"  {name}: {_describe_acceptance(figures)}.")
    say(f"{result['identical_to_greedy']} of {result['prompts']} outputs equal the teacher's own.")


def _describe_acceptance(figures: dict[str, Any]) -> str:
    shares = ", ".join(f"{share:.0%}" for share in figures["accepted_per_depth"])
    return f"{figures['acceptance_length']:.2f}, over {figures['drafts']:,} drafts. Accepted at each position: {shares}"


def _check_regenerated(recipe: "Recipe") -> None:
    """Refuse answers that are still being written, and warn of fewer answers than the recipe asks for."""
    section = recipe.section("regenerate", None)
    if not section.get("output"):
        return
    from stepfeed.regenerate.output import last_entry

    entry = last_entry(Path(recipe.resolve(str(section["output"]))))
    if not entry.is_last:
        raise recipe.error("the teacher's answers are not all there yet. Run `stepfeed regenerate` first.")
    wanted = section.get("limit")
    if entry.limit and (wanted is None or entry.limit < check_int("regenerate.limit", wanted, 1)):
        warn(
            f"Only the first {entry.limit:,} records were regenerated, and the recipe asks for more. "
            "Run `stepfeed regenerate` again for the rest, or lower regenerate.limit."
        )


def _load_for_training(path: Path, overrides: list[str] | None) -> "Recipe":
    """Load and validate a recipe, so that a mistyped key fails before the slow import of torch and transformers."""
    from stepfeed.config.recipe import Recipe
    from stepfeed.train import provenance
    from stepfeed.train.settings import Settings

    recipe = (provenance.read if provenance.is_run(path) else Recipe.load)(path, overrides or ())
    Settings.of(recipe)
    for module in ("torch", "transformers"):
        optional(module, "Training", "train")
    return recipe
