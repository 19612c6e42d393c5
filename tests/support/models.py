"""Tiny models of any architecture, and a gauge of the tensors that a model makes."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

SMALL = {
    **dict.fromkeys(
        ("hidden_size", "intermediate_size", "moe_intermediate_size", "ffn_dim", "word_embed_proj_dim"), 32
    ),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "num_experts_per_tok"), 2),
    **dict.fromkeys(("num_local_experts", "num_experts", "linear_num_key_heads", "linear_num_value_heads"), 4),
    "vocab_size": 128,
    "head_dim": 16,
    "rotary_dim": 8,
    "pad_token_id": 0,
    "initializer_range": 0.2,
}


def _sizes_for(default, sizes):
    """Those of the sizes that this kind of config has."""
    return {
        default.attribute_map.get(name, name): value
        for name, value in sizes.items()
        if (name in vars(default) or hasattr(default, name))
        and not isinstance(getattr(type(default), name, None), property)
    }


def tiny_model(kind, attention=None, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **_sizes_for(AutoConfig.for_model(kind), SMALL) | changes)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


class Largest(TorchDispatchMode):
    """Notes the size of the largest tensor that is made."""

    size = 0

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        result = operation(*arguments, **named or {})
        self.size = max([self.size, *(one.numel() for one in tree_leaves(result) if isinstance(one, torch.Tensor))])
        return result


_TOWER = {
    **dict.fromkeys(("hidden_size", "intermediate_size"), 16),
    **dict.fromkeys(("num_hidden_layers", "depth"), 1),
    **dict.fromkeys(("num_attention_heads", "num_heads"), 2),
    **dict.fromkeys(("out_hidden_size", "vision_output_dim", "projector_input_dim", "projector_output_dim"), 32),
    "head_dim": 8,
    "deepstack_visual_indexes": [0],
}


def tiny_multimodal_model(kind, **changes):
    """`changes` are those of the language model."""
    default = AutoConfig.for_model(kind)
    parts = {
        name: _sizes_for(part, sizes) | {"model_type": part.model_type} | own
        for name, sizes, own in (("text_config", SMALL, changes), ("vision_config", _TOWER, {}))
        if (part := getattr(default, name))
    }
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, **parts)).eval()
