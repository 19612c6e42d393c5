"""Counts what iteration hands out and what it leaves out, over all ranks."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from stepfeed.errors import warn
from stepfeed.feed.loader import Loaded

_LEFT_OUT = {
    "truncated": 'document(s) of {source} are longer than seq_len and were truncated. Raise seq_len, or set too_long="drop"',
    "truncated_tokens": None,
    "dropped": "document(s) of {source} were dropped: too long, or without a target within seq_len. Consider a larger seq_len",
    "dropped_tokens": None,
    "dropped_reasoning": (
        "turn(s) of {source} lose their reasoning, since split_turns=False keeps conversations as the template renders them"
    ),
    "trailing_messages": None,
    "unknown_tokens": None,
    "masked_out_tokens": None,
}


class Stats:
    def __init__(self, sources: Sequence[str]) -> None:
        self._sources = sources
        self.steps = self.positions = self.loss_tokens = self.dropped_rows = 0
        self.seconds_waited = 0.0
        self._counts: Counter[tuple[int, str]] = Counter()
        self._warned: set[str] = set()
        # Rows are added up per source only when their window is left, which keeps it out of each step's cost.
        self._window: Loaded | None = None
        self._start = self._stop = 0

    def enter(self, loaded: Loaded) -> None:
        self._counts.update(loaded.counts)
        for (source, kind), count in loaded.counts.items():
            if (message := _LEFT_OUT[kind]) and kind not in self._warned:
                self._warned.add(kind)
                named = message.format(source=f"source {self._sources[source]!r}")
                warn(f"{count} {named}. stats() goes on counting, without further warnings.")

    def add_rows(self, loaded: Loaded, start: int, stop: int) -> None:
        if loaded is not self._window or start != self._stop:
            self.settle()
            self._window, self._start = loaded, start
        self._stop = stop

    def settle(self) -> None:
        if self._window is not None:
            window, chunks, _ = self._window
            chunk_of, starts, stops = window.places[window.row_spans[self._start] : window.row_spans[self._stop]].T
            for chunk, tokens in zip(chunks, np.bincount(chunk_of, stops - starts).tolist(), strict=False):
                self._counts[chunk.source, "tokens"] += int(tokens)
            self._window = None

    def report(self, passes: float) -> dict[str, Any]:
        self.settle()
        kinds = ("tokens", *_LEFT_OUT)
        sources = {name: {kind: self._counts[at, kind] for kind in kinds} for at, name in enumerate(self._sources)}
        totals = {kind: sum(counts[kind] for counts in sources.values()) for kind in kinds}
        return {
            "steps": self.steps,
            **totals,
            "loss_tokens": self.loss_tokens,
            "fill": totals["tokens"] / max(self.positions, 1),
            "dropped_rows": self.dropped_rows,
            "seconds_waited": self.seconds_waited,
            "sources": {name: {"passes": passes, **counts} for name, counts in sources.items()},
        }
