"""Tells the special tokens that a template writes from the same text in a record."""

import itertools
import re
from collections.abc import Collection
from typing import Any

from stepfeed.encode.drafts import Text
from stepfeed.encode.tokenizer.base import MARK
from stepfeed.errors import BadRecord

_HIDDEN = "\ufdd1"  # a noncharacter, like MARK
_HIDDEN_AS_RENDERED = rf"(?:{_HIDDEN}|\\+ufdd1)"  # a template may write it as JSON


class Specials:
    def __init__(self, tokens: Collection[str]) -> None:
        self._tokens = sorted(tokens, key=len, reverse=True)
        self._numbers = {token: number for number, token in enumerate(self._tokens)}
        self._pattern = re.compile("|".join(map(re.escape, self._tokens)) or "(?!)")
        self._starts = {token[:2] for token in tokens}  # looking for these is ten times as fast as the pattern
        self._hidden = re.compile(rf"{_HIDDEN_AS_RENDERED}(\d+){_HIDDEN_AS_RENDERED}")

    def are_in(self, text: str) -> bool:
        return self.within(text) is not None

    def within(self, value: object) -> str | None:
        """The first in a record's value, however deep."""
        if isinstance(value, str):
            found = any(map(value.__contains__, self._starts)) and self._pattern.search(value)
            return found[0] if found else None
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            if (token := self.within(item)) is not None:
                return token
        return None

    def first_in(self, text: str) -> tuple[int, int]:
        """Where the first starts and stops; (0, 0) without one."""
        return found.span() if (found := self._pattern.search(text)) else (0, 0)

    def hide(self, value: Any) -> Any:
        """A record's value with a placeholder for each special token."""
        if isinstance(value, str):
            refuse_marks(value)
            return self._pattern.sub(lambda found: f"{_HIDDEN}{self._numbers[found[0]]}{_HIDDEN}", value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return list(map(self.hide, value)) if isinstance(value, list) else value

    def are_hidden_in(self, text: str) -> bool:
        return self._hidden.search(text) is not None

    def mark(self, draft: Text) -> Text:
        """Marks the special tokens in a rendering as real, and turns placeholders back into text."""
        edges = [0, *(edge for target in draft.targets or () for edge in target), len(draft.text)]
        text, moved = "", []
        for start, stop in itertools.pairwise(edges):
            piece = self._pattern.sub(lambda found: MARK + found[0], draft.text[start:stop])
            text += self._hidden.sub(lambda found: self._tokens[int(found[1])], piece)
            moved.append(len(text))
        return Text(text, list(zip(moved[:-1:2], moved[1::2], strict=True)), framed=False, marked=True)


def refuse_marks(text: str) -> None:
    if MARK in text or _HIDDEN in text:
        raise BadRecord("the text holds U+FDD0 or U+FDD1, which escape_special_tokens reserves. Remove it.")
