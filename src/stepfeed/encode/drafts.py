"""Drafts: what a record has become just before it is a document."""

from typing import NamedTuple, TypeAlias

from stepfeed.documents import Array

Targets: TypeAlias = list[tuple[int, int]]


class Text(NamedTuple):
    """Text that is yet to be tokenized."""

    text: str
    targets: Targets | None = None
    """The supervised characters, as ascending `[start, stop)`. None supervises everything."""
    framed: bool = True
    """Whether it gets the tokenizer's BOS and a closing EOS. A chat template writes its own."""
    marked: bool = False
    """Whether only the special tokens behind a `MARK` are real."""


class Tokens(NamedTuple):
    """Per-token arrays that a record brought along."""

    arrays: dict[str, Array]


Draft: TypeAlias = Text | Tokens
