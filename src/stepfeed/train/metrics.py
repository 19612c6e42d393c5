"""Writes each step's figures to `metrics.jsonl` and TensorBoard."""

import itertools
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from stepfeed.errors import StorageError, optional, printable, warn


class Metrics:
    def __init__(self, folder: Path, first_step: int, tensorboard: bool) -> None:
        """What an earlier run logged from `first_step` on was lost with its weights, and is logged again."""
        self._path, self._warned, self._board = folder / "metrics.jsonl", False, None
        try:
            with self._path.open("a+b") as stream:
                stream.seek(0)
                stream.truncate(sum(map(len, itertools.takewhile(lambda line: _is_before(line, first_step), stream))))
            if tensorboard:
                module = optional("torch.utils.tensorboard", "train.tensorboard", "train")
                self._board = module.SummaryWriter(folder / "tensorboard", purge_step=first_step, flush_secs=30)
        except OSError as error:
            raise StorageError(f"{self._cannot_write(error)} Free some space, or set train.output_dir.") from None

    def write(self, row: Mapping[str, Any]) -> None:
        try:
            with self._path.open("a") as stream:
                stream.write(json.dumps(row) + "\n")
            for name, value in row.items() if self._board else ():
                inner = value.items() if isinstance(value, Mapping) else [] if name == "step" else [("", value)]
                for key, number in inner:
                    self._board.add_scalar(f"{name}/{key}".rstrip("/"), number, row["step"])  # type: ignore[union-attr]
        except OSError as error:
            if not self._warned:
                self._warned = True
                warn(f"{self._cannot_write(error)} Training goes on without them.")

    def close(self) -> None:
        if self._board is not None:
            with suppress(OSError):
                self._board.close()

    def _cannot_write(self, error: OSError) -> str:
        return f"Cannot write metrics to {printable(str(self._path.parent))} ({error.strerror})."


def _is_before(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and step > 0 and bool(json.loads(line)["step"] < step)
    except (ValueError, KeyError, TypeError):
        return False
