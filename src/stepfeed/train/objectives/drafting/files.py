"""An exported drafter: `config.json` and `model.safetensors`, in the layout of vLLM and speculators, or of SGLang."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
import transformers

from stepfeed.documents import Array
from stepfeed.engines.model import Model
from stepfeed.errors import ConfigError, brief, printable
from stepfeed.feed.resume import differences

TEACHER_BIAS = "teacher_bias"  # the bias of the teacher's head, which only the loss uses, so it is not exported
_FROM_TEACHER = ("embed_tokens.weight", "lm_head.weight", "d2t", "t2d", TEACHER_BIAS)
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_SWITCHES = {
    "eagle3": ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output"),
    "dflash": ("block_size", "mask_token_id"),
}


class Design(NamedTuple):
    """All of a drafter but its weights."""

    family: str
    config: Any  # of its layers: Llama's for EAGLE-3, and Qwen3's for DFlash
    teacher_layers: list[int]
    switches: dict[str, Any]
    draft_length: int

    def differences(self, other: "Design") -> list[str]:
        """Describe what keeps this drafter's weights from being the other's. A block may have any size."""

        def facts(design: Design) -> dict[str, Any]:
            names = (*_SIZES, "head_dim", "vocab_size", "rope_parameters", "sliding_window")
            sizes = {name: getattr(design.config, name, None) for name in names}
            switches = {name: value for name, value in design.switches.items() if name != "block_size"}
            return {"objective": design.family, "teacher.layers": design.teacher_layers} | sizes | switches

        return differences(facts(self), facts(other))


class Exported(NamedTuple):
    """What a folder holds."""

    folder: Path
    design: Design
    tensors: dict[str, torch.Tensor]

    def ids(self) -> Array:
        """Return the teacher's ids that the drafter can predict."""
        offsets = self.tensors.get("d2t", torch.zeros(self.design.config.vocab_size, dtype=torch.int64))
        return (offsets + torch.arange(len(offsets))).numpy()

    def load_into(self, drafter: torch.nn.Module) -> None:
        """Give a drafter of this design the trained tensors."""
        own = {name: tensor for name, tensor in drafter.state_dict().items() if name in _FROM_TEACHER}
        trained = {name: tensor for name, tensor in self.tensors.items() if name not in _FROM_TEACHER}
        try:
            drafter.load_state_dict(trained | own)
        except RuntimeError as error:
            raise _no_drafter(self.folder, error) from error


def write(
    folder: Path,
    design: Design,
    given: Mapping[str, torch.Tensor],
    server: str,
    teacher: Model,
    teacher_architectures: list[str],
) -> None:
    tensors = {name: tensor.detach().cpu().clone() for name, tensor in given.items() if name != TEACHER_BIAS}
    offsets = tensors.pop("d2t")
    size = len(offsets)
    vocabulary = design.config.vocab_size
    if size < vocabulary:  # vLLM fails on a mapping that changes nothing
        kept = torch.zeros(vocabulary, dtype=torch.bool).index_fill(0, offsets + torch.arange(size), True)
        tensors |= {"d2t": offsets, "t2d": kept}
    if server == "vllm":
        config = _vllm_config(design, size, {"name_or_path": teacher.name, "architectures": teacher_architectures})
    else:
        config = _sglang_config(design, size, teacher.layers)
        if design.family == "dflash":  # SGLang uses the teacher's own
            del tensors["embed_tokens.weight"], tensors["lm_head.weight"]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    shutil.copymode(folder / "config.json", folder / "model.safetensors")


def read(folder: Path) -> Exported:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        design = _vllm_design(config) if "speculators_model_type" in config else _sglang_design(config)
        return Exported(folder, design, safetensors.torch.load_file(folder / "model.safetensors"))
    except Exception as error:  # transformers and safetensors raise every kind
        raise _no_drafter(folder, error) from error


def _vllm_config(design: Design, draft_vocabulary: int, verifier: dict[str, Any]) -> dict[str, Any]:
    if design.family == "eagle3":
        own = {"architectures": ["Eagle3DraftModel"], "eagle_aux_hidden_state_layer_ids": design.teacher_layers}
    else:
        own = {"architectures": ["DFlashDraftModel"], "aux_hidden_state_layer_ids": design.teacher_layers}
    config = {
        "speculators_model_type": design.family,
        **own,
        "speculators_config": {
            "algorithm": design.family,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": design.draft_length}],
            "verifier": verifier,
        },
        "transformer_layer_config": design.config.to_diff_dict(),
        "draft_vocab_size": draft_vocabulary,
        "target_hidden_size": None,
        **design.switches,  # every switch is written, since the loaders' defaults differ
    }
    if design.family == "dflash":
        # vLLM applies this switch to all layers, also to those without a window, which see their whole block.
        config |= {"sliding_window_non_causal": not design.config.sliding_window, "sample_from_anchor": False}
    return config


def _vllm_design(config: Mapping[str, Any]) -> Design:
    family = config["speculators_model_type"]
    layers = config["eagle_aux_hidden_state_layer_ids" if family == "eagle3" else "aux_hidden_state_layer_ids"]
    block = transformers.AutoConfig.for_model(**config["transformer_layer_config"])
    [method] = config["speculators_config"]["proposal_methods"]
    return Design(
        family, block, layers, {name: config[name] for name in _SWITCHES[family]}, method["speculative_tokens"]
    )


def _sglang_config(design: Design, draft_vocabulary: int, teacher_layers: int) -> dict[str, Any]:
    """SGLang names a layer by the block whose output it is, so its numbers are one lower."""
    layers = [layer - 1 for layer in design.teacher_layers]
    config: dict[str, Any] = design.config.to_diff_dict() | design.switches | {"tie_word_embeddings": False}
    if design.family == "eagle3":
        own = {"draft_vocab_size": draft_vocabulary, "eagle_config": {"eagle_aux_hidden_state_layer_ids": layers}}
        return config | own | {"architectures": ["LlamaForCausalLMEagle3"], "draft_length": design.draft_length}
    own = {"dflash_config": {"mask_token_id": design.switches["mask_token_id"], "target_layer_ids": layers}}
    return config | own | {"architectures": ["DFlashDraftModel"], "num_target_layers": teacher_layers}


def _sglang_design(config: Mapping[str, Any]) -> Design:
    if "dflash_config" in config:
        family, layers, length = "dflash", config["dflash_config"]["target_layer_ids"], config["block_size"] - 1
    else:
        family, layers, length = (
            "eagle3",
            config["eagle_config"]["eagle_aux_hidden_state_layer_ids"],
            config["draft_length"],
        )
    switches = {name: config[name] for name in _SWITCHES[family]}
    return Design(
        family, transformers.AutoConfig.for_model(**config), [layer + 1 for layer in layers], switches, length
    )


def _no_drafter(folder: Path, error: Exception) -> ConfigError:
    return ConfigError(
        f"{printable(str(folder))} holds no drafter of `stepfeed train` ({brief(error, 200)}). Finish the run, or "
        "run `stepfeed export`."
    )
