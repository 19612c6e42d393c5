"""Broadcasts weights to SGLang servers, in a process group of its own."""

import os
import sys
import uuid
from datetime import timedelta
from typing import Any

from stepfeed.batch.arrays import import_torch
from stepfeed.errors import warn
from stepfeed.rollouts.weights.channel import Channel, describe, post_cleanup, seat
from stepfeed.rollouts.weights.policy import NamedTensor
from stepfeed.rollouts.weights.transports import Servers

_NCCL_DEFAULTS = {"NCCL_CUMEM_ENABLE": "-2", "NCCL_NVLS_ENABLE": "2"}  # SGLang sets both to 0 unless they are set
_NO_DRAFTER = {"selector": "target"}  # a drafter's first layer has the same names as the policy's


def pin_nccl_settings() -> str:
    """Set the variables on which all members of a group must agree. Return those that differ from SGLang's default.

    Launched servers inherit them. NCCL reads them only once, so if it has started, they are set to what it then used.
    """
    distributed = getattr(sys.modules.get("torch"), "distributed", None)
    has_started = (
        distributed is not None and distributed.is_initialized() and "nccl" in distributed.get_backend_config()
    )
    unset = {name: value if has_started else "0" for name, value in _NCCL_DEFAULTS.items() if name not in os.environ}
    os.environ.update(unset)
    return " ".join(f"{name}={value}" for name, value in unset.items() if value != "0")


class SglangChannel(Channel):
    """A process group of torch: NCCL if the policy is on a GPU, and otherwise gloo."""

    _group: Any = None
    _group_name = ""  # empty until the first group is formed

    def _form_group(self, servers: Servers, device: Any) -> None:
        dist = import_torch().distributed
        if device.type == "cuda" and (settings := pin_nccl_settings()):
            warn(f"The broadcast may hang unless the servers were started with {settings}, as NCCL here uses that.")
        seating = seat(servers)
        timeout = timedelta(seconds=self._seconds)
        self._group_name = name = f"stepfeed-{uuid.uuid4().hex[:12]}"
        listener = self._listen(servers)
        address, port = listener.getsockname()
        store: Any = dist.TCPStore(
            address, port, seating.size, True, timeout, False, master_listen_fd=listener.detach()
        )
        for prefix in (name, f"{name}/", f"{device.type}/"):  # where SGLang, and then torch, look for the other members
            store = dist.PrefixStore(prefix, store)
        body = {"master_address": address, "master_port": port, "world_size": seating.size, "group_name": name}
        body["backend"] = "nccl" if device.type == "cuda" else "gloo"

        async def join(server: Any) -> None:
            await server.post("/init_weights_update_group", body | {"rank_offset": seating.first_ranks[server]})

        self._group = self._run_both_sides(servers, join, lambda: _create_group(store, seating.size, device, timeout))

    def _drop_group(self) -> None:
        if self._group is not None:
            self._group.abort()
        self._group = None

    def _send(self, servers: Servers, bucket: list[NamedTensor], device: Any) -> None:
        torch = import_torch()
        body = describe(bucket, "dtypes") | {"group_name": self._group_name} | _NO_DRAFTER
        group = self._group
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # the thread that sends has a stream of its own

        def send() -> None:
            for _, tensor in bucket:
                group.broadcast(tensor, 0).wait()
            if device.type == "cuda":
                torch.cuda.synchronize(device)

        self._run_both_sides(servers, lambda server: server.post("/update_weights_from_distributed", body), send)

    async def _begin(self, server: Any) -> None:
        await server.post("/begin_weight_update", _NO_DRAFTER)

    async def _finish(self, server: Any, label: str) -> None:
        await server.post("/end_weight_update")
        await server.post("/update_weight_version", {"new_version": label, "abort_all_requests": False})

    async def _abandon(self, server: Any) -> None:
        await post_cleanup(server, "/end_weight_update")

    async def _leave(self, server: Any) -> None:
        if self._group_name:
            await post_cleanup(server, "/destroy_weights_update_group", {"group_name": self._group_name})


def _create_group(store: Any, size: int, device: Any, timeout: timedelta) -> Any:
    dist = import_torch().distributed
    if device.type != "cuda":
        return dist.ProcessGroupGloo(store, 0, size, timeout)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout  # noqa: SLF001
    return dist.ProcessGroupNCCL(store, 0, size, options)
