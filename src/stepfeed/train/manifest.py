"""Where checkpoints are, and what is in one. The manifest is written last, so a folder with one is whole."""

from pathlib import Path
from typing import Any

import msgspec
import xxhash

from stepfeed.durable import read_sealed
from stepfeed.errors import StateMismatchError, printable

CHECKPOINT_VERSION = 1
CHECKPOINTS, POINTER = "checkpoints", "LATEST"
MANIFEST, FEED_STATE = "manifest.json", "feed.json"
_BLOCK = 8 << 20


class Manifest(msgspec.Struct, kw_only=True):
    version: int = CHECKPOINT_VERSION
    step: int
    """The next to train."""
    identity: dict[str, Any]
    terms: dict[str, Any]
    shapes: str
    """A digest of the model's tensors' names and shapes."""
    has_optimizer: bool
    files: dict[str, str] = {}
    """Each with its checksum."""

    @staticmethod
    def read(folder: Path) -> "Manifest":
        try:
            return read_sealed(folder / MANIFEST, Manifest, CHECKPOINT_VERSION)
        except (OSError, ValueError) as error:
            raise refused(folder, f"is damaged: {MANIFEST} cannot be used ({error})") from None

    def verify(self, folder: Path, rank: int, ranks: int) -> None:
        """This rank's share of the files."""
        for name in sorted({*self.files, *(path.name for path in folder.glob("*.safetensors"))})[rank::ranks]:
            try:
                intact = checksum(folder / name) == self.files.get(name)
            except OSError as error:
                raise refused(folder, f"is damaged: {printable(name)} cannot be read ({error.strerror})") from None
            if not intact:
                raise refused(folder, f"is damaged: {printable(name)} is not as it was written")


def in_force(output: str | Path) -> Path | None:
    """The checkpoint that an output folder's pointer names."""
    root = Path(output, CHECKPOINTS)
    try:
        return root / (root / POINTER).read_text(errors="replace").strip()
    except (FileNotFoundError, NotADirectoryError):
        return None


def refused(folder: Path, why: str) -> StateMismatchError:
    return StateMismatchError(
        f"The checkpoint {printable(str(folder))} {why}. Nothing was changed. Resume from another with "
        "--resume-from, or set a new train.output_dir."
    )


def checksum(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    with path.open("rb") as stream:
        while block := stream.read(_BLOCK):
            hasher.update(block)
    return hasher.hexdigest()
