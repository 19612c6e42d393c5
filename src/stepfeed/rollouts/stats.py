"""Counts the episodes that rollouts hand out, over all ranks."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from stepfeed.batch.batch import Batch
from stepfeed.rollouts.episode import NOT_GENERATED
from stepfeed.rollouts.window import EpisodeWindow


class EpisodeStats:
    """The counts behind `Rollouts.stats()` that follow from the batches."""

    def __init__(self, sources: Iterable[str]) -> None:
        self._totals = Counter(steps=0, tokens=0, loss_tokens=0, positions=0)
        self._source_tokens = dict.fromkeys(sources, 0)
        self._seconds_waited = 0.0
        self._last_step: dict[str, float] = {}

    def add(self, window: EpisodeWindow, batch: Batch, seconds: float) -> None:
        tokens = int(window.row_tokens[-1])
        positions = window.rows * batch["input_ids"].shape[1]
        self._totals.update(steps=1, tokens=tokens, loss_tokens=batch.loss_tokens, positions=positions)
        for episode, length in zip(window.episodes, window.encoded[0].lengths.tolist(), strict=True):
            self._source_tokens[episode["source"]] = self._source_tokens.get(episode["source"], 0) + length
        self._seconds_waited += seconds
        self._last_step = _figures(window)

    def report(self) -> dict[str, Any]:
        sources = {name: {"tokens": tokens} for name, tokens in self._source_tokens.items()}
        waited = self._seconds_waited
        return {**self._totals, "seconds_waited": waited, "last_step": dict(self._last_step), "sources": sources}


def _figures(window: EpisodeWindow) -> dict[str, float]:
    """Return the step's means and counts."""
    sequences = window.episodes
    episodes = list({(sequence["group"], sequence["episode"]): sequence for sequence in sequences}.values())
    versions = window.encoded[0].tokens["versions"]
    ages = window.step - versions[versions != NOT_GENERATED]
    seconds = sum(sequence["seconds"] for sequence in sequences)
    figures = {
        "reward": np.mean([episode["reward"] for episode in episodes]),
        "groups": len(set(window.encoded[0].lines.tolist())),
        "episodes": len(episodes),
        "sequences": len(sequences),
        "new_tokens": len(ages) / len(episodes),
        "cut_short": np.mean([sequence["stop_reason"] == "length" for sequence in sequences]),
        "staleness": ages.mean(),
        "staleness_max": ages.max(),
        "episode_seconds": seconds / len(episodes),
        "token_seconds": seconds / len(ages),
    }
    waits = [episode["first_token_seconds"] for episode in episodes]
    if known_waits := [seconds for seconds in waits if seconds is not None]:
        figures["first_token_seconds"] = np.mean(known_waits)
    passes, drafted, accepted = np.sum([sequence["drafts"] for sequence in sequences], axis=0)
    if passes and drafted:
        figures |= {"acceptance_rate": accepted / drafted, "acceptance_length": 1 + accepted / passes}
    return {name: float(value) for name, value in figures.items()}
