"""The stream of prompts. It is a pipeline with one record in each step, so it has a feed's formats and order."""

import dataclasses
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from stepfeed.batch.rows import RankInfo
from stepfeed.checks import check_choice
from stepfeed.config import schedules
from stepfeed.config.feed import FeedConfig
from stepfeed.documents import digest
from stepfeed.encode.chat.prompts import EncodedPrompt
from stepfeed.encode.options import EncodingOptions
from stepfeed.encode.recogniser import PROMPT_FIELDS
from stepfeed.encode.transforms.transform import Transform
from stepfeed.errors import ConfigError, RecipeChanged
from stepfeed.feed.cursor import Cursor
from stepfeed.feed.resume import resume
from stepfeed.feed.state import parse_state
from stepfeed.pipeline.bad_records import SkippedRecord
from stepfeed.pipeline.pipeline import Pipeline
from stepfeed.pipeline.window import LoadedWindow
from stepfeed.plan.phases import Amendment
from stepfeed.plan.windows import DEFAULT_WINDOW_BYTES
from stepfeed.sources.files import File
from stepfeed.sources.formats.detect import FORMATS
from stepfeed.sources.records import Record
from stepfeed.sources.source import Source, Sources, named_sources

RECORD = "record"  # the attachment that holds a prompt's record
_ANSWERS = ("answer", "completion", "output")  # allowed so that one Source serves fine-tuning too
_FIELD_NAMES = (*PROMPT_FIELDS, "system", "tools", "input", "context", "history", "images", "image", *_ANSWERS)


class Prompt(NamedTuple):
    """A record that a group of episodes is played from."""

    record: Record
    fields: Record  # the record under our names
    source: str
    file: str
    line: int
    epoch: int
    data: File
    ignored_fields: Sequence[str]  # its source's
    opened: list[Future[EncodedPrompt]]  # the group's episodes share what the first of them has encoded


@dataclass(frozen=True)
class PromptOptions:
    """How prompts are read and ordered. Each option is as for a feed."""

    seed: int = 0
    shuffle: bool = True
    shuffle_window: int = DEFAULT_WINDOW_BYTES
    epochs: float = 1
    skips_bad_records: bool = False
    cache_dir: str | os.PathLike[str] | None = None


class Prompts:
    """Gives the prompt of any number, to any thread."""

    def __init__(self, sources: Sources, options: PromptOptions) -> None:
        named = named_sources(sources)
        for name, source in named.items():
            if source.tokens is not None or source.epochs is not None:
                raise ConfigError(f"Source {name!r} has tokens or epochs, which prompts do not take. Give it a weight.")
        self._options = options
        self._renamings = {name: dict(source.fields or {}) for name, source in named.items()}
        self.ignored_fields = {name: [*(source.ignore_fields or ())] for name, source in named.items()}
        for renaming in self._renamings.values():
            for our_name in renaming:
                check_choice("A key of a prompt source's fields", our_name, _FIELD_NAMES)
        config = FeedConfig(
            sources={name: _carrying(name, source) for name, source in named.items()},
            encoding=EncodingOptions(keep_fields=[RECORD]),
            terms=Amendment(first_step=0, batch_size=((0, 1),), seq_len=2, weights=schedules.weights(named)),
            packing="none",
            **vars(options),
        )
        self.pipeline = Pipeline(config)
        self._lock = threading.Lock()

    def held_out(self, sources: Sources, shuffle: bool = False) -> "Prompts":
        """Return one pass over other sources, read in the same way. Their weights are ignored."""
        unweighted = [dataclasses.replace(source, weight=None) for source in named_sources(sources).values()]
        return Prompts(unweighted, dataclasses.replace(self._options, shuffle=shuffle, epochs=1))

    def first_state(self) -> dict[str, Any]:
        """Return the state of a feed at the start of this stream, which identifies the stream."""
        return Cursor(self.pipeline).state_dict()

    def read_commits_of(self, saved: Mapping[str, Any]) -> bool:
        """Read the commits on the Hub that a saved `first_state` names. Return whether other commits were read."""
        pipeline = self.pipeline
        pools = pipeline.pools_at(parse_state(saved).commits())
        if pools is pipeline.pools:
            return False
        with self._lock:
            pipeline.replace_pools(pools)
            pipeline.follow([pipeline.config.terms], pools)
        return True

    def check_same_stream(self, saved: Mapping[str, Any]) -> None:
        """Raise `StateMismatchError` unless a saved `first_state` gives this stream, however many passes it had."""
        state = self.first_state()
        try:
            resume(parse_state({**saved, "epochs": state["epochs"]}), parse_state(state), amend=False)
        except RecipeChanged as error:
            change = f"The prompts have changed, which no amendment allows. {error.change}"
            raise RecipeChanged(change, is_amendable=False) from None

    def count(self) -> int:
        """Count the prompts of all passes."""
        with self._lock:
            return self.pipeline.num_steps()

    def bad_records(self) -> list[SkippedRecord]:
        with self._lock:
            return self.pipeline.streams.skipped.records()

    def at(self, number: int) -> Prompt | None:
        """Return the prompt of this number, or None past the end."""
        with self._lock:
            try:
                batch, rows = self.pipeline.gather(number, RankInfo())
            except IndexError:
                return None
            [span] = rows.spans()
            assert isinstance(span.window, LoadedWindow)
            chunk, _ = span.window.record_of(span.number)
            place = span.locate()
        [record] = batch.fields[RECORD]
        fields = self.under_our_names(record, place.source)
        ignored = self.ignored_fields[place.source]
        return Prompt(record, fields, place.source, place.file, place.line, batch.epoch, chunk.file, ignored, [])

    def under_our_names(self, record: Record, source: str) -> Record:
        renamed = {ours: record.get(theirs) for ours, theirs in self._renamings[source].items()}
        hidden = PROMPT_FIELDS if renamed.keys() & PROMPT_FIELDS else ()
        return {name: value for name, value in record.items() if name not in hidden} | renamed

    def close(self) -> None:
        self.pipeline.close()


class _Carrier(Transform):
    """A transform that attaches each whole record to a document of two tokens, which saved states depend on."""

    def __call__(self, record: Record) -> Any:
        result = super().__call__(record)
        return list(map(_carry, result)) if isinstance(result, list) else _carry(result)

    def key_parts(self) -> list[str | None]:
        name, *arguments = super().key_parts()
        return [digest("prompts", name), *arguments]


def _carry(record: object) -> object:
    """Return the record that carries a prompt. Anything but a prompt stays as it is, and is dropped or refused."""
    return {"input_ids": [0, 0], RECORD: record} if record and isinstance(record, Mapping) else record


def _carrying(name: str, source: Source) -> Source:
    for option in ("chat_template", "template_args", "role_markers", "escape_special_tokens", "image_root"):
        if getattr(source, option) is not None:
            raise ConfigError(
                f"A source of prompts cannot have its own {option}, as {name!r} does. Set that of the rollouts."
            )
    return Source(
        source.path,
        name=name,
        weight=source.weight,
        format=source.format if source.format in FORMATS else None,
        columns=source.columns,
        ignore_fields=source.ignore_fields,
        transform=_Carrier(source.transform),
        version=source.version or "prompts",
        storage_options=source.storage_options,
        split=source.split,
        subset=source.subset,
    )
