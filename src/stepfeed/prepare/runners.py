"""Where tasks run. Each runner gives a function that submits one, and how many can run at once."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import NamedTuple

from stepfeed.errors import ConfigError, StepfeedError, StorageError, brief, optional, printable
from stepfeed.prepare.tasks import Done, Job, Task, perform

_RETRIES = 10
_GOES_ON = "Run the same command again: it continues where it stopped."


class Runner(NamedTuple):
    submit: Callable[[Task], Future[Done | StepfeedError]]
    width: Callable[[], int]


@contextmanager
def on_processes(job: Job, count: int) -> Iterator[Runner]:
    """Processes, since chat templates and transforms hold the GIL."""
    context = multiprocessing.get_context("spawn")
    others = set(multiprocessing.active_children())
    try:
        pool = ProcessPoolExecutor(count, context, initializer=_follow_parent)
    except OSError as error:
        raise StorageError(f"Cannot start the workers ({error.strerror}). Free some space in /dev/shm.") from None
    try:
        yield Runner(lambda task: pool.submit(perform, job, task), lambda: count)
    except BrokenProcessPool:
        raise StepfeedError(
            f"A worker was killed, perhaps for lack of memory; try fewer --workers. {_GOES_ON}"
        ) from None
    finally:
        for child in set(multiprocessing.active_children()) - others:
            child.kill()  # a chunk is whole or absent, whenever its writer dies
        pool.shutdown(cancel_futures=True)


@contextmanager
def on_ray(job: Job, address: str) -> Iterator[Runner]:
    """Ray gives the tasks of a lost node to the others."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = optional("ray", "--ray", "ray")
    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise ConfigError(
            f"There is no Ray cluster at {printable(address)} ({brief(str(error), 200)}). Check the address."
        ) from error
    try:
        remote, shared = ray.remote(num_cpus=1, max_retries=_RETRIES)(perform), ray.put(job)
        yield Runner(
            lambda task: remote.remote(shared, task).future(), lambda: int(ray.cluster_resources().get("CPU", 1))
        )
    except ray.exceptions.RayError as error:
        last = str(error).strip().rpartition("\n")[2]
        raise StepfeedError(
            f"A task failed on Ray ({brief(last, 300)}). Check that every node has this stepfeed. {_GOES_ON}"
        ) from error
    finally:
        ray.shutdown()


def _follow_parent() -> None:
    """A pool's workers would wait for ever once their parent is killed."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
