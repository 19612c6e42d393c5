"""Writes each step's figures to `metrics.jsonl` and TensorBoard."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stepfeed.errors import optional, printable, warn


class Metrics:
    def __init__(self, folder: Path, first_step: int, tensorboard: bool) -> None:
        """What an earlier run logged from `first_step` on was lost with its weights, and is logged again."""
        self._path, self._warned = folder / "metrics.jsonl", False
        with self._path.open("a+b") as stream:
            stream.seek(0)
            kept = 0
            for line in stream:
                if not _is_before(line, first_step):
                    break
                kept += len(line)
            stream.truncate(kept)
        self._board = None
        if tensorboard:
            module = optional("torch.utils.tensorboard", "train.tensorboard", "train")
            self._board = module.SummaryWriter(folder / "tensorboard", purge_step=first_step, flush_secs=30)

    def write(self, row: Mapping[str, Any]) -> None:
        try:
            with self._path.open("a") as stream:
                stream.write(json.dumps(row) + "\n")
        except OSError as error:
            if not self._warned:
                self._warned = True
                warn(f"Cannot write to {printable(str(self._path))} ({error.strerror}). Training goes on without it.")
        for name, value in row.items() if self._board else ():
            inner = value.items() if isinstance(value, Mapping) else [] if name == "step" else [("", value)]
            for key, number in inner:
                self._board.add_scalar(f"{name}/{key}".rstrip("/"), number, row["step"])  # type: ignore[union-attr]

    def close(self) -> None:
        if self._board is not None:
            self._board.close()


def _is_before(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and step > 0 and bool(json.loads(line)["step"] < step)
    except (ValueError, KeyError, TypeError):
        return False
