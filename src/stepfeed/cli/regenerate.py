"""The command `regenerate`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from stepfeed.cli.arguments import AsJson, Overrides
from stepfeed.cli.terminal import progress_bar, say
from stepfeed.errors import ConfigError

_COUNTS = ("records", "answers", "tokens", "cut", "diverged", "failed", "bad_records")


def regenerate(
    target: Annotated[str, typer.Argument(help="A recipe, or a file, folder or glob of chats or prompts.")],
    model: Annotated[str | None, typer.Option(help="The teacher's Hub name or folder.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The .jsonl file to write.")] = None,
    url: Annotated[list[str] | None, typer.Option(help="A vLLM or SGLang server. Default: this process.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="For each answer. Default: 1024.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="Default: 0, which is greedy.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first so many records.")] = None,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Replace the answers of chats with the teacher's own. After a kill, it continues where it stopped.

    \b
    stepfeed regenerate recipe.yaml
    stepfeed regenerate chats.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct -o answers.jsonl
    """
    from stepfeed.config.recipe import Recipe
    from stepfeed.regenerate import run

    if target.lower().endswith((".yaml", ".yml")):
        recipe = Recipe.load(target, overrides or ())
    elif model is None or output is None:
        raise ConfigError("Without a recipe, pass --model and --output.")
    else:
        recipe = Recipe.from_sections(
            Path("command line").absolute(), {"regenerate": {"sources": target}}, overrides or ()
        )
    flags: dict[str, Any] = {
        "model": os.path.abspath(model) if model and os.path.exists(model) else model,
        "output": output and str(output.absolute()),
        "urls": url,
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "limit": limit,
    }
    given = {name: value for name, value in flags.items() if value is not None}
    recipe.sections["regenerate"] = recipe.section("regenerate", None) | given
    with progress_bar("regenerating") as progress:
        summary = run.regenerate(recipe, progress)
    counts = summary.counts
    if as_json:
        print(json.dumps({name: counts[name] for name in _COUNTS} | {"resumed": summary.resumed}))
        return
    answers = f"{counts['answers']:,} answers of {counts['tokens']:,} tokens"
    say(f"{summary.output} has {counts['records']:,} chats, with {answers}.")
    notes = {
        "cut": "chat(s) end early, at max_new_tokens or seq_len. They have origin.cut.",
        "diverged": "chat(s) have lost tool results, since the teacher made other calls.",
        "bad_records": "bad record(s) were skipped.",
        "failed": f"record(s) failed, and are listed in {summary.log}. The first is {summary.first_failure}.",
    }
    for name, note in notes.items():
        if counts[name]:
            say(f"{counts[name]:,} {note}")
