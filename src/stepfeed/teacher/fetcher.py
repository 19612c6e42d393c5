"""Gets a span's hidden states: from the files of `teacher.stored`, else from the cache, else from an engine."""

import asyncio
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from stepfeed.batch.arrays import as_numpy
from stepfeed.batch.batch import Batch
from stepfeed.batch.window import SpanRef
from stepfeed.documents import Array
from stepfeed.encode.images.for_engines import EngineMedia
from stepfeed.engines.background import Background
from stepfeed.engines.embedded_states import EmbeddedStates, Row, SpanInRow
from stepfeed.engines.engine import Extractor, Failure, HiddenStates, Invalid, Refused
from stepfeed.engines.mooncake import Mooncake
from stepfeed.engines.pool import EnginePool
from stepfeed.engines.server import Server
from stepfeed.engines.transfers import FileTransfer, Transfer
from stepfeed.engines.vllm_states import Extraction, VllmStates
from stepfeed.errors import BadRecord, ConfigError, EngineError, StorageError, printable
from stepfeed.notices import Notices
from stepfeed.teacher.cache import StatesCache
from stepfeed.teacher.samples import check_form, quantized, restored
from stepfeed.teacher.stored import StoredStates
from stepfeed.teacher.teacher import Teacher, embedded_model, engine_layers
from stepfeed.workers.threads import result_of

ORIGINS = ("stored", "cached", "generated")
_POLL_SECONDS = 0.02


class Missing(EngineError):
    """The error for hidden states that are not on disk, when `on_missing` forbids generating them."""


class HiddenStateRequest(NamedTuple):
    """A request for the hidden states of one span."""

    ids: Array
    span: SpanRef
    deliver: Callable[[Array], None] | None  # gets `[tokens, layers, hidden]` in a thread; None to only cache them
    read_images: Callable[[], EngineMedia] | None
    in_row: SpanInRow | None  # its place in a row that the embedded engine runs at once

    def hand_over(self, values: Array) -> None:
        if self.deliver is not None:
            self.deliver(values)


def requests_for(
    batch: Batch, spans: Iterable[SpanRef], deliveries: Sequence[Callable[[Array], None]] | None = None
) -> list[HiddenStateRequest]:
    """Make a request for each span of a batch. Spans of one row may run together, but a span with images runs alone."""
    rows = defaultdict[int, Row](Row)
    requests = []
    for number, (place, span) in enumerate(zip(batch.places(), spans, strict=True)):
        ids = as_numpy(batch["input_ids"])[place.at].copy()
        deliver = None if deliveries is None else deliveries[number]
        if images := span.images():
            requests.append(HiddenStateRequest(ids, span, deliver, images.for_engine, None))
        else:
            requests.append(HiddenStateRequest(ids, span, deliver, None, rows[place.row].add(ids)))
    return requests


class HiddenStateFetcher:
    """A service that answers requests for hidden states in background threads."""

    def __init__(self, teacher: Teacher, cache_folder: Path, threads: int, seq_len: int, notices: Notices) -> None:
        self._teacher = teacher
        self._seq_len = seq_len
        self._notices = notices
        self.background = Background(threads)
        folder = Path(teacher.cache) if isinstance(teacher.cache, str) else cache_folder
        self.cache = StatesCache(teacher, folder) if teacher.cache else None
        self._stored = StoredStates(None if teacher.stored is True else teacher.stored) if teacher.stored else None
        self._pool: EnginePool[Extractor] | None = None
        self._model_wanted = False
        self._model = Future[Any]()
        self._engine_slots = asyncio.Semaphore(teacher.concurrency)
        self._path_locks = weakref.WeakValueDictionary[Path, asyncio.Lock]()

    def submit(self, requests: Sequence[HiddenStateRequest]) -> list[Future[str]]:
        for request in requests:
            highest = int(request.ids.max())
            if highest >= self._teacher.model.vocabulary:
                span = request.span.locate()
                raise ConfigError(
                    f"{printable(span.file)}:{span.line} has the token id {highest}, and the teacher's vocabulary has "
                    f"{self._teacher.model.vocabulary}. Use the teacher's own tokenizer."
                )
        return self.background.submit_all(list(map(self._fetch, requests)))

    def outcome(self, future: Future[str]) -> str | Missing | Failure:
        """Wait for a request. Return the origin of its hidden states, or the reason why it has none.

        The embedded model is loaded here, in the caller's thread: loading changes torch's default dtype for a while,
        and each thread has a current GPU of its own.
        """
        if not (future.done() or self._model.done()):
            finished = threading.Event()
            future.add_done_callback(lambda done: finished.set())
            while not finished.wait(_POLL_SECONDS):
                if self._model_wanted and not self._model.done():
                    self._model.set_result(embedded_model(self._teacher))
        try:
            return result_of(future)
        except (Missing, Failure) as error:
            return error.with_traceback(None)  # the traceback would keep the batch alive

    async def _fetch(self, request: HiddenStateRequest) -> str:
        try:
            media = await self.background.blocking(request.read_images) if request.read_images else None
            return await self._fetch_with_media(request, media)
        except BadRecord as bad:
            raise Refused(bad.reason) from None

    async def _fetch_with_media(self, request: HiddenStateRequest, media: EngineMedia | None) -> str:
        path = None if self.cache is None else self.cache.path(request.ids, media.key if media else "")
        # Prefetching may request the same span for the next pass before its hidden states are cached.
        async with nullcontext() if path is None else self._path_locks.setdefault(path, asyncio.Lock()):
            if path or self._stored:
                origin = await self.background.blocking(self._deliver_from_disk, request, path)
                if origin is not None:
                    return origin
            if self._teacher.on_missing != "generate":
                raise Missing("its states are neither stored nor cached")
            if not self._teacher.urls:
                self._model_wanted = True
                await asyncio.shield(asyncio.wrap_future(self._model))
            async with self._engine_slots:
                self._pool = self._pool or self._new_engine_pool()
                await self._pool.run(partial(self._generate, request, media, path))
            return "generated"

    def _deliver_from_disk(self, request: HiddenStateRequest, path: Path | None) -> str | None:
        """Deliver stored or cached hidden states, and return their origin. Return None if neither can be used."""
        failure = None
        if self._stored is not None:
            try:
                if (states := self._stored.read(request.span.locate())) is not None:
                    request.hand_over(self._checked_values(request, states))
                    return "stored"
            except Invalid as error:
                failure = Invalid(f"{printable(self._stored.path(request.span.locate()))}: {error}")
                if self._teacher.strict:
                    raise failure from None
        if self.cache is not None and path is not None:
            try:
                if request.deliver is None and path.exists():
                    self.cache.limit.use(path)
                    return "cached"
                if (states := self.cache.read(path)) is not None:
                    request.hand_over(self._checked_values(request, states))
                    return "cached"
            except Invalid as error:
                failure = error
        if failure is not None:
            if self._teacher.on_missing != "generate":
                raise failure
            self._notices.add("damaged_files", f"States are generated anew, as {failure}.")
        return None

    async def _generate(
        self, request: HiddenStateRequest, media: EngineMedia | None, path: Path | None, engine: Extractor
    ) -> None:
        if isinstance(engine, EmbeddedStates) and request.in_row is not None:
            states = await engine.states_in_row(request.in_row)
        else:
            states = await engine.hidden_states(request.ids, media)
        await self.background.blocking(self._accept, request, path, states)

    def _accept(self, request: HiddenStateRequest, path: Path | None, states: HiddenStates) -> None:
        """Check, cache and deliver new hidden states. They are rounded as in the cache, so all passes are equal."""
        if self._teacher.cache_fp8:
            check_form(states, request.ids, len(engine_layers(self._teacher)), self._teacher.model.hidden)
            states = quantized(states)
        values = self._checked_values(request, states)
        if self.cache is not None and path is not None:
            try:
                self.cache.write(path, states if self._teacher.cache_fp8 else HiddenStates(request.ids, values))
            except StorageError as error:
                if request.deliver is None:
                    raise
                self._notices.add("unwritten_files", f"{error} Batches are unaffected.")
        request.hand_over(values)

    def _checked_values(self, request: HiddenStateRequest, states: HiddenStates) -> Array:
        check_form(states, request.ids, len(engine_layers(self._teacher)), self._teacher.model.hidden)
        return restored(states, self._teacher.dtype)

    def _new_engine_pool(self) -> EnginePool[Extractor]:
        teacher = self._teacher
        layers = engine_layers(teacher)
        transfer: Transfer = FileTransfer(teacher.shared_storage_path, teacher.connection.timeout / 4)
        if teacher.mooncake:
            transfer = Mooncake(teacher.mooncake, self._seq_len * len(layers) * teacher.model.hidden, self._notices)
        extraction = Extraction(layers, transfer, self._seq_len, self._notices)
        shared = self.background, teacher.model, teacher.served_name, extraction
        servers: list[Extractor] = [VllmStates(Server(url, teacher.connection), *shared) for url in teacher.urls]
        engines = servers or [EmbeddedStates(partial(embedded_model, teacher), layers, self._note_unpacked)]
        return EnginePool(engines, self.background, teacher.retries, self._note_retry)

    def _note_unpacked(self, reason: str) -> None:
        self._notices.add("unpacked", f"The teacher runs a span at a time, which is slower: {reason}.")

    def _note_retry(self, failure: Failure) -> None:
        self._notices.add("retries", f"A request for hidden states is made again, as {failure}.")
