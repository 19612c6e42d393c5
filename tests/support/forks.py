"""Real processes that start from one which has imported torch and transformers, which takes each some seconds."""

import atexit
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
"""Several ranks cannot share one GPU, and a fork cannot use a GPU that its parent has looked at."""

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["support.preloaded"])


class Forked:
    """As much of `Popen` as the tests use, for `python ARGUMENTS` with both its outputs in one."""

    def __init__(self, arguments, environment):
        self._output = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        environment = environment | NO_GPU
        self._process = _context.Process(target=_run, args=(list(map(str, arguments)), environment, self._output.name))
        path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        with mock.patch.dict(os.environ, NO_GPU, PYTHONPATH=path):  # for the fork server, which starts at first need
            self._process.start()
        self.kill, self.terminate = self._process.kill, self._process.terminate

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def communicate(self, timeout=None):
        self._process.join(timeout)
        assert self.returncode is not None, f"it hangs after: {self._output.read()}"
        return self._output.read(), None


def _run(arguments, environment, output):
    import torch

    os.environ.clear(), os.environ.update(environment), torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method(None, force=True)  # as in a new interpreter, and not the fork server's
    for stream in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), stream)
    flag, target, *rest = arguments if arguments[0] in ("-m", "-c") else ("", *arguments)
    sys.argv, sys.path = [target, *rest], [os.path.dirname(target) * (not flag), *sys.path]
    try:
        if flag == "-c":
            exec(target, {"__name__": "__main__"})
        else:
            (runpy.run_module if flag else runpy.run_path)(target, run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # multiprocessing would leave them out
