"""Sends weights through vLLM's weight-transfer interface: over NCCL, or over CUDA IPC to a server on the same GPUs."""

import base64
import importlib
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from stepfeed.batch.arrays import import_torch
from stepfeed.engines.launch import training_gpus
from stepfeed.errors import EngineError, brief
from stepfeed.rollouts.weights.channel import Channel, describe, post_cleanup, seat
from stepfeed.rollouts.weights.policy import NamedTensor
from stepfeed.rollouts.weights.transports import Servers
from stepfeed.workers.threads import in_thread

_NCCL_MODULE = "vllm.distributed.weight_transfer.nccl_common"


class _VllmChannel(Channel):
    """The calls that all of vLLM's backends share."""

    async def _begin(self, server: Any) -> None:
        await server.post("/start_weight_update")

    async def _finish(self, server: Any, label: str) -> None:
        await server.post("/finish_weight_update")
        await server.take_label(label)

    async def _abandon(self, server: Any) -> None:
        await post_cleanup(server, "/finish_weight_update")

    async def _leave(self, server: Any) -> None:
        await post_cleanup(server, "/shutdown_weight_transfer_engine")


class VllmNcclChannel(_VllmChannel):
    """vLLM's own NCCL communicator, which only vLLM's library can join."""

    _group: Any = None

    def check_server(self, server: Any) -> None:
        if server.facts.transfer_backend != "nccl":
            raise EngineError(
                f"{server.name} cannot receive a broadcast. Start it with VLLM_SERVER_DEV_MODE=1 and "
                """--weight-transfer-config '{"backend": "nccl"}', or "ipc" if it shares the trainer's GPUs."""
            )
        try:
            importlib.import_module(_NCCL_MODULE)
        except ImportError as error:
            raise EngineError(
                f"A broadcast to vLLM needs vLLM in the trainer's environment too ({brief(str(error), 200)}). Install "
                "it, or use the disk transport."
            ) from error

    def _form_group(self, servers: Servers, device: Any) -> None:
        seating = seat(servers)
        with self._listen(servers) as listener:  # vLLM opens the port itself
            address, port = listener.getsockname()
        meeting = {"master_address": address, "master_port": port, "world_size": seating.size}

        async def join(server: Any) -> None:
            info = meeting | {"rank_offset": seating.first_ranks[server], "packed": False}
            await server.post("/init_weight_transfer_engine", {"init_info": info})

        def create_group() -> Any:
            with _working_on(device):
                return importlib.import_module(_NCCL_MODULE).trainer_init(meeting)

        self._group = self._run_both_sides(servers, join, create_group)
        if self._group.disabled:  # it would send nothing, without a word
            raise EngineError("vLLM cannot use NCCL in the trainer's process. Use the disk transport.")

    def _drop_group(self) -> None:
        if self._group is not None:
            in_thread(self._group.destroy)  # this blocks while a broken broadcast is pending
        self._group = None

    def _send(self, servers: Servers, bucket: list[NamedTensor], device: Any) -> None:
        body = {"update_info": describe(bucket, "dtype_names")}
        group = self._group
        tensors = [tensor.to(group.device) for _, tensor in bucket]

        def send() -> None:
            with _working_on(group.device):
                for tensor in tensors:
                    group.broadcast(tensor, src=0)

        self._run_both_sides(servers, lambda server: server.post("/update_weights", body), send)


class VllmIpcChannel(_VllmChannel):
    """Handles to the trainer's own GPU memory, from which the workers on the same GPUs copy."""

    def _form_group(self, servers: Servers, device: Any) -> None:
        servers.each(lambda server: server.post("/init_weight_transfer_engine", {"init_info": {"packed": False}}))

    def _drop_group(self) -> None:
        pass

    def _send(self, servers: Servers, bucket: list[NamedTensor], device: Any) -> None:
        torch = import_torch()
        if not torch.cuda.is_available():
            raise EngineError(f"{servers[0].name} takes weights from a GPU that it shares, and the trainer has none.")
        gpus = range(training_gpus()) if training_gpus() > 1 else [device.index or 0]
        # A worker can open only a handle to its own GPU. The copies must live until every server has answered.
        copies = {gpu: [_copy_to(gpu, tensor) for _, tensor in bucket] for gpu in gpus}
        handles: list[dict[str, Any]] = [{} for _ in bucket]
        for gpu, tensors in copies.items():
            torch.cuda.synchronize(gpu)
            identifier = str(torch.cuda.get_device_properties(gpu).uuid)
            for by_gpu, tensor in zip(handles, tensors, strict=True):
                _, by_gpu[identifier] = torch.multiprocessing.reductions.reduce_tensor(tensor)
        # vLLM takes the handles only as a pickle. Nothing is unpickled here.
        info = describe(bucket, "dtype_names") | {
            "ipc_handles_pickled": base64.b64encode(pickle.dumps(handles)).decode()
        }
        servers.each(lambda server: server.post("/update_weights", {"update_info": info}))
        del copies
        torch.cuda.ipc_collect()


def _copy_to(gpu: int, tensor: Any) -> Any:
    """Return a copy, since memory that was shared is not freed until the other process lets go of it."""
    return tensor.to(f"cuda:{gpu}", copy=True)


@contextmanager
def _working_on(device: Any) -> Iterator[None]:
    """Make `device` this thread's GPU, and wait for the GPU's work before and after."""
    cuda = import_torch().cuda
    with cuda.device(device) if device.type == "cuda" else nullcontext():
        if device.type == "cuda":
            cuda.synchronize()
        yield
        if device.type == "cuda":
            cuda.synchronize()
