"""Drafts: what a record has become just before it is a document."""

from typing import NamedTuple, TypeAlias

from stepfeed.documents import Array

Targets: TypeAlias = list[tuple[int, int]]


Where: TypeAlias = str | tuple[int, int] | None
"""A path or a URL as the record gives it; a start and a size in the data file; or None, for inside the record."""
PICTURES, MESSAGES = "\0pictures", "\0messages"
"""Keys of a document's attachments that no field has."""


class Picture(NamedTuple):
    """All that the cache holds of an image. The size is the upright one."""

    where: Where
    width: int
    height: int


class Text(NamedTuple):
    """Text that is yet to be tokenized."""

    text: str
    targets: Targets | None = None
    """The supervised characters, as ascending `[start, stop)`. None supervises everything."""
    framed: bool = True
    """Whether it gets the tokenizer's BOS and a closing EOS. A chat template writes its own."""
    marked: bool = False
    """Whether only the special tokens behind a `MARK` are real."""
    pictures: tuple[Picture, ...] = ()


class Tokens(NamedTuple):
    """Per-token arrays that a record brought along."""

    arrays: dict[str, Array]
    pictures: tuple[Picture, ...] = ()


Draft: TypeAlias = Text | Tokens
