"""The search for the steps that train on a given record."""

import bisect
import itertools
import math
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from stepfeed.documents import LEFT_OUT_PAIRS, Span
from stepfeed.errors import ConfigError, printable
from stepfeed.pipeline.pipeline import Pipeline
from stepfeed.pipeline.pool import Pool
from stepfeed.pipeline.window import LoadedWindow
from stepfeed.plan.positions import Position
from stepfeed.plan.windows import WindowId, Windows

if TYPE_CHECKING:
    from stepfeed.rollouts import Rollouts

_MAX_MISSED_PASSES = 64  # after so many passes without the record, assume that drop_last always leaves it out
_RUN_ENDS_FIRST = "The run ends before it comes up."


class Match(NamedTuple):
    """A span of the record, in a step."""

    step: int
    span: Span
    skipped: bool = False  # whether the step is in skip_steps


class RecordSearch:
    """A search of a feed for one record. If no step has the record, `why_absent` says what became of it."""

    def __init__(self, pipeline: Pipeline, file: str, line: int) -> None:
        self._pipeline = pipeline
        self._file = _resolve_path(file, pipeline)
        self._line = line
        self._has_document = False
        self.why_absent = _RUN_ENDS_FIRST

    def find(self, max_steps: int) -> list[Match]:
        """Return the record's spans in the first `max_steps` steps that have any."""
        steps = set[int]()
        for stream, pool in enumerate(self._pipeline.stream_pools):
            chunks = set() if pool is None else self._candidate_chunks(pool)
            if chunks:
                distinct_steps = (step for step, _ in itertools.groupby(self._steps_in_stream(stream, chunks)))
                steps.update(itertools.islice(distinct_steps, max_steps))
        skipped = self._pipeline.config.skipped_steps
        return [Match(step, span, step in skipped) for step in sorted(steps)[:max_steps] for span in self._spans(step)]

    def _spans(self, step: int) -> list[Span]:
        spans = self._pipeline.rows(step).explain()
        return [span for span in spans if span.file == self._file and span.line == self._line]

    def _candidate_chunks(self, pool: Pool) -> set[int]:
        """Return the chunks that may hold the line: for each listing of the file, one chunk or all of its strands."""
        candidates: set[int] = set()
        for file_number, file in enumerate(pool.chunks.files):
            if file.path != self._file:
                continue
            numbers = pool.chunks.of_file(file_number)
            if numbers and pool.chunks[numbers[0]].part is None:
                after = bisect.bisect_right(numbers, self._line, key=lambda n: pool.chunks.first_line(pool.chunks[n]))
                numbers = numbers[max(after - 1, 0) : after]
            candidates.update(numbers)
        return candidates

    def _steps_in_stream(self, stream: int, chunks: set[int]) -> Iterator[int]:
        """Yield the record's steps window by window, loading only the windows that may have one of `chunks`."""
        streams = self._pipeline.streams
        phases = self._pipeline.timeline.phases
        order = streams[stream].order
        knows_chunks = isinstance(order, Windows) and not streams[stream].pool.shuffles_parts
        window_id = WindowId()
        step = 0
        last_epoch_in_step = 0  # the last pass in which a step had the record
        last_epoch_in_row = -1  # the last pass in which packing gave the record a row
        while (window_step := self._step_taking(stream, Position(window_id), step)) is not None:
            step = window_step
            seq_len = phases.at(step).seq_len
            if seq_len != phases.at(sys.maxsize).seq_len:  # a later seq_len may still give the record a row
                last_epoch_in_step = last_epoch_in_row = window_id.epoch
            if window_id.epoch > min(last_epoch_in_row + 1, last_epoch_in_step + _MAX_MISSED_PASSES):
                return
            if not knows_chunks or any(number in chunks for number, _ in streams[stream].chunks_of(window_id)):
                for row in self._rows_in_window(streams.window(stream, seq_len, window_id), knows_chunks):
                    last_epoch_in_row = window_id.epoch
                    row_step = self._step_taking(stream, Position(window_id, row), step)
                    if row_step is not None and self._spans(row_step):
                        last_epoch_in_step = window_id.epoch
                        step = row_step
                        yield step
                    elif row_step is not None:
                        self.why_absent = "Its row is passed over, by drop_last or by a new seq_len."
            _, window_id = streams.count_rows(stream, seq_len, window_id)

    def _rows_in_window(self, window: LoadedWindow, covers_line: bool) -> list[int]:
        """Return the rows that hold the record. `covers_line` says that the window surely has the line's chunk."""
        rows = set[int]()
        for chunk_number, (chunk, documents) in enumerate(zip(window.chunks, window.encoded, strict=True)):
            if chunk.file.path != self._file:
                continue
            line = self._line - window.pool.chunks.first_line(chunk)
            numbers = np.flatnonzero(documents.lines == line)  # of the record's documents
            self._has_document |= bool(len(numbers))
            spans = np.flatnonzero((window.span_places[:, 0] == chunk_number) & np.isin(window.span_documents, numbers))
            rows.update((window.row_spans.searchsorted(spans, "right") - 1).tolist())
            if (reason := dict(documents.bad).get(line)) is not None:
                self.why_absent = f"It is a bad record: {reason}"
            elif (text := dict(documents.contaminated).get(line)) is not None:
                assert self._pipeline.evaluation is not None
                file, evaluation_line = self._pipeline.evaluation.locate(text)
                self.why_absent = f"It is contaminated: it overlaps {printable(file)}:{evaluation_line}."
            elif (kind := dict(documents.left_out).get(line)) is not None:
                self.why_absent = f"It is left out: {LEFT_OUT_PAIRS[kind]}."
            elif len(numbers) and not len(spans):
                length = documents.lengths[numbers].max()
                self.why_absent = f"It is dropped: it has {length:,} tokens, or no target within seq_len."
        has_read_line = covers_line or window.summary.following.epoch
        if has_read_line and not self._has_document and self.why_absent == _RUN_ENDS_FIRST:
            reasons = ["The file has no record at that line"]
            if any(encoder.transform for encoder in window.pool.encoders):
                reasons.append("a transform drops it")
            if self._pipeline.encoding.val_fraction:
                reasons.append("it is in the other split")
            self.why_absent = f"{', or '.join(reasons)}."
        return sorted(rows)

    def _step_taking(self, stream: int, target: Position, start: int) -> int | None:
        """Return the first step from `start` on that takes the stream past `target`, or None if no step does."""
        pipeline = self._pipeline
        timeline = pipeline.timeline

        def is_past(step: int) -> bool:
            reached, positions = timeline.seek(min(step + 1, pipeline.max_steps), pipeline.streams.count_rows)
            timeline.remember(reached, positions)
            place, row = positions[stream]
            return (place.epoch, place.window, row) > (target.place.epoch, target.place.window, target.row)

        stop = start + 1
        while not is_past(stop - 1):  # double the range until it has the step, then bisect it
            phase = timeline.phases.at(stop)
            if phase.stop_step == math.inf and phase.weights is not None and not phase.weights[stream]:
                return None
            if phase.stop_step == math.inf and pipeline.is_spent(stream, stop):
                return None
            reached, _ = timeline.seek(min(stop, pipeline.max_steps), pipeline.streams.count_rows)
            if reached < stop:
                return None
            stop += stop - start
        return start + bisect.bisect_left(range(start, stop), True, key=is_past)


def search_journal(rollouts: "Rollouts", file: str, line: int, max_steps: int) -> list[Match]:
    """Return the spans of a prompt's episodes in the first `max_steps` steps of the journal that have any."""
    from stepfeed.rollouts.rollouts import run_of

    journal = run_of(rollouts).journal
    file = _resolve_path(file, run_of(rollouts).setup.prompts.pipeline)
    matches: list[Match] = []
    first = journal.first_step()
    for step in itertools.takewhile(lambda step: journal.read_entry(step) is not None, itertools.count(first)):
        matches += [Match(step, span) for span in rollouts.explain(step) if (span.file, span.line) == (file, line)]
        if len({match.step for match in matches}) == max_steps:
            break
    return matches


def _resolve_path(given: str, pipeline: Pipeline) -> str:
    """Return the path of the only source file whose path is `given` or ends with it."""
    paths = {file.path for pool in pipeline.pools for file in pool.chunks.files}
    matches = paths & {given, os.path.abspath(given)} or {path for path in paths if path.endswith(f"/{given}")}
    if len(matches) != 1:
        examples = ", ".join(map(printable, sorted(matches or paths)[:3]))
        count = len(matches) or "No"
        raise ConfigError(f"{count} file(s) of the sources match {printable(given)}. Name one, as {examples}.")
    return matches.pop()
