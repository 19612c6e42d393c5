"""Traces a step's spans back to their files and lines."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from stepfeed.feed.loader import Loaded
from stepfeed.feed.pool import Pool
from stepfeed.plan.steps import Run


@dataclass(frozen=True)
class Span:
    """`length` tokens at `start` of `row`, which are those from `token_offset` of a record's document."""

    row: int
    start: int
    length: int
    source: str
    file: str
    line: int
    token_offset: int


def spans_of(runs: Sequence[tuple[Loaded, Run]], pool: Pool) -> list[Span]:
    first_line = functools.cache(pool.chunks.first_line)
    rows = [(loaded, row) for loaded, run in runs for row in range(run.start, run.stop)]
    spans = []
    for number, ((window, chunks, _), row) in enumerate(rows):
        for span in range(window.row_spans[row], window.row_spans[row + 1]):
            at, begin, stop = window.places[span].tolist()
            chunk, documents, document = chunks[at], window.chunks[at], window.documents[span]
            spans.append(
                Span(
                    row=number,
                    start=int(window.span_tokens[span] - window.row_tokens[row]),
                    length=stop - begin,
                    source=pool.names[chunk.source],
                    file=chunk.file.path,
                    line=first_line(chunk) + int(documents.lines[document]),
                    token_offset=begin - int(documents.offsets[document]),
                )
            )
    return spans
