"""What the loop needs to know of a training objective, and the one for language modelling."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from stepfeed.batch.batch import Batch
from stepfeed.batch.model_inputs import divides_loss
from stepfeed.documents import IGNORE
from stepfeed.errors import ConfigError


class Objective(Protocol):
    model: Any
    identity: dict[str, Any]
    """JSON that tells this model's checkpoints from another's."""

    def check(self, batch: Batch) -> None:
        """Raise `StepfeedError` for a batch that the model cannot take. It may do so on one rank alone."""

    def loss(self, forward: Callable[..., Any], micro: Batch) -> torch.Tensor:
        """Summed over the micro-batch and divided by its `loss_divisor`. `forward` is the model, wrapped for ranks."""


class LanguageModelling:
    def __init__(self, model: Any, identity: dict[str, Any], attend_across: bool) -> None:
        self.model, self.identity, self._attend_across = model, identity, attend_across
        self._vocabulary = model.get_input_embeddings().weight.shape[0]
        config = model.config.get_text_config()
        learned = not any(hasattr(config, name) for name in ("rope_parameters", "rotary_dim"))
        self._positions = getattr(config, "max_position_embeddings", None) if learned else None

    def check(self, batch: Batch) -> None:
        """On a GPU, an index past the end of an embedding would only say "device-side assert"."""
        if (highest := int(max(batch["input_ids"].max(), batch["labels"].max()))) >= self._vocabulary:
            raise ConfigError(
                f"Step {batch.step} has the token id {highest}, and the model's vocabulary has {self._vocabulary}. "
                "Use the model's own tokenizer, or raise vocab_size in train.config."
            )
        if self._positions and (width := batch["input_ids"].shape[1]) > self._positions:
            raise ConfigError(f"Rows have {width} positions, and the model has {self._positions}. Lower data.seq_len.")

    def loss(self, forward: Callable[..., Any], micro: Batch) -> torch.Tensor:
        own = divides_loss(self.model)
        outputs = forward(**micro.model_inputs(self.model, attend_across=self._attend_across, labels=own))
        if own:
            loss: torch.Tensor = outputs.loss
            return loss
        logits, labels = outputs.logits[:, :-1].flatten(0, 1).float(), micro["labels"][:, 1:].flatten()
        total = torch.nn.functional.cross_entropy(
            logits, labels.to(logits.device), ignore_index=IGNORE, reduction="sum"
        )
        return total / micro.loss_divisor
