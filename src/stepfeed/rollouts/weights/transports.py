"""The public interface through which weights reach the engines."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from stepfeed.batch.arrays import import_torch
from stepfeed.checks import check_choice
from stepfeed.engines.background import Background
from stepfeed.engines.engine import Unavailable
from stepfeed.errors import EngineError, brief
from stepfeed.rollouts.weights.weights import Weights


class Servers(Sequence[Any]):
    """The servers that take part in an update. Each has `name`, `kind`, and `await server.post(path, body)`."""

    def __init__(self, engines: Sequence[Any], background: Background) -> None:
        self._engines = list(engines)
        self._background = background
        self._whole: Servers | None = None  # that these are a part of
        self.outages: list[Unavailable] = []

    def __getitem__(self, index: Any) -> Any:
        return self._engines[index]

    def __len__(self) -> int:
        return len(self._engines)

    def each(self, work: Callable[[Any], Awaitable[object]]) -> None:
        """Run `work` on all servers at once. A server that is down drops out until it is back. Other errors raise."""
        self.start(work).result()

    def start(self, work: Callable[[Any], Awaitable[object]]) -> Future[None]:
        """Do what `each` does, without waiting for it."""
        return self._background.submit(self.on_each(work))

    def drop(self, server: Any, outage: Unavailable) -> None:
        self._engines.remove(server)
        self.outages.append(outage)
        if self._whole is not None:
            self._whole.drop(server, outage)

    def part(self, servers: Sequence[Any]) -> "Servers":
        """Return some of the servers. A server that drops out there drops out here too."""
        part = Servers(servers, self._background)
        part._whole = self
        return part

    async def on_each(self, work: Callable[[Any], Awaitable[object]]) -> None:
        async def run_on(engine: Any) -> None:
            try:
                await work(engine)
            except Unavailable as outage:
                self.drop(engine, outage)

        for result in await asyncio.gather(*map(run_on, list(self._engines)), return_exceptions=True):
            if isinstance(result, BaseException):
                raise result


class Transport:
    """The base class of the ways to give servers new weights. Subclass it for a way of your own.

    `publish` calls `stage`, pauses the servers, calls `send`, resumes the servers whatever happened, and then proves
    that they have the weights. Only rank 0's transport is used. The other ranks help to gather the tensors.
    """

    adapter_only = False  # whether it sends a LoRA, as an adapter named `weights.label`; servers are then not paused
    folder: Path  # a folder in `run_dir` for the transport's files, which `Rollouts` sets before the first call

    def check_server(self, server: Any, weights: Weights) -> None:
        """Raise `EngineError` if the server cannot take such weights. This is called before it is sent any."""

    def stage(self, weights: Weights) -> None:
        """Do the work that is possible while the servers still generate."""

    def send(self, weights: Weights, servers: Servers) -> None:
        """Leave each server with the weights, with no cached prefixes, and with `weights.label` as its version."""
        servers.each(lambda server: self.load(server, weights.label))

    async def load(self, server: Any, label: str) -> None:
        """Give one server the staged weights with that label. This is also called for a server that joins later."""
        raise Unavailable(f"{server.name} does not have the current weights, and gets them at the next publish")

    def retire(self, label: str, servers: Servers) -> None:
        """Remove older weights, now that the weights with that label are in force."""

    async def close(self, servers: Servers) -> None:
        """Release what the transport holds on the servers."""


class InProcess(Transport):
    """The transport that hands the tensors directly to the embedded engine."""

    def send(self, weights: Weights, servers: Servers) -> None:
        [engine] = servers
        tensors = engine.convert(weights.tensors()) if weights.policy is None else weights.tensors()
        engine.load(tensors, weights.label)


def refuse_quantized(server: Any, weights: Weights) -> None:
    """Refuse whole weights for a quantized server, which would apply its old scales to the new values."""
    if server.facts.quantization or (weights.checkpoint and weights.checkpoint.is_quantized):
        method = brief(server.facts.quantization) if server.facts.quantization else "as its checkpoint says"
        raise EngineError(
            f"{server.name} is quantized ({method}), and the policy's weights come without scales. Serve the model "
            "unquantized, or train a LoRA with the lora transport."
        )


def torch_dtype(name: str | None) -> Any:
    return name and getattr(import_torch(), check_choice("dtype", name, ("bfloat16", "float16", "float32")))
