"""The members of a fleet, and the calls that are made to each of them."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from stepfeed.engines.engine import Unavailable
from stepfeed.engines.generation import GeneratedTokens, Generator

T = TypeVar("T")

CONTROL_SECONDS = 60.0  # the timeout of calls that do no real work
UNKNOWN = "unknown"


class EngineConnector(Protocol):
    """The way to reach one engine. `connect` makes the handshake."""

    name: str

    async def connect(self) -> Generator: ...
    async def ping(self) -> None: ...
    async def close(self) -> None: ...


@dataclass(eq=False)
class Replica:
    """One member of the fleet: an engine, its running requests, and what is known about its weights."""

    connector: EngineConnector
    join_fleet: Callable[["Replica"], Awaitable[None]]
    engine: Generator | None = None  # None while it is not connected
    label: str | None = UNKNOWN  # the label of its weights, or None for the weights that it started with
    was_tried: bool = False  # whether a connection was ever attempted
    was_updated: bool = False  # whether an update has ever begun to overwrite its weights
    checked: Generator | None = None  # the connection on which it was found fit for the policy's weights
    requests: set[asyncio.Task[GeneratedTokens]] = field(default_factory=set)
    late: set[asyncio.Task[GeneratedTokens]] = field(default_factory=set)  # the requests that have outlived an update

    async def greet(self) -> None:
        await self.join_fleet(self)

    async def close(self) -> None:
        await self.connector.close()

    def disconnect(self) -> None:
        self.engine = None
        for task in self.requests:
            task.cancel()


async def with_timeout(name: str, call: Awaitable[T], seconds: float = CONTROL_SECONDS) -> T:
    try:
        return await asyncio.wait_for(call, seconds)
    except TimeoutError:
        raise Unavailable(f"{name} gave no reply within {seconds:g} s") from None
