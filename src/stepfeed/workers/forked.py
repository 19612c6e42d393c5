"""A forked process that runs tasks for its parent, and the messages between the two.

The messages are the only pickles in stepfeed. They go over a private socket between two copies of one program.
"""

import fcntl
import gc
import io
import os
import pickle
import select
import signal
import socket
import stat
import struct
import sys
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from stepfeed.errors import brief

Message: TypeAlias = list[memoryview]  # a pickle, and then its large buffers, which are sent without a copy

_STUCK_SECONDS = 10  # a child that uses no CPU for this long has hung, as on a lock that was held at the fork
_IDLE_SECONDS = 60  # an idle child then ends, since it keeps alive the memory that its parent had at the fork
_POLL_SECONDS = 0.1
_TRIPPED = 97  # a child's exit status once it has touched the tripwire
_ONE_SECOND = struct.pack("ll", 1, 0)
_inherited: Mapping[int, object] = {}  # set only in a child


class ChildFailed(Exception):
    """An error for a child that died, hung, or failed at its task. The message is a verb phrase, such as "hung"."""


class UsedConnection(ChildFailed):
    """An error for a child that wrote to one of its parent's connections."""


class Unsendable(Exception):
    """An error for a value that cannot be pickled."""


class _Answer(NamedTuple):
    """A child's reply to a task."""

    result: object
    error: str | None
    warnings: list[tuple[str, type[Warning]]]


class Child:
    """The parent's handle on a newly forked process. `inherited` holds, by id, the objects that need no pickling.

    A child that `leads_group` may start processes of its own, which end with it.
    """

    def __init__(self, inherited: Mapping[int, object], leads_group: bool = False) -> None:
        self._socket, child_socket = socket.socketpair()
        for end in (self._socket, child_socket):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _ONE_SECOND)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _ONE_SECOND)
            end.setblocking(True)  # whatever default the program has set
        parent = os.getpid()
        with child_socket:
            self._pid = os.fork()
            if not self._pid:
                _serve(child_socket, parent, inherited, leads_group)
        self._leads_group = leads_group
        self._status = 0
        self._inherited = inherited
        self.rehearsed: set[object] = set()  # the rehearsals that this child has passed
        self._alive = [self._pid]  # popping is atomic, so only one thread ends the child
        self._last_used = time.monotonic()
        self._cpu_time = ""
        self._seconds_stuck = 0

    def __del__(self) -> None:
        self._socket.close()

    @property
    def is_ready(self) -> bool:
        """Whether the child is alive, and not about to end for lack of work."""
        return bool(self._alive) and time.monotonic() - self._last_used < 0.8 * _IDLE_SECONDS

    def run(self, task: Callable[[], object], may_wait: bool = False) -> Any:
        """Return the task's result. Unless it `may_wait`, a child that stops using the CPU counts as hung."""
        at_silence = self._check_alive if may_wait else self._check_progress
        request = _pack(task, self._inherited)
        self._seconds_stuck = 0
        try:
            _send(self._socket, request, at_silence)
            answer: _Answer = _unpack(_receive(self._socket, at_silence))
        except Exception as fault:  # unpickling can raise anything
            self.end()
            if os.WIFEXITED(self._status) and os.WEXITSTATUS(self._status) == _TRIPPED:
                raise UsedConnection("used a connection of its parent") from None
            raise ChildFailed("hung" if isinstance(fault, TimeoutError) else "died") from None
        self._last_used = time.monotonic()
        if answer.error is not None:
            raise ChildFailed(f"raised {answer.error}")
        for message, category in answer.warnings:
            warnings.warn(message, category, stacklevel=1)
        return answer.result

    def end(self) -> None:
        with suppress(IndexError, ChildProcessError):  # it has ended before, or the program reaps children itself
            pid = self._alive.pop()
            has_ended, self._status = os.waitpid(pid, os.WNOHANG)
            if self._leads_group:
                with suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
            if not has_ended:
                os.kill(pid, signal.SIGKILL)
                _, self._status = os.waitpid(pid, 0)

    def _check_alive(self) -> None:
        """Raise `EOFError` if the child has died. A process that it started may keep its socket open."""
        if os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            raise EOFError

    def _check_progress(self) -> None:
        """Raise `TimeoutError` if the child has stopped using the CPU. This runs after each second of silence."""
        fields = Path(f"/proc/{self._pid}/task/{self._pid}/stat").read_text().rpartition(")")[2].split()
        cpu_time = " ".join(fields[11:13])
        self._seconds_stuck = self._seconds_stuck + 1 if cpu_time == self._cpu_time else 0
        self._cpu_time = cpu_time
        if self._seconds_stuck >= _STUCK_SECONDS:
            raise TimeoutError


class _Pickler(pickle.Pickler):
    """A pickler that writes only the id of an inherited object."""

    inherited: Mapping[int, object]

    def reducer_override(self, value: object) -> Any:
        return (_inherited_object, (id(value),)) if id(value) in self.inherited else NotImplemented


def _pack(value: object, inherited: Mapping[int, object]) -> Message:
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(stream, 5, buffer_callback=buffers.append)
    pickler.inherited = inherited
    try:
        pickler.dump(value)
    except Exception as error:  # an object's own way of pickling can raise anything
        raise Unsendable from error
    return [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]


def _unpack(message: Message) -> Any:
    return pickle.loads(message[0], buffers=message[1:])


def _inherited_object(object_id: int) -> object:
    return _inherited[object_id]


def _send(connection: socket.socket, message: Message, at_silence: Callable[[], None]) -> None:
    sizes = np.array([len(message), *map(len, message)], np.int64)
    for part in (sizes.data.cast("B"), *message):
        while part:
            try:
                part = part[connection.send(part, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                at_silence()


def _receive(connection: socket.socket, at_silence: Callable[[], None]) -> Message:
    def read(size: int) -> memoryview:
        whole = rest = np.empty(size, np.uint8).data
        while rest:
            try:
                # Read everything in one call, since each call has to win the GIL back from the trainer.
                received = connection.recv_into(rest, 0, socket.MSG_WAITALL)
            except BlockingIOError:
                at_silence()
                continue
            if not received:
                raise EOFError
            rest = rest[received:]
        return whole

    [count] = read(8).cast("q")
    return [read(size) for size in read(8 * count).cast("q")]


def _serve(connection: socket.socket, parent: int, inherited: Mapping[int, object], leads_group: bool) -> NoReturn:
    """Answer tasks until the child ends. Never return into the parent's code, and run no exit handler."""
    global _inherited
    try:
        gc.freeze()  # the parent's garbage may own temporary folders or GPU memory
        _inherited = inherited
        tripwire = _leave_parent(parent, keep=connection.fileno())
        if leads_group:
            os.setpgid(0, 0)
            for number in (signal.SIGINT, signal.SIGTERM):  # or the processes that it starts would ignore them too
                signal.signal(number, signal.SIG_DFL)
        while True:
            request = _receive(connection, partial(_check_deadline, time.monotonic() + _IDLE_SECONDS))
            answer = _answer(request)
            if tripwire.was_touched():
                os._exit(_TRIPPED)
            _send(connection, answer, lambda: None)
    finally:
        os._exit(0)


def _answer(request: Message) -> Message:
    try:
        with warnings.catch_warnings(record=True) as caught:
            result = _unpack(request)()
        return _pack(_Answer(result, None, [(str(warning.message), warning.category) for warning in caught]), {})
    except BaseException as error:  # a Rust panic is no Exception
        return _pack(_Answer(None, brief(error, 200), []), {})


def _check_deadline(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise TimeoutError


class _Tripwire:
    """A socket that replaces the parent's connections in a child, or the two would read each other's answers.

    A child that writes to the socket ends. An error would not do, since a transform may catch it and drop the record.
    """

    def __init__(self) -> None:
        self.stand_in, self._watched = socket.socketpair()
        self.descriptors = {self.stand_in.fileno(), self._watched.fileno()}

    def was_touched(self, within_seconds: float = 0) -> bool:
        poll = select.poll()
        poll.register(self._watched, select.POLLIN)
        return bool(poll.poll(1000 * within_seconds))


def _leave_parent(parent: int, keep: int) -> _Tripwire:
    """Stop sharing the parent's signals, streams and descriptors (except `keep`), and end when the parent ends."""
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM):  # sent to a whole job, they are for the parent to act on
        signal.signal(number, signal.SIG_IGN)
    tripwire = _Tripwire()
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, keep} - tripwire.descriptors:
        with suppress(OSError):  # the listing's own descriptor is closed by now
            _replace_descriptor(descriptor, tripwire)
    # New streams, since the parent's streams may hold unwritten output, or be locked by a thread that is gone.
    sys.stdout, sys.stderr = (open(number, "w", buffering=1, closefd=False) for number in (1, 2))  # noqa: SIM115
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # thread pools do not survive a fork
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)

    def watch() -> None:
        while os.getppid() == parent and not tripwire.was_touched(_POLL_SECONDS):
            pass
        os._exit(_TRIPPED)

    threading.Thread(target=watch, daemon=True).start()
    return tripwire


def _replace_descriptor(descriptor: int, tripwire: _Tripwire) -> None:
    """Open a file anew, so that its position is this process's own and its lock does not outlive the parent.

    Any other descriptor becomes the tripwire. Closing it would not do: its number would soon belong to another file.
    """
    mode = os.fstat(descriptor).st_mode
    access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
    if access == os.O_WRONLY:  # a log, which several processes may add to but must not write over
        access |= os.O_APPEND
    if stat.S_ISREG(mode) or stat.S_ISDIR(mode):
        with suppress(OSError):
            position = os.lseek(descriptor, 0, os.SEEK_CUR)
            reopened = os.open(f"/proc/self/fd/{descriptor}", access)
            os.dup2(reopened, descriptor, inheritable=False)
            os.close(reopened)
            os.lseek(descriptor, position, os.SEEK_SET)
            return
    os.dup2(tripwire.stand_in.fileno(), descriptor, inheritable=False)
