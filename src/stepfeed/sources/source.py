"""`Source`: some files, and how to read them."""

import glob
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import PurePath
from typing import Any, TypeAlias

from stepfeed.errors import ConfigError, brief


@dataclass(frozen=True)
class Source:
    """A file, folder or glob, with options of its own.

    `name` labels it in `explain` and `stats`. `fields` maps stepfeed's field names to the file's, as in
    `{"text": "content"}`. `format` names the records' shape where it should not be recognised from their fields.
    Every other option overrides the `Feed` argument of the same name.
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    name: str | None = None
    format: str | None = None
    fields: Mapping[str, str] | None = None
    packing: str | None = None
    too_long: str | None = None
    drop_unknown: bool | None = None
    chat_template: str | os.PathLike[str] | None = None
    template_args: Mapping[str, Any] | None = None
    role_markers: bool | Mapping[str, str] | None = None
    train_on: str | None = None
    split_turns: bool | None = None
    escape_special_tokens: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike) or not os.fspath(self.path):
            raise ConfigError(f"A source must be a file, a folder, a glob or a Source, not {brief(self.path)}.")
        if self.name is not None and (not isinstance(self.name, str) or not self.name):
            raise ConfigError(f"A source's name must be a string that is not empty, not {brief(self.name)}.")


Sources: TypeAlias = str | os.PathLike[str] | Source | Sequence[str | os.PathLike[str] | Source]


def named_sources(sources: Sources) -> dict[str, Source]:
    """The sources by name, in order. A list of plain files is sorted, as a folder's files are."""
    listed: list[Any] = list(sources) if isinstance(sources, list | tuple) else [sources]
    if not listed:
        raise ConfigError("sources is empty. Give a file, a folder, a glob or a list of these.")
    if all(isinstance(item, str | os.PathLike) and os.path.isfile(item) for item in listed):
        listed.sort(key=os.path.abspath)
    named: dict[str, Source] = {}
    given = {item.name for item in listed if isinstance(item, Source)}
    for number, item in enumerate(listed, 1):
        source = item if isinstance(item, Source) else Source(item)
        name = source.name or _default_name(os.fspath(source.path))
        if source.name is None and (name in named or name in given):
            name = f"{name}#{number}"
        if name in named:
            raise ConfigError(f"Two sources are named {name!r}. Give each a name of its own.")
        named[name] = source
    return named


def _default_name(path: str) -> str:
    """For display only: neither the order nor the state depends on it."""
    place = PurePath(os.path.abspath(path))
    if os.path.isfile(path):
        return place.stem
    return next(part for part in reversed(place.parts) if not glob.has_magic(part))
