"""The engines of a run, and the protocol that updates their weights."""

import asyncio
import heapq
import itertools
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from stepfeed.batch.arrays import import_torch
from stepfeed.documents import Array
from stepfeed.engines.background import LAST_SECONDS, Background
from stepfeed.engines.engine import Failure, Invalid, Refused, Unavailable
from stepfeed.engines.generation import GeneratedTokens, Generator, Request, Sampling
from stepfeed.engines.pool import EnginePool
from stepfeed.errors import EngineError, StepfeedError, brief
from stepfeed.notices import Notices
from stepfeed.rollouts.replicas import CONTROL_SECONDS, UNKNOWN, EngineConnector, Replica, with_timeout
from stepfeed.rollouts.weights.proof import Claim, Proof
from stepfeed.rollouts.weights.transports import Servers, Transport
from stepfeed.rollouts.weights.weights import Weights
from stepfeed.workers.threads import result_of

_LATE_SECONDS = 10.0  # after an update, the requests from before it are given up once none has ended for this long
_PING_SECONDS = 5.0  # the time between two pings of a busy server
_PROOF_SECONDS = 600.0  # the proof's request may wait behind running requests, or for kernels to compile
_NOTHING = GeneratedTokens([], [], "abort")


@dataclass(eq=False)
class Fleet:
    """The engines of a run. An engine gets no request unless it has the current weights."""

    background: Background
    transport: Transport
    sampling: Sampling
    vocabulary: int
    retries: int
    notices: Notices
    proof: Proof | None  # None for the embedded engine, and if the user has turned it off

    def __post_init__(self) -> None:
        self._replicas: dict[str, Replica] = {}
        self._pool = EnginePool[Replica]([], self.background, self.retries, self._report_retry)
        self._version = 0
        self._label: str | None = None  # the label of the current weights, or None until an update succeeds
        self._weights: Weights | None = None  # those weights, whose tensors have all been read
        self._claim: Claim | None = None
        self._reply_count = self._pause_count = 0
        self._change_lock = asyncio.Lock()  # held while weights change, or a replica joins or leaves
        self._paused = False
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []  # a heap of requests, by priority and arrival
        self._arrivals = itertools.count()

    async def add(self, connector: EngineConnector) -> None:
        if connector.name not in self._replicas:
            self._replicas[connector.name] = replica = Replica(connector, self._join)
            self._pool.add(replica)
            self.background.job(self._keep_pinging(replica))

    async def remove(self, name: str) -> None:
        """Remove a server. Its running requests are made again on the other servers."""
        if name not in self._replicas or len(self._replicas) == 1:
            cause = "the last server" if name in self._replicas else "not a server"
            raise EngineError(f"{name} cannot be removed: it is {cause} of these rollouts.")
        async with self._change_lock:
            replica = self._replicas.pop(name)
            self._pool.remove(replica)
            replica.disconnect()

    async def generate(
        self, request: Request, priority: int, preferred: Replica | None
    ) -> tuple[GeneratedTokens, int, Replica]:
        """Return the tokens, their weights' version and their replica. After a pause, low `priority` goes first."""
        failures: list[Unavailable] = []
        reply_counts: list[int] = []  # the fleet's count at each failure

        async def attempt(replica: Replica) -> tuple[GeneratedTokens, int, Replica]:
            while self._paused:
                turn = asyncio.Future[None]()
                heapq.heappush(self._waiting, (priority, next(self._arrivals), turn))
                await turn
            try:
                return *await self._generate_on(replica, request), replica
            except Unavailable as failure:
                failures.append(failure)
                reply_counts.append(self._reply_count)
                raise

        try:
            return await self._pool.run(attempt, preferred)
        except Unavailable as outage:
            # If the server is up, and other requests were served between the last tries, this request is at fault.
            if len(failures) > 2 and outage is failures[-1] and reply_counts[-1] > reply_counts[-2] > reply_counts[-3]:
                raise Refused(str(outage)) from None
            raise

    def publish(self, weights: Weights, logprobs: Array | None) -> None:
        """Give the engines new weights. The trainer's thread sends them while `_update` holds the engines paused.

        `logprobs` are the trainer's, of the proof's tokens.
        """
        outages = result_of(self.background.submit(self._prepare_update(weights)))
        self.transport.stage(weights)
        ready: Future[Servers] = Future()
        sent: Future[bool] = Future()
        claim: Future[Claim] = Future()
        succeeded = False
        update = self.background.submit(self._update(weights, outages, ready, sent, claim))
        try:
            wait([ready, update], return_when=FIRST_COMPLETED)
            if ready.done() and ready.result():
                self.transport.send(weights, ready.result())
                if self.proof is not None:
                    claim.set_result(self.proof.claim(weights, logprobs))
                succeeded = True
        finally:
            sent.set_result(succeeded)
            wait([update])
        servers = update.result()
        if not servers:
            raise EngineError(f"No server took the weights of version {weights.version}: {servers.outages[-1]}.")
        self.transport.retire(weights.label, servers)

    async def close(self) -> None:
        engines = [replica.engine for replica in self._replicas.values() if replica.engine is not None]
        with suppress(TimeoutError):
            await asyncio.wait_for(self.transport.close(Servers(engines, self.background)), LAST_SECONDS)

    async def _generate_on(self, replica: Replica, request: Request) -> tuple[GeneratedTokens, int]:
        """Return the replica's reply, and the version of the weights that made it."""
        engine = replica.engine
        label = self._label
        version = self._version
        pauses_before = self._pause_count
        if engine is None or replica.label != label:
            raise Unavailable(f"{replica.connector.name} does not have the current weights")
        task = self.background.job(engine.generate(request, label if self.transport.adapter_only else None))
        replica.requests.add(task)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            is_late = task in replica.late
            replica.requests.discard(task)
            replica.late.discard(task)
        interrupted = self._pause_count != pauses_before and replica.engine is engine
        if interrupted and task.cancelled():
            return self._lose_reply(), version
        if interrupted and isinstance(task.exception(), Unavailable):  # a paused server may answer 503
            return _NOTHING, version
        try:
            if task.cancelled():
                raise Unavailable(f"{engine.name} stopped answering, or left")
            generated = task.result().checked(request, self.vocabulary, engine.name)
            expected = "default" if self.transport.adapter_only or label is None else label
            # A paused server may also hold a request, and answer it with the new weights.
            if is_late and generated.labels == {self._label} != {label} and replica.label == self._label:
                return generated, self._version
            was_aborted = generated.reason == "abort" and self._pause_count == pauses_before + 1
            if is_late and generated.labels != {expected} and (generated.labels or not was_aborted):
                return self._lose_reply(), version
            if wrong := generated.labels - {expected}:
                raise Unavailable(f"{engine.name} generated with the weights {brief(min(wrong))}, not with this run's")
        except Unavailable:
            if replica.engine is engine:
                replica.engine = None
            raise
        if not (generated.tokens or interrupted):
            raise Invalid(f"{engine.name} aborted a request before its first token")
        if generated.reason == "length" and len(generated.tokens) < request.max_new_tokens:
            message = f"{engine.name} has cut an answer short of max_new_tokens. Raise its limits on length and cache."
            self.notices.add("cut_by_server", message)
        self._reply_count += 1
        return generated, version

    def _lose_reply(self) -> GeneratedTokens:
        """Count a request that outlived an update, and whose tokens could be of either version. It is made again."""
        self.notices.mark_told("lost_replies")
        return _NOTHING

    async def _connect(self, replica: Replica) -> Generator:
        replica.engine = None
        replica.was_tried = True
        engine = await with_timeout(replica.connector.name, replica.connector.connect())
        with suppress(StepfeedError):  # a killed run may have left the engine paused
            if not self._paused:
                await with_timeout(engine.name, engine.resume())
        await with_timeout(engine.name, engine.check_logprobs(self.sampling), 5 * CONTROL_SECONDS)
        return engine

    async def _join(self, replica: Replica) -> None:
        """Connect a new or returning replica, and give it the current weights if it may lack them."""
        engine = replica.engine or await self._connect(replica)
        adapter_only = self.transport.adapter_only
        async with self._change_lock:
            loaded = await with_timeout(engine.name, engine.label())
            if replica.was_updated and self._label is None:
                raise EngineError(f"A failed update has left {engine.name} with unknown weights. Publish again.")
            if loaded is not None and (adapter_only or self._label is None):
                fix = "Start" if adapter_only else "Call publish(policy) before the first batch, or start"
                raise EngineError(f"{engine.name} holds the weights {brief(loaded)}, of an earlier run. {fix} it anew.")
            replica.engine = engine
            if self._label is not None and (adapter_only or not loaded == replica.label == self._label):
                replica.label = UNKNOWN
                assert self._weights is not None
                await self._check_fit(replica, self._weights)
                replica.was_updated = not adapter_only
                await self._load_weights(engine, self._label)
                if self._claim is not None:
                    await self._prove(self._claim, self._label, engine)
            replica.label = self._label

    async def _check_fit(self, replica: Replica, weights: Weights) -> None:
        """Before a server is first sent weights, raise if it cannot take them, and see what it does without them."""
        engine = replica.engine
        if engine is None or replica.checked is engine:
            return
        self.transport.check_server(engine, weights)
        if self.proof is not None:
            is_untouched = not replica.was_updated and await with_timeout(engine.name, engine.label()) is None
            await with_timeout(engine.name, self.proof.meet(engine, is_untouched), _PROOF_SECONDS)
        replica.checked = engine

    async def _prove(self, claim: Claim, label: str, engine: Generator) -> None:
        assert self.proof is not None
        adapter = label if self.transport.adapter_only else None
        await with_timeout(engine.name, self.proof.check(engine, claim, adapter), _PROOF_SECONDS)

    async def _load_weights(self, engine: Generator, label: str) -> None:
        if self.transport.adapter_only:
            return await self.transport.load(engine, label)
        try:
            await with_timeout(engine.name, engine.pause())
            await self.transport.load(engine, label)
        finally:
            await with_timeout(engine.name, engine.resume())

    async def _prepare_update(self, weights: Weights) -> list[Unavailable]:
        """Connect the replicas that were never tried, or all replicas if none is connected. Return the failures."""

        async def connect(replica: Replica) -> None:
            replica.engine = replica.engine or await self._connect(replica)

        replicas = list(self._replicas.values())
        are_all_down = all(replica.engine is None for replica in replicas)
        chosen = [replica for replica in replicas if replica.engine or are_all_down or not replica.was_tried]
        servers = Servers(chosen, self.background)
        await servers.on_each(connect)
        engines = [replica.engine for replica in servers if replica.engine]
        for engine in engines:
            self.transport.check_server(engine, weights)  # before the work of staging
        if weights.checkpoint is not None:
            weights.dtype = await self.background.blocking(_common_dtype, engines, weights)
        return servers.outages

    async def _update(
        self,
        weights: Weights,
        outages: list[Unavailable],
        ready: Future[Servers],
        sent: Future[bool],
        claim: Future[Claim],
    ) -> Servers:
        """Pause the engines, set `ready`, wait for `sent`, resume them and prove the `claim`. Return those still up."""
        async with self._change_lock:
            connected = {replica.engine: replica for replica in self._replicas.values() if replica.engine is not None}
            servers = Servers(list(connected), self.background)
            servers.outages += outages
            succeeded = False
            try:
                await servers.on_each(lambda engine: self._check_fit(connected[engine], weights))
                async with self._pausing(connected, servers):
                    ready.set_result(servers)
                    was_sent = await asyncio.shield(asyncio.wrap_future(sent))
                if was_sent and claim.done():
                    await servers.on_each(partial(self._prove, claim.result(), weights.label))
                succeeded = was_sent
            finally:
                if succeeded and servers:
                    self._version = weights.version
                    self._label = weights.label
                    self._weights = weights
                    self._claim = claim.result() if claim.done() else None
                for engine, replica in connected.items():
                    if engine not in servers:
                        replica.engine = None
                    elif succeeded:
                        replica.label = weights.label
                        self._pool.readmit(replica)
                self._release_requests()
        if servers:
            for outage in servers.outages:
                message = f"A server missed an update, and gets no work until it has it: {outage}."
                self.notices.add("missed_updates", message)
        return servers

    @asynccontextmanager
    async def _pausing(self, connected: Mapping[Generator, Replica], servers: Servers) -> AsyncIterator[None]:
        """Pause the engines for a while, unless the weights are an adapter. New requests wait for their release."""
        if self.transport.adapter_only:
            yield
            return
        self._paused = True
        self._pause_count += 1
        try:
            await servers.on_each(lambda engine: with_timeout(engine.name, engine.pause()))
            for replica in connected.values():
                replica.label = UNKNOWN
                replica.was_updated = True
            yield
        finally:
            for replica in connected.values():
                replica.late |= {task for task in replica.requests if not task.done()}
                self.background.job(_give_up_when_silent(set(replica.late)))
            await _resume(list(connected), servers)

    def _release_requests(self) -> None:
        self._paused = False
        while self._waiting:
            _, _, turn = heapq.heappop(self._waiting)
            if not turn.done():
                turn.set_result(None)

    async def _keep_pinging(self, replica: Replica) -> None:
        """Disconnect the replica if it freezes. A generation may take an hour, so its timeout would notice too late."""
        while replica in self._replicas.values():
            await asyncio.sleep(_PING_SECONDS)
            if replica.requests and not self._paused:
                try:
                    await with_timeout(replica.connector.name, replica.connector.ping())
                except Unavailable:
                    replica.disconnect()
                except StepfeedError:
                    pass  # the replica's requests will report the error

    def _report_retry(self, failure: Failure) -> None:
        self.notices.add("retries", f"A request is made again, as {failure}.")


def _common_dtype(servers: Sequence[Any], weights: Weights) -> Any:
    """Return the type in which the servers hold their weights: by default their checkpoint's."""
    names = {server.facts.dtype or (weights.checkpoint and weights.checkpoint.dtype) for server in servers}
    if len(names) != 1 or not names <= {"bfloat16", "float16", "float32"}:
        return None
    return getattr(import_torch(), str(names.pop()))


async def _give_up_when_silent(requests: set[asyncio.Task[GeneratedTokens]]) -> None:
    """Wait while late replies keep arriving, and then cancel the rest."""
    while requests:
        ended, requests = await asyncio.wait(requests, timeout=_LATE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if not ended:
            for task in requests:
                task.cancel()
            return


async def _resume(engines: Sequence[Generator], servers: Servers) -> None:
    """Resume all engines, even if they have dropped out of `servers`. An engine that stays paused drops out."""
    calls = (with_timeout(engine.name, engine.resume()) for engine in engines)
    for engine, failure in zip(engines, await asyncio.gather(*calls, return_exceptions=True), strict=True):
        if failure is not None and engine in servers:
            servers.drop(engine, Unavailable(str(failure)))
