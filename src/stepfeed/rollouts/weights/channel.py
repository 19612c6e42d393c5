"""What the ways of broadcasting share: the steps of an update, and a group of the trainer and the servers' workers."""

import asyncio
import itertools
import socket
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from stepfeed.errors import EngineError, StepfeedError, brief
from stepfeed.rollouts.weights.policy import NamedTensor
from stepfeed.rollouts.weights.transports import Servers
from stepfeed.workers.threads import in_thread

_CLEANUP_SECONDS = 30.0


class Seating(NamedTuple):
    """The ranks of a new group, in which the trainer has rank 0."""

    size: int
    first_ranks: dict[Any, int]  # of each server's workers


class Channel(ABC):
    """One way to get buckets of tensors into paused servers."""

    def __init__(self, address: str | None, seconds: float) -> None:
        self._address = address
        self._seconds = seconds
        self._members: list[Any] | None = None  # the servers that have joined; None until the first update

    def check_server(self, server: Any) -> None:  # noqa: B027
        """Raise `EngineError` if the server cannot be reached in this way."""

    @contextmanager
    def updating(self, servers: Servers, label: str) -> Iterator[None]:
        """Open an update, and close it whatever happens. After a success, the servers have the label."""
        if self._members is None:  # a killed run may have left an update open
            servers.each(self._abandon)
            self._members = []
        self._is_open = False
        try:
            yield
        except BaseException:
            self._drop_group()
            self._members = []
            servers.each(self._abandon)
            raise
        servers.each(lambda server: self._finish(server, label))

    def send(self, servers: Servers, bucket: list[NamedTensor]) -> None:
        _, first_tensor = bucket[0]
        if not self._is_open:
            if self._members != list(servers):
                servers.each(self._leave)
                self._drop_group()
                self._form_group(servers, first_tensor.device)
                self._members = list(servers)
            servers.each(self._begin)
            self._is_open = True
        if self._members != list(servers):
            raise EngineError(f"The broadcast failed ({servers.outages[-1]}). Publish again.")
        self._send(servers, bucket, first_tensor.device)

    async def close(self, servers: Servers) -> None:
        if self._members is not None:
            await servers.on_each(self._leave)
        self._drop_group()

    @abstractmethod
    def _form_group(self, servers: Servers, device: Any) -> None: ...

    @abstractmethod
    def _drop_group(self) -> None:
        """Close this side's connections, which frees the servers that still wait for a tensor."""

    @abstractmethod
    def _send(self, servers: Servers, bucket: list[NamedTensor], device: Any) -> None: ...

    @abstractmethod
    async def _begin(self, server: Any) -> None: ...

    @abstractmethod
    async def _finish(self, server: Any, label: str) -> None: ...

    @abstractmethod
    async def _abandon(self, server: Any) -> None:
        """End any open update. Errors are ignored, since there may be none."""

    @abstractmethod
    async def _leave(self, server: Any) -> None:
        """Take the server out of any group. Errors are ignored."""

    def _listen(self, servers: Servers) -> socket.socket:
        """Return a socket on which the servers can meet the trainer."""
        return socket.create_server((self._address or _address_towards(servers[0].name), 0))

    def _run_both_sides(
        self, servers: Servers, remote: Callable[[Any], Awaitable[object]], local: Callable[[], Any]
    ) -> Any:
        """Run `remote` for each server, and return the result of `local`. Each side blocks until the other acts."""
        first_failure: Future[None] = Future()

        async def run_remote(server: Any) -> None:
            try:
                await remote(server)
            except Exception as error:
                if not first_failure.done():
                    first_failure.set_exception(error)
                raise

        remote_side = servers.start(run_remote)
        local_side = in_thread(local)  # the thread is left behind if a server fails
        try:
            for side in (local_side, remote_side):
                if not wait([side, first_failure], self._seconds, FIRST_COMPLETED).done:
                    raise TimeoutError(f"it took more than {self._seconds:g} s")
                if first_failure.done():
                    first_failure.result()  # raises
                side.result()
        except Exception as error:  # torch raises several kinds
            raise EngineError(f"The broadcast failed ({brief(str(error), 300)}). Publish again.") from error
        return local_side.result()


def seat(servers: Servers) -> Seating:
    workers: dict[Any, int] = {}

    async def count_workers(server: Any) -> None:
        workers[server] = await server.workers()

    servers.each(count_workers)
    if not servers:
        raise EngineError(f"No server is left to broadcast to: {servers.outages[-1]}.")
    *first_ranks, size = itertools.accumulate((workers[server] for server in servers), initial=1)
    return Seating(size, dict(zip(servers, first_ranks, strict=True)))


def describe(bucket: list[NamedTensor], dtypes_key: str) -> dict[str, Any]:
    """Return the names, types and shapes of a bucket's tensors, for a request's body."""
    return {
        "names": [name for name, _ in bucket],
        dtypes_key: [str(tensor.dtype).removeprefix("torch.") for _, tensor in bucket],
        "shapes": [list(tensor.shape) for _, tensor in bucket],
    }


async def post_cleanup(server: Any, path: str, body: object = None) -> None:
    with suppress(StepfeedError, TimeoutError):
        await asyncio.wait_for(server.post(path, body), _CLEANUP_SECONDS)


def _address_towards(url: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((urlsplit(url).hostname, urlsplit(url).port or 80))  # sends nothing
        return str(probe.getsockname()[0])
