"""Starts inference servers on this machine, and ends them with all their processes."""

import os
import re
import secrets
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

from stepfeed.checks import check_amount
from stepfeed.errors import ConfigError, EngineError, brief, printable

_ALLOCATION = re.compile(r"(sglang|vllm):((?:[dtp][1-9]\d*)+)")
_LOG_TAIL = 1500


@dataclass(frozen=True)
class Launch:
    """`sglang:d4t2` is 4 servers of 2 tensor shards each, and `p` counts pipeline stages.

    `args` go to each server, and `env` to its environment. `python` is that of the environment which has the server.
    `devices` are GPU numbers; by default the last ones visible, which leaves the first to training.
    """

    allocation: str
    _: KW_ONLY
    args: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    python: str = sys.executable
    devices: Sequence[int | str] | None = None
    timeout: float = 1800.0

    def __post_init__(self) -> None:
        found = _ALLOCATION.fullmatch(self.allocation) if isinstance(self.allocation, str) else None
        if found is None or any(found[2].count(letter) > 1 for letter in "dtp"):
            raise ConfigError(
                f"An allocation is vllm or sglang with servers (d), tensor shards (t) and pipeline stages (p), as in "
                f"sglang:d4t2, not {brief(self.allocation)}. The ranks of training come from torchrun."
            )
        if isinstance(self.args, str):
            raise ConfigError(f"A launch's args must be a list, such as {shlex.split(self.args)}.")
        check_amount("A launch's timeout", self.timeout)

    @property
    def backend(self) -> str:
        return self.allocation.partition(":")[0]

    def size(self, letter: str) -> int:
        found = re.search(rf"{letter}(\d+)", self.allocation.partition(":")[2])
        return int(found[1]) if found else 1


class Launched:
    """Each server runs under a keeper, which ends its process group once this process lets go, or dies."""

    def __init__(self, launch: Launch, model: str, logs: Path, admin_key: str | None, flags: Sequence[str]) -> None:
        """`flags` are the backend's own, for what the run needs of it."""
        self.admin_key, self._launch = admin_key or secrets.token_urlsafe(), launch
        self._keepers: list[tuple[subprocess.Popen[bytes], str, Path]] = []
        logs.mkdir(parents=True, exist_ok=True)
        try:
            for number, (port, devices) in enumerate(zip(_free_ports(launch.size("d")), _devices(launch), strict=True)):
                command = [*self._command(model, port), *flags, *map(str, launch.args)]
                self._start(command, devices, f"http://127.0.0.1:{port}", logs / f"server-{number}.log")
            self._await_health()
        except BaseException:
            self.close()
            raise

    @property
    def urls(self) -> list[str]:
        return [url for _, url, _ in self._keepers]

    def close(self) -> None:
        for keeper, _, _ in self._keepers:
            keeper.terminate()
        for keeper, _, _ in self._keepers:
            keeper.wait()

    def _command(self, model: str, port: int) -> list[str]:
        launch, place = self._launch, ["--host", "127.0.0.1", "--port", str(port)]
        shards, stages = str(launch.size("t")), str(launch.size("p"))
        if launch.backend == "sglang":
            own = ["--model-path", model, "--tp-size", shards, "--pp-size", stages, f"--admin-api-key={self.admin_key}"]
            return [launch.python, "-m", "sglang.launch_server", *place, *own]
        own = ["--model", model, "--tensor-parallel-size", shards, "--pipeline-parallel-size", stages]
        return [launch.python, "-m", "vllm.entrypoints.openai.api_server", *place, *own, "--enable-scale-out"]

    def _start(self, command: list[str], devices: str | None, url: str, log: Path) -> None:
        # A server that saw torchrun's variables would take itself for one of its ranks.
        ours = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")
        environment = {name: value for name, value in os.environ.items() if not ours.fullmatch(name)}
        environment |= dict.fromkeys(("VLLM_SERVER_DEV_MODE", "VLLM_ALLOW_RUNTIME_LORA_UPDATING"), "1")
        environment |= dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY"), "1")
        environment |= {} if devices is None else {"CUDA_VISIBLE_DEVICES": devices}
        environment |= {name: str(value) for name, value in self._launch.env.items()}
        keeper = [sys.executable, "-I", str(Path(__file__).with_name("keeper.py")), str(os.getpid()), *command]
        with log.open("wb") as output:
            started = subprocess.Popen(
                keeper, env=environment, start_new_session=True, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        self._keepers.append((started, url, log))

    def _await_health(self) -> None:
        deadline, waiting = time.monotonic() + self._launch.timeout, list(self._keepers)
        while waiting := [one for one in waiting if not _is_healthy(one[1])]:
            for keeper, _, log in waiting:
                if keeper.poll() is not None or time.monotonic() > deadline:
                    what = "ended" if keeper.returncode is not None else f"is not up after {self._launch.timeout:g} s"
                    tail = "\n".join(map(printable, log.read_text(errors="replace")[-_LOG_TAIL:].splitlines()))
                    raise EngineError(f"A {self._launch.backend} server {what}. {printable(str(log))} ends in:\n{tail}")
            time.sleep(0.2)


def _is_healthy(url: str) -> bool:
    with (
        suppress(OSError),
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health", None, 30),
    ):
        return True
    return False


def _free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _devices(launch: Launch) -> Sequence[str | None]:
    """For each server. None where there are no GPUs."""
    servers, each = launch.size("d"), launch.size("t") * launch.size("p")
    if (devices := launch.devices) is None:
        if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
            devices = visible.split(",")
        else:
            import torch

            devices = range(torch.cuda.device_count())
        if not devices:
            return [None] * servers
    if len(devices) < servers * each:
        raise ConfigError(f"{launch.allocation} needs {servers * each} GPUs, and there are {len(devices)}. Lower it.")
    chosen = list(map(str, devices))[-servers * each :]
    return [",".join(chosen[at : at + each]) for at in range(0, len(chosen), each)]
