"""The transport that sends tensors straight to the servers' workers, in the way that each kind of server has."""

from contextlib import ExitStack
from typing import Any

from stepfeed.checks import check_amount, check_size
from stepfeed.rollouts.weights.channel import Channel
from stepfeed.rollouts.weights.sglang_channel import SglangChannel
from stepfeed.rollouts.weights.transports import Servers, Transport, refuse_quantized, torch_dtype
from stepfeed.rollouts.weights.vllm_channels import VllmIpcChannel, VllmNcclChannel
from stepfeed.rollouts.weights.weights import Weights


class Broadcast(Transport):
    """A transport that sends one bucket at a time, with no file in between.

    SGLang gets it over NCCL if the policy is on a GPU, and otherwise over gloo. vLLM gets it through the backend that
    it was started with: NCCL, or CUDA IPC if it shares the trainer's GPUs. `address` is where the servers reach this
    machine. The default is its address on the route to the first server.
    """

    def __init__(
        self,
        *,
        bucket_bytes: int | str = "1GiB",
        dtype: str | None = None,
        address: str | None = None,
        timeout: float = 600.0,
    ) -> None:
        self._bucket_bytes = check_size("bucket_bytes", bucket_bytes)
        self._dtype = torch_dtype(dtype)
        seconds = check_amount("timeout", timeout)
        self._channels = [kind(address, seconds) for kind in (SglangChannel, VllmNcclChannel, VllmIpcChannel)]

    def check_server(self, server: Any, weights: Weights) -> None:
        refuse_quantized(server, weights)
        self._channel_to(server).check_server(server)

    def send(self, weights: Weights, servers: Servers) -> None:
        parts = {channel: self._part_for(channel, servers) for channel in self._channels}
        with ExitStack() as updates:
            channels = [channel for channel, part in parts.items() if part]
            for channel in channels:
                updates.enter_context(channel.updating(parts[channel], weights.label))
            for bucket in weights.buckets(self._bucket_bytes, self._dtype):
                for channel in channels:
                    channel.send(parts[channel], bucket)

    async def close(self, servers: Servers) -> None:
        for channel in self._channels:
            await channel.close(self._part_for(channel, servers))

    def _part_for(self, channel: Channel, servers: Servers) -> Servers:
        return servers.part([server for server in servers if self._channel_to(server) is channel])

    def _channel_to(self, server: Any) -> Channel:
        sglang, nccl, ipc = self._channels
        if server.kind == "sglang":
            return sglang
        return ipc if server.facts.transfer_backend == "ipc" else nccl
