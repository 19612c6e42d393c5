"""Saves and loads a run through `torch.distributed.checkpoint`, as safetensors and JSON: nothing is pickled.

Each save gets a fresh folder. `LATEST` names the checkpoint in force, and moves only once the new folder is complete.
"""

import json
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from stepfeed.documents import digest
from stepfeed.durable import write_durably, write_sealed
from stepfeed.errors import RecipeChanged, StateMismatchError, StorageError, brief, printable, warn
from stepfeed.feed.feed import Feed
from stepfeed.rollouts import Rollouts
from stepfeed.train.learner import Learner
from stepfeed.train.manifest import (
    CHECKPOINTS,
    FEED_STATE,
    MANIFEST,
    POINTER,
    Manifest,
    checkpoint_error,
    checksum,
    current_checkpoint,
)
from stepfeed.train.settings import Settings
from stepfeed.train.world import World

_NAME = re.compile(r"(\d{6,})-step-\d+")
_UNSTORED_TERMS = {
    "objective": "lm",
    "optimizer": "adamw",
    "grpo.loss": "grpo",
    "grpo.kl": 0.0,
}  # nor do the objectives grpo and eagle3 store their name

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


class Checkpoints:
    """The checkpoints of one run. All ranks must call `load` and `save` together."""

    def __init__(self, settings: Settings, world: World, learner: Learner) -> None:
        self._root = Path(settings.output_dir, CHECKPOINTS)
        self._settings = settings
        self._world = world
        self._learner = learner
        self._group = world.new_group()
        self._thread = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def latest(self) -> Path | None:
        """Return the checkpoint in force, or else the newest complete one, which a fresh start would prune in time."""
        return current_checkpoint(self._settings.output_dir) or next(iter(self._complete_folders()), None)

    def load(self, folder: Path, feed: Feed | Rollouts | None, amend: bool) -> int:
        """Load a checkpoint, and return the step to go on at. Without `feed`, only the weights are loaded."""
        with self._world.sharing_errors():
            if not folder.is_dir() or (folder / CHECKPOINTS).is_dir():
                names = ", ".join(other.name for other in self._complete_folders()) or "none"
                raise checkpoint_error(folder, f"does not exist. Those in {printable(str(self._root))} are: {names}")
            saved = Manifest.read(folder)
            saved.verify(folder, self._world.rank, self._world.size)
        has_optimizer = saved.has_optimizer and (_UNSTORED_TERMS | saved.terms)["optimizer"] == self._settings.optimizer
        with self._world.sharing_errors():
            self._check_resumable(folder, saved, amend or feed is None)
            if feed is not None:
                try:
                    feed.load_state_dict(json.loads((folder / FEED_STATE).read_bytes()), amend=amend)
                except StateMismatchError as error:
                    reason = error.with_remedy("--amend") if isinstance(error, RecipeChanged) else error
                    raise StateMismatchError(f"The checkpoint {printable(str(folder))} is refused. {reason}") from None
                if not has_optimizer and not self._world.rank:
                    warn(f"{printable(str(folder))} has no state of this optimizer, whose moments start again at 0.")
        tensors = self._learner.tensors(has_optimizer and feed is not None)
        dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), process_group=self._group)
        return saved.step

    def save(self, state: dict[str, Any]) -> None:
        """Save with the feed's `state`. With `save_in_background`, return as soon as the tensors are copied."""
        self.wait()
        with self._world.sharing_errors(), self._reporting_write_errors():
            serial = max((int(folder.name.partition("-")[0]) for folder in self._folders()), default=0) + 1
        folder = self._root / f"{self._world.gather(serial)[0]:06}-step-{state['step']}"
        tensors = self._learner.tensors(self._settings.save_optimizer)
        if self._settings.save_in_background:
            tensors = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        self._saving = self._thread.submit(self._write, folder, tensors, state, self._manifest(state["step"]))
        if not self._settings.save_in_background:
            self.wait()

    def wait(self) -> None:
        """Wait until the last save is complete and in force. Raise its error on every rank."""
        saving = self._saving
        self._saving = None
        if saving is not None:
            saving.result()

    @property
    def has_failed(self) -> bool:
        return self._saving is not None and self._saving.done() and self._saving.exception() is not None

    def _manifest(self, step: int) -> Manifest:
        shapes = {name: list(tensor.shape) for name, tensor in self._learner.tensors(optimizer=False).items()}
        return Manifest(
            step=step,
            identity=dict(self._learner.objective.identity),
            terms=self._settings.terms(),
            shapes=digest(shapes),
            has_optimizer=self._settings.save_optimizer,
        )

    def _check_resumable(self, folder: Path, saved: Manifest, amend: bool) -> None:
        current = self._manifest(saved.step)
        if changes := _describe_changes(saved.identity, current.identity):
            raise checkpoint_error(folder, f"belongs to another recipe: {changes}")
        if saved.shapes != current.shapes:
            raise checkpoint_error(
                folder, "belongs to another recipe: its tensors have other names or shapes than the model's"
            )
        changes = _describe_changes(_UNSTORED_TERMS | saved.terms, _UNSTORED_TERMS | current.terms)
        if changes and not amend:
            raise checkpoint_error(folder, f"belongs to another recipe: {changes}. If that is meant, pass --amend")

    def _write(self, folder: Path, tensors: dict[str, torch.Tensor], state: dict[str, Any], manifest: Manifest) -> None:
        world = self._world
        with world.sharing_errors(self._group), self._reporting_write_errors():
            folder.mkdir(parents=True, exist_ok=True)
        with world.sharing_errors(self._group), self._reporting_write_errors():
            writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
            dcp.save(tensors, storage_writer=writer, process_group=self._group)
            checksums = {path.name: checksum(path) for path in folder.glob(f"shard-{world.rank + 1:05}-*")}
        gathered = world.gather(checksums, self._group)
        manifest.files = {name: value for files in gathered for name, value in files.items()}
        with world.sharing_errors(self._group), self._reporting_write_errors():
            if not world.rank:
                if missing := [name for name in manifest.files if not (folder / name).exists()]:
                    raise StorageError(f"Rank 0 cannot see {missing[0]}. train.output_dir must be shared by all ranks.")
                write_durably(folder / FEED_STATE, json.dumps(state).encode())
                manifest.files[FEED_STATE] = checksum(folder / FEED_STATE)
                write_sealed(folder / MANIFEST, manifest)
                write_durably(self._root / POINTER, f"{folder.name}\n".encode())
                self._prune()

    def _prune(self) -> None:
        """Delete the remains of killed saves. Beyond the limit, delete what a rollback abandoned, then the oldest."""
        steps = {folder: int(folder.name.rpartition("-")[2]) for folder in self._complete_folders()}
        live: list[Path] = []
        for folder, step in steps.items():
            if not live or step < steps[live[-1]]:
                live.append(folder)
        abandoned = [folder for folder in steps if folder not in live]
        for folder in set(self._folders()) - set((live + abandoned)[: self._settings.keep_checkpoints]):
            (folder / MANIFEST).unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)

    def _complete_folders(self) -> list[Path]:
        return [folder for folder in self._folders() if (folder / MANIFEST).exists()]

    def _folders(self) -> list[Path]:
        """Return the folders of all saves, newest first."""
        matches = {path: _NAME.fullmatch(path.name) for path in self._root.glob("*")}
        by_serial = {int(match[1]): path for path, match in matches.items() if match}
        return [by_serial[serial] for serial in sorted(by_serial, reverse=True)]

    @contextmanager
    def _reporting_write_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, CheckpointException) as error:
            cause = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
            raise StorageError(
                f"A checkpoint cannot be written to {printable(str(self._root))} ({brief(str(cause), 200)}). "
                "The one before stays in force. Free some space, and run the same command again."
            ) from None


def _describe_changes(saved: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Describe the changed settings. Keys that the checkpoint lacks were added later, and cannot have changed."""
    changed = [name for name in saved if saved[name] != now.get(name)]
    return "; ".join(
        f"train.{name} was {brief(saved[name], 300)} and is now {brief(now.get(name), 300)}" for name in changed
    )
