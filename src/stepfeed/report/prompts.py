"""The check of the prompts of rollouts. Each prompt is encoded as it would be sent, but nothing is generated."""

from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np

from stepfeed.documents import digest
from stepfeed.errors import BadRecord
from stepfeed.feed.cursor import Cursor
from stepfeed.pipeline.window import LoadedWindow
from stepfeed.report.figures import Findings
from stepfeed.report.inspected import InspectedRecipe
from stepfeed.report.scan import Scan, ScanOptions, StreamResult, scan_splits
from stepfeed.rollouts.arguments import describe_bias
from stepfeed.rollouts.generating import GenerationSettings
from stepfeed.rollouts.prompts import RECORD, Prompts
from stepfeed.rollouts.rollouts import run_of
from stepfeed.rollouts.steps import attachments_of


class PromptScan(Scan):
    """A scan that measures each record as a prompt, in place of the document that carries the record."""

    def __init__(self, generation: GenerationSettings, splits: list[Prompts], cursor: Cursor, *rest: Any) -> None:
        super().__init__(cursor, *rest)
        self._generation = generation
        [self._prompts] = [prompts for prompts in splits if prompts.pipeline is cursor.pipeline]

    def _count_window(self, result: StreamResult, window: LoadedWindow) -> None:
        generation = self._generation
        for chunk, carriers in zip(window.chunks, window.encoded, strict=True):
            figures = result.sources[chunk.source]
            figures.records += len(carriers)
            figures.packing = "whole"
            add_to = partial(self._tallier.count, pool=window.pool, chunk=chunk)
            add_to(figures.bad, count=len(carriers.bad), examples=carriers.bad)
            lines = []
            hashes = []
            for number, line in enumerate(carriers.lines.tolist()):
                fields = self._prompts.under_our_names(attachments_of(carriers, number)[RECORD], figures.name)
                try:
                    prompt = generation.prompt_encoder.encode_prompt(fields, chunk.file, result.counts[chunk.source])
                except BadRecord as bad:
                    add_to(figures.bad, count=1, examples=[(line, bad.reason)])
                    continue
                length = len(prompt.ids)
                result.lengths[chunk.source][length] += 1
                figures.highest_id = max(figures.highest_id, *prompt.ids)
                lines.append(line)
                hashes.append(int(digest(prompt.ids, prompt.media and prompt.media.key)[:16], 16))
                if length + generation.max_new_tokens > generation.seq_len:
                    tally = figures.dropped if length >= generation.seq_len else figures.truncated
                    add_to(tally, count=1, examples=[(line, f"{length:,} tokens")])
            self._tallier.add_hashes(figures, window.pool, chunk, np.array(lines), np.array(hashes, np.uint64))


def check_prompts(findings: Findings, inspected: InspectedRecipe, options: ScanOptions) -> None:
    with inspected.rollouts() as rollouts, ExitStack() as stack:
        setup = run_of(rollouts).setup
        splits = [setup.prompts]
        if held_out := inspected.recipe.section("train", None).get("val_sources"):
            splits.append(stack.enter_context(closing(setup.prompts.held_out(inspected.recipe.sources(held_out)))))
        cursors = [Cursor(prompts.pipeline) for prompts in splits]
        new_scan = partial(PromptScan, setup.generation, splits)
        for scan in scan_splits(findings, new_scan, cursors, options, stack):
            for result in scan.results:
                for stop in result.stops.values():
                    findings.add("stop", stop.message)
        findings.seq_len = setup.generation.seq_len
        if setup.group_size == 1:
            findings.add("warning", "A group of one episode has no advantage. Raise group_size.")
        if bias := describe_bias(setup.generation.sampling):
            findings.add("warning", bias)
        if findings.ok and rollouts.progress() is not None:
            findings.steps = rollouts.num_steps()
