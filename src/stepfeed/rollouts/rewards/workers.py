"""The worker processes of a reward function. A process can be ended in time, and has a main thread for alarms."""

import asyncio
import copy
import inspect
import os
import pickle
import signal
import sys
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stepfeed.errors import brief
from stepfeed.notices import Notices
from stepfeed.rollouts.episode import Episode, without_prompt
from stepfeed.rollouts.rewards.state import FunctionState, NotCopyable
from stepfeed.sources.records import Record
from stepfeed.workers.forked import Child, ChildFailed, Unsendable, UsedConnection
from stepfeed.workers.threads import cores, in_thread

_WAIT_BEFORE_FORKING = 0.05  # quick rewards then need few processes, and rewards that wait for a server get many
_KEEPS_STATE = "it keeps state, or the program changes values that it reads"


class NeedsThread(Exception):
    """A signal that a call must be made in the program's own process."""


class RewardFailed(Exception):
    """An error in a worker. The message is a verb phrase, such as "died"."""


class _Outcome(NamedTuple):
    """What a worker sends back."""

    reward: object = None
    error: str | None = None
    attributes: dict[str, Any] | None = None  # of the episode, which the function may have changed
    why_not: str | None = None  # if the function must not run in a worker


class RewardWorkers:
    """A pool of forked processes that grows while calls have to wait. Its methods run on one event loop."""

    def __init__(self, function: Callable[..., Any], seconds: float, notices: Notices) -> None:
        self.why_not: str | None = None  # why the function runs in the program's process, once that is known
        self._state = FunctionState(function)
        self._function = function
        self._seconds = seconds
        self._notices = notices
        self._fingerprint: int | None = None
        self._children: set[Child] = set()
        self._idle = asyncio.LifoQueue[Child]()
        self._turn = asyncio.Lock()
        self._is_closed = False

    @asynccontextmanager
    async def worker(self) -> AsyncIterator[Child | None]:
        """Lend a process, or None if the function cannot run in one. A process that is left at work is ended."""
        child = await self._take() if self._is_copyable() else None
        try:
            yield child
        except BaseException:
            self._end(child)
            raise
        if child is not None and child.is_ready and not self.why_not:
            self._idle.put_nowait(child)
        else:
            self._end(child)

    async def call(self, child: Child, record: Record, episode: Episode) -> object:
        """Return the function's result from a worker. Attributes that it sets on the episode are copied back."""
        sent = without_prompt(episode)
        task = partial(_run, self._function, self._state, self._seconds, record, sent)
        try:
            outcome: _Outcome = await asyncio.wrap_future(in_thread(partial(child.run, task, may_wait=True)))
        except Unsendable:
            outcome = _Outcome(why_not="play has given the episode an attribute that cannot be copied")
        except UsedConnection:
            outcome = _Outcome(why_not="it uses a connection that the program has opened")
        except ChildFailed as failure:
            raise RewardFailed(str(failure)) from None
        if outcome.why_not:
            self._give_up(outcome.why_not)
            raise NeedsThread
        if outcome.error:
            raise RewardFailed(outcome.error)
        vars(episode).update(outcome.attributes or {})
        return outcome.reward

    async def close(self) -> None:
        self._is_closed = True
        for child in list(self._children):
            self._end(child)

    def _is_copyable(self) -> bool:
        if self.why_not is None:
            try:
                fingerprint = self._state.fingerprint()
                if self._fingerprint not in (None, fingerprint):
                    raise NotCopyable(_KEEPS_STATE)
                if inspect.iscoroutinefunction(self._function):
                    raise NotCopyable("it is async")
                if sys.platform != "linux":
                    raise NotCopyable("only Linux forks safely")
                self._fingerprint = fingerprint
            except NotCopyable as reason:
                self._give_up(str(reason))
        return self.why_not is None

    async def _take(self) -> Child | None:
        async with self._turn:
            while self._children and not self.why_not:
                try:
                    async with asyncio.timeout(_WAIT_BEFORE_FORKING):
                        child = await self._idle.get()
                except TimeoutError:
                    break
                if child.is_ready:
                    return child
                self._end(child)
            if self.why_not:
                return None
            try:
                return await asyncio.wrap_future(in_thread(self._fork))
            except OSError as error:
                self._give_up(f"no process can be started ({error.strerror})")
                return None

    def _fork(self) -> Child:
        child = Child({id(value): value for value in (self._function, self._state)}, leads_group=True)
        self._children.add(child)
        if self._is_closed:
            self._end(child)
        return child

    def _end(self, child: Child | None) -> None:
        if child is not None:
            self._children.discard(child)
            child.end()

    def _give_up(self, reason: str) -> None:
        if self.why_not is None and self._state.sets_alarms:
            self._notices.add(
                "reward alarms",
                f"The reward function runs outside a main thread, since {reason}. The alarms that it or math_verify "
                "sets fail there, so its rewards may be wrong. Change that, or turn their timeouts off.",
            )
        self.why_not = self.why_not or reason
        while not self._idle.empty():
            self._end(self._idle.get_nowait())


def describe_error(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"raised {brief(error, 300)} at {os.path.basename(frame.filename)}:{frame.lineno}"


def _run(
    function: Callable[..., Any], state: FunctionState, seconds: float, record: Record, episode: Episode
) -> _Outcome:
    """Call the function in a worker."""
    # If the program is killed, nothing else ends a call that holds the interpreter's lock.
    signal.setitimer(signal.ITIMER_PROF, min(2 * seconds * cores() + 1, 1e8))
    try:
        np.random.seed()  # or all workers would draw the same numbers  # noqa: NPY002
        before = state.fingerprint()
        sequences = _tokens_in(episode.sequences)
        try:
            reward = function(record, episode)
            outcome = _Outcome(_portable(reward), attributes=_own_attributes(episode))
        except BaseException as error:
            outcome = _Outcome(error=describe_error(error))
        if inspect.isawaitable(outcome.reward):
            getattr(outcome.reward, "close", str)()
            return _Outcome(why_not="it is async")
        if sequences != _tokens_in(episode.sequences) or not _can_be_sent(outcome):
            return _Outcome(why_not="it changes the episode in a way that cannot be copied")
        return outcome if state.fingerprint() == before else _Outcome(why_not=_KEEPS_STATE)
    except NotCopyable:
        return _Outcome(why_not=_KEEPS_STATE)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _tokens_in(sequences: list[Episode]) -> list[list[float]]:
    return [[*sequence.input_ids, *sequence.logprobs, *sequence.versions] for sequence in sequences]


def _can_be_sent(outcome: _Outcome) -> bool:
    try:
        pickle.dumps(outcome)
    except Exception:  # an object's own way of pickling can raise anything
        return False
    return True


def _portable(reward: object) -> object:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        return reward if isinstance(reward, str | bytes) else float(reward)  # type: ignore[arg-type]
    return reward


def _own_attributes(episode: Episode) -> dict[str, Any]:
    attributes = copy.copy(vars(episode))
    del attributes["_opening"], attributes["sequences"]
    return attributes
