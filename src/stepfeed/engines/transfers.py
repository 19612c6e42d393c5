"""The interface by which hidden states arrive from a server, and its implementation with files in a shared folder."""

import fcntl
import glob
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Protocol

from stepfeed.engines.engine import HiddenStates, Invalid
from stepfeed.errors import EngineError, brief, printable, warn
from stepfeed.tensor_files import Unreadable, open_tensors

_LAG_SECONDS = 2.0  # how long a shared folder may take to show a file once its lock is free


class Transfer(Protocol):
    """A way to receive hidden states. A handle is the `kv_transfer_params` of a reply. All methods block."""

    def check(self, handle: Mapping[str, Any]) -> None:
        """Raise unless the handle is safe to pass to the other methods."""

    def is_ready(self, handle: Mapping[str, Any]) -> bool:
        """Return whether the server has finished writing the hidden states. Its reply comes before that."""

    def read(self, handle: Mapping[str, Any]) -> HiddenStates: ...

    def remove(self, handle: Mapping[str, Any]) -> None: ...

    def sweep(self, mark: str) -> None:
        """Remove what is left of the requests whose ids hold `mark`."""


class FileTransfer:
    """A transfer by files. vLLM locks `<path>.lock` until it has written `<path>`. The client must remove both."""

    def __init__(self, folder: str | None, unlocked_seconds: float) -> None:
        """A server may write without a lock. Such a file gets `unlocked_seconds` to become whole."""
        self._folder = folder and os.path.realpath(folder)
        self._unlocked_seconds = unlocked_seconds
        self._waiting_since: dict[str, float] = {}  # by path
        self._warned = False

    def check(self, handle: Mapping[str, Any]) -> None:
        if "hidden_states_path" not in handle:
            raise EngineError(
                f"The server hands its states over as {brief(list(handle), 200)}, not as files. If it uses Mooncake, "
                "set the teacher's mooncake."
            )
        if self._folder is None:
            raise EngineError(
                f"The server writes its states to files such as {brief(handle['hidden_states_path'], 200)}. Set the "
                "teacher's shared_storage_path to their folder: only files in it are read and removed."
            )
        self._path(handle)

    def is_ready(self, handle: Mapping[str, Any]) -> bool:
        path = self._path(handle)
        is_locked = _is_locked(f"{path}.lock")
        if is_locked or os.path.islink(path):  # `read` refuses a link
            return not is_locked
        with suppress(OSError, Unreadable), open_tensors(path, follow_link=False):
            return True
        waited = time.monotonic() - self._waiting_since.setdefault(path, time.monotonic())
        return waited > (self._unlocked_seconds if is_locked is None else _LAG_SECONDS)  # `read` says what is wrong

    def read(self, handle: Mapping[str, Any]) -> HiddenStates:
        path = self._path(handle)
        try:
            with open_tensors(path, follow_link=False) as file:
                return HiddenStates.read(file)
        except FileNotFoundError:
            raise Invalid(f"{printable(path)} never came. Is its folder shared with the server?") from None
        except (OSError, Unreadable) as error:
            raise Invalid(f"{printable(path)} cannot be read: {getattr(error, 'strerror', error)}") from None

    def remove(self, handle: Mapping[str, Any]) -> None:
        path = self._path(handle)
        self._waiting_since.pop(path, None)
        self._unlink(path)
        self._unlink(f"{path}.lock")

    def sweep(self, mark: str) -> None:
        for name in glob.glob(f"*{mark}*.safetensors*", root_dir=self._folder) if self._folder else ():
            self._unlink(f"{self._folder}/{name}")

    def _path(self, handle: Mapping[str, Any]) -> str:
        path = handle["hidden_states_path"]
        if isinstance(path, str) and path.endswith(".safetensors") and "\0" not in path:
            parent = os.path.realpath(os.path.dirname(path))
            if f"{parent}/".startswith(f"{self._folder}/"):
                return f"{parent}/{os.path.basename(path)}"
        raise EngineError(
            f"The server named {brief(path, 200)}, which is no safetensors file in shared_storage_path "
            f"({printable(str(self._folder))}), so it was neither read nor removed. Check that folder."
        )

    def _unlink(self, path: str) -> None:
        try:
            with suppress(FileNotFoundError):
                os.unlink(path)
        except OSError as error:
            if not self._warned:
                self._warned = True
                warn(f"Cannot remove {printable(path)} ({error.strerror}), so the folder fills up. Check your rights.")


def _is_locked(path: str) -> bool | None:
    """Return None if there is no lock file, or if the file system has no locks."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    finally:
        os.close(descriptor)
    return False
