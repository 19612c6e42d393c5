"""The DFlash drafter. Its tensors have the names that vLLM, SGLang and speculators load."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from stepfeed.batch.copies import on_device
from stepfeed.documents import Array
from stepfeed.train.objectives.dflash.blocks import Tile, tiles_of
from stepfeed.train.objectives.drafting.base import Drafting, DraftModel

Angles = tuple[Tensor, Tensor]


class Drafter(DraftModel):
    """Qwen3 layers that read a block of slots. Each also attends to one projection of the teacher's states."""

    def __init__(
        self, config: Any, block_size: int, mask_id: int, n_layers: int, embedding: Tensor, head: Tensor, kept: Tensor
    ) -> None:
        """`config` is a `Qwen3Config`. `n_layers` counts teacher layers."""
        super().__init__(config, embedding, head, kept)
        self._block_size = block_size
        self._mask_id = mask_id
        self.fc = nn.Linear(n_layers * config.hidden_size, config.hidden_size, bias=False)
        self.hidden_norm = _norm(config, config.hidden_size)
        self.layers = nn.ModuleList([_Layer(config) for _ in range(config.num_hidden_layers)])
        self.norm = _norm(config, config.hidden_size)
        self.rotary = qwen3.Qwen3RotaryEmbedding(config)
        self.initialise()

    def forward(self, states: Tensor, ids: Tensor, positions: Tensor, anchors: Array, span_starts: Array) -> Tensor:
        """Return `[anchors, slots after the first, hidden]`. The tensors have the rows laid end to end."""
        context = self.hidden_norm(self.fc(states.float()))
        return self._draft(context, ids, positions, anchors, span_starts, self._block_size)

    def start_drafting(self, depths: int) -> Drafting:
        contexts: list[Tensor] = []

        def draft(states: Tensor, known: list[int]) -> list[int]:
            contexts.append(self.hidden_norm(self.fc(states[0].float())))
            ids = torch.tensor(known, device=states.device)
            positions = torch.arange(len(known), device=states.device)
            output = self._draft(
                torch.cat(contexts), ids, positions, np.array([len(known) - 1]), np.array([0]), depths + 1
            )
            return list(self.best_ids(output[0]).tolist())

        return draft

    def _draft(
        self, context: Tensor, ids: Tensor, positions: Tensor, anchors: Array, starts: Array, size: int
    ) -> Tensor:
        at = on_device(anchors, context.device)
        block_ids = nn.functional.pad(ids[at, None], (0, size - 1), value=self._mask_id)
        block_positions = positions[at, None] + torch.arange(size, device=context.device)
        hidden = self.embed_tokens.weight[block_ids.flatten()].float()
        angles = self._angles(hidden, positions[: len(context)]), self._angles(hidden, block_positions.flatten())
        device = context.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else context.dtype
        tiles = tiles_of(anchors, starts, size, self.config.sliding_window, context.new_empty(0, dtype=dtype))
        for layer in self.layers:
            hidden = layer(hidden, context, *angles, tiles)
        return cast(Tensor, self.norm(hidden.view(len(anchors), size, hidden.shape[1])[:, 1:]))

    def _angles(self, like: Tensor, positions: Tensor) -> Angles:
        cosines, sines = self.rotary(like, positions[None])
        return cosines[0, :, None], sines[0, :, None]


class _Layer(nn.Module):
    """A Qwen3 layer whose attention has further keys and values, from the context."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.input_layernorm = _norm(config, config.hidden_size)
        self.self_attn = _Attention(config)
        self.post_attention_layernorm = _norm(config, config.hidden_size)
        self.mlp = qwen3.Qwen3MLP(config)

    def forward(self, hidden: Tensor, context: Tensor, *layout: Any) -> Tensor:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), context, *layout)
        return cast(Tensor, hidden + self.mlp(self.post_attention_layernorm(hidden)))


class _Attention(nn.Module):
    """Qwen3's attention from the slots to the context and to each other, one tile at a time."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self._head_size = size = config.head_dim
        self.q_proj = nn.Linear(config.hidden_size, config.num_attention_heads * size, bias=False)
        self.k_proj = nn.Linear(config.hidden_size, config.num_key_value_heads * size, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, config.num_key_value_heads * size, bias=False)
        self.o_proj = nn.Linear(config.num_attention_heads * size, config.hidden_size, bias=False)
        self.q_norm = _norm(config, size)
        self.k_norm = _norm(config, size)

    def forward(
        self, hidden: Tensor, context: Tensor, context_angles: Angles, angles: Angles, tiles: Sequence[Tile]
    ) -> Tensor:
        own = self._keys_and_values(hidden, angles)
        queries = _rotated(self.q_norm(self._heads(self.q_proj(hidden))), angles).to(own.dtype)
        attended = _attend(queries, self._keys_and_values(context, context_angles), own, tiles)
        return cast(Tensor, self.o_proj(attended.flatten(1)))

    def _keys_and_values(self, inputs: Tensor, angles: Angles) -> Tensor:
        """Return `[tokens, 2, shared heads, head size]`."""
        values = self._heads(self.v_proj(inputs))
        keys = _rotated(self.k_norm(self._heads(self.k_proj(inputs))), angles)
        return torch.stack([keys.to(values.dtype), values], 1)

    def _heads(self, projected: Tensor) -> Tensor:
        return projected.view(len(projected), projected.shape[1] // self._head_size, self._head_size)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend(queries: Tensor, context: Tensor, own: Tensor, tiles: Sequence[Tile]) -> Tensor:
    if not tiles:  # a rank without anchors must still give every parameter a gradient
        return queries + own.sum() + context.sum()
    sizes = [tile.slots for tile in tiles]
    # One gather for all tiles, since the gradient of each slice would be as large as the whole context.
    seen = on_device(np.concatenate([np.arange(tile.context.start, tile.context.stop) for tile in tiles]), own.device)
    contexts = context.index_select(0, seen).split([tile.context.stop - tile.context.start for tile in tiles])  # type: ignore[no-untyped-call]
    parts = []
    for tile, asking, *known in zip(tiles, queries.split(sizes), contexts, own.split(sizes), strict=True):  # type: ignore[no-untyped-call]
        keys_and_values = torch.cat(known)
        if not own.is_cpu:  # with shared heads and a mask, a GPU would hold all the scores
            keys_and_values = keys_and_values.repeat_interleave(queries.shape[1] // own.shape[2], 2)
        keys, values = keys_and_values.permute(1, 2, 0, 3)[:, None]
        attended = nn.functional.scaled_dot_product_attention(
            asking.transpose(0, 1)[None], keys, values, tile.bias, enable_gqa=own.is_cpu
        )
        parts.append(attended[0].transpose(0, 1))
    return torch.cat(parts)


def _rotated(heads: Tensor, angles: Angles) -> Tensor:
    cosines, sines = angles
    return cast(Tensor, heads * cosines + qwen3.rotate_half(heads) * sines)


def _norm(config: Any, size: int) -> nn.Module:
    return cast(nn.Module, qwen3.Qwen3RMSNorm(size, config.rms_norm_eps))
