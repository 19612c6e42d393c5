"""A SentencePiece model. As in that library, a text gets no BOS, and `</s>` in a text is plain text."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from stepfeed.documents import Ragged, digest
from stepfeed.encode.tokenizer.base import MARK, Backend, Located, Tokenizer
from stepfeed.errors import ConfigError


class PieceTokenizer(Tokenizer):
    reads_special_tokens = False

    def __init__(self, model: bytes) -> None:
        try:
            import sentencepiece
        except ImportError:
            raise ConfigError("A .model tokenizer needs sentencepiece: pip install sentencepiece") from None
        self._pieces: Any = sentencepiece.SentencePieceProcessor()
        try:
            self._pieces.LoadFromSerializedProto(model)
        except (RuntimeError, ValueError, OSError) as error:
            raise ConfigError("This is not a SentencePiece model. Give the model's folder or Hub name.") from error
        self.identity = digest(model)
        self.prefix, self.suffix, self.chat_templates = [], [], {}
        ids = {f"{name}_token": getattr(self._pieces, f"{name}_id")() for name in ("bos", "eos", "pad", "unk")}
        self.named_tokens = {name: self._pieces.id_to_piece(number) for name, number in ids.items() if number >= 0}
        self.special_tokens = {token: ids[name] for name, token in self.named_tokens.items()}
        self._marked = re.compile(f"{MARK}({'|'.join(map(re.escape, self.special_tokens))})")

    def size(self) -> int:
        return int(self._pieces.get_piece_size())

    def token_id(self, token: str) -> int | None:
        number: int = self._pieces.piece_to_id(token)
        return number if self._pieces.id_to_piece(number) == token else None

    def backend(self, sample: list[str], source: str) -> Backend:
        return self

    def encode(self, texts: list[str]) -> Ragged:
        return Ragged.of(self._pieces.encode(texts, num_threads=1), np.uint32)

    def locate(self, texts: list[str]) -> Located:
        return Located.of([self._locate(text, 0) for text in texts])

    def locate_marked(self, texts: list[str]) -> Located:
        located = []
        for text in texts:
            ids: list[int] = []
            chars: list[tuple[int, int]] = []
            at = 0
            for special in [*self._marked.finditer(text), None]:
                plain_ids, plain_chars = self._locate(text[at : special.start() if special else None], at)
                ids += plain_ids
                chars += plain_chars
                if special:
                    ids.append(self.special_tokens[special[1]])
                    chars.append(special.span())
                    at = special.end()
            located.append((ids, chars))
        return Located.of(located)

    def decode(self, ids: Sequence[int]) -> str:
        names = {number: token for token, number in self.special_tokens.items()}
        runs = itertools.groupby((number for number in ids if number < self.size()), names.__contains__)
        return "".join(
            "".join(map(names.__getitem__, run)) if special else self._pieces.decode(list(run)) for special, run in runs
        )

    def _locate(self, text: str, shift: int) -> tuple[list[int], list[tuple[int, int]]]:
        encoded = self._pieces.encode(text, return_type="offset_mapping")
        return encoded["ids"], [(start + shift, stop + shift) for start, stop in encoded["offsets"]]
