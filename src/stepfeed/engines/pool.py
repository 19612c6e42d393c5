"""Spreads requests over engines: the least loaded first, and another when one fails."""

import asyncio
import itertools
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from stepfeed.engines.background import Background
from stepfeed.engines.engine import Engine, Failure, Invalid, Unavailable
from stepfeed.errors import EngineError
from stepfeed.retry import pause

T = TypeVar("T")
E = TypeVar("E", bound=Engine)

_OUTAGE_PAUSE, _LONGEST_EXILE = 1.0, 600.0


@dataclass(eq=False)
class _Member(Generic[E]):
    engine: E
    turn: float
    """When it was last chosen. Random at first, or every rank would begin with the same server."""
    load: int = 0
    greeting: asyncio.Task[None] | None = None
    down: bool = False
    outages: int = 0
    """Since its last good reply."""


class EnginePool(Generic[E]):
    def __init__(
        self, engines: Sequence[E], background: Background, retries: int, notice: Callable[[Failure], None]
    ) -> None:
        """`notice` hears of each failure that is followed by another attempt."""
        self._notice = notice
        self._members: list[_Member[E]] = []
        self._background, self._retries, self._turns = background, retries, itertools.count(1)
        for engine in engines:
            self.add(engine)

    def add(self, engine: E) -> None:
        self._members.append(_Member(engine, random.SystemRandom().random()))
        self._background.at_stop(engine.close)

    def remove(self, engine: E) -> None:
        self._members = [member for member in self._members if member.engine is not engine]

    def readmit(self, engine: E) -> None:
        """It is known to be well again."""
        for member in self._members:
            if member.engine is engine:
                member.down, member.outages = False, 0

    async def run(self, attempt: Callable[[E], Awaitable[T]], home: E | None = None) -> T:
        """`attempt` is a whole round trip, with its checks. It goes to `home` while that is up.

        Failing over to a server that is up costs no retry.
        """
        tried, retries = set[_Member[E]](), 0
        while True:
            member = min(self._members, key=lambda m: (m.down, m in tried, m.engine is not home, m.load, m.turn))
            tried.add(member)
            try:
                return await self._on(member, attempt)
            except (Invalid, Unavailable) as failure:
                outage = isinstance(failure, Unavailable)
                free = outage and any(not (other.down or other in tried) for other in self._members)
                if not free and retries == self._retries:
                    raise
                self._notice(failure)
            if not free:
                await asyncio.sleep(pause(retries, _OUTAGE_PAUSE) if outage else pause(retries))
                retries += 1

    async def _on(self, member: _Member[E], attempt: Callable[[E], Awaitable[T]]) -> T:
        member.load, member.turn = member.load + 1, next(self._turns)
        try:
            await self._greet(member)
            result = await attempt(member.engine)
        except Unavailable:
            self._exile(member)
            raise
        finally:
            member.load -= 1
        member.down, member.outages = False, 0
        return result

    async def _greet(self, member: _Member[E]) -> None:
        """Requests that arrive together share one handshake, and a failed one is made again."""
        greeting = member.greeting
        if greeting is None or (greeting.done() and (greeting.cancelled() or greeting.exception())):
            greeting = member.greeting = self._background.job(member.engine.greet())
        await asyncio.shield(greeting)

    def _exile(self, member: _Member[E]) -> None:
        member.greeting = None  # it may come back with another model
        if not member.down:
            member.down, member.outages = True, member.outages + 1
            self._background.job(self._await_return(member))

    async def _await_return(self, member: _Member[E]) -> None:
        """No request has to wait for a server to find that it is still down. One that relapses stays out longer."""
        await asyncio.sleep(pause(member.outages - 1, _OUTAGE_PAUSE, _LONGEST_EXILE))
        for attempts in itertools.count():
            try:
                if member.down and member in self._members:
                    await self._greet(member)
            except Failure:
                await asyncio.sleep(pause(attempts, _OUTAGE_PAUSE))
                continue
            except EngineError:
                pass  # the next request raises it
            member.down = False
            return
