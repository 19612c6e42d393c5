"""The file that a command writes."""

from pathlib import Path
from typing import Annotated, TypeAlias

import typer

from stepfeed.errors import ConfigError, StorageError, printable

Output: TypeAlias = Annotated[Path, typer.Option("--output", "-o", help="The file to write.")]


def check_place(path: Path) -> None:
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise ConfigError(f"--output {printable(str(path))} is not a file in a folder that exists. Name another.")


def write_output(path: Path, data: bytes) -> None:
    try:
        path.write_bytes(data)
    except OSError as error:
        raise StorageError(f"Cannot write {printable(str(path))} ({error.strerror}). Name another --output.") from None
