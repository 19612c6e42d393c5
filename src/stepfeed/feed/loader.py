"""Loads and plans windows in the background, ahead of need."""

import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from stepfeed.batch.window import Window
from stepfeed.cache.store import Cache
from stepfeed.documents import Array, Documents, offsets_of
from stepfeed.errors import BadRecord, StepfeedError
from stepfeed.feed.pool import Pool
from stepfeed.feed.workers import Workers
from stepfeed.plan.packing import Packer
from stepfeed.plan.windows import Windows
from stepfeed.sources.chunks import Chunk

T = TypeVar("T")

_PATIENCE_SECONDS = 30.0  # with a peer that holds a claim and may be stopped
_SPARE_WINDOWS = 2  # kept for `feed[step]`, besides those that iteration needs


class Loaded(NamedTuple):
    window: Window
    chunks: list[Chunk]
    counts: Counter[tuple[int, str]]
    """What encoding and packing left out, by source and kind."""


class Loader:
    def __init__(self, pool: Pool, windows: Windows, packer: Packer, cache: Cache, workers: int, prefetch: int) -> None:
        self._pool, self._windows, self._packer, self._cache = pool, windows, packer, cache
        self._worker_count, self._prefetch = workers, prefetch if workers else 0
        self._workers: Workers | None = None
        self._row_counts: dict[tuple[int, int], int] = {}
        self._encoded: list[None] = []  # appending is atomic, and `+= 1` is not
        self._reset()

    @property
    def encoded_chunks(self) -> int:
        return len(self._encoded)

    def window(self, epoch: int, window: int) -> Loaded:
        future = self._request(epoch, window)
        try:
            return _result(future)
        except Exception:
            self._futures.pop((epoch, window), None)  # asking again tries again
            raise

    def read_ahead(self, epoch: int, window: int, epochs: float) -> None:
        """Start on this window and the `prefetch` after it, and let go of all others."""
        wanted = [(epoch, window)]
        while len(wanted) <= self._prefetch and (following := self._windows.after(*wanted[-1]))[0] < epochs:
            wanted.append(following)
        self._running()
        self._pinned = set(wanted)
        self._futures = {key: future for key, future in self._futures.items() if key in self._pinned}
        for key in wanted:
            self._request(*key)

    def rows_in(self, epoch: int, window: int) -> int:
        """Encodes what is not cached yet, and reads no tokens of what is."""
        alike = self._packer.packing != "whole" and self._windows.count(0) == 1  # every pass has the same rows
        key = (0, 0) if alike else (epoch, window)
        if key not in self._row_counts:
            self._running()
            if (epoch, window) in self._futures:
                self._row_counts[key] = self.window(epoch, window).window.rows
            else:
                self._row_counts[key] = _result(self._submit(epoch, window, self._count, tokens=False))
        return self._row_counts[key]

    def stop(self) -> None:
        if self._workers is not None:
            self._workers.stop()

    def close(self) -> None:
        if self._workers is not None:
            self._workers.stop()
            self._workers.join()
        self._reset()

    def _reset(self) -> None:
        self._futures: dict[tuple[int, int], Future[Loaded]] = {}
        self._pinned: set[tuple[int, int]] = set()
        self._lock = threading.RLock()
        # A corpus of one or two windows meets the same chunks again while it still holds them.
        self._held: weakref.WeakValueDictionary[Chunk, Documents] = weakref.WeakValueDictionary()

    def _running(self) -> Workers:
        """Threads start at first need, and again after `close` or a fork."""
        if self._workers is None or not self._workers.usable:
            self._reset()
            self._workers = Workers(self._worker_count)
        return self._workers

    def _request(self, epoch: int, window: int) -> Future[Loaded]:
        self._running()
        with self._lock:
            future = self._futures.pop((epoch, window), None) or self._submit(epoch, window, self._plan, tokens=True)
            self._futures[epoch, window] = future
            for key in [key for key in self._futures if key not in self._pinned][:-_SPARE_WINDOWS]:
                del self._futures[key]
        return future

    def _submit(
        self, epoch: int, window: int, finish: Callable[[list[Chunk], list[Documents], int | None], T], *, tokens: bool
    ) -> Future[T]:
        workers = self._running()
        chunks = [self._pool.chunks[number] for number in self._windows.chunks(epoch, window).tolist()]
        # A chunk that someone else has claimed is passed over at first: that is how ranks split the work.
        attempts = [workers.submit(partial(self._attempt, chunk, tokens)) for chunk in chunks]

        def collect() -> T:
            found = [attempt.result() for attempt in attempts]
            deadline = time.monotonic() + _PATIENCE_SECONDS
            documents = [
                self._wait_for(chunk, tokens, workers, deadline) if known is None else known
                for chunk, known in zip(chunks, found, strict=True)
            ]
            return finish(chunks, documents, self._windows.key(epoch, window))

        return workers.submit(collect)

    def _attempt(self, chunk: Chunk, tokens: bool) -> Documents | None:
        documents = self._held.get(chunk)
        if documents is None:
            documents = self._cache.fetch(self._pool.key(chunk), partial(self._encode, chunk), tokens=tokens)
            if documents is not None and tokens:
                self._held[chunk] = documents
        return documents

    def _wait_for(self, chunk: Chunk, tokens: bool, workers: Workers, deadline: float) -> Documents:
        pause = 0.001
        while (documents := self._attempt(chunk, tokens)) is None:
            if not workers.usable:
                raise CancelledError
            if time.monotonic() > deadline:
                return self._encode(chunk)
            time.sleep(pause)
            pause = min(2 * pause, 0.05)
        return documents

    def _encode(self, chunk: Chunk) -> Documents:
        documents = self._pool.encode(chunk)
        self._encoded.append(None)
        return documents

    def _count(self, chunks: list[Chunk], documents: list[Documents], key: int | None) -> int:
        return self._packer.count(self._lengths(chunks, documents)[1], key)

    def _plan(self, chunks: list[Chunk], documents: list[Documents], key: int | None) -> Loaded:
        lengths, kept = self._lengths(chunks, documents)
        counts: Counter[tuple[int, str]] = Counter()
        for chunk, encoded in zip(chunks, documents, strict=True):
            counts.update({(chunk.source, kind): count for kind, count in encoded.counts.items()})
        if len(short := np.flatnonzero(kept < lengths)):
            sources = np.repeat([chunk.source for chunk in chunks], list(map(len, documents)))[short]
            for source, length, left in np.stack([sources, lengths[short], kept[short]], axis=1).tolist():
                kind = "truncated" if left else "dropped"
                counts[source, kind] += 1
                counts[source, f"{kind}_tokens"] += length - left
        return Loaded(Window(documents, self._packer.pack(kept, key)), chunks, counts)

    def _lengths(self, chunks: list[Chunk], documents: list[Documents]) -> tuple[Array, Array]:
        """Each document's length, and how much of it is kept."""
        lengths = np.concatenate([encoded.lengths for encoded in documents])
        packer = self._packer
        if packer.packing != "concat" and packer.too_long == "raise" and lengths.max(initial=0) > packer.seq_len:
            at, firsts = int((lengths > packer.seq_len).argmax()), offsets_of(list(map(len, documents)))
            number = int(firsts.searchsorted(at, "right")) - 1
            with self._pool.chunks.blaming(chunks[number]):
                raise BadRecord(
                    f"the document has {lengths[at]} tokens, and seq_len is {packer.seq_len}. "
                    'Raise seq_len, or set too_long to "truncate" or "drop".',
                    int(documents[number].lines[at - firsts[number]]),
                )
        return lengths, packer.kept(lengths, np.concatenate([encoded.first_targets for encoded in documents]))


def _result(future: Future[T]) -> T:
    try:
        return future.result()
    except CancelledError:
        raise StepfeedError("The feed was closed while this step was being prepared.") from None
