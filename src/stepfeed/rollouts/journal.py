"""The record on disk of what was generated: each group as it finishes, and each step as it is handed out.

`pending/<group>.chunk` holds a group that no step has taken yet. `steps/<step>.chunk` holds a step's groups, and
`steps/<step>.json`, which is written last, holds its entry. Steps that a resume takes back move to `abandoned/`.
`images/` holds the prompts' images. The empty file `pruned` says that the first steps have been removed.
"""

import os
import shutil
import sys
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from stepfeed.cache.format import DamagedChunk, deserialize, serialize
from stepfeed.documents import Documents
from stepfeed.durable import read_sealed, sync_folder, write_durably, write_sealed
from stepfeed.errors import StateMismatchError, StorageError, printable, warn
from stepfeed.rollouts.scheduler import PromptPosition
from stepfeed.rollouts.steps import image_names, joined, versions_in

JOURNAL_VERSION = 1


class Rejection(msgspec.Struct, frozen=True):
    """A group that was not trained on, with its prompt's file and line and the reason."""

    group: int
    file: str
    line: int
    kind: str
    reason: str


class JournalEntry(msgspec.Struct, kw_only=True):
    """All that the journal stores about a step besides its documents."""

    version: int = JOURNAL_VERSION
    id: str  # random, since two runs from one checkpoint may make the same step of different tokens
    before: str | None  # the id of the previous step
    terms: str  # a digest of all that the step's groups depend on, besides the weights
    seq_len: int
    packing: str
    key: int  # the key with which the step is packed
    after: PromptPosition
    rejected: list[Rejection]


class Journal:
    """A run's journal folder. Rank 0 writes it, and every rank reads its steps."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._pending = folder / "pending"
        self._steps = folder / "steps"
        self._images = folder / "images"
        self._images_lock = threading.Lock()

    def read_entry(self, step: int) -> JournalEntry | None:
        path = self._steps / f"{step:08}.json"
        try:
            os.close(os.open(self._steps, os.O_RDONLY))  # otherwise NFS remembers for a while that a file was missing
            return read_sealed(path, JournalEntry, JOURNAL_VERSION)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            raise _damaged(path, str(error)) from None

    def read_documents(self, entry: JournalEntry) -> Documents:
        path = self._steps / f"{entry.after.step - 1:08}.chunk"
        try:
            return _read_chunk(path, entry.id)
        except (OSError, DamagedChunk) as error:
            raise _damaged(path, str(error) or "its checksum is wrong") from None

    def add_group(self, group: int, settings_digest: str, documents: Documents, images: Mapping[str, bytes]) -> None:
        """Store a group, with its images by their digests: a step can be replayed whatever becomes of their files."""
        with self._writing(), self._images_lock if images else nullcontext():
            for name, data in images.items():
                if not (self._images / name).exists():
                    self._images.mkdir(exist_ok=True)
                    write_durably(self._images / name, data)
            write_durably(self._pending / f"{group}.chunk", serialize(settings_digest, "", documents))

    def read_image(self, name: str) -> bytes:
        path = self._images / name
        try:
            data = path.read_bytes()
        except OSError as error:
            raise _damaged(path, str(error.strerror)) from None
        if xxhash.xxh3_128_hexdigest(data) != name:
            raise _damaged(path, "its checksum is wrong")
        return data

    def discard(self, groups: Sequence[int]) -> None:
        for group in groups:
            with suppress(OSError):  # a resume removes any file that is left
                (self._pending / f"{group}.chunk").unlink()

    def commit(self, entry: JournalEntry, groups: dict[int, Documents]) -> None:
        name = f"{entry.after.step - 1:08}"
        documents = joined([(group, range(len(group))) for group in groups.values()])
        with (
            self._writing(),
            self._images_lock,
        ):  # or `prune` could miss a group on its way from one folder to the other
            write_durably(self._steps / f"{name}.chunk", serialize(entry.id, "", documents))
            write_sealed(self._steps / f"{name}.json", entry)
        self.discard(list(groups))

    def prune(self, first_kept: int, settings_digest: str, with_images: bool) -> None:
        """Remove the steps before `first_kept`, also abandoned ones. `with_images` removes unused images too."""
        # An entry stays for one step longer than its documents, since it holds the state before the next step.
        old = [path for path in self._steps.glob("*.chunk") if _step_of(path) < first_kept]
        old += [path for path in self._steps.glob("*.json") if _step_of(path) < first_kept - 1]
        with self._writing():
            if old:
                (self.folder / "pruned").touch()
            for path in old:
                path.unlink(missing_ok=True)
            for folder in self.folder.glob("abandoned/from-*"):
                if int(folder.name.split("-")[1]) < first_kept:
                    shutil.rmtree(folder, ignore_errors=True)
            if with_images and self._images.exists():
                self._prune_images(settings_digest)

    def was_pruned(self, step: int) -> bool:
        return (self.folder / "pruned").exists() and step < self.first_step()

    def first_step(self) -> int:
        """Return the first step whose documents the journal has."""
        return min(map(_step_of, self._steps.glob("*.chunk")), default=0)

    def steps_ahead(self, step: int, last_id: str | None, settings_digest: str, count: int) -> list[JournalEntry]:
        """Return the entries of up to `count` steps from `step` on that follow the entry `last_id`."""
        entries: list[JournalEntry] = []
        while len(entries) < count and not self.was_pruned(step):
            entry = self.read_entry(step + len(entries))
            if entry is None or (entry.before, entry.terms) != (last_id, settings_digest):
                break
            entries.append(entry)
            last_id = entry.id
        return entries

    def check(self, position: PromptPosition, last_id: str | None) -> None:
        """Raise unless the journal leads to a saved position, whose previous step has the id `last_id`."""
        if previous := self.read_entry(position.step - 1):
            matches = previous.id == last_id
        elif first := self.read_entry(position.step):  # the journal begins at the position
            matches = first.before == last_id
        else:
            matches = not self._step_numbers() or self.was_pruned(position.step)
        if position.step and not matches:
            raise StateMismatchError(
                f"The journal {printable(str(self.folder))} does not lead to this state: it is another run's, or a "
                "resume from an earlier state has replaced its steps. Use another run_dir, or a later state."
            )

    def rewind(
        self, position: PromptPosition, settings_digest: str, versions: range, is_expected: bool
    ) -> dict[int, Documents]:
        """Go back to the position. Return the open groups that have this settings digest and only these versions.

        All other groups are removed before new weights reuse their version numbers. A kill on the way loses nothing.
        It warns of the steps that it takes back, unless that `is_expected`.
        """

        def is_reusable(group: int, documents: Documents) -> bool:
            return position.is_open(group) and all(version in versions for version in versions_in(documents))

        kept = {}
        later = [step for step in self._step_numbers() if step >= position.step]
        abandoned = self.folder / "abandoned" / f"from-{position.step}-{uuid.uuid4().hex[:8]}"
        with self._writing():
            self._pending.mkdir(parents=True, exist_ok=True)
            self._steps.mkdir(exist_ok=True)
            for path in list(self._pending.iterdir()):
                with suppress(DamagedChunk, ValueError):
                    if path.suffix == ".chunk":
                        group = int(path.stem)
                        documents = _read_chunk(path, settings_digest)
                        if is_reusable(group, documents):
                            kept[group] = documents
                            continue
                if path.suffix in (".chunk", ".part"):
                    path.unlink()
            for step in reversed(later):
                abandoned.mkdir(parents=True, exist_ok=True)
                for group, documents in self._groups_in(step, settings_digest):
                    if is_reusable(group, documents):
                        self.add_group(group, settings_digest, kept.setdefault(group, documents), {})
                for path in sorted(self._steps.glob(f"{step:08}.*"), reverse=True):
                    path.replace(abandoned / path.name)
            sync_folder(self._pending)
            sync_folder(self._steps)
        if later and not is_expected:
            warn(
                f"The journal's groups are not used, since no state was loaded or it was amended. Its {len(later)} "
                f"steps from step {position.step} on are now in {printable(str(abandoned))}."
            )
        return kept

    def _prune_images(self, settings_digest: str) -> None:
        with self._images_lock:
            used: set[str] = set()
            for path in self._pending.glob("*.chunk"):
                with suppress(FileNotFoundError):  # the group was stale
                    used |= image_names(_read_chunk(path, settings_digest))
            for entry in filter(None, map(self.read_entry, self._step_numbers())):
                if not self.was_pruned(entry.after.step - 1):
                    used |= image_names(self.read_documents(entry))
            for path in self._images.iterdir():
                if path.name not in used:
                    path.unlink()

    def _groups_in(self, step: int, settings_digest: str) -> Iterator[tuple[int, Documents]]:
        with suppress(StorageError):  # the prompts of a damaged step start anew
            entry = self.read_entry(step)
            if entry is not None and entry.terms == settings_digest:
                documents = self.read_documents(entry)
                for group in np.unique(documents.lines).tolist():
                    yield group, joined([(documents, np.flatnonzero(documents.lines == group).tolist())])

    def _step_numbers(self) -> list[int]:
        return sorted(int(path.stem) for path in self._steps.glob("*.json") if path.stem.isdecimal())

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"Cannot write to the journal {printable(str(self.folder))} ({error.strerror}). Free some space, or "
                "set run_dir. No prompt is lost."
            ) from None


def _step_of(path: Path) -> int:
    return int(path.stem) if path.stem.isdecimal() else sys.maxsize


def _read_chunk(path: Path, key: str) -> Documents:
    return deserialize(key, np.frombuffer(path.read_bytes(), np.uint8), tokens=True)


def _damaged(path: Path, why: str) -> StorageError:
    return StorageError(f"{printable(str(path))} is damaged ({printable(why)}). Restore it, or go on in a new run_dir.")
