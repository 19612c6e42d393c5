"""The weights of one publish, as a transport gets them: with the checkpoint's names and in the servers' type."""

import copy
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

from stepfeed.batch.arrays import import_torch
from stepfeed.engines.tensor_names import is_in_tower
from stepfeed.errors import ConfigError, brief
from stepfeed.rollouts.weights.checkpoint import Checkpoint, layer_of
from stepfeed.rollouts.weights.policy import NamedTensor, adapted_layers, gather, is_peft, merged_tensors, unwrap

SAMPLE_SIZE = 1024
ADAPTER_PREFIX = "base_model.model."  # of the names in an adapter's file


class Weights:
    """The weights of one call of `publish`. `label` is unique, so a server that reports it has these very weights.

    `policy` and `model` are None if `publish` was given named tensors.
    """

    def __init__(
        self,
        policy: Any,
        version: int,
        label: str,
        adapter_only: bool,
        checkpoint: Checkpoint | None = None,
        sees_images: bool = True,
    ) -> None:
        self.version = version
        self.label = label
        self.checkpoint = checkpoint  # None for the embedded engine, which checks the tensors itself
        self.dtype: Any = None  # the servers' type, once it is known
        self.samples: dict[str, Any] = {}  # the first values of the matrices that were read, for the proof
        self.policy = cast(Any, None if holds_tensors(policy) else unwrap(policy))
        self.model: Any = self.policy.get_base_model() if is_peft(self.policy) else self.policy  # without peft
        self._adapted: dict[str, Any] = {}  # the layers of an adapter, by the checkpoint's names
        if adapter_only and not is_peft(self.policy):
            raise ConfigError("The lora transport needs a peft model as the policy. Use another, or set train.lora.")
        if hasattr(self.policy, "reshard"):
            self.policy.reshard()
        if adapter_only:
            layers = adapted_layers(self.policy).items()
            used = {name: layer for name, layer in layers if sees_images or not is_in_tower(name)}
            self._adapted = {self._module_name(name): layer for name, layer in used.items()}
            self._tensors = self._adapter_tensors()
        elif self.policy is None:
            self._tensors = _checked_pairs(policy.items() if isinstance(policy, Mapping) else policy)
        else:
            self._tensors = merged_tensors(self.policy, checkpoint.find if checkpoint else bool)

    @property
    def adapts_towers(self) -> bool:
        return any(map(is_in_tower, self._adapted))

    def tensors(self) -> Iterator[NamedTensor]:
        """Yield the tensors by the model's names, with a LoRA merged in. Each comes once, as FSDP must gather it.

        An adapter's tensors, and named tensors, have the checkpoint's names.
        """
        return self._tensors

    def buckets(self, size: int, dtype: Any = None) -> Iterator[list[NamedTensor]]:
        """Yield the tensors by the checkpoint's names, in lists of at most `size` bytes or of one indivisible unit.

        They have the type `dtype`, or else the servers' type.
        """
        bucket: list[NamedTensor] = []
        bucket_bytes = 0
        sent: set[str] = set()
        # A checkpoint may join several tensors of a module, so a module is converted as a whole.
        for module, tensors in itertools.groupby(self._tensors, lambda named: named[0].rsplit(".", 2)[0]):
            converted = [self._for_servers(name, tensor, dtype) for name, tensor in self._converted(dict(tensors))]
            for name, _ in converted:
                if name in sent:
                    raise ConfigError(f"The policy has {brief(name, 120)} twice. Publish each tensor once, whole.")
                sent.add(name)
            # SGLang joins some projections of an attention module, and ignores them unless they come together.
            units = [converted] if module.endswith("attn") else [[named] for named in converted]
            for unit in units:
                unit_bytes = sum(tensor.nbytes for _, tensor in unit)
                if bucket and bucket_bytes + unit_bytes > size:
                    yield bucket
                    bucket = []
                    bucket_bytes = 0
                bucket += unit
                bucket_bytes += unit_bytes
        if self.checkpoint and not self._adapted:
            self.checkpoint.check_complete(sent, layers_only=self.policy is not None)
        if bucket:
            yield bucket

    def adapter_config(self) -> Any:
        """Return peft's config of the adapter, with its modules as the checkpoint names them."""
        config = copy.deepcopy(self.policy.peft_config[self.policy.active_adapter])
        config.target_modules = {name.rpartition(".")[2] for name in self._adapted}
        return config

    def _converted(self, tensors: dict[str, Any]) -> list[NamedTensor]:
        """Return a module's tensors with the checkpoint's names and layouts."""
        checkpoint = self.checkpoint
        if self._adapted:
            return list(tensors.items())
        if self.model is not None:
            reverted = self._reverted(tensors)
            # transformers would split stacked experts, which some checkpoints hold as they are.
            if not checkpoint or all(map(checkpoint.find, reverted)) or not all(map(checkpoint.find, tensors)):
                tensors = reverted
        if not checkpoint:
            return list(tensors.items())
        needed = [name for name in tensors if self.model or checkpoint.find(name) or not checkpoint.is_tied_head(name)]
        return [checkpoint.fit(name, tensors[name]) for name in needed]

    def _reverted(self, tensors: dict[str, Any]) -> dict[str, Any]:
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(self.model, tensors))

    def _for_servers(self, name: str, tensor: Any, dtype: Any) -> NamedTensor:
        if dtype is None and not (self.checkpoint and self.checkpoint.needs_float32(name)):
            dtype = self.dtype
        tensor = (tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor).contiguous()
        if not self._adapted:
            self._sample(name, tensor)
        return name, tensor

    def _sample(self, name: str, tensor: Any) -> None:
        """Note the start of a matrix that every token passes through, in the type in which the servers hold it."""
        if tensor.ndim == 2 and layer_of(name) is not None and "expert" not in name and "cross_attn" not in name:
            self.samples[name] = tensor.flatten()[:SAMPLE_SIZE].to(self.dtype or tensor.dtype, copy=True)

    def _module_name(self, name: str) -> str:
        """Return the checkpoint's name of a linear layer. Servers silently skip an adapter's layer of another name."""
        weight = self.model.get_submodule(name).get_base_layer().weight
        shaped = import_torch().empty(weight.shape, device="meta")
        (reverted, _), *others = self._reverted({f"{name}.weight": shaped}).items()
        found = self.checkpoint.find(reverted) if self.checkpoint else reverted
        if self.checkpoint and not found and self.checkpoint.is_tied_head(reverted):
            found = reverted
        if others or not found:
            raise ConfigError(
                f"The policy has a LoRA of {brief(name, 120)}, which is no layer of the servers' checkpoint. Take it "
                "out of the LoRA's modules, or use the disk or the broadcast transport."
            )
        return found.removesuffix(".weight")

    def _adapter_tensors(self) -> Iterator[NamedTensor]:
        adapter = self.policy.active_adapter
        for name, layer in self._adapted.items():
            yield f"{ADAPTER_PREFIX}{name}.lora_A.weight", gather(layer.lora_A[adapter].weight)
            second = f"{ADAPTER_PREFIX}{name}.lora_B.weight", gather(layer.lora_B[adapter].weight)
            self._sample(*second)
            yield second


def holds_tensors(policy: object) -> bool:
    """Return whether `publish` was given named tensors, and no model."""
    return isinstance(policy, Iterable) and not isinstance(policy, str | bytes) and not hasattr(policy, "parameters")


def finish_collectives(weights: Weights) -> None:
    """Gather and drop the tensors that were not read. Under FSDP, every rank must take part for every tensor."""
    deque(weights.tensors(), maxlen=0)


def _checked_pairs(pairs: Iterable[Any]) -> Iterator[NamedTensor]:
    torch = import_torch()
    for pair in pairs:
        name, tensor = pair if isinstance(pair, tuple | list) and len(pair) == 2 else (None, None)
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise ConfigError(
                f"publish takes a transformers model, or pairs of a checkpoint's name and a tensor, not {brief(pair)}."
            )
        yield name, gather(tensor)
