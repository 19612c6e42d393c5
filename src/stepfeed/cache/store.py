"""Finds a chunk in the cache, or has it encoded and publishes it."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import platformdirs

from stepfeed.cache.claims import claim
from stepfeed.cache.format import FORMAT_VERSION, Damaged, deserialize, serialize
from stepfeed.cache.mapping import map_file
from stepfeed.documents import Documents
from stepfeed.errors import ConfigError, brief, printable, warn


class Cache:
    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        if folder is None:
            folder = os.environ.get("STEPFEED_CACHE") or platformdirs.user_cache_dir("stepfeed")
        if not isinstance(folder, str | os.PathLike) or "://" in os.fspath(folder):
            raise ConfigError(f"cache_dir must be the path of a local or mounted folder, not {brief(folder)}.")
        self.folder = Path(folder).expanduser().absolute()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(
                f"cache_dir {printable(str(self.folder))} cannot be made a folder ({error.strerror}). "
                "Set cache_dir or STEPFEED_CACHE to a place that you can write to."
            ) from error
        self._warned = False

    def fetch(self, key: str, encode: Callable[[], Documents], *, tokens: bool) -> Documents | None:
        """The chunk, or None while another thread or process is encoding it."""
        path = self.folder / f"chunks-v{FORMAT_VERSION}" / key[:2] / f"{key}.chunk"
        if (found := _read(path, key, tokens)) is not None:
            return found
        with ExitStack() as stack:
            try:
                held = stack.enter_context(claim(path))
            except OSError as error:
                self._cannot_write(error)
                return encode()
            if held is None:
                return None
            if (found := _read(path, key, tokens)) is not None:  # published since the first look
                return found
            if path.exists():
                warn(f"The cached chunk {printable(str(path))} is damaged, and is being encoded again.")
            documents = encode()
            try:
                held.publish(serialize(key, documents))
            except OSError as error:
                self._cannot_write(error)
        # Mapped tokens are shared by the ranks of a node and cost no private memory.
        found = _read(path, key, tokens)
        return documents if found is None else found

    def _cannot_write(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            warn(
                f"Cannot write to the cache {printable(str(self.folder))} ({error.strerror}). Batches are unaffected, "
                "but chunks are held in memory and encoded again in each pass. Free some space, or set cache_dir."
            )


def _read(path: Path, key: str, tokens: bool) -> Documents | None:
    try:
        return deserialize(key, map_file(path), tokens=tokens)
    except (OSError, Damaged):
        return None
