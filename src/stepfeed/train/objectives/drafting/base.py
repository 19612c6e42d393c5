"""The parts that every drafter and every drafter's objective has."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from stepfeed.documents import digest
from stepfeed.errors import ConfigError, brief, printable, suggest
from stepfeed.models.head import Head
from stepfeed.train.objectives.base import Objective, TrainContext
from stepfeed.train.objectives.drafting import files
from stepfeed.train.objectives.drafting.vocabulary import draft_vocabulary
from stepfeed.train.objectives.options import Dflash, Eagle3
from stepfeed.train.objectives.teacher_head import measure_shaping, read_embedding_and_head

# Takes the teacher's states of the tokens that it has newly read, and all tokens so far. Returns the next draft.
Drafting: TypeAlias = Callable[[Tensor, list[int]], list[int]]

_BLOCK = ("intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "rope_theta", "sliding_window")


class Frozen(nn.Module):
    """A copy of one of the teacher's matrices, which is not trained."""

    weight: Tensor

    def __init__(self, weight: Tensor, saved: bool) -> None:
        super().__init__()
        self.register_buffer("weight", weight, persistent=saved)


class DraftModel(nn.Module):
    """A model between the teacher's embedding and some rows of its head."""

    d2t: Tensor  # for each draft id, what to add to get the teacher's id

    def __init__(self, config: Any, embedding: Tensor, head: Tensor, kept: Tensor) -> None:
        """`head` has a row for each id in `kept`."""
        super().__init__()
        self.config = config
        self.embed_tokens = Frozen(embedding, saved=False)
        # The head is saved with the vocabulary, so that a resumed run keeps both, whatever its data is by then.
        self.lm_head = Frozen(head.float(), saved=True)
        self.register_buffer("d2t", kept - torch.arange(len(kept)))

    def initialise(self) -> None:
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=self.config.initializer_range)

    def logits(self, output: Tensor) -> Tensor:
        return nn.functional.linear(output, self.lm_head.weight).float()

    def best_ids(self, output: Tensor) -> Tensor:
        """Return the teacher's id of the likeliest token."""
        choice = self.logits(output).argmax(-1)
        return choice + self.d2t[choice]

    @abstractmethod
    def start_drafting(self, depths: int) -> Drafting:
        """Return a function that drafts `depths` tokens at a time for one text."""


class DrafterObjective(Objective):
    """An objective that trains a drafter for the feed's teacher. A subclass describes and builds the drafter."""

    family: str  # the objective's name
    model: Any

    def __init__(self, options: Eagle3 | Dflash, context: TrainContext) -> None:
        teacher = context.teacher
        assert teacher is not None
        if not teacher.layers:
            raise ConfigError("A drafter reads the teacher's layers. Name some in teacher.layers, or leave it out.")
        self._world = context.world
        self._teacher = teacher
        self._server = options.server
        self._check_servable(options)
        earlier = None if options.start_from is None else files.read(Path(context.recipe.resolve(options.start_from)))
        if earlier is not None and earlier.ids()[-1] >= teacher.model.vocabulary:
            raise ConfigError(f"The drafter in {printable(str(earlier.folder))} is for another teacher's vocabulary.")
        ids = torch.from_numpy(draft_vocabulary(options, context, None if earlier is None else earlier.ids()))
        if self.family == "dflash" and options.server == "sglang" and len(ids) < teacher.model.vocabulary:
            raise ConfigError(
                "SGLang drafts DFlash with the teacher's whole head, so it cannot have a smaller vocabulary. Remove "
                "draft_vocab_size, vocabulary and start_from, or change the server."
            )
        ends = read_embedding_and_head(teacher.model)
        sizes = block_sizes(ends.config.get_text_config(), options.block, self.family)
        self._design = self._describe(options, sizes | {"vocab_size": len(ends.embedding)}, ends.embedding)
        self.model = self.build(self._design, ends.embedding, ends.head[ids], ids)
        if earlier is not None:
            self._start_from(earlier)
        self.model.register_buffer(files.TEACHER_BIAS, ends.bias[ids].float())
        self._head = Head(self.model.lm_head, len(ids), compiles=context.settings.compile)
        self._norm = ends.norm.to(self._world.device)
        self._state_scale, self._shaping = measure_shaping(teacher.model)
        sample = ends.head.flatten()[:: ends.head.numel() // 256 + 1].float().tolist()
        self.identity = {
            "objective": self.family,
            "teacher": {"layers": list(teacher.layers), "head": digest(sample)[:12]},
            self.family: {"draft_vocab_size": len(ids), "block": options.block, **self._design.switches},
        }
        self._architectures = ends.config.architectures or []

    def write(self, folder: Path, gathered: Mapping[str, Tensor] | None) -> None:
        tensors = {**(gathered or self.model.state_dict()), "embed_tokens.weight": self.model.embed_tokens.weight}
        files.write(folder, self._design, tensors, self._server, self._teacher.model, self._architectures)

    def _teacher_logits(self, last_states: Tensor) -> Tensor:
        """Return the teacher's own logits over the draft vocabulary, with its scale and its soft cap."""
        normed = self._norm(last_states.float()) * self._state_scale
        return self._shaping.apply(self.model.logits(normed) + getattr(self.model, files.TEACHER_BIAS))

    @abstractmethod
    def _describe(self, options: Any, sizes: dict[str, Any], embedding: Tensor) -> files.Design:
        """Return the drafter that the options ask for, whose layers have these `sizes`."""

    @staticmethod
    @abstractmethod
    def build(design: files.Design, embedding: Tensor, head: Tensor, kept: Tensor) -> DraftModel:
        """Return a drafter with random weights. `head` has a row for each id in `kept`."""

    def _check_servable(self, options: Eagle3 | Dflash) -> None:
        """Refuse teacher layers that the chosen server cannot hand to a drafter."""
        layers = self._teacher.layers
        last = self._teacher.model.layers - 1
        first, fewest = (0, 2) if self.family == "eagle3" else (1, 1)
        if options.server == "sglang" and (len(layers) < fewest or not first <= layers[0] <= layers[-1] <= last):
            raise ConfigError(
                f"For {self.family}, SGLang needs at least {fewest} teacher layer(s), from {first} to {last}, not "
                f"{list(layers)}. Change teacher.layers, or the server."
            )

    def _start_from(self, earlier: files.Exported) -> None:
        """Take the weights of a finished drafter. The embedding and the head stay this teacher's."""
        if changes := earlier.design.differences(self._design):
            raise ConfigError(
                f"The drafter in {printable(str(earlier.folder))} is not the one that the recipe describes: "
                f"{'; '.join(changes)}. Give the recipe the settings that it was trained with."
            )
        earlier.load_into(self.model)


def block_sizes(teacher: Any, given: Mapping[str, Any], family: str) -> dict[str, Any]:
    """Return the sizes of a drafter's layer, which serves any teacher. Those that are not `given` are the teacher's."""
    for name in given:
        if name not in _BLOCK:
            raise ConfigError(f"train.{family}.block has no key {brief(name)}. {suggest(name, _BLOCK)}")
    if getattr(teacher, "is_heterogeneous", False):  # as in Gemma 4, whose layers differ in their heads
        teacher = teacher.per_layer_config[0]
    size = teacher.hidden_size
    heads = teacher.num_attention_heads
    defaults = {
        "intermediate_size": 4 * size,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": size // heads,
        "max_position_embeddings": 1 << 15,
        "rms_norm_eps": 1e-6,
    }
    own = {name: getattr(teacher, name, None) for name in defaults}
    sizes = defaults | {name: value for name, value in own.items() if value and isinstance(value, int | float)}
    sizes |= {"rope_theta": (getattr(teacher, "rope_parameters", None) or {}).get("rope_theta", 10000.0), **given}
    if sizes["num_attention_heads"] % sizes["num_key_value_heads"] or sizes["head_dim"] % 2:
        raise ConfigError(f"In train.{family}.block, num_key_value_heads must divide the heads, and head_dim be even.")
    if family == "eagle3" and size % sizes["num_attention_heads"]:
        raise ConfigError(f"Set train.eagle3.block.num_attention_heads to a divisor of the hidden size, {size}.")
    return sizes | {"hidden_size": size}
