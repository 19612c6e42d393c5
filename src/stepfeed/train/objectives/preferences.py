"""What the objectives that learn from preferences share: a reference model, and the figures of a loss over pairs."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepfeed.batch.arrays import as_numpy
from stepfeed.batch.batch import Batch, sides_of
from stepfeed.batch.copies import on_device
from stepfeed.batch.preferences import LABELS
from stepfeed.batch.trial import trial_mode
from stepfeed.errors import ConfigError
from stepfeed.models.logprobs import span_logprobs, target_logprobs
from stepfeed.train.models import Build, build_frozen_copy
from stepfeed.train.objectives.base import Tallies, TrainContext
from stepfeed.train.span_losses import SPAN_LOSSES, SPAN_TARGETS


class Reference:
    """The model as it was before training. Under LoRA, that is the trained model without its adapter."""

    def __init__(self, trained: Any, build: Build, context: TrainContext) -> None:
        self._is_adapted = context.settings.lora is not None
        self._model = trained
        if not self._is_adapted:
            self._model = build_frozen_copy(context.settings, build, context.device)

    def logprobs(self, batch: Batch) -> Tensor:
        """Return `span_logprobs`, without gradients. Under FSDP, all ranks call this together."""
        with trial_mode(self._model), self._without_adapter():
            return span_logprobs(self._model, batch)

    def target_logprobs(self, batch: Batch, temperature: float) -> Tensor:
        """Return each target's log-probability, as `logprobs` returns each span's."""
        with trial_mode(self._model), self._without_adapter():
            return target_logprobs(self._model, batch, temperature)

    def _without_adapter(self) -> AbstractContextManager[Any]:
        if not self._is_adapted:
            return nullcontext()
        from peft.helpers import rescale_adapter_scale

        # peft's `disable_adapter` also switches `requires_grad`, which FSDP reads only once.
        scaled_to_nothing: AbstractContextManager[Any] = rescale_adapter_scale(self._model, 0)
        return scaled_to_nothing


def refuse_single_answers(batch: Batch, objective: str) -> None:
    if any(side in LABELS for side in sides_of(batch)):
        raise ConfigError(
            f"Step {batch.step} has single answers with a label, and {objective} needs pairs. Use `objective: kto`, or "
            "remove those records."
        )


def by_side(micro: Batch, values: Tensor) -> tuple[Tensor, Tensor]:
    """Take a value for each span. Return those of the chosen spans, and those of their rejected spans."""
    chosen, rejected = values[on_device(micro.pairs, values.device)].unbind(1)
    return chosen, rejected


def pair_loss(micro: Batch, losses: Tensor, chosen: Tensor, rejected: Tensor) -> tuple[Tensor, Tallies]:
    """Return what `Objective.loss` returns, given each pair's loss and the rewards of its sides."""
    is_chosen = np.zeros(len(sides_of(micro)))
    is_chosen[as_numpy(micro.pairs)[:, 0]] = 1
    chosen_spans = on_device(micro.pairs[:, 0], losses.device)
    margins = (chosen - rejected).detach()
    return losses.sum() / micro.pair_divisor, {
        "loss": losses.sum(),
        "targets": len(losses),
        "accuracy": (margins.sign() + 1).sum() / 2,  # a tie counts half
        "margin": margins.sum(),
        "chosen_reward": chosen.sum(),
        "rejected_reward": rejected.sum(),
        SPAN_LOSSES: losses.new_zeros(len(is_chosen)).index_copy(0, chosen_spans, losses.detach()),
        SPAN_TARGETS: torch.from_numpy(is_chosen),
    }
