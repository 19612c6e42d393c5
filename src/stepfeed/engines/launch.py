"""Starts inference servers on this machine, and ends them with all their processes."""

import os
import re
import shlex
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import NamedTuple

from stepfeed.checks import check_amount
from stepfeed.engines.backends import BACKENDS, ServerSettings
from stepfeed.errors import ConfigError, EngineError, brief, printable

_ALLOCATION = re.compile(r"(\w+):((?:[dtp][1-9]\d*)+)")
_TORCHRUN_VARIABLES = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")
_LOG_TAIL = 1500


@dataclass(frozen=True)
class Launch:
    """The servers to start. `sglang:d4t2` is 4 servers of 2 tensor shards each, and `p` counts pipeline stages.

    `args` go to each server, and `env` to its environment. `python` is an interpreter that can import the server.
    `devices` are GPU numbers; by default the last visible GPUs, which leaves the first GPUs to training. Servers share
    a GPU with training only if `devices` or a memory limit in `args` says so.
    """

    allocation: str
    _: KW_ONLY
    args: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    python: str = sys.executable
    devices: Sequence[int | str] | None = None
    timeout: float = 1800.0

    def __post_init__(self) -> None:
        match = _ALLOCATION.fullmatch(self.allocation) if isinstance(self.allocation, str) else None
        if match is None or match[1] not in BACKENDS or any(match[2].count(letter) > 1 for letter in "dtp"):
            raise ConfigError(
                f"An allocation is {' or '.join(BACKENDS)} with servers (d), tensor shards (t) and pipeline stages "
                f"(p), as in sglang:d4t2, not {brief(self.allocation)}. The ranks of training come from torchrun."
            )
        if isinstance(self.args, str):
            raise ConfigError(f"A launch's args must be a list, such as {shlex.split(self.args)}.")
        check_amount("A launch's timeout", self.timeout)

    @property
    def backend(self) -> str:
        return self.allocation.partition(":")[0]

    def size(self, letter: str) -> int:
        match = re.search(rf"{letter}(\d+)", self.allocation.partition(":")[2])
        return int(match[1]) if match else 1


class _LaunchedServer(NamedTuple):
    """A server that runs under `keeper.py`, which ends the server's processes when it is terminated or orphaned."""

    keeper: subprocess.Popen[bytes]
    url: str
    log: Path


class LaunchedServers:
    """The running servers of a `Launch`."""

    def __init__(self, launch: Launch, settings: ServerSettings, logs: Path) -> None:
        devices_by_server = _devices(launch)
        settings = settings._replace(shares_gpus=_shares_gpus(launch, devices_by_server, settings.takes_broadcasts))
        arguments = BACKENDS[launch.backend].command(settings)
        self._launch = launch
        self._takes_handles = settings.shares_gpus and settings.takes_broadcasts
        self._servers: list[_LaunchedServer] = []
        logs.mkdir(parents=True, exist_ok=True)
        try:
            for number, (port, devices) in enumerate(
                zip(_free_ports(launch.size("d")), devices_by_server, strict=True)
            ):
                # The launch's own flags come last, and so win.
                parts = [launch.python, "-m", *arguments, "--host", "127.0.0.1", "--port", port, *launch.args]
                command = list(map(str, parts))
                self._start(command, devices, f"http://127.0.0.1:{port}", logs / f"server-{number}.log")
            self._await_health()
        except BaseException:
            self.close()
            raise

    @property
    def urls(self) -> list[str]:
        return [server.url for server in self._servers]

    def close(self) -> None:
        for server in self._servers:
            server.keeper.terminate()
        for server in self._servers:
            server.keeper.wait()

    def _start(self, command: list[str], devices: str | None, url: str, log: Path) -> None:
        # A server that saw torchrun's variables would take itself for one of its ranks.
        environment = {name: value for name, value in os.environ.items() if not _TORCHRUN_VARIABLES.fullmatch(name)}
        environment |= dict.fromkeys(("VLLM_SERVER_DEV_MODE", "VLLM_ALLOW_RUNTIME_LORA_UPDATING"), "1")
        environment |= dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY"), "1")
        if self._takes_handles:  # vLLM gets handles to GPU memory as a pickle
            environment["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
        environment |= {} if devices is None else {"CUDA_VISIBLE_DEVICES": devices}
        environment |= {name: str(value) for name, value in self._launch.env.items()}
        command = [sys.executable, "-I", str(Path(__file__).with_name("keeper.py")), str(os.getpid()), *command]
        with log.open("wb") as output:
            keeper = subprocess.Popen(
                command, env=environment, start_new_session=True, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        self._servers.append(_LaunchedServer(keeper, url, log))

    def _await_health(self) -> None:
        deadline = time.monotonic() + self._launch.timeout
        waiting = self._servers
        while waiting := [server for server in waiting if not _is_healthy(server.url)]:
            for keeper, _, log in waiting:
                if keeper.poll() is not None or time.monotonic() > deadline:
                    fate = "ended" if keeper.returncode is not None else f"is not up after {self._launch.timeout:g} s"
                    tail = "\n".join(map(printable, log.read_text(errors="replace")[-_LOG_TAIL:].splitlines()))
                    raise EngineError(f"A {self._launch.backend} server {fate}. {printable(str(log))} ends in:\n{tail}")
            time.sleep(0.2)


def _is_healthy(url: str) -> bool:
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), without_proxy.open(f"{url}/health", timeout=30):
        return True
    return False


def _free_ports(count: int) -> list[int]:
    with ExitStack() as sockets:
        return [sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def training_gpus() -> int:
    """Return how many of this machine's first GPUs training uses: one for each of its ranks."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(ranks) if ranks.isdecimal() else 1


def _visible_gpus() -> list[str]:
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return visible.split(",")
    import torch

    return list(map(str, range(torch.cuda.device_count())))


def _devices(launch: Launch) -> Sequence[str | None]:
    """Return each server's CUDA_VISIBLE_DEVICES, or None for each on a machine without GPUs."""
    per_server = launch.size("t") * launch.size("p")
    needed = launch.size("d") * per_server
    devices = _visible_gpus() if launch.devices is None else launch.devices
    if launch.devices is None and not devices:
        return [None] * launch.size("d")
    if len(devices) < needed:
        raise ConfigError(f"{launch.allocation} needs {needed} GPUs, and there are {len(devices)}. Lower it.")
    chosen = list(map(str, devices))[-needed:]
    return [",".join(chosen[start : start + per_server]) for start in range(0, needed, per_server)]


def _shares_gpus(launch: Launch, devices_by_server: Sequence[str | None], takes_broadcasts: bool) -> bool:
    """Return whether the servers are on training's GPUs. Raise if that was not meant, or cannot work."""
    chosen = {device for devices in devices_by_server if devices for device in devices.split(",")}
    shared = chosen.intersection(_visible_gpus()[: training_gpus()]) if chosen else set()
    limits_memory = any(str(flag).startswith(BACKENDS[launch.backend].memory_flag) for flag in launch.args)
    if shared and launch.devices is None and not limits_memory:
        raise ConfigError(
            f"{launch.allocation} would take the GPU(s) {sorted(shared)}, on which training runs. Use fewer servers or "
            "ranks. If they are meant to share, name the GPUs in the launch's devices."
        )
    if shared and takes_broadcasts and (launch.backend != "vllm" or shared != chosen):
        raise ConfigError(
            "A broadcast reaches servers that share GPUs with training only if they are vLLM, and share all their "
            "GPUs. Change the launch's devices, or use the disk transport."
        )
    return bool(shared)
