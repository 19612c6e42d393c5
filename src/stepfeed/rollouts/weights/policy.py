"""Reads a policy, however it is wrapped or sharded: its tensors, whole and one at a time, and its logprobs."""

import copy
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from stepfeed.batch.arrays import import_torch
from stepfeed.errors import ConfigError, brief

NamedTensor = tuple[str, Any]

_WRAPPED = ".base_layer"  # what each of peft's wrappers adds to the names of the tensors inside it
_FACTORS = ("lora_A", "lora_B")


def unwrap(policy: Any) -> Any:
    """Return the transformers or peft model inside DDP and `torch.compile`."""
    while not hasattr(type(policy), "save_pretrained"):
        children = getattr(policy, "_modules", {})
        wrapped = children.get("module") or children.get("_orig_mod")
        if wrapped is None:
            raise ConfigError(
                "publish takes a transformers model, also in DDP, FSDP2 or peft, or pairs of a checkpoint's name and "
                f"a tensor, not {brief(policy)}."
            )
        policy = wrapped
    return policy


def is_peft(policy: Any) -> bool:
    return hasattr(policy, "peft_config") and hasattr(policy, "get_base_model")


def is_sharded(policy: Any) -> bool:
    """Return whether a call of the policy needs all ranks."""
    is_spread = hasattr(policy, "reshard") or (getattr(policy, "tp_size", None) or 1) > 1
    return is_spread or any(hasattr(parameter, "full_tensor") for parameter in policy.parameters())


def gather(tensor: Any) -> Any:
    return tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach()


def logprobs_of(policy: Any, ids: Sequence[int]) -> list[float]:
    """Return the log-probability of each id but the first. On a GPU, the policy runs in bfloat16, as servers do."""
    from stepfeed.batch.trial import device_of, trial_mode

    torch = import_torch()
    device = device_of(policy)
    tokens = torch.tensor([ids], device=device)
    has_float32 = any(parameter.dtype == torch.float32 for parameter in policy.parameters())
    narrows = device.type == "cuda" and has_float32 and torch.cuda.is_bf16_supported()
    with trial_mode(policy), torch.autocast(device.type, torch.bfloat16, enabled=narrows):
        logits = gather(policy(input_ids=tokens, use_cache=False).logits)[0, :-1]
    if hasattr(policy, "reshard"):
        policy.reshard()  # FSDP keeps its outermost weights gathered, for a backward pass
    logprobs = logits.float().log_softmax(-1).gather(1, tokens[0, 1:, None].to(logits.device))
    return list(logprobs[:, 0].tolist())


def merged_tensors(policy: Any, is_known: Callable[[str], object]) -> Iterator[NamedTensor]:
    """Check now that any LoRA can be merged, and return an iterator that gathers and merges the tensors.

    A tied tensor comes once, under its first name that `is_known`.
    """
    model = policy.get_base_model() if is_peft(policy) else policy
    _refuse_other_adapters(policy, "Only a plain LoRA of linear layers and experts can be merged")
    aliases: dict[int, list[NamedTensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not _is_factor(name):
            aliases.setdefault(id(tensor), []).append((name, tensor))
    chosen = [next((named for named in tied if is_known(named[0])), tied[0]) for tied in aliases.values()]
    return (_merge_lora(model, name, tensor) for name, tensor in chosen)


def adapted_layers(policy: Any) -> dict[str, Any]:
    """Return the layers of the active adapter, by their names in the model. Raise unless servers can load them."""
    _refuse_other_adapters(policy, "Servers load only a plain LoRA of linear layers")
    adapter = policy.active_adapter
    modules = policy.get_base_model().named_modules()
    layers = {name: module for name, module in modules if adapter in getattr(module, "lora_A", ())}
    for name, layer in layers.items():
        if hasattr(layer, "parameter_name"):
            raise ConfigError(
                f"The policy has a LoRA of the experts or the router in {brief(name, 120)}, which servers would not "
                "apply. Use the disk or the broadcast transport, which merge it, or list only linear layers as its "
                "modules."
            )
    config = policy.peft_config[adapter]
    if config.rank_pattern or config.alpha_pattern or config.bias != "none":
        raise ConfigError(
            "Servers ignore a LoRA's rank_pattern, alpha_pattern and bias. Use the disk or the broadcast transport."
        )
    return layers


def _is_factor(name: str) -> bool:
    return any(f".{factor}." in name for factor in _FACTORS)


def _refuse_other_adapters(policy: Any, rule: str) -> None:
    for config in getattr(policy, "peft_config", {}).values():
        if config.peft_type != "LORA" or getattr(config, "alora_invocation_tokens", None):
            raise ConfigError(f"{rule}, and the policy has an adapter of another kind.")
    for name, tensor in policy.state_dict(keep_vars=True).items():
        if _is_factor(name):
            is_plain = name.endswith(".weight") and tensor.ndim == 2
        else:
            is_plain = not any(part in name for part in (".lora_", ".modules_to_save.", ".token_adapter."))
        if not is_plain:
            raise ConfigError(f"{rule}, and the policy has {brief(name, 120)}.")


def _merge_lora(model: Any, name: str, tensor: Any) -> NamedTensor:
    """Add the change of every wrapper around a tensor. Stacked experts have a wrapper for each of their matrices."""
    tensor = gather(tensor)
    path, is_wrapped, _ = name.partition(_WRAPPED)
    layer = model.get_submodule(path) if is_wrapped else None
    while layer is not None and hasattr(layer, "lora_A"):
        adapts_tensor = name.endswith("." + getattr(layer, "parameter_name", "weight"))
        if adapts_tensor and not (layer.merged or layer.disable_adapters):
            for adapter in layer.active_adapters:
                if adapter in layer.lora_A:
                    tensor = (tensor + _change(layer, adapter)).to(tensor.dtype)
        layer = layer.base_layer
    return name.replace(_WRAPPED, ""), tensor


def _change(layer: Any, adapter: str) -> Any:
    """Return what an adapter adds to its layer's matrix. peft computes it, on a stand-in with gathered factors."""
    factors = {
        name: {adapter: SimpleNamespace(weight=gather(getattr(layer, name)[adapter].weight))} for name in _FACTORS
    }
    stand_in = copy.copy(layer)
    vars(stand_in).update(factors)
    return stand_in.get_delta_weight(adapter)
