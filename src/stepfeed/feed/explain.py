"""Traces a step's spans back to their files and lines."""

import functools
from collections.abc import Sequence

from stepfeed.documents import Span
from stepfeed.feed.loader import Loaded
from stepfeed.plan.steps import Step


def spans_of(step: Step, windows: Sequence[Loaded], only: range | None = None) -> list[Span]:
    """`windows` are those of the step's runs. `only` chooses some of its rows."""
    first_line = functools.cache(lambda pool, chunk: pool.chunks.first_line(chunk))
    rows = [(loaded, row) for loaded, run in zip(windows, step.runs, strict=True) for row in range(run.start, run.stop)]
    numbers = range(len(rows)) if step.rows is None else step.rows.tolist()
    spans = []
    for number, ((pool, window, chunks, *_), row) in zip(numbers, rows, strict=True):
        if only is not None and number not in only:
            continue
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
                    line=first_line(pool, chunk) + int(documents.lines[document]),
                    token_offset=begin - int(documents.offsets[document]),
                )
            )
    return sorted(spans, key=lambda span: span.row)
