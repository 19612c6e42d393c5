"""The drafter's loss: at each depth, its divergence from what the teacher predicts there."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers
from torch import Tensor

from stepfeed.batch.batch import HIDDEN_STATES, LAST_STATES, Batch
from stepfeed.documents import Array, digest
from stepfeed.errors import ConfigError, brief, suggest
from stepfeed.teacher import Teacher
from stepfeed.train.eagle import layout
from stepfeed.train.eagle.drafter import Drafter, Norms
from stepfeed.train.eagle.ends import ends_of
from stepfeed.train.objective import Tallies
from stepfeed.train.settings import Eagle3
from stepfeed.train.world import World

_BLOCK = ("intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "rope_theta", "sliding_window")


class Drafting:
    sees_images = False

    def __init__(self, teacher: Teacher, options: Eagle3, kept: Array, world: World) -> None:
        if not teacher.layers:
            raise ConfigError("A drafter reads the teacher's layers. Name some in teacher.layers, or leave it out.")
        ends, ids = ends_of(teacher.model), torch.from_numpy(kept)
        norms = msgspec.convert(options, Norms, from_attributes=True)
        block = _block(ends.config.get_text_config(), options.block, len(teacher.layers), len(ends.embedding))
        self.model = Drafter(block, norms, len(teacher.layers), ends.embedding, ends.head[ids], ids)
        self.model.register_buffer(layout.TEACHER_BIAS, ends.bias[ids].float())
        self._norm, self._options, self._world = ends.norm.to(world.device), options, world
        self._about = layout.about(teacher, ends.config.architectures, options.depths)
        self._divisors: list[float] = []
        sample = ends.head.flatten()[:: ends.head.numel() // 256 + 1].float().tolist()
        self.identity: dict[str, Any] = {
            "objective": "eagle3",
            "teacher": {"layers": list(teacher.layers), "head": digest(sample)[:12]},
            "eagle3": {"draft_vocab_size": len(kept), "block": options.block, **msgspec.structs.asdict(norms)},
        }

    def check(self, batch: Batch) -> None:
        """The teacher has refused the ids that it does not have."""

    def prepare(self, batch: Batch) -> Batch:
        """Deeper depths have fewer targets, and each is divided by its own number, over the whole step."""
        batch = batch.shifted()
        counts = torch.stack([_targets(batch, depth).sum() for depth in range(self._options.depths)])
        self._divisors = [max(count, 1) / self._world.size for count in self._world.total(counts.tolist())]
        return batch

    def loss(self, forward: Callable[..., Any], micro: Batch) -> tuple[Tensor, Tallies]:
        inputs = (micro[key] for key in (HIDDEN_STATES, "input_ids", "position_ids", "document_ids"))
        outputs, supervised = forward(*inputs, self._options.depths), micro.loss_mask
        with torch.no_grad():
            taught = self.model.logits(self._norm(micro[LAST_STATES][supervised].float()))
            taught = (taught + self.model.get_buffer(layout.TEACHER_BIAS)).log_softmax(-1)
        loss, tallies = taught.new_zeros(()), {}
        alive = supervised.clone()  # by the position that a draft begins at
        for depth, output in enumerate(outputs):
            targets = _targets(micro, depth)
            begins, wanted = targets.roll(-depth, 1), taught[targets[supervised]]
            drafted = self.model.logits(output[begins]).log_softmax(-1)
            divergence = (wanted.exp() * (wanted - drafted)).sum()
            loss = loss + self._options.decay**depth * divergence / self._divisors[depth]
            alive &= begins
            tallies[f"survivors_{depth}"] = alive.sum()
            alive[begins] &= drafted.argmax(-1) == wanted.argmax(-1)
            tallies |= {f"kl_{depth}": divergence, f"targets_{depth}": targets.sum(), f"right_{depth}": alive.sum()}
        return loss, tallies

    def figures(self, sums: Mapping[str, float]) -> dict[str, float]:
        figures, depths = dict[str, float](), range(self._options.depths)
        for depth in depths:
            targets, right = max(sums[f"targets_{depth}"], 1), sums[f"right_{depth}"]
            figures[f"loss_{depth}"] = self._options.decay**depth * sums[f"kl_{depth}"] / targets
            figures[f"full_acc_{depth}"] = right / targets
            figures[f"cond_acc_{depth}"] = right / max(sums[f"survivors_{depth}"], 1)
        return {"loss": sum(figures[f"loss_{depth}"] for depth in depths), **figures}

    def write(self, folder: Path, whole: Mapping[str, Tensor] | None) -> None:
        layout.write(self.model, whole or self.model.state_dict(), folder, self._about)


def _targets(batch: Batch, depth: int) -> Tensor:
    """Those that a draft reaches after `depth` steps within one span, whose position 0 is padding."""
    targets: Tensor = batch.loss_mask & (batch["position_ids"] > depth)
    return targets


def _block(teacher: Any, given: Mapping[str, Any], slots: int, vocabulary: int) -> Any:
    """A Llama block serves any teacher. It takes the teacher's sizes, unless told others."""
    for name in given:
        if name not in _BLOCK:
            raise ConfigError(f"train.eagle3.block has no key {brief(name)}. {suggest(name, _BLOCK)}")
    size, heads = teacher.hidden_size, teacher.num_attention_heads
    usual = {
        "intermediate_size": 4 * size,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": size // heads,
        "max_position_embeddings": 1 << 15,
        "rms_norm_eps": 1e-6,
    }
    options = {name: getattr(teacher, name, None) or value for name, value in usual.items()}
    options |= {"rope_theta": (getattr(teacher, "rope_parameters", None) or {}).get("rope_theta", 10000.0), **given}
    if options["num_attention_heads"] % options["num_key_value_heads"] or options["head_dim"] % 2:
        raise ConfigError("In train.eagle3.block, num_key_value_heads must divide the heads, and head_dim be even.")
    if size % options["num_attention_heads"]:
        raise ConfigError(f"Set train.eagle3.block.num_attention_heads to a divisor of the hidden size, {size}.")
    if "sliding_window" in options:
        options["layer_types"] = ["sliding_attention"]
    return transformers.LlamaConfig(
        vocab_size=vocabulary, hidden_size=size, num_hidden_layers=1, num_aux_hidden_states=slots, **options
    )
