"""Runs asynchronous work for callers that are not asynchronous."""

import asyncio
import atexit
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from stepfeed.workers.threads import Workers

T = TypeVar("T")

LAST_SECONDS = 2.0  # how long closing waits for running requests, so that they can clean up on their server
_running: "weakref.WeakSet[Background]" = weakref.WeakSet()


class Background:
    """An event loop in a thread of its own, with `threads` more threads for blocking work."""

    def __init__(self, threads: int) -> None:
        self._pid = os.getpid()
        self._stopped = False
        self._loop = asyncio.new_event_loop()
        self._workers = Workers(max(threads, 1))
        self._jobs: set[asyncio.Task[Any]] = set()
        self._errands: set[asyncio.Task[Any]] = set()
        self._stop_hooks: list[Callable[[], Awaitable[None]]] = []
        self._ending = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="stepfeed-engines", daemon=True)
        _running.add(self)
        self._thread.start()

    @property
    def usable(self) -> bool:
        return not self._stopped and self._pid == os.getpid()  # a forked child has none of the threads

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def allow_threads(self, count: int) -> None:
        """Let `asyncio.to_thread` run this many calls at once. Its default is a few more than there are cores."""
        self._loop.set_default_executor(ThreadPoolExecutor(count, "stepfeed-play"))

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Start `work` as a job, from any thread."""
        return self.submit_all([work])[0]

    def submit_all(self, works: Sequence[Coroutine[Any, Any, T]]) -> list[Future[T]]:
        """Start several jobs with one wake-up of the loop, since each wake-up costs the caller the GIL."""
        pairs = [(work, Future[T]()) for work in works]
        if pairs and not (self.usable and self._call(partial(self._start, pairs))):
            for work, future in pairs:
                work.close()
                future.cancel()
        return [future for _, future in pairs]

    def job(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start `work` from the loop's own thread. Stopping cancels a job at once."""
        return self._create_task(work, self._jobs)

    def errand(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start work that must clean up after itself. Unlike a job, an errand gets `LAST_SECONDS` after a stop."""
        return self._create_task(work, self._errands)

    async def blocking(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._workers.submit(partial(work, *arguments)))

    def at_stop(self, hook: Callable[[], Awaitable[None]]) -> None:
        self._stop_hooks.append(hook)

    def stop(self) -> None:
        """Tell the loop to end. This takes no lock, since the garbage collector may call it in any thread."""
        if self.usable:
            self._stopped = True
            self._call(self._ending.set)

    def close(self) -> None:
        self.stop()
        # The garbage collector may call this in one of our own threads, which must not wait for itself.
        if self._pid == os.getpid() and not threading.current_thread().name.startswith("stepfeed-"):
            self._thread.join(3 * LAST_SECONDS)
            self._workers.join()

    def _create_task(self, work: Coroutine[Any, Any, T], tasks: set[asyncio.Task[Any]]) -> asyncio.Task[T]:
        task = self._loop.create_task(work)
        tasks.add(task)  # the loop holds its tasks only weakly
        task.add_done_callback(tasks.discard)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # or the loop prints unawaited errors
        return task

    def _start(self, pairs: Sequence[tuple[Coroutine[Any, Any, T], Future[T]]]) -> None:
        for work, future in pairs:
            task = self.job(work)
            task.add_done_callback(partial(_copy_outcome, future))
            future.add_done_callback(partial(self._pass_on_cancel, task))
            if self._stopped:
                task.cancel()

    def _pass_on_cancel(self, task: asyncio.Task[T], future: Future[T]) -> None:
        if future.cancelled():
            self._call(task.cancel)

    def _call(self, function: Callable[[], object]) -> bool:
        """Schedule `function` on the loop. Return False if the loop is closed."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(function)
            return True
        return False

    def _serve(self) -> None:
        try:
            self._loop.run_until_complete(self._until_stopped())
        finally:
            self._workers.stop()
            self._loop.close()

    async def _until_stopped(self) -> None:
        await self._ending.wait()
        await _cancel(self._jobs)
        if self._errands:
            await asyncio.wait(self._errands, timeout=LAST_SECONDS)
        await _cancel(self._errands)
        for hook in self._stop_hooks:
            with suppress(Exception):  # nobody is left to tell
                await hook()
        await _cancel(asyncio.all_tasks() - {asyncio.current_task()})


def _copy_outcome(future: Future[T], task: asyncio.Task[T]) -> None:
    if task.cancelled():
        future.cancel()
    elif future.set_running_or_notify_cancel():
        if task.exception() is None:
            future.set_result(task.result())
        else:
            future.set_exception(task.exception())


async def _cancel(tasks: set[asyncio.Task[Any]]) -> None:
    if running := list(tasks):
        for task in running:
            task.cancel()
        await asyncio.wait(running, timeout=LAST_SECONDS / 2)


@atexit.register
def _close_all() -> None:
    running = list(_running)
    for background in running:
        background.stop()
    for background in running:
        background.close()
