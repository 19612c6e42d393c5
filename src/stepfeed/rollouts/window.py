"""A step of the journal as `StepRows`, so that it is gathered, decoded and explained just as a feed's step is."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from stepfeed.batch.arrays import as_torch
from stepfeed.batch.batch import Batch
from stepfeed.batch.gather import Part
from stepfeed.batch.rows import BatchFormat, RankInfo, StepRows
from stepfeed.batch.sources import SpanSources
from stepfeed.batch.window import SpanImages, SpanRef, Window
from stepfeed.checks import check_int
from stepfeed.documents import Span
from stepfeed.errors import ConfigError, printable
from stepfeed.media.access import Picture
from stepfeed.pipeline.prefetch import Prefetcher
from stepfeed.plan.packing import Packer
from stepfeed.rollouts.journal import Journal, JournalEntry
from stepfeed.rollouts.steps import EXPERTS, attachments_of, versions_in

_KEPT_FIELDS = ("reward", "group", "episode", "stop_reason", "text")
_EXTRA_ARRAYS = {"logprobs": np.float32, "advantages": np.float32, "versions": np.int64}


@dataclass(frozen=True)
class EpisodeSpan(Span):
    """The place of an episode's sequence in a step, with the file and line of its prompt."""

    group: int
    reward: float
    advantage: float
    versions: tuple[int, int]  # of its oldest and its newest token
    stop_reason: str
    text: str
    episode: int = 0  # its number in the group; an agent's episode may have several sequences


class EpisodeWindow(Window):
    """The episodes of one step, packed into as many rows as they need."""

    def __init__(self, journal: Journal, entry: JournalEntry) -> None:
        documents = journal.read_documents(entry)
        super().__init__([documents], Packer(entry.seq_len, entry.packing, "raise").pack(documents.lengths, entry.key))
        self.step = entry.after.step - 1
        self.episodes = [attachments_of(documents, number) for number in range(len(documents))]
        for _, members in itertools.groupby(self.episodes, lambda episode: episode["group"]):
            for number, episode in enumerate(members):
                episode.setdefault("episode", number)  # release 0.1.0 had one sequence for each episode
        self._documents = documents
        self._journal = journal
        self._entry = entry

    def step_rows(self, pad_id: int = 0) -> StepRows:
        extras: dict[str, Any] = dict(_EXTRA_ARRAYS)
        if EXPERTS in self.array_names:
            extras[EXPERTS] = self._documents.tokens[EXPERTS].dtype
        batch_format = BatchFormat(pad_id, None, extras, _KEPT_FIELDS, self._entry.packing != "none", None)
        epoch = min(episode["epoch"] for episode in self.episodes)
        parts = [Part(self, 0, self.rows)]
        return StepRows(self.step, epoch, self.rows, self._entry.seq_len, parts, None, batch_format)

    def batch(self, rank: RankInfo, pad_id: int, as_tensors: bool, pixels: Prefetcher) -> Batch:
        if not pixels.stages and any(episode["images"] for episode in self.episodes):
            raise ConfigError(f"Step {self.step} has images, so its batch needs the processor. Pass it.")
        rows = self.step_rows(pad_id)
        batch = rows.gather(rank)
        if EXPERTS in batch:  # a token's experts were gathered as one opaque value
            experts = batch[EXPERTS].view("<i2").reshape(*batch[EXPERTS].shape, *self.episodes[0]["experts"])
            batch[EXPERTS] = np.where(batch.token_mask[..., None, None], experts, np.int16(-1))
        if as_tensors:
            batch.update({key: as_torch(array) for key, array in batch.items()})
        return pixels.complete(batch, rows, rank)

    @cached_property
    def span_sources(self) -> SpanSources:
        return SpanSources([episode["source"] for episode in self.episodes], self.span_documents, self.row_spans)

    def attachments(self, span: int) -> dict[str, Any]:
        episode: dict[str, Any] = self.episodes[self.span_documents[span]]
        return episode

    def locate(self, span: SpanRef) -> EpisodeSpan:
        _, begin, stop = self.span_places[span.number].tolist()
        episode = self.attachments(span.number)
        facts = {name: episode[name] for name in ("source", "file", "line", "advantage", *_KEPT_FIELDS)}
        versions = versions_in(self._documents, begin, stop)
        return EpisodeSpan(span.row, span.start, stop - begin, token_offset=0, versions=versions, **facts)

    def images(self, span: int) -> SpanImages | None:
        stored = self.attachments(span)["images"]
        if not stored:
            return None
        digests = [digest for digest, _, _ in stored]
        pictures = [Picture(None, width, height) for _, width, height in stored]
        return SpanImages(pictures, lambda number: self._journal.read_image(digests[number]), digests=digests)


def entry_of(journal: Journal, step: int, needs_documents: bool = True) -> JournalEntry:
    """Return a past step's entry, or raise `IndexError`."""
    entry = journal.read_entry(step) if check_int("step", step) >= 0 else None
    if entry is None or (needs_documents and journal.was_pruned(step)):
        cause = " It keeps only its last steps, as keep_steps says." if journal.was_pruned(step) else ""
        raise IndexError(f"The journal {printable(str(journal.folder))} has no step {step}.{cause}")
    return entry
