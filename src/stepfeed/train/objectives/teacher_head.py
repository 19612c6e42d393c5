"""A teacher's embedding, final norm and head, read without its blocks, which may not fit on this machine."""

import copy
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
import transformers

from stepfeed.engines.local import auto_class
from stepfeed.engines.model import Model
from stepfeed.engines.tensor_names import is_in_tower
from stepfeed.errors import ConfigError, StepfeedError, brief, printable
from stepfeed.models.attention import decoder_of
from stepfeed.models.head import Shaping
from stepfeed.models.trials import measure_head

_FINAL_NORMS = ("norm", "ln_f", "final_layernorm", "final_layer_norm", "norm_f", "final_norm", "embedding_norm")
_PROBE_SIZE = 64
_OTHER_PARTS = re.compile(r"\.\d+\.|mtp")


class EmbeddingAndHead(NamedTuple):
    """The parts of a teacher that turn ids into embeddings, and last hidden states into logits."""

    config: Any
    embedding: torch.Tensor
    norm: torch.nn.Module  # of the model's own class, since some norms scale by 1 + weight and some subtract the mean
    head: torch.Tensor
    bias: torch.Tensor


def read_embedding_and_head(model: Model) -> EmbeddingAndHead:
    """Take the parts from the loaded teacher, or else read only their tensors from its checkpoint."""
    try:
        whole = model.loaded or _skeleton(model)
        decoder = decoder_of(whole)
        names = {id(module): name.rpartition(".")[2] for name, module in whole.named_modules()}
        norm = next(getattr(decoder, name) for name in _FINAL_NORMS if hasattr(decoder, name))

        def weights(module: Any, skipped: str = "") -> dict[str, torch.Tensor]:
            name = names[id(module)]
            state = {key: value for key, value in module.state_dict().items() if key != skipped}
            return {key: _read(model, f"{name}.{key}") if value.is_meta else value for key, value in state.items()}

        embedding = weights(whole.get_input_embeddings())["weight"]
        tied = whole.get_output_embeddings().weight is whole.get_input_embeddings().weight
        head = {"weight": embedding, "bias": embedding.new_zeros(len(embedding))}
        head |= weights(whole.get_output_embeddings(), skipped="weight" if tied else "")
        state = weights(norm)
        norm = copy.deepcopy(norm)
        norm.load_state_dict(state, assign=True)
    except StepfeedError:
        raise
    except Exception as error:  # transformers and safetensors raise every kind
        raise ConfigError(
            f"The embedding, final norm and head of {printable(model.name)} cannot be read ({brief(error, 300)}). "
            "The teacher must be a causal language model of transformers, with safetensors weights."
        ) from error
    return EmbeddingAndHead(whole.config, embedding, norm.float().requires_grad_(False), head["weight"], head["bias"])


class _LastStates:
    """What a decoder returns, with nothing in it but its last hidden states."""

    def __init__(self, states: torch.Tensor) -> None:
        self.last_hidden_state = states

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        return None


def measure_shaping(model: Model) -> tuple[float, Shaping]:
    """Return the teacher's factor between its norm and its head, and what it does to the head's output.

    Families name these in many ways, so the teacher's own class is run, with stand-ins for its decoder and its head.
    """
    states = torch.ones(1, 2, _PROBE_SIZE)
    head_inputs = []

    def pass_through(hidden: torch.Tensor) -> torch.Tensor:
        head_inputs.append(hidden)
        return hidden

    try:
        whole = _skeleton(model).eval()
        for decoder in (whole.base_model, decoder_of(whole)):
            if decoder is not whole:
                decoder.forward = lambda *arguments, **keywords: _LastStates(states)
        layer = whole.get_output_embeddings()
        layer.weight = torch.nn.Parameter(torch.empty(0))  # some models move the states to its device
        layer.forward = pass_through
        head = measure_head(whole, {"input_ids": torch.zeros(1, 2, dtype=torch.int64), "use_cache": False})
    except Exception as error:  # transformers raises every kind
        raise ConfigError(
            f"How {printable(model.name)} makes its logits cannot be found out ({brief(error, 300)}). "
            "Use another teacher."
        ) from error
    if head is None:
        raise ConfigError(
            f"{printable(model.name)} changes its logits in another way than by a scale and a soft cap. "
            "Use another teacher."
        )
    return float(head_inputs[0].flatten()[0]), head.shaping


def _skeleton(model: Model) -> Any:
    if model.loaded is not None:
        config = model.loaded.config
    else:
        config = transformers.AutoConfig.from_pretrained(model.name, revision=model.revision, trust_remote_code=False)
    with torch.device("meta"):
        return auto_class(config).from_config(copy.deepcopy(config))


def _read(model: Model, ending: str) -> torch.Tensor:
    """Read the checkpoint's tensor whose name has this ending. Only the shard that holds it is downloaded."""
    shard = "model.safetensors"
    index = model.file("model.safetensors.index.json") if model.file(shard) is None else None
    if index:
        shards = json.loads(Path(index).read_bytes())["weight_map"]
        shard = shards[_find_key(shards, ending)]
    path = model.file(shard)
    if path is None:
        raise FileNotFoundError(shard)
    with safetensors.safe_open(path, "pt") as file:
        tensor: torch.Tensor = file.get_tensor(_find_key(file.keys(), ending))
    if tensor.element_size() < 2 or not tensor.is_floating_point():
        raise TypeError(f"{ending} is quantized")
    return tensor


def _find_key(keys: Collection[str], ending: str) -> str:
    """Return the one key with this ending. A checkpoint's keys may have other prefixes than the model's names."""
    matches = [key for key in keys if f".{key}".endswith(f".{ending}")]
    matches = [key for key in matches if not (_OTHER_PARTS.search(key) or is_in_tower(key))]
    if len(matches) != 1:
        raise KeyError(f"{len(matches)} tensors end in {ending}")
    return matches[0]
