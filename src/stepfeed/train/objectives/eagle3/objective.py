"""The drafter's loss: at each depth, its divergence from what the teacher predicts there."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np
import torch
import transformers
from torch import Tensor

from stepfeed.batch.arrays import as_numpy
from stepfeed.batch.batch import HIDDEN_STATES, LAST_STATES, Batch
from stepfeed.batch.copies import on_device
from stepfeed.documents import Array
from stepfeed.models.compiling import compile_layer
from stepfeed.models.head import Scored
from stepfeed.models.logprobs import sum_by_span
from stepfeed.models.spans import Spans, kernel_types
from stepfeed.train.objectives.base import Tallies, TrainContext
from stepfeed.train.objectives.drafting.base import DrafterObjective
from stepfeed.train.objectives.drafting.files import Design
from stepfeed.train.objectives.eagle3.drafter import Drafter, Norms
from stepfeed.train.objectives.options import Eagle3
from stepfeed.train.span_losses import SPAN_LOSSES, SPAN_TARGETS


class Eagle3Objective(DrafterObjective):
    """The objective that trains an EAGLE-3 drafter for the feed's teacher."""

    family = "eagle3"

    def __init__(self, options: Eagle3, context: TrainContext) -> None:
        super().__init__(options, context)
        if context.settings.compile:
            compile_layer(self.model.layers[0])
        self._options = options
        self._weights = torch.empty(0)  # what the divergence at each depth is multiplied by in this step

    def prepare(self, batch: Batch) -> None:
        """Set each depth's weight. Greater depths have fewer targets, so each is divided by its count in the step."""
        counts = self._world.total(_reached(batch, self._options.depths).sum(0).tolist())
        weights = [self._options.decay**depth * self._world.size / max(count, 1) for depth, count in enumerate(counts)]
        self._weights = on_device(np.array(weights, np.float32), self._world.device)

    def loss(self, forward: Callable[..., Any], micro: Batch) -> tuple[Tensor, Tallies]:
        depths = self._options.depths
        device = self._world.device
        shifted = micro.to(device, non_blocking=True).shifted()
        # The shift makes padding of each span's first position.
        documents = np.where(as_numpy(micro["position_ids"]) > 0, as_numpy(micro["document_ids"]), -1)
        spans = Spans(documents, device, kernel_types(device, self.model.config.head_dim))
        ids = shifted["input_ids"] * shifted.token_mask  # the pad id may lie beyond the teacher's vocabulary
        outputs = forward(shifted[HIDDEN_STATES], ids, shifted["position_ids"], spans, depths)

        targets = on_device(np.flatnonzero(as_numpy(micro.loss_mask)), device)
        reached = on_device(_reached(micro, depths), device)
        # A draft that reaches a target at depth `d` began `d` positions before the target.
        begins = [(targets - depth).clamp(min=0) for depth in range(depths)]
        drafts = torch.stack(
            [outputs[depth].flatten(0, 1).index_select(0, begins[depth]) for depth in range(depths)], 1
        )
        last_states = shifted[LAST_STATES].flatten(0, 1).index_select(0, targets)
        loss, notes = self._head.summed_loss(self._divergence, drafts, last_states, reached * self._weights)
        divergences, agreements = (notes * reached[..., None]).unbind(-1)

        decays = self._options.decay ** torch.arange(depths, dtype=torch.float64, device=device)
        tallies: Tallies = {
            SPAN_LOSSES: sum_by_span(micro, divergences) * decays,
            SPAN_TARGETS: sum_by_span(micro, reached),
        }
        alive = shifted.loss_mask.flatten().float()  # by the position that a draft begins at
        for depth in range(depths):
            survivors = alive.index_select(0, begins[depth]) * reached[:, depth]
            right = survivors * agreements[:, depth]
            alive = torch.zeros_like(alive).index_add(0, begins[depth], right)
            tallies[f"survivors_{depth}"] = survivors.sum()
            tallies[f"kl_{depth}"] = divergences[:, depth].sum()
            tallies[f"targets_{depth}"] = reached[:, depth].sum()
            tallies[f"right_{depth}"] = right.sum()
        return loss, tallies

    def _divergence(self, logits: Tensor, last_states: Tensor, weights: Tensor) -> Scored:
        """Score `[targets, depths, vocabulary]` logits. Note each divergence, and whether the best ids agree."""
        teacher_logprobs = self._teacher_logits(last_states).log_softmax(-1)[:, None]
        draft_logprobs = logits.log_softmax(-1)
        teacher_probs = teacher_logprobs.exp()
        divergences = (teacher_probs * (teacher_logprobs - draft_logprobs)).sum(-1)
        agreements = draft_logprobs.argmax(-1) == teacher_logprobs.argmax(-1)
        slope = draft_logprobs.exp_().sub_(teacher_probs).mul_(weights[..., None])
        return Scored((divergences * weights).sum(), slope, torch.stack([divergences, agreements.float()], -1))

    def figures(self, sums: Mapping[str, float]) -> dict[str, float]:
        figures: dict[str, float] = {}
        depths = range(self._options.depths)
        for depth in depths:
            targets = max(sums[f"targets_{depth}"], 1)
            right = sums[f"right_{depth}"]
            figures[f"loss_{depth}"] = self._options.decay**depth * sums[f"kl_{depth}"] / targets
            figures[f"full_acc_{depth}"] = right / targets
            figures[f"cond_acc_{depth}"] = right / max(sums[f"survivors_{depth}"], 1)
        return {"loss": sum(figures[f"loss_{depth}"] for depth in depths), **figures}

    def _describe(self, options: Eagle3, sizes: dict[str, Any], embedding: Tensor) -> Design:
        layers = list(self._teacher.layers)
        if "sliding_window" in sizes:
            sizes["layer_types"] = ["sliding_attention"]
        config = transformers.LlamaConfig(num_hidden_layers=1, num_aux_hidden_states=len(layers), **sizes)
        norms = msgspec.structs.asdict(msgspec.convert(options, Norms, from_attributes=True))
        return Design(self.family, config, layers, norms, options.depths)

    @staticmethod
    def build(design: Design, embedding: Tensor, head: Tensor, kept: Tensor) -> Drafter:
        return Drafter(design.config, Norms(**design.switches), len(design.teacher_layers), embedding, head, kept)


def _reached(batch: Batch, depths: int) -> Array:
    """Return `[targets, depths]`: whether a draft reaches the target at that depth from within the target's span."""
    positions = as_numpy(batch["position_ids"])[as_numpy(batch.loss_mask)]
    return positions[:, None] > np.arange(depths)
