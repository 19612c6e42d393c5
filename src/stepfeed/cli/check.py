"""`stepfeed check`."""

import dataclasses
import json
from typing import TYPE_CHECKING, Annotated

import typer

from stepfeed.cli.inputs import AsJson, BatchSize, Overrides, SeqLen, Target, Tokenizer, subject_of
from stepfeed.cli.progress import progress_bar
from stepfeed.cli.terminal import BOLD, GREEN, RED, YELLOW, say

if TYPE_CHECKING:
    from stepfeed.report.figures import Findings


def check(
    target: Target,
    sample: Annotated[
        int, typer.Option(min=0, metavar="RECORDS", help="Read about so many of each source. 0 reads all.")
    ] = 0,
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
    from stepfeed.report.check import check as run

    subject = subject_of(target, overrides, tokenizer, seq_len, batch_size)
    with progress_bar("checking") as show:
        findings = run(subject, sample or None, examples, show)
    if as_json:
        print(json.dumps({"ok": findings.ok, **dataclasses.asdict(findings)}, indent=1))
    else:
        _print(findings)
    if not findings.ok:
        raise typer.Exit(1)


def _print(findings: "Findings") -> None:
    from stepfeed.report import summary
    from stepfeed.report.figures import TALLIES

    for source in findings.sources:
        say(source.label, BOLD)
        for name, value in summary.of_source(source).items():
            say(value, lead=f"  {name:20}")
        for kind, tally in source.tallies().items():
            if kind != "overlap" or source.split == "val":
                say(f"{tally.count:,}", YELLOW * bool(tally.count), f"  {TALLIES[kind]:20}")
            for example in tally.examples:
                say(f"{example.place}  {example.note}", lead=" " * 4)
        say()
    if overall := summary.overall(findings):
        say("The run", BOLD)
        for name, value in overall.items():
            say(value, lead=f"  {name:20}")
        say()
    for advice in findings.advice:
        say(advice.text, {"stop": RED, "warning": YELLOW}.get(advice.level, ""), f"{advice.level + ':':9}", " " * 9)
    say(*("Nothing was found that would stop training.", GREEN) if findings.ok else ("Training would stop.", RED))
