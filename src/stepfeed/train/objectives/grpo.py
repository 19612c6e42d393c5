"""GRPO and its variants GSPO and CISPO, with a KL term. docs/grpo.md has the formulas.

The losses are decoupled: they clip against the weights at the step's start, and weigh against the sampler's.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stepfeed.batch.batch import Batch
from stepfeed.batch.copies import on_device
from stepfeed.models.logprobs import count_targets, sum_by_span, target_logprobs
from stepfeed.train.objectives.base import Tallies, TrainContext
from stepfeed.train.objectives.lm import LanguageModelling
from stepfeed.train.objectives.options import Grpo
from stepfeed.train.objectives.preferences import Reference
from stepfeed.train.span_losses import SPAN_LOSSES

_LARGEST_LOG_RATIO = 20.0  # in the KL term, where one token that the policy has given up could overflow


class _Logprobs(NamedTuple):
    """Each target's log-probability under three sets of weights."""

    current: Tensor
    proximal: Tensor  # before the step's first update
    sampled: Tensor


class _Terms(NamedTuple):
    """Each target's share of the policy loss, and what became of it."""

    losses: Tensor
    is_clipped: Tensor
    is_masked: Tensor


class GrpoObjective(LanguageModelling):
    """Raises the probability of the episodes that earned more reward than the rest of their group."""

    def __init__(self, options: Grpo, context: TrainContext) -> None:
        super().__init__(options, context)
        self.updates_per_step = options.updates
        self._world = context.world
        self._temperature = context.source.temperature
        self._ratio_range = 1 - (options.clip or 0), 1 + (options.clip_high or options.clip or 0)
        self._reference = Reference(self.model, self._build, context) if options.kl else None
        self._proximal: list[Tensor] = []  # for each micro-batch of the step
        self._referenced: list[Tensor] = []
        self._mean_length = 1.0  # in targets, of the whole step's sequences
        self._step = -1
        self._micro_number = 0

    def prepare(self, batch: Batch) -> None:
        if batch.step != self._step:
            self._proximal = []
            self._referenced = []
            if self.options.loss == "gspo":
                [sequences] = self._world.total([int(np.count_nonzero(count_targets(batch)))])
                self._mean_length = batch.loss_tokens / max(sequences, 1)
        self._step = batch.step
        self._micro_number = 0

    def loss(self, forward: Callable[..., Any], micro: Batch) -> tuple[Tensor, Tallies]:
        number = self._micro_number
        self._micro_number += 1
        is_first_update = number == len(self._proximal)
        if self._reference is not None and is_first_update:
            self._referenced.append(self._reference.target_logprobs(micro, self._temperature))
        current = target_logprobs(forward, micro, self._temperature)
        if is_first_update:
            self._proximal.append(current.detach())
        sampled = on_device(micro["logprobs"][micro.loss_mask], current.device)
        advantages = on_device(micro["advantages"][micro.loss_mask], current.device)
        logprobs = _Logprobs(current, self._proximal[number], sampled)
        terms = {"grpo": self._grpo, "gspo": self._gspo, "cispo": self._cispo}[self.options.loss](
            micro, logprobs, advantages
        )

        losses = terms.losses
        tallies: Tallies = {}
        if self._reference is not None:
            log_ratio = (self._referenced[number] - current).clamp(max=_LARGEST_LOG_RATIO)
            divergence = log_ratio.expm1() - log_ratio
            losses = losses + self.options.kl * divergence
            tallies["kl"] = divergence.sum()
        total = losses.sum()
        return total / micro.loss_divisor, {
            "loss": total,
            "targets": len(current),
            "logprob": current.sum(),
            "logprob_gap": (logprobs.proximal - sampled).abs().sum(),
            "clipped": terms.is_clipped.sum(),
            "masked": terms.is_masked.sum(),
            **tallies,
            SPAN_LOSSES: sum_by_span(micro, losses.detach()),
        }

    def _grpo(self, micro: Batch, logprobs: _Logprobs, advantages: Tensor) -> _Terms:
        return self._clipped(logprobs.current - logprobs.proximal, logprobs.proximal - logprobs.sampled, advantages)

    def _gspo(self, micro: Batch, logprobs: _Logprobs, advantages: Tensor) -> _Terms:
        """Give each token its sequence's geometric mean of the ratios, and each sequence the same weight."""
        counts = count_targets(micro)
        spans = on_device(np.repeat(np.arange(len(counts)), counts), advantages.device)
        lengths = on_device(counts, advantages.device)[spans]

        def span_means(values: Tensor) -> Tensor:
            return (sum_by_span(micro, values)[spans] / lengths).float()

        log_ratios = span_means(logprobs.current - logprobs.proximal), span_means(logprobs.proximal - logprobs.sampled)
        terms = self._clipped(*log_ratios, advantages)
        return terms._replace(losses=terms.losses * self._mean_length / lengths)

    def _cispo(self, micro: Batch, logprobs: _Logprobs, advantages: Tensor) -> _Terms:
        """Clip the weight and not the update, so that every token keeps a gradient."""
        ratio = (logprobs.current.detach() - logprobs.sampled).exp()
        weight = ratio.clamp(*self._ratio_range)
        return _Terms(
            -weight * advantages * logprobs.current, weight != ratio, torch.zeros_like(ratio, dtype=torch.bool)
        )

    def _clipped(self, log_ratio: Tensor, log_weight: Tensor, advantages: Tensor) -> _Terms:
        ratio = log_ratio.exp()
        weight = log_weight.exp()
        clipped = ratio.clamp(*self._ratio_range)
        losses = -torch.minimum(ratio * advantages, clipped * advantages)
        too_far = weight > self.options.max_weight
        return _Terms(weight.masked_fill(too_far, 0) * losses, clipped * advantages < ratio * advantages, too_far)
