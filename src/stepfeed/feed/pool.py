"""The pool: sources that are shuffled and packed together, and the way to each of their chunks' documents."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from stepfeed.documents import Documents, digest
from stepfeed.encode.encoder import Encoder, Records
from stepfeed.encode.options import Encoding
from stepfeed.encode.tokenizer.base import Backend, Tokenizer
from stepfeed.errors import ConfigError, DataError, check_choice, printable
from stepfeed.plan.packing import PACKINGS, TOO_LONG
from stepfeed.sources.chunks import Chunk, Chunks
from stepfeed.sources.files import File, list_files
from stepfeed.sources.source import Source


class Pool:
    def __init__(
        self,
        sources: Mapping[str, Source],
        encoding: Encoding,
        tokenizer: Callable[[], Tokenizer | None],
        packing: str,
        too_long: str,
    ) -> None:
        self.names = list(sources)
        self._files = [list_files(str(source.path)) for source in sources.values()]
        self.chunks = Chunks(self._files)
        self.tokenizer = tokenizer()  # after the listing, so that a mistyped path fails before any download
        self._encoders = _encoders([encoding.of(source) for source in sources.values()], self.tokenizer)
        self._refuse_repeats()
        self._backends: list[Callable[[], Backend]] = [
            encoder.checked_backend(name, functools.partial(_sample, self.chunks, number))
            for number, (name, encoder) in enumerate(zip(self.names, self._encoders, strict=True))
        ]
        wishes = {self._wish(number, source, packing, too_long): name for number, (name, source) in enumerate(sources.items())}
        if len(wishes) > 1:
            listed = "; ".join(f"{name!r} wants packing={wish[0]!r}, too_long={wish[1]!r}" for wish, name in wishes.items())
            raise ConfigError(f"Sources in one pool are packed together, but {listed}. Set one packing for them all.")
        [(self.packing, self.too_long)] = wishes

    def key(self, chunk: Chunk) -> str:
        return digest(self._encoders[chunk.source].key, self.chunks.version(chunk))

    def encode(self, chunk: Chunk) -> Documents:
        with self.chunks.blaming(chunk):
            return self._encoders[chunk.source].encode(self.chunks.records(chunk), self._backends[chunk.source])

    def encoding(self) -> dict[str, Any]:
        """Each encoding option's value, or its values file by file where the sources differ."""
        options: dict[str, Any] = {}
        for name in {name: None for encoder in self._encoders for name in encoder.identity}:
            values = [encoder.identity.get(name) for encoder in self._encoders]
            same = all(value == values[0] for value in values)
            options[name] = values[0] if same else list(zip(values, map(len, self._files), strict=True))
        return options

    def _wish(self, number: int, source: Source, packing: str, too_long: str) -> tuple[str, str]:
        packing = check_choice("packing", source.packing or packing, ("auto", *PACKINGS))
        too_long = check_choice("too_long", source.too_long or too_long, TOO_LONG)
        masked = self._starts_masked(number, source)
        return ("whole" if masked else "concat") if packing == "auto" else packing, too_long

    def _starts_masked(self, number: int, source: Source) -> bool:
        """Reading the first record also makes the commonest mistakes fail here, not at the first step."""
        for chunk in map(self.chunks.__getitem__, self.chunks.of_source(number)):
            with self.chunks.blaming(chunk):
                for line, record in self.chunks.records(chunk):
                    return self._encoders[number].has_mask(line, record)
        files = self._files[number]
        place = files[0].path if len(files) == 1 else str(source.path)
        raise DataError("the source is empty: it has no records. Check that the data was written.", place)

    def _refuse_repeats(self) -> None:
        seen: dict[tuple[File, str], str] = {}
        for name, files, encoder in zip(self.names, self._files, self._encoders, strict=True):
            for file in files:
                if (first := seen.setdefault((file, encoder.key), name)) != name:
                    raise ConfigError(
                        f"{printable(file.path)} is in both source {first!r} and source {name!r}, so its records "
                        "would be trained on twice in each pass. List it once."
                    )


def _encoders(encodings: list[Encoding], tokenizer: Tokenizer | None) -> list[Encoder]:
    """Neighbours with equal options share one, as a long list of shards does."""
    return [
        encoder
        for encoding, alike in itertools.groupby(encodings)
        for encoder in [Encoder(encoding, tokenizer)] * len(list(alike))
    ]


def _sample(chunks: Chunks, source: int) -> Iterator[Records]:
    """Fixed places, so that every rank and every restart reaches the same verdict."""
    numbers = chunks.of_source(source)
    for number in sorted({numbers[0], numbers[len(numbers) // 2], numbers[-1]}):
        yield _lazily(chunks, chunks[number])


def _lazily(chunks: Chunks, chunk: Chunk) -> Records:
    yield from chunks.records(chunk)
