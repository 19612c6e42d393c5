"""The table of inference servers: how to talk to each kind, and how to start it."""

import json
from collections.abc import Callable
from typing import NamedTuple

from stepfeed.engines.remote import RemoteGenerator
from stepfeed.engines.sglang import Sglang
from stepfeed.engines.vllm import Vllm

_SHARED_MEMORY = 0.4  # the share of a GPU's memory that a server takes if the trainer is on that GPU too


class ServerSettings(NamedTuple):
    """What a launched server must be able to do."""

    model: str
    revision: str | None
    admin_key: str
    tensor_shards: int
    pipeline_stages: int
    adapters: int  # how many LoRAs may be in use at once
    adapts_towers: bool
    takes_broadcasts: bool
    routed_experts: bool
    is_tempered: bool  # whether the temperature changes the logprobs
    shares_gpus: bool = False  # with the trainer


class Backend(NamedTuple):
    """One kind of inference server."""

    client: type[RemoteGenerator]
    command: Callable[[ServerSettings], list[object]]  # what follows `python -m`
    memory_flag: str  # which limits the server's share of a GPU's memory


def _common_flags(settings: ServerSettings) -> list[object]:
    flags: list[object] = ["--revision", settings.revision] if settings.revision else []
    if settings.routed_experts:
        flags.append("--enable-return-routed-experts")
    return [*flags, "--enable-lora", "--max-lora-rank", 64] if settings.adapters else flags


def _vllm_command(settings: ServerSettings) -> list[object]:
    flags = ["--enable-scale-out", *_common_flags(settings)]
    flags += ["--tensor-parallel-size", settings.tensor_shards, "--pipeline-parallel-size", settings.pipeline_stages]
    if settings.adapters:
        flags += ["--max-loras", settings.adapters]
    if settings.adapts_towers:
        flags.append("--enable-tower-connector-lora")
    if settings.takes_broadcasts:
        flags += ["--weight-transfer-config", json.dumps({"backend": "ipc" if settings.shares_gpus else "nccl"})]
    if settings.is_tempered:
        flags += ["--logprobs-mode", "processed_logprobs"]
    if settings.shares_gpus:
        flags += ["--gpu-memory-utilization", _SHARED_MEMORY]
    return ["vllm.entrypoints.cli.main", "serve", settings.model, *flags]


def _sglang_command(settings: ServerSettings) -> list[object]:
    flags = ["--model-path", settings.model, f"--admin-api-key={settings.admin_key}", *_common_flags(settings)]
    flags += ["--tp-size", settings.tensor_shards, "--pp-size", settings.pipeline_stages]
    if settings.adapters:
        flags += ["--lora-target-modules", "all"]
    if settings.shares_gpus:
        flags += ["--mem-fraction-static", _SHARED_MEMORY]
    return ["sglang.launch_server", *flags]


# By the name that an allocation uses, and that the server gives as its model's owner.
BACKENDS = {
    "vllm": Backend(Vllm, _vllm_command, "--gpu-memory-utilization"),
    "sglang": Backend(Sglang, _sglang_command, "--mem-fraction-static"),
}
