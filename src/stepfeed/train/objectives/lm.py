"""The objective of language modelling: the next token's cross-entropy."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from stepfeed.batch.batch import Batch
from stepfeed.batch.model_inputs import divides_loss
from stepfeed.errors import ConfigError
from stepfeed.models.call import CALL, Targets
from stepfeed.models.logprobs import sum_by_span
from stepfeed.train.models import Build, build_model
from stepfeed.train.objectives.base import Objective, Tallies, TrainContext
from stepfeed.train.pretrained import write_pretrained
from stepfeed.train.span_losses import SPAN_LOSSES
from stepfeed.train.stopping import warn_if_unable_to_stop


class LanguageModelling(Objective):
    """Trains the transformers model that the recipe names. A subclass may replace `loss`."""

    _gives_scores = False

    def __init__(self, options: Any, context: TrainContext) -> None:
        self.options = options
        self._settings = context.settings
        self._encoding = context.source.encoding
        self.sees_images = self._encoding.processor is not None
        frozen_dtype = torch.bfloat16 if context.world.uses_bfloat16(self._settings.precision) else torch.float32
        adapts_towers = not (context.source.publishes_adapters and self.sees_images)
        self._build = Build(
            self._encoding.tokenizer,
            self.sees_images,
            self._gives_scores,
            frozen_dtype,
            context.sharding,
            adapts_towers,
        )
        self.model, self.identity = build_model(self._settings, self._build)
        if not (context.world.rank or self._gives_scores):
            warn_if_unable_to_stop(self.model, self._encoding)
        self._vocabulary = self.model.get_input_embeddings().weight.shape[0]
        config = self.model.config.get_text_config()
        learns_positions = not any(hasattr(config, name) for name in ("rope_parameters", "rotary_dim"))
        self._positions = getattr(config, "max_position_embeddings", None) if learns_positions else None

    def check(self, batch: Batch) -> None:
        """On a GPU, an index past the end of an embedding would only say "device-side assert"."""
        highest = int(max(batch["input_ids"].max(), batch["labels"].max()))
        if highest >= self._vocabulary:
            raise ConfigError(
                f"Step {batch.step} has the token id {highest}, and the model's vocabulary has {self._vocabulary}. "
                "Use the model's own tokenizer, or raise vocab_size in train.config."
            )
        width = batch["input_ids"].shape[1]
        if self._positions and width > self._positions:
            raise ConfigError(f"Rows have {width} positions, and the model has {self._positions}. Lower data.seq_len.")

    def loss(self, forward: Callable[..., Any], micro: Batch) -> tuple[torch.Tensor, Tallies]:
        model_divides = divides_loss(self.model)
        inputs = micro.model_inputs(self.model, attend_across=self._settings.attend_across, labels=model_divides)
        outputs = forward(**inputs)
        if model_divides:
            loss = outputs.loss
            losses = _target_losses(micro, inputs, outputs)
        else:
            targets = Targets(micro["labels"], outputs.logits.device)
            rows, width = targets.shape  # the model may have had a further row, with a blank image
            losses = -targets.logprobs(outputs.logits[:rows, :width], 1.0)
            loss = losses.sum() / micro.loss_divisor
        tallies: Tallies = {"loss": loss * micro.loss_divisor, "targets": int(micro.loss_mask.sum())}
        if losses is not None:
            tallies[SPAN_LOSSES] = sum_by_span(micro, losses.detach())
        return loss, tallies

    def write(self, folder: Path, gathered: Mapping[str, torch.Tensor] | None) -> None:
        model = self.model
        if gathered is None and self._settings.lora is not None and self._build.frozen_dtype != torch.float32:
            # Merging a LoRA into rounded weights would lose its smaller changes.
            gathered = {name: value for name, value in model.named_parameters() if value.requires_grad}
        if gathered is not None:
            model, _ = build_model(self._settings, self._build._replace(frozen_dtype=torch.float32, sharding=None))
            model.load_state_dict(gathered, strict=False)
        write_pretrained(model, self._encoding, self._settings, folder)


def _target_losses(micro: Batch, inputs: Mapping[str, Any], outputs: Any) -> torch.Tensor | None:
    """Return each target's cross-entropy in a call that has been made, or None if its outputs do not tell."""
    if outputs.logits is None:
        return inputs[CALL].target_losses if CALL in inputs else None
    if outputs.logits.shape[:2] != inputs["labels"].shape:  # the model has added or removed positions
        return None
    return Targets(micro["labels"], outputs.logits.device).losses(outputs.logits)
