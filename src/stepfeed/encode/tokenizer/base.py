"""What encoders need from a tokenizer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from stepfeed.documents import Array, Ragged

MARK = "\ufdd0"
"""A noncharacter. In marked text, only a special token that follows it is one; the others are plain text."""


class Located(NamedTuple):
    """Token ids, and for each token the characters `[start, stop)` that it covers in its own text."""

    ids: Ragged
    chars: Array

    @staticmethod
    def of(texts: Sequence[tuple[Sequence[int] | Array, Sequence[tuple[int, int]] | Array]]) -> "Located":
        chars = [np.asarray(pairs, np.int64).reshape(-1, 2) for _, pairs in texts]
        return Located(Ragged.of([ids for ids, _ in texts], np.uint32), np.concatenate([_NO_CHARS, *chars]))

    def at(self, i: int) -> tuple[Array, Array]:
        return self.ids.at(i), self.chars[self.ids.offsets[i] : self.ids.offsets[i + 1]]

    def replace(self, which: Sequence[int], others: "Located") -> "Located":
        texts = [self.at(i) for i in range(len(self.ids.offsets) - 1)]
        for number, i in enumerate(which):
            texts[i] = others.at(number)
        return Located.of(texts)


_NO_CHARS = np.empty((0, 2), np.int64)


class Backend(Protocol):
    """Neither method adds a BOS or an EOS."""

    def encode(self, texts: list[str]) -> Ragged: ...

    def locate(self, texts: list[str]) -> Located: ...


class Tokenizer(ABC):
    identity: str
    """Equal for tokenizers that give equal ids, wherever they were loaded from."""
    prefix: list[int]
    """What the tokenizer puts before a text, such as its BOS."""
    suffix: list[int]
    named_tokens: dict[str, str]
    """`eos_token`, `pad_token` and so on."""
    special_tokens: Mapping[str, int]
    chat_templates: Mapping[str, str]
    reads_special_tokens = True
    """Whether a special token's text becomes that token in unmarked text."""

    @abstractmethod
    def size(self) -> int:
        """One more than the highest id."""

    @abstractmethod
    def token_id(self, token: str) -> int | None: ...

    @abstractmethod
    def backend(self, sample: list[str], source: str) -> Backend:
        """The fastest back end that is exact on this sample of a source."""

    @abstractmethod
    def locate_marked(self, texts: list[str]) -> Located: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """With special tokens spelled out."""

    def load(self) -> None:  # noqa: B027
        """Do the slow part of starting. Threads that call this together share the work."""

    def named_id(self, name: str) -> int | None:
        return self.token_id(self.named_tokens[name]) if name in self.named_tokens else None

    def unknown_id(self) -> int | None:
        """None where it has another job: GPT-2's is its EOS, and never stands for an unknown character."""
        unknown, others = self.named_id("unk_token"), map(self.named_id, ("eos_token", "bos_token"))
        return None if unknown in others or self.named_tokens.get("unk_token") == "<|endoftext|>" else unknown
