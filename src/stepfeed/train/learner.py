"""A model spread over the ranks, with its optimizer: one update per step, however the step is cut."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from stepfeed.batch.batch import Batch
from stepfeed.documents import digest
from stepfeed.train.objective import Objective, Tallies
from stepfeed.train.settings import Settings
from stepfeed.train.world import World

_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # not yet in torch 2.9
_NO_BUFFER_SYNC: dict[str, Any] = {"forward_sync_buffers" if _RENAMED else "broadcast_buffers": False}


class Learner:
    def __init__(self, objective: Objective, settings: Settings, world: World) -> None:
        self.objective, self._settings, self._world = objective, settings, world
        model, on_gpu = objective.model, world.device.type == "cuda"
        self._bfloat16 = settings.precision == "bfloat16" or (
            settings.precision == "auto" and on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        )
        self._forward: Any = model
        if world.size > 1 and settings.parallel == "fsdp":
            _shard(model, world, torch.bfloat16 if self._bfloat16 else None)
        else:
            model.to(world.device)
            if world.size > 1:
                self._forward = DistributedDataParallel(
                    model, gradient_as_bucket_view=True, find_unused_parameters=objective.sees_images, **_NO_BUFFER_SYNC
                )
        self._parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        trained = self._parameters.values()
        groups = [
            {"params": [value for value in trained if value.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [value for value in trained if value.ndim <= 1], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps, fused=True)
        # AdamW would make these at its first update, and a checkpoint has to be loaded into them before that.
        for value in trained:
            moments = {name: torch.zeros_like(value) for name in ("exp_avg", "exp_avg_sq")}
            self._optimizer.state[value] = {"step": torch.zeros((), device=world.device), **moments}

    def tensors(self, optimizer: bool) -> dict[str, torch.Tensor]:
        """Those that training changes, not copied: to save, or to load into."""
        model = self.objective.model
        if isinstance(model, FSDPModule):
            model.reshard()
        kept = model.state_dict().keys()
        buffers = {name: value for name, value in model.named_buffers() if name in kept}
        tensors = {f"model.{name}": value.detach() for name, value in (self._parameters | buffers).items()}
        for name, value in self._parameters.items() if optimizer else ():
            tensors |= {f"optimizer.{name}.{key}": state for key, state in self._optimizer.state[value].items()}
        return tensors

    def backward(self, batch: Batch) -> tuple[dict[str, float], float]:
        """The whole step's tallies and the norm of its gradient, equal on all ranks."""
        if self._settings.dropout:
            torch.manual_seed(int(digest(self._settings.seed, batch.step, self._world.rank)[:15], 16))
        self._optimizer.zero_grad()
        micros, tallies = self._micro_batches(batch), []
        for micro in micros:
            defers = isinstance(self._forward, DistributedDataParallel) and micro is not micros[-1]
            with self._forward.no_sync() if defers else nullcontext():
                with self._autocast():
                    loss, own = self.objective.loss(self._forward, micro)
                loss.backward()  # type: ignore[no-untyped-call]
            tallies.append({name: value.detach() for name, value in own.items()})
        norm = torch.nn.utils.clip_grad_norm_(self._parameters.values(), self._settings.clip_norm or torch.inf)
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        return self._added(tallies), norm.item()

    def update(self, learning_rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._optimizer.step()

    def evaluate(self, batch: Batch) -> dict[str, float]:
        """The whole step's tallies, without learning from it."""
        self.objective.model.eval()
        try:
            with torch.no_grad(), self._autocast():
                tallies = [self.objective.loss(self.objective.model, micro)[1] for micro in self._micro_batches(batch)]
        finally:
            self.objective.model.train()
        return self._added(tallies)

    def _added(self, tallies: list[Tallies]) -> dict[str, float]:
        values = torch.stack([value.double() for own in tallies for value in own.values()]).view(len(tallies), -1)
        return dict(zip(tallies[0], self._world.total(values.sum(0).tolist()), strict=True))

    def _micro_batches(self, batch: Batch) -> list[Batch]:
        batch = self.objective.prepare(batch.to(self._world.device, non_blocking=True))
        return batch.split(self._settings.micro_batch_size or len(batch["input_ids"]))

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._world.device.type, torch.bfloat16, enabled=self._bfloat16)


def _shard(model: Any, world: World, compute: torch.dtype | None) -> None:
    """Each layer apart, so that only one at a time is whole."""
    options: dict[str, Any] = {
        "mesh": init_device_mesh(world.device.type, (world.size,)),
        "mp_policy": MixedPrecisionPolicy(param_dtype=compute, reduce_dtype=torch.float32, cast_forward_inputs=False),
    }
    layers = set(getattr(model, "_no_split_modules", None) or ())
    for module in reversed(list(model.modules())):
        if type(module).__name__ in layers:
            fully_shard(module, **options)
    fully_shard(model, **options)
