"""The escaping that tells the special tokens that a template writes from the same text in a record."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any

from stepfeed.encode.rendered import RenderedText
from stepfeed.encode.tokenizer.base import MARK
from stepfeed.errors import BadRecord

_HIDDEN = "\ufdd1"  # a noncharacter, like MARK
_HIDDEN_AS_RENDERED = rf"(?:{_HIDDEN}|\\+ufdd1)"  # a template may write it as JSON


class SpecialTokens:
    """A tokenizer's special tokens. To escape them, `hide` a record's values, render them, and `mark` the result."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._tokens = sorted(tokens, key=len, reverse=True)
        self._numbers = {token: number for number, token in enumerate(self._tokens)}
        self._pattern = re.compile(_any_of(self._tokens) or "(?!)")
        # A pattern that begins with a fixed character is found many times as fast.
        groups = _group_by_start(self._tokens)
        self._by_start = {start: re.compile(_any_of(group)) for start, group in groups.items()}
        self._hidden = re.compile(rf"{_HIDDEN_AS_RENDERED}(\d+){_HIDDEN_AS_RENDERED}")

    def find(self, value: object) -> str | None:
        """Return the first special token in a record's value, however deeply it is nested."""
        if isinstance(value, (dict, list)):
            value = "\0".join(_strings_in(value, []))  # one search is faster than one for each string
        if isinstance(value, str):
            for start, pattern in self._by_start.items():
                offset = value.find(start)
                if offset >= 0 and pattern.search(value, offset):
                    return value[slice(*self.first_range(value))]
        return None

    def first_range(self, text: str) -> tuple[int, int]:
        """Return where the text's first special token starts and stops, or (0, 0) if it has no special token."""
        match = self._pattern.search(text)
        return match.span() if match else (0, 0)

    def ends(self, text: str) -> bool:
        """Return whether the text ends with a special token."""
        return text.endswith(tuple(self._tokens))

    def blank(self, text: str) -> str:
        """Return the text with a space in place of each special token."""
        return text if self.find(text) is None else self._pattern.sub(" ", text)

    def hide(self, value: Any) -> Any:
        """Return a record's value with a placeholder for each special token."""
        if isinstance(value, str):
            refuse_marks(value)
            return self._pattern.sub(lambda match: f"{_HIDDEN}{self._numbers[match[0]]}{_HIDDEN}", value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return list(map(self.hide, value)) if isinstance(value, list) else value

    def are_hidden_in(self, text: str) -> bool:
        return self._hidden.search(text) is not None

    def mark(self, rendered: RenderedText) -> RenderedText:
        """Mark the special tokens in a rendering as real, and turn placeholders back into text."""
        edges = [0, *(edge for target in rendered.targets or () for edge in target), len(rendered.text)]
        text = ""
        moved = []
        for start, stop in itertools.pairwise(edges):
            piece = self._pattern.sub(lambda match: MARK + match[0], rendered.text[start:stop])
            text += self._hidden.sub(lambda match: self._tokens[int(match[1])], piece)
            moved.append(len(text))
        return RenderedText(text, list(zip(moved[:-1:2], moved[1::2], strict=True)), framed=False, marked=True)


def _strings_in(value: dict[Any, Any] | list[Any], found: list[str]) -> list[str]:
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, str):
            found.append(item)
        elif isinstance(item, (dict, list)):
            _strings_in(item, found)
    return found


def _group_by_start(texts: Sequence[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for text in texts:
        groups.setdefault(text[:1], []).append(text)
    return groups


def _any_of(texts: Sequence[str], levels: int = 2) -> str:
    """Return a pattern for `texts`, given longest first. It branches on their starts, since there may be a thousand."""
    if not levels:
        return "|".join(map(re.escape, texts))
    return "|".join(
        f"{re.escape(start)}(?:{_any_of([text[1:] for text in group], levels - 1)})"
        for start, group in _group_by_start(texts).items()
    )


def refuse_marks(text: str) -> None:
    if MARK in text or _HIDDEN in text:
        raise BadRecord("the text holds U+FDD0 or U+FDD1, which escape_special_tokens reserves. Remove it.")
