"""A tokenizer given by a `tokenizer.json`: fastokens where it proves exact, `tokenizers` otherwise."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from stepfeed.documents import digest
from stepfeed.encode.tokenizer.base import Backend, Located, Tokenizer
from stepfeed.encode.tokenizer.definition import Definition
from stepfeed.encode.tokenizer.exact import Exact
from stepfeed.encode.tokenizer.fast import Fast
from stepfeed.encode.tokenizer.probe import PROBE
from stepfeed.errors import ConfigError, brief, warn
from stepfeed.once import Once


class _Backends:
    """Loaded only when a chunk has to be encoded, which takes about a second. A warm run never does."""

    def __init__(self, data: bytes) -> None:
        self.definition = definition = Definition.parse(data)
        self.frame = definition.frame()
        self.identity = digest(definition.identity(), self.frame)
        self.exact = exact = Once(lambda: Exact(definition))
        self.marked = Once(lambda: Exact(definition, marked=True))
        self.fast = Once(lambda: Fast.load(definition, exact.get))


_backends = functools.lru_cache(maxsize=4)(_Backends)  # a training and a validation feed share theirs


class DefinedTokenizer(Tokenizer):
    def __init__(self, data: bytes, named_tokens: Mapping[str, str], chat_templates: Mapping[str, str]) -> None:
        try:
            self._backends = _backends(data)
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise ConfigError(f"This is not a valid tokenizer.json ({error}). Check the tokenizer.") from error
        self.identity = self._backends.identity
        self.prefix, self.suffix = self._backends.frame
        self.named_tokens, self.chat_templates = dict(named_tokens), chat_templates
        added = self._backends.definition.added_tokens
        self._added = {token.content: token.id for token in added}
        self.special_tokens = {token.content: token.id for token in added if token.special}
        self._probed = Once(self._probe)

    def size(self) -> int:
        return max([*self._backends.definition.vocabulary.values(), *self._added.values()]) + 1

    def token_id(self, token: str) -> int | None:
        return self._added.get(token, self._backends.definition.vocabulary.get(token))

    def load(self) -> None:
        self._backends.fast.start()
        self._backends.exact.get()

    def backend(self, sample: list[str], source: str) -> Backend:
        fast = self._probed.get()
        if fast is not None and self._agrees(fast, sample, f"source {source!r}"):
            return fast
        return self._backends.exact.get()

    def locate_marked(self, texts: list[str]) -> Located:
        return self._backends.marked.get().locate(texts)

    def decode(self, ids: Sequence[int]) -> str:
        return self._backends.exact.get().decode(ids)

    def _probe(self) -> Fast | None:
        fast = self._backends.fast.get()
        added = [f"{token} a{token}1 {token}{token}\n b" for token in list(self._added)[:32]]
        return fast if fast is not None and self._agrees(fast, PROBE + added, "this tokenizer") else None

    def _agrees(self, fast: Fast, texts: list[str], what: str) -> bool:
        ours, expected = fast.encode(texts), self._backends.exact.get().encode(texts)
        for i, text in enumerate(texts):
            if not np.array_equal(ours.at(i), expected.at(i)):
                warn(
                    f"fastokens and tokenizers give different ids for {brief(text)}, so {what} uses tokenizers: "
                    "the ids are right, and encoding is slower."
                )
                return False
        return True
