"""Files that outlast a power cut, and folders that one run holds."""

import fcntl
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from stepfeed.documents import digest
from stepfeed.errors import ConfigError, printable

T = TypeVar("T")


def write_durably(path: Path, data: bytes) -> None:
    """Whole or not at all."""
    draft = path.with_name(f"{path.name}.part")
    with draft.open("wb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())
    draft.replace(path)
    sync_folder(path.parent)


def write_atomically(path: Path, data: bytes) -> None:
    """For what may be lost in a power cut, and may have several writers."""
    draft = path.with_name(f"{uuid.uuid4().hex}.part")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_sealed(path: Path, value: msgspec.Struct) -> None:
    """As JSON with a checksum."""
    fields = msgspec.json.decode(msgspec.json.encode(value))
    write_durably(path, msgspec.json.format(msgspec.json.encode(fields | {"checksum": digest(fields)})))


def read_sealed(path: Path, kind: type[T], version: int) -> T:
    """Raises `ValueError` with what is wrong. The checksum is of the fields as stored, so `kind` may gain others."""
    fields = msgspec.json.decode(path.read_bytes(), type=dict)
    if fields.pop("checksum", None) != digest(fields):
        raise ValueError("its checksum is wrong")
    if fields.get("version") != version:
        raise ValueError(f"it has version {fields.get('version')}, and this stepfeed knows {version}: upgrade it")
    return msgspec.convert(fields, kind)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def holding(folder: Path, option: str) -> Iterator[None]:
    """Two runs in one folder would remove each other's files. The kernel drops the lock of a killed one."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        stream = (folder / ".lock").open("w")
    except OSError as error:
        raise ConfigError(f"Cannot write to {printable(str(folder))} ({error.strerror}). Set {option}.") from None
    with stream:
        with suppress(OSError):  # a file system without locks
            try:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(
                    f"Another run is using {printable(str(folder))}. Stop it, or set another {option}."
                ) from None
        yield
