"""Chooses a batch's anchors, and lays out the block that each begins.

An anchor is a target's position. Its block holds its token and then mask tokens, and slot `k` predicts the token `k`
positions later. No slot reads or predicts beyond its anchor's span.
"""

from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from stepfeed.batch.arrays import as_numpy
from stepfeed.batch.batch import Batch
from stepfeed.batch.copies import on_device
from stepfeed.documents import Array
from stepfeed.plan.shuffle import key_of, permutation

_CPU_TILE_SLOTS = 128  # a tile's slots meet each other's keys in vain, so a CPU wants few; a GPU wants few calls
_GPU_TILE_SLOTS = 1024


class Anchors(NamedTuple):
    """The anchors of some rows, in order. Positions count through the rows laid end to end."""

    positions: Array
    span_starts: Array  # where each anchor's span begins
    span_numbers: Array  # in the order of `places()`
    is_target: Array  # [anchors, slots after the first]


class Tile(NamedTuple):
    """Some blocks of one span, which attend in one call."""

    slots: int  # how many they have in all
    context: slice  # of the positions that any of them sees
    bias: Tensor  # [slots, context and slots]: 0 where a slot sees a key, and minus infinity elsewhere


def choose_anchors(batch: Batch, seed: int, block_size: int, most_per_row: int) -> Anchors:
    """Draw each span's anchors, by a key of the seed, the step and its tokens. Its share of the row is its number."""
    ids = as_numpy(batch["input_ids"])
    loss_mask = as_numpy(batch.loss_mask)
    width = ids.shape[1]
    nothing = np.zeros(0, np.int64)
    parts = [Anchors(nothing, nothing, nothing, np.zeros((0, block_size - 1), bool))]
    for number, place in enumerate(batch.places()):
        is_target = loss_mask[place.at]
        following = np.lib.stride_tricks.sliding_window_view(np.pad(is_target, (0, block_size - 1)), block_size)[:, 1:]
        candidates = np.flatnonzero(is_target & following.any(1))
        key = key_of(seed, "anchors", batch.step, xxhash.xxh3_64_intdigest(ids[place.at].astype("<i8").tobytes()))
        count = max(most_per_row * len(is_target) // width, 1)
        chosen = np.sort(candidates[permutation(key, len(candidates))[:count]])
        start = place.row * width + place.start
        parts.append(
            Anchors(start + chosen, np.full_like(chosen, start), np.full_like(chosen, number), following[chosen])
        )
    return Anchors(*map(np.concatenate, zip(*parts, strict=True)))


def tiles_of(positions: Array, span_starts: Array, block_size: int, window: int | None, like: Tensor) -> list[Tile]:
    """Return the tiles of these anchors' blocks, with the type and the device of `like`."""
    most_blocks = max((_CPU_TILE_SLOTS if like.is_cpu else _GPU_TILE_SLOTS) // block_size, 1)
    firsts = span_starts if window is None else np.maximum(span_starts, positions - window)
    all_bounds = on_device(np.stack([firsts, positions]), like.device)
    tiles = []
    for of_span in np.split(np.arange(len(positions)), np.flatnonzero(np.diff(span_starts)) + 1):
        for begin in range(0, len(of_span), most_blocks):
            first, *_ = blocks = of_span[begin : begin + most_blocks].tolist()
            context = slice(int(firsts[first]), int(positions[blocks[-1]]))
            bounds = all_bounds[:, first : blocks[-1] + 1].repeat_interleave(block_size, 1)
            tiles.append(_tile(bounds, context, block_size, window is not None, like))
    return tiles


def _tile(bounds: Tensor, context: slice, block_size: int, is_causal: bool, like: Tensor) -> Tile:
    """A slot sees the context within its `bounds`, which end before its anchor, and its own block."""
    keys = torch.arange(context.start, context.stop, device=like.device)
    slots = torch.arange(bounds.shape[1], device=like.device)
    sees_context = (keys >= bounds[0, :, None]) & (keys < bounds[1, :, None])
    sees_slot = slots[:, None] // block_size == slots // block_size
    if is_causal:
        sees_slot &= slots <= slots[:, None]
    sees = torch.cat([sees_context, sees_slot], 1)
    return Tile(len(slots), context, like.new_zeros(sees.shape).masked_fill_(~sees, -torch.inf))
