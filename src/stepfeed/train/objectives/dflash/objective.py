"""The DFlash drafter's loss: in each slot of a block, how far it is from what the teacher predicts there."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from stepfeed.batch.batch import HIDDEN_STATES, LAST_STATES, Batch
from stepfeed.batch.copies import on_device
from stepfeed.errors import ConfigError
from stepfeed.models.compiling import compile_layer
from stepfeed.models.head import Scored
from stepfeed.train.objectives.base import Tallies, TrainContext
from stepfeed.train.objectives.dflash.blocks import Anchors, choose_anchors
from stepfeed.train.objectives.dflash.drafter import Drafter
from stepfeed.train.objectives.drafting.base import DrafterObjective
from stepfeed.train.objectives.drafting.files import Design
from stepfeed.train.objectives.options import Dflash
from stepfeed.train.span_losses import SPAN_LOSSES, SPAN_TARGETS

_LEAST_CONFIDENCE = 0.5  # D-PACE lifts each probability half way to 1, so that late slots keep some weight
_DECAY_SLOTS = 4.0


class DflashObjective(DrafterObjective):
    """The objective that trains a DFlash drafter for the feed's teacher."""

    family = "dflash"

    def __init__(self, options: Dflash, context: TrainContext) -> None:
        super().__init__(options, context)
        if context.settings.compile:
            for layer in self.model.layers:
                compile_layer(layer)
        self._options = options
        self._seed = context.settings.seed
        self._divisor = 1.0

    def prepare(self, batch: Batch) -> None:
        [slots] = self._world.total([int(self._anchors(batch).is_target.sum())])
        self._divisor = max(slots, 1) / self._world.size

    def loss(self, forward: Callable[..., Any], micro: Batch) -> tuple[Tensor, Tallies]:
        device = self._world.device
        anchors = self._anchors(micro)
        moved = micro.to(device, non_blocking=True)
        inputs = (moved[key].flatten(0, 1) for key in (HIDDEN_STATES, "input_ids", "position_ids"))
        drafts = forward(*inputs, anchors.positions, anchors.span_starts)

        # Slot k is taught by the teacher's state at the position before its token. Blocks share most of these.
        taught_at = anchors.positions[:, None] + np.arange(self._options.block_size - 1) * anchors.is_target
        distinct, places = np.unique(taught_at, return_inverse=True)
        taught = moved[LAST_STATES].flatten(0, 1)[on_device(distinct, device)]
        if self._options.loss == "ce":
            taught = torch.cat(
                [self._teacher_logits(part).argmax(-1) for (part,) in self._head.split_into_blocks(taught)]
            )
        is_target = on_device(anchors.is_target, device)
        by_slot = taught[on_device(places.reshape(taught_at.shape), device)]
        total, notes = self._head.summed_loss(self._score, drafts, by_slot, is_target)
        losses, agreements = notes.unbind(-1)
        return total / self._divisor, self._tallies(micro, anchors, losses, agreements * is_target, is_target)

    def figures(self, sums: Mapping[str, float]) -> dict[str, float]:
        figures = {"loss": sums["loss"] / max(sums["targets"], 1)}
        figures["block_acceptance"] = 1 + sums["accepted"] / max(sums["targets_1"], 1)
        for slot in range(1, self._options.block_size):
            figures[f"slot_acc_{slot}"] = sums[f"right_{slot}"] / max(sums[f"targets_{slot}"], 1)
        return figures

    def _anchors(self, batch: Batch) -> Anchors:
        return choose_anchors(batch, self._seed, self._options.block_size, self._options.anchors)

    def _score(self, logits: Tensor, taught: Tensor, is_target: Tensor) -> Scored:
        """Score `[blocks, slots, vocabulary]` logits against the teacher's best ids, or else its last states."""
        logprobs = logits.log_softmax(-1)
        best = logprobs.argmax(-1)
        if self._options.loss == "ce":
            losses = -logprobs.gather(-1, taught[..., None])[..., 0]
            agreements = best == taught
            slope = logprobs.exp_().scatter_add_(-1, taught[..., None], -torch.ones_like(losses)[..., None])
        else:
            teacher_logprobs = self._teacher_logits(taught).log_softmax(-1)
            teacher_probs = teacher_logprobs.exp()
            losses = (teacher_probs * (teacher_logprobs - logprobs)).sum(-1)
            agreements = best == teacher_logprobs.argmax(-1)
            slope = logprobs.exp_().sub_(teacher_probs)
        weights = self._slot_weights(losses, is_target)
        weighted = losses * weights
        return Scored(weighted.sum(), slope.mul_(weights[..., None]), torch.stack([weighted, agreements.float()], -1))

    def _slot_weights(self, losses: Tensor, is_target: Tensor) -> Tensor:
        if self._options.weights == "decay":
            return is_target * (-torch.arange(losses.shape[1], device=losses.device) / _DECAY_SLOTS).exp()
        # D-PACE: a slot weighs as much as it adds to the expected number of accepted tokens.
        confidences = _LEAST_CONFIDENCE + (1 - _LEAST_CONFIDENCE) * (-losses).exp()
        reached = torch.where(is_target, confidences, 1).cumprod(1) * is_target
        return reached.flip(1).cumsum(1).flip(1) * is_target

    def _tallies(self, micro: Batch, anchors: Anchors, losses: Tensor, is_right: Tensor, is_target: Tensor) -> Tallies:
        spans = on_device(anchors.span_numbers, losses.device)
        by_span = losses.new_zeros(len(list(micro.places())), dtype=torch.float64)
        tallies: Tallies = {
            "loss": losses.sum(),
            "targets": is_target.sum(),
            "accepted": is_right.cumprod(1).sum(),
            SPAN_LOSSES: by_span.index_add(0, spans, losses.sum(1).double()),
            SPAN_TARGETS: by_span.index_add(0, spans, is_target.sum(1).double()),
        }
        for slot, (right, targets) in enumerate(zip(is_right.sum(0), is_target.sum(0), strict=True), 1):
            tallies |= {f"right_{slot}": right, f"targets_{slot}": targets}
        return tallies

    def _describe(self, options: Dflash, sizes: dict[str, Any], embedding: Tensor) -> Design:
        mask_id = options.mask_token_id
        if mask_id is None:  # the last token is a rare one. Rows that only pad an embedding may be zero
            mask_id = next(token for token in reversed(range(len(embedding))) if embedding[token].any())
        if mask_id >= len(embedding):
            raise ConfigError(f"train.dflash.mask_token_id must be below the teacher's vocabulary, {len(embedding)}.")
        slides = "sliding_window" in sizes
        layer_types = ["sliding_attention" if slides else "full_attention"] * options.layers
        config = transformers.Qwen3Config(
            num_hidden_layers=options.layers, use_sliding_window=slides, layer_types=layer_types, **sizes
        )
        switches = {"block_size": options.block_size, "mask_token_id": mask_id}
        return Design(self.family, config, list(self._teacher.layers), switches, options.block_size - 1)

    @staticmethod
    def build(design: Design, embedding: Tensor, head: Tensor, kept: Tensor) -> Drafter:
        block_size, mask_id = design.switches["block_size"], design.switches["mask_token_id"]
        return Drafter(design.config, block_size, mask_id, len(design.teacher_layers), embedding, head, kept)
