"""The transports that go through a folder: one for whole checkpoints, and one for adapters."""

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stepfeed.checks import check_int
from stepfeed.engines.server import NotFound
from stepfeed.errors import EngineError, StepfeedError, StorageError, brief, printable
from stepfeed.rollouts.weights.checkpoint import INDEX_FILE
from stepfeed.rollouts.weights.policy import NamedTensor
from stepfeed.rollouts.weights.transports import Servers, Transport, refuse_quantized, torch_dtype
from stepfeed.rollouts.weights.weights import Weights
from stepfeed.tensor_files import Unreadable, open_tensors

_SHARD_BYTES = 4 << 30
_ADAPTER_FILE = "adapter_model.safetensors"


class _FolderTransport(Transport):
    """A transport that writes each version to a folder named by its label. Servers must see it under the same path."""

    def __init__(self, keep: int) -> None:
        self.keep = keep  # how many versions stay; 0 keeps all
        self._labels: list[str] = []  # the versions that stay, oldest first

    def retire(self, label: str, servers: Servers) -> None:
        self._labels = [*self._labels, label][-self.keep :]
        for folder in self.folder.glob("v*-*"):  # this finds the folders of failed updates and killed runs too
            if self.keep and folder.name not in self._labels:
                shutil.rmtree(folder, ignore_errors=True)


class Disk(_FolderTransport):
    """A transport that writes whole checkpoints and keeps the last `keep`. `dtype` replaces the servers' type."""

    def __init__(self, *, keep: int = 1, dtype: str | None = None) -> None:
        super().__init__(check_int("keep", keep, 0))
        self._dtype = torch_dtype(dtype)

    def check_server(self, server: Any, weights: Weights) -> None:
        refuse_quantized(server, weights)
        if server.facts.has_own_drafter:
            raise EngineError(
                f"{server.name} would load the policy's checkpoint into its drafter too. Use the broadcast transport."
            )

    def stage(self, weights: Weights) -> None:
        folder = self.folder / weights.label
        config = weights.checkpoint.config if weights.checkpoint else {}
        with _writing(folder):
            folder.mkdir(parents=True)
            if config or weights.model is None:
                (folder / "config.json").write_text(json.dumps(config))
            else:
                weights.model.config.save_pretrained(str(folder))
        weight_map: dict[str, str] = {}
        for number, bucket in enumerate(weights.buckets(_SHARD_BYTES, self._dtype), 1):
            file = f"model-{number:05}.safetensors"
            _write_tensors(folder / file, bucket)
            weight_map |= {name: file for name, _ in bucket}
        with _writing(folder):
            (folder / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        _verify(folder, is_adapter=False)

    async def load(self, server: Any, label: str) -> None:
        _verify(self.folder / label, is_adapter=False)
        await server.load_folder(str(self.folder / label), label)


class Lora(_FolderTransport):
    """A transport that makes each version an adapter. The last `keep` stay loaded: by default `max_staleness` + 2."""

    adapter_only = True

    def __init__(self, *, keep: int | None = None) -> None:
        super().__init__(-1 if keep is None else check_int("keep", keep, 0))  # `Rollouts` replaces -1 by the default

    def check_server(self, server: Any, weights: Weights) -> None:
        if weights.adapts_towers and not server.facts.adapts_towers:
            flag = "Start it with --enable-tower-connector-lora and VLLM_SERVER_DEV_MODE=1, leave"
            raise EngineError(
                f"The policy's LoRA adapts the vision tower, which {server.name} would ignore. "
                f"{flag if server.kind == 'vllm' else 'Leave'} the tower out of the LoRA, or use another transport."
            )

    def stage(self, weights: Weights) -> None:
        folder = self.folder / weights.label
        config = weights.adapter_config()
        tensors = list(weights.tensors())
        with _writing(folder):
            config.save_pretrained(str(folder))
        _write_tensors(folder / _ADAPTER_FILE, tensors)

    async def load(self, server: Any, label: str) -> None:
        _verify(self.folder / label, is_adapter=True)
        try:
            await server.load_adapter(str(self.folder / label), label)
        except NotFound as failure:
            remedy = "Start it with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, where it sees run_dir."
            raise EngineError(f"{failure}. {remedy}") from None

    def retire(self, label: str, servers: Servers) -> None:
        old = [*self._labels, label][: -self.keep]
        super().retire(label, servers)
        servers.start(lambda server: _unload(server, old))  # SGLang answers only once the adapter's requests are done

    async def close(self, servers: Servers) -> None:
        await servers.on_each(lambda server: _unload(server, self._labels))


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # safetensors has errors of its own
        shutil.rmtree(folder, ignore_errors=True)
        message = f"Cannot write weights to {printable(str(folder))} ({brief(error, 200)}). Free some space."
        raise StorageError(message) from error


def _write_tensors(path: Path, tensors: Iterable[NamedTensor]) -> None:
    from safetensors.torch import save_file

    with _writing(path.parent):
        save_file({name: tensor.contiguous().cpu() for name, tensor in tensors}, path, {"format": "pt"})
        path.chmod(0o644)  # the server may run as another user


def _verify(folder: Path, is_adapter: bool) -> None:
    """Raise unless the folder's files are complete. vLLM dies if it is asked to load a file that is not there."""
    try:
        json.loads((folder / ("adapter_config.json" if is_adapter else "config.json")).read_bytes())
        files = {_ADAPTER_FILE}
        if not is_adapter:
            files = set(json.loads((folder / INDEX_FILE).read_bytes())["weight_map"].values())
        for file in files:
            with open_tensors(folder / file):
                pass
    except (OSError, ValueError, KeyError, Unreadable) as error:
        raise StorageError(f"The weights in {printable(str(folder))} are not whole ({error}). Publish again.") from None


async def _unload(server: Any, labels: Sequence[str]) -> None:
    for label in labels:
        with suppress(StepfeedError):
            await server.unload_adapter(label)
