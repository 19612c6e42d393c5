"""A life: one process that runs a job from its last saved state, while faults are done to it from outside."""

import contextlib
import ctypes
import gc
import json
import os
import select
import signal
import sys
import threading
import time
import traceback
import warnings

import psutil

from stepfeed import StepfeedError

DEADLINE = 120


class Breach(AssertionError):
    """A promise was broken."""


def require(condition, what):
    if not condition:
        raise Breach(what)


class Inside:
    """The job's side. It reports through a pipe, which a full disk does not stop."""

    def __init__(self, pipe):
        self._pipe, self._wanted = pipe, []
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda number, frame: self._wanted.append(number))

    def tell(self, kind, *values):
        os.write(self._pipe, json.dumps([kind, *values]).encode() + b"\n")

    def exit_after(self, call):
        status = 1
        try:
            call()
            status = 0
        except BaseException:
            self.tell("traceback", traceback.format_exc()[-2500:])
        finally:
            os._exit(status)

    def between_steps(self, in_fork):
        """Where a trainer would compute. SIGUSR1 makes it stall here, and SIGUSR2 fork."""
        time.sleep(0.012)
        while self._wanted:
            self.tell("felt")
            if self._wanted.pop() == signal.SIGUSR1:
                time.sleep(1.5)
            elif pid := os.fork():
                require(not os.waitpid(pid, 0)[1], "the forked child failed")
            else:
                self.exit_after(lambda: (in_fork(), gc.collect()))


class Life:
    def __init__(self, job):
        self.told, self._rest, (self._pipe, theirs) = [], b"", os.pipe()
        sys.stdout.flush()
        if not (pid := os.fork()):
            os.setsid(), os.close(self._pipe)
            (inside := Inside(theirs)).exit_after(lambda: _live(job, inside))
        os.close(theirs)
        self.pid, self.status = pid, None
        while not self.told:
            require(self._read(DEADLINE), "it never began")
        self.began = time.monotonic()

    def all(self, kind):
        return [values for told, *values in self.told if told == kind]

    def runs_for(self, seconds):
        """False if its job ends sooner."""
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0 and not self.all("end") and self._read(left):
            pass
        return not self.all("end") and time.monotonic() >= end

    def wait(self):
        """Gives `finished`, `error` for a clear one, or a signal's name."""
        self.runs_for(DEADLINE)
        self.seconds, end = time.monotonic() - self.began, time.monotonic() + 15
        while (left := end - time.monotonic()) > 0 and self._read(left):
            pass
        while (alive := _group(self.pid)) and time.monotonic() < end:
            time.sleep(0.01)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        os.close(self._pipe)
        self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        require(self.pid not in alive, "it hangs")
        require(not alive, "a process outlives it")
        require(self.status <= 0, "\n".join(text for (text,) in self.all("traceback")))
        return signal.Signals(-self.status).name if self.status else "error" if self.all("error") else "finished"

    def _read(self, seconds):
        """False once the pipe has ended."""
        if select.select([self._pipe], [], [], seconds)[0]:
            *lines, self._rest = (self._rest + (data := os.read(self._pipe, 1 << 16))).split(b"\n")
            self.told += map(json.loads, lines)
            return bool(data)
        return True


def _live(job, inside):
    warnings.simplefilter("ignore"), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    [os.dup2(os.open(os.devnull, os.O_WRONLY), stream) for stream in (1, 2)]
    # Without its capabilities, root heeds a folder's permissions too.
    ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())
    before = _held()
    inside.tell("begin")
    try:
        job(inside)
    except StepfeedError as error:
        inside.tell("error", str(error)[:900])
    inside.tell("end")
    end = time.monotonic() + 6
    while (leaked := _held() - before) and time.monotonic() < end:
        gc.collect(), time.sleep(0.02)
    require(not leaked, f"it leaks {leaked}")


def _held():
    """Threads, child processes and open files. multiprocessing and tqdm keep a helper each for good."""
    own = psutil.Process()
    threads = {one.name for one in threading.enumerate() if type(one).__name__ != "TMonitor"}
    children = {one.pid for one in own.children() if "resource_tracker" not in " ".join(one.cmdline())}
    return threads | children | {one.path for one in own.open_files()} | {one.fd for one in own.net_connections()}


def _group(leader):
    alive = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            alive += [process.pid] * (os.getpgid(process.pid) == leader and process.status() != "zombie")
    return alive
