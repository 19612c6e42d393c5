"""`stepfeed explain`."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stepfeed.cli.inputs import BatchSize, Overrides, SeqLen, Target, Tokenizer, recipe_of, require
from stepfeed.errors import ConfigError, StateMismatchError, brief, printable, warn

if TYPE_CHECKING:
    from stepfeed.documents import Span
    from stepfeed.feed.feed import Feed
    from stepfeed.recipe import Recipe


def explain(
    target: Target,
    step: Annotated[int, typer.Option(help="The step's number, from 0.")],
    state: Annotated[
        Path | None,
        typer.Option(help="A feed's state as JSON, a checkpoint or an output folder. Default: the recipe's own run."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
    overrides: Overrides = None,
    tokenizer: Tokenizer = None,
    seq_len: SeqLen = None,
    batch_size: BatchSize = None,
) -> None:
    """List the files and lines that a step's tokens come from."""
    recipe = recipe_of(target, overrides, tokenizer, seq_len, batch_size)
    try:
        spans: Sequence[Span] = (
            _of_rollouts(recipe, step)
            if recipe.sections.get("rollouts")
            else _of_feed(recipe, step, state, follows=not (tokenizer or seq_len or batch_size))
        )
    except IndexError as error:
        raise ConfigError(str(error)) from None
    if as_json:
        print(json.dumps([dataclasses.asdict(span) for span in spans], indent=1))
        return
    width = max(len("source"), *(len(printable(span.source)) for span in spans))
    print(f"{'row':>5} {'start':>6} {'length':>6} {'offset':>8}  {'source':{width}}  file:line")
    for span in spans:
        place = f"{printable(span.source):{width}}  {printable(span.file)}:{span.line}"
        print(f"{span.row:5} {span.start:6} {span.length:6} {span.token_offset:8}  {place}{_of_episode(span)}")


def _of_episode(span: Any) -> str:
    if not hasattr(span, "reward"):
        return ""
    versions = "-".join(map(str, dict.fromkeys(span.versions)))
    return f"  reward {span.reward:g}  advantage {span.advantage:+.2f}  version {versions}  {brief(span.text, 60)}"


def _of_rollouts(recipe: "Recipe", step: int) -> "Sequence[Span]":
    from stepfeed.rollouts import Rollouts

    with Rollouts.from_recipe(recipe, tensors="numpy", rank=0, world_size=1) as rollouts:
        return rollouts.explain(step)


def _of_feed(recipe: "Recipe", step: int, state: Path | None, follows: bool) -> "Sequence[Span]":
    from stepfeed.feed.feed import Feed

    require(recipe, "seq_len", "batch_size")
    with Feed.from_recipe(recipe, tensors="numpy", teacher=None, rank=0, world_size=1) as feed:
        if state is not None:
            feed.load_state_dict(_state_in(state), amend=True)  # the run may have been amended since it saved
        elif recipe.sections.get("train") and follows:
            _follow_run(feed, recipe)
        return feed.explain(step)


def _follow_run(feed: "Feed", recipe: "Recipe") -> None:
    """Once a run is amended, its recipe alone describes other steps than it had."""
    from stepfeed.train.manifest import in_force

    if checkpoint := in_force(folder := recipe.output_dir()):
        try:
            feed.load_state_dict(_state_in(checkpoint), amend=True)
        except (ConfigError, StateMismatchError) as error:
            warn(f"This explains the recipe as it is, not the run in {printable(folder)}. {error}")


def _state_in(path: Path) -> Any:
    from stepfeed.train.manifest import FEED_STATE, in_force

    try:
        path = in_force(path) or path
        return json.loads((path / FEED_STATE if path.is_dir() else path).read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"--state {printable(str(path))} holds no feed state ({error}). Check the path.") from None
