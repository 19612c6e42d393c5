"""Reads a run's metrics as curves, and finds its loss spikes."""

import json
import math
from array import array
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stepfeed.documents import Array
from stepfeed.errors import warn

CURVES = {
    "Loss": {"loss": "training", "val_loss": "validation"},
    "Reward": {"reward": "training", "val_reward": "validation"},
    "Staleness, in steps": {"staleness": "mean", "staleness_max": "most"},
    "Tokens per second": {"tokens_per_second": ""},
    "Data wait": {"data_wait": ""},
    "Fill": {"fill": ""},
    "Gradient norm": {"grad_norm": ""},
}
"""For each chart, its metrics with their labels."""
_WANTED = {name for names in CURVES.values() for name in names}
_BEFORE, _FEWEST_BEFORE, _SPREADS, _RISE = 32, 5, 6, 0.05
_BLOCK = 1 << 16


class Curve(NamedTuple):
    steps: Array
    values: Array


class Spike(NamedTuple):
    step: int
    loss: float
    usual: float


def read_curves(folder: Path) -> dict[str, Curve]:
    """Empty where there is no run. A last line without its end is still being written."""
    columns, damaged = defaultdict[str, "array[float]"](lambda: array("d")), 0
    if not (path := folder / "metrics.jsonl").is_file():
        return {}
    with path.open("rb") as lines:
        for line in lines:
            try:
                row = json.loads(line)
                for name in row.keys() & _WANTED:
                    if math.isfinite(row[name]):
                        columns[name].extend((int(row["step"]), row[name]))
            except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
                damaged += line.endswith(b"\n")
    if damaged:
        warn(f"{damaged:,} line(s) of metrics.jsonl are damaged, and are not shown.")
    return {name: Curve(*np.array(pairs).reshape(-1, 2).T) for name, pairs in columns.items()}


def spikes(loss: Curve) -> list[Spike]:
    """Highest first. A spike stands far above the steps before it, as their median and their spread tell.

    Of neighbouring steps that do, the first is named: the later ones suffer from its update.
    """
    values, usual, spread = loss.values, np.full(len(loss.values), np.inf), np.zeros(len(loss.values))
    for at in range(_FEWEST_BEFORE, min(_BEFORE, len(values))):
        usual[at], spread[at] = _usual(values[None, :at])[:, 0]
    for at in range(_BEFORE, len(values), _BLOCK):
        windows = np.lib.stride_tricks.sliding_window_view(values[at - _BEFORE : at + _BLOCK][:-1], _BEFORE)
        usual[at : at + _BLOCK], spread[at : at + _BLOCK] = _usual(windows)
    high = values - usual > np.maximum(_SPREADS * spread, _RISE * np.abs(usual))
    firsts = np.flatnonzero(high & ~np.append(False, high[:-1]))
    firsts = firsts[np.argsort((usual - values)[firsts], kind="stable")]
    return [Spike(int(loss.steps[at]), float(values[at]), float(usual[at])) for at in firsts.tolist()]


def _usual(windows: Array) -> Array:
    medians = np.median(windows, axis=1)
    return np.stack([medians, 1.4826 * np.median(np.abs(windows - medians[:, None]), axis=1)])
