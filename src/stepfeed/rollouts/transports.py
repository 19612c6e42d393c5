"""How weights reach the engines: the public interface, and the ways through a folder."""

import asyncio
import json
import shutil
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stepfeed.batch.arrays import import_torch
from stepfeed.checks import check_choice, check_int
from stepfeed.engines.background import Background
from stepfeed.engines.engine import Unavailable
from stepfeed.engines.server import NotFound
from stepfeed.errors import EngineError, StepfeedError, StorageError, brief, printable
from stepfeed.rollouts.weights import Named, Weights
from stepfeed.tensor_files import Unreadable, open_tensors

_SHARD_BYTES = 4 << 30


class Servers(Sequence[Any]):
    """The servers that take part in an update. Each has `name`, `kind`, and `await server.post(path, body)`."""

    def __init__(self, engines: Sequence[Any], background: Background) -> None:
        self._engines, self._background = list(engines), background
        self.outages: list[Unavailable] = []

    def __getitem__(self, index: Any) -> Any:
        return self._engines[index]

    def __len__(self) -> int:
        return len(self._engines)

    def each(self, work: Callable[[Any], Awaitable[object]]) -> None:
        """On all at once. One that is down leaves the list, and catches up when it is back. Other errors are raised."""
        self.start(work).result()

    def start(self, work: Callable[[Any], Awaitable[object]]) -> Future[None]:
        """As `each`, without waiting."""
        return self._background.submit(self.on_each(work))

    def drop(self, server: Any, outage: Unavailable) -> None:
        self._engines.remove(server)
        self.outages.append(outage)

    async def on_each(self, work: Callable[[Any], Awaitable[object]]) -> None:
        async def on(engine: Any) -> None:
            try:
                await work(engine)
            except Unavailable as outage:
                self.drop(engine, outage)

        for result in await asyncio.gather(*map(on, list(self._engines)), return_exceptions=True):
            if isinstance(result, BaseException):
                raise result


class Transport:
    """Subclass it for a way of your own. Only rank 0's is used, while other ranks help to gather the tensors.

    `publish` calls `stage`, pauses the servers, calls `send`, and lets them go on whatever happened.
    """

    adapter_only = False
    """Whether it sends a LoRA, as an adapter named `weights.label`. Servers are then not paused."""
    folder: Path
    """For its files, in the run's folder. Set before the first call."""

    def stage(self, weights: Weights) -> None:
        """What can be done while servers still generate."""

    def send(self, weights: Weights, servers: Servers) -> None:
        """Afterwards, each server must have the weights, no cached prefixes, and `weights.label` as its version."""
        servers.each(lambda server: self.load(server, weights.label))

    async def load(self, server: Any, label: str) -> None:
        """Give one server the staged weights with that label. Also called for one that joins later."""
        raise Unavailable(f"{server.name} does not have the current weights, and gets them at the next publish")

    def retire(self, label: str, servers: Servers) -> None:
        """The weights with that label are now in force, so older ones may go."""

    async def close(self, servers: Servers) -> None:
        """Release what it holds on the servers."""


class InProcess(Transport):
    def send(self, weights: Weights, servers: Servers) -> None:
        servers[0].load(weights.tensors(), weights.label)


class _Folders(Transport):
    """Each publish has a folder, named by its label. Servers must see it under the same path."""

    keep: int
    """0 keeps all."""

    def __init__(self) -> None:
        self._published: list[str] = []

    def retire(self, label: str, servers: Servers) -> None:
        self._published = [*self._published, label][-self.keep :]
        for folder in self.folder.glob("v*-*"):  # those of failed updates and of killed runs too
            if self.keep and folder.name not in self._published:
                shutil.rmtree(folder, ignore_errors=True)

    def _write(self, label: str, config: Any, shards: Iterable[tuple[str, list[Named]]]) -> dict[str, str]:
        from safetensors.torch import save_file

        folder, places = self.folder / label, dict[str, str]()
        with self._writing(folder):
            config.save_pretrained(str(folder))
        for file, tensors in shards:
            with self._writing(folder):
                save_file(
                    {name: tensor.contiguous().cpu() for name, tensor in tensors}, folder / file, {"format": "pt"}
                )
                (folder / file).chmod(0o644)  # the server may be another user
            places |= dict.fromkeys((name for name, _ in tensors), file)
        return places

    def _verified(self, label: str, config: str) -> str:
        """Asking vLLM to load what is not there kills it."""
        folder = self.folder / label
        try:
            json.loads((folder / config).read_bytes())
            for file in self._files(folder):
                with open_tensors(folder / file):
                    pass
        except (OSError, ValueError, KeyError, Unreadable) as error:
            raise StorageError(
                f"The weights in {printable(str(folder))} are not whole ({error}). Publish again."
            ) from None
        return str(folder)

    def _files(self, folder: Path) -> Iterable[str]:
        return ["adapter_model.safetensors"]

    @contextmanager
    def _writing(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # safetensors has errors of its own
            shutil.rmtree(folder, ignore_errors=True)
            raise StorageError(
                f"Cannot write weights to {printable(str(folder))} ({brief(error, 200)}). Free some space."
            ) from error


class Disk(_Folders):
    """Whole checkpoints, of which the last `keep` stay. `dtype` casts them, as in `"bfloat16"`."""

    def __init__(self, *, keep: int = 1, dtype: str | None = None) -> None:
        super().__init__()
        self.keep, self._dtype = check_int("keep", keep, 0), torch_dtype(dtype)

    def stage(self, weights: Weights) -> None:
        buckets = enumerate(weights.buckets(_SHARD_BYTES, self._dtype), 1)
        places = self._write(
            weights.label, weights.model.config, ((f"model-{n:05}.safetensors", one) for n, one in buckets)
        )
        with self._writing(folder := self.folder / weights.label):
            (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
        self._verified(weights.label, "config.json")

    async def load(self, server: Any, label: str) -> None:
        await server.load_folder(self._verified(label, "config.json"), label)

    def _files(self, folder: Path) -> Iterable[str]:
        return set(json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"].values())


class Lora(_Folders):
    """Each version is an adapter of its own. The last `keep` stay loaded: by default `max_staleness` + 2."""

    adapter_only = True

    def __init__(self, *, keep: int | None = None) -> None:
        super().__init__()
        self.keep = -1 if keep is None else check_int("keep", keep, 0)

    def stage(self, weights: Weights) -> None:
        config = weights.policy.peft_config[weights.policy.active_adapter]
        self._write(weights.label, config, [("adapter_model.safetensors", list(weights.tensors()))])

    async def load(self, server: Any, label: str) -> None:
        try:
            await server.load_adapter(self._verified(label, "adapter_config.json"), label)
        except NotFound as failure:
            raise EngineError(
                f"{failure}. Start it with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, where it sees run_dir."
            ) from None

    def retire(self, label: str, servers: Servers) -> None:
        old = [*self._published, label][: -self.keep]
        super().retire(label, servers)
        servers.start(lambda server: _unload(server, old))  # SGLang answers only once the adapter's requests are done

    async def close(self, servers: Servers) -> None:
        await servers.on_each(lambda server: _unload(server, self._published))


async def _unload(server: Any, names: Sequence[str]) -> None:
    for name in names:
        with suppress(StepfeedError):
            await server.unload_adapter(name)


def torch_dtype(name: str | None) -> Any:
    return name and getattr(import_torch(), check_choice("dtype", name, ("bfloat16", "float16", "float32")))
