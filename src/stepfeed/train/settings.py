"""A recipe's `train` section. docs/training.md describes each key."""

import math
import pkgutil
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

import msgspec
import msgspec.inspect

from stepfeed.config.recipe import VAL_STEPS, Recipe
from stepfeed.errors import brief, suggest
from stepfeed.train.objectives.options import Amount, Count, Dflash, Distill, Dpo, Eagle3, Grpo, Kto, Reward, Share
from stepfeed.train.objectives.table import OBJECTIVES

Whole = Annotated[int, msgspec.Meta(ge=0)]
Beta = Annotated[float, msgspec.Meta(ge=0, lt=1)]

# Changing one of these on resume changes what the run learns, so it takes --amend.
_TERMS = (
    *("lr", "schedule", "warmup_steps", "decay_steps", "min_lr_ratio"),
    *("weight_decay", "betas", "eps", "clip_norm", "seed", "dropout", "attend_across"),
)
_VOCABULARY_MULTIPLE = 64  # matrix kernels are fastest on such sizes
_MODEL_KEYS = ("model", "config", "lora", "freeze", "attention", "attend_across", "dropout", "gradient_checkpointing")


class Lora(msgspec.Struct, kw_only=True):
    """The keys of `train.lora`."""

    rank: Count = 16
    alpha: Amount = 32.0
    modules: list[str] | str = "all-linear"


_OWN_SECTIONS = {  # of the objectives that do not use train.options
    "eagle3": Eagle3,
    "dflash": Dflash,
    "grpo": Grpo,
    "dpo": Dpo,
    "kto": Kto,
    "reward": Reward,
    "distill": Distill,
}


class Settings(msgspec.Struct, kw_only=True):
    """The keys of `train`."""

    objective: str = "lm"
    options: dict[str, Any] = {}  # for an objective that has no section of its own
    eagle3: Eagle3 = msgspec.field(default_factory=Eagle3)
    dflash: Dflash = msgspec.field(default_factory=Dflash)
    grpo: Grpo = msgspec.field(default_factory=Grpo)
    dpo: Dpo = msgspec.field(default_factory=Dpo)
    kto: Kto = msgspec.field(default_factory=Kto)
    reward: Reward = msgspec.field(default_factory=Reward)
    distill: Distill = msgspec.field(default_factory=Distill)

    model: str | None = None
    config: dict[str, Any] | str | None = None
    lora: Lora | None = None
    freeze: list[str] = []
    attention: str | None = None
    attend_across: bool = False
    dropout: bool = False
    seed: Whole = 0

    optimizer: Literal["adamw", "muon"] = "adamw"
    lr: Amount = 3e-4
    schedule: Literal["constant", "linear", "cosine", "wsd"] = "constant"
    warmup_steps: Whole = 0
    decay_steps: Count | None = None
    decay_ratio: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.2
    min_lr_ratio: Share = 0.1
    weight_decay: Amount = 0.0
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    eps: Amount = 1e-8
    clip_norm: Amount = 1.0

    micro_batch_size: Count | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    parallel: Literal["ddp", "fsdp"] = "ddp"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    gradient_checkpointing: bool = False
    optimize: bool = True
    compile: bool = False

    output_dir: str = ""
    save_every: Count = 500
    keep_checkpoints: Count = 3
    save_optimizer: bool = True
    save_in_background: bool = True
    export: bool = True
    tensorboard: bool = True
    trackers: list[Literal["wandb", "mlflow"]] = []

    val_sources: Any = None
    val_every: Count = 500
    val_steps: Count = VAL_STEPS
    val_prompts: Count = 256
    val_samples: Count = 1

    @staticmethod
    def of(recipe: Recipe) -> "Settings":
        """Read and check a recipe's `train` section, and resolve its paths."""
        section = recipe.section("train", Settings.__struct_fields__)
        if isinstance(section.get("lora"), bool):
            section["lora"] = {} if section["lora"] else None
        if isinstance(section.get("trackers"), str):
            section["trackers"] = [section["trackers"]]
        for name, keys in {"lora": Lora, **_OWN_SECTIONS}.items():
            if section.get(name) is not None:
                recipe.check_keys(f"train.{name}", section[name], keys.__struct_fields__)
        settings: Settings = _convert(recipe, "train", section, Settings)
        if settings.objective in OBJECTIVES:
            needs = OBJECTIVES[settings.objective].needs
        else:
            factory = settings.objective_factory(recipe)
            needs = getattr(factory, "needs", {"model"})
            settings.objective_options(recipe, factory)
        _check_sections(recipe, section, settings.objective, needs)
        _check_model_keys(recipe, section, settings, needs)
        _check_preferences(recipe, settings, needs)
        if "decay_ratio" in section and settings.schedule != "wsd":
            raise recipe.error("only `schedule: wsd` has a use for train.decay_ratio. Remove it.")
        if settings.eagle3.fc_norm and settings.eagle3.norm_before_fc:
            raise recipe.error("train.eagle3.fc_norm replaces norm_before_fc. Set that to false.")
        if settings.compile and not settings.optimize:
            raise recipe.error("train.compile is a part of train.optimize, which is off. Remove one of the two.")
        settings.model = recipe.path_or_name(settings.model)
        settings.config = recipe.path_or_name(settings.config)
        settings.output_dir = recipe.output_dir()
        if "://" in settings.output_dir:
            raise recipe.error("train.output_dir must be a folder that all ranks share, not a URL.")
        return settings

    def objective_factory(self, recipe: Recipe) -> Any:
        """Import the factory of the objective."""
        if self.objective in OBJECTIVES:
            return pkgutil.resolve_name(OBJECTIVES[self.objective].factory)
        if ":" not in self.objective:
            hint = f"{suggest(self.objective, OBJECTIVES)} Name your own as module:factory."
            raise recipe.error(f"train.objective cannot be {brief(self.objective)}. {hint}")
        return recipe.import_function(self.objective)

    def objective_options(self, recipe: Recipe, factory: Any) -> Any:
        """Return the objective's own section, or `train.options` as the factory's `Options` if it has that class."""
        if self.objective in _OWN_SECTIONS:
            return getattr(self, self.objective)
        if hasattr(factory, "Options"):
            keys = [field.name for field in getattr(msgspec.inspect.type_info(factory.Options), "fields", ())]
            recipe.check_keys("train.options", self.options, keys)
            return _convert(recipe, "train.options", self.options, factory.Options)
        if self.options:
            raise recipe.error(f"the objective {self.objective} has no use for train.options. Remove it.")
        return None

    def new_vocabulary(self, tokens: int | None) -> Any:
        """Return the vocabulary size of a model made from a `config` mapping, for a tokenizer of so many tokens."""
        assert isinstance(self.config, dict)
        return self.config.get("vocab_size", tokens and -(-tokens // _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE)

    def terms(self) -> dict[str, Any]:
        """Return the keys whose change on resume takes --amend, as a checkpoint stores them."""
        terms = {name: getattr(self, name) for name in _TERMS}
        if self.optimizer != "adamw":
            terms["optimizer"] = self.optimizer
        if self.schedule == "wsd":
            terms["decay_ratio"] = self.decay_ratio
        if self.objective == "eagle3":
            terms |= {"eagle3.depths": self.eagle3.depths, "eagle3.decay": self.eagle3.decay}
        elif self.objective == "dflash":
            terms |= {f"dflash.{name}": getattr(self.dflash, name) for name in ("anchors", "loss", "weights")}
        elif self.objective in _OWN_SECTIONS:
            options = msgspec.structs.asdict(getattr(self, self.objective))
            terms |= {f"{self.objective}.{name}": value for name, value in options.items()}
            if self.objective != "grpo":
                terms["objective"] = self.objective
        elif self.objective != "lm":
            terms |= {"objective": self.objective, "options": self.options}
        return dict(msgspec.json.decode(msgspec.json.encode(terms)))

    def learning_rate(self, step: int, decay_steps: int) -> float:
        """A function of the step's number, like the batch, so there is no scheduler to save."""
        if step < self.warmup_steps:
            return self.lr * (step + 1) / self.warmup_steps
        if self.schedule == "constant":
            return self.lr
        start = self.warmup_steps
        if self.schedule == "wsd":
            start = max(start, decay_steps - max(round(self.decay_ratio * decay_steps), 1))
        done = min(max(step - start, 0) / max(decay_steps - start, 1), 1)
        left = (1 + math.cos(math.pi * done)) / 2 if self.schedule == "cosine" else 1 - done
        return self.lr * (self.min_lr_ratio + (1 - self.min_lr_ratio) * left)


def _convert(recipe: Recipe, where: str, section: Mapping[str, Any], kind: Any) -> Any:
    try:
        return msgspec.convert(section, kind)
    except msgspec.ValidationError as error:
        raise recipe.error(f"{str(error).replace('$.', f'{where}.')}. Mend the value.") from None


def _check_sections(recipe: Recipe, train: Mapping[str, Any], objective: str, needs: Collection[str]) -> None:
    """Refuse a recipe that lacks a section which its objective needs, or has a section or key that it would ignore."""
    for name in ("teacher", "rollouts"):
        if bool(recipe.sections.get(name)) != (name in needs):
            built_in = " or ".join(known for known, entry in OBJECTIVES.items() if name in entry.needs)
            user = objective if name in needs else built_in
            raise recipe.error(f"a {name} section and `objective: {user}` in train go together. Give both.")
    unused = _OWN_SECTIONS.keys() - {objective}
    unused |= {"val_steps"} if "rollouts" in needs else {"val_prompts", "val_samples"}
    if objective in _OWN_SECTIONS:
        unused.add("options")
    if ignored := sorted(train.keys() & unused):
        raise recipe.error(f"the objective {objective} has no use for train.{ignored[0]}. Remove it.")
    if "rollouts" in needs and recipe.sections.get("data"):
        raise recipe.error(f"{objective} learns from the rollouts section. Remove the data section.")


def _check_preferences(recipe: Recipe, settings: Settings, needs: Collection[str]) -> None:
    has_pairs = bool(recipe.section("data", None).get("preferences"))
    if "pairs" in needs and not has_pairs:
        raise recipe.error(f"{settings.objective} learns from preferences. Add `preferences: true` to data.")
    if has_pairs and "pairs" not in needs and settings.objective in OBJECTIVES:
        built_in = ", ".join(name for name, entry in OBJECTIVES.items() if "pairs" in entry.needs)
        raise recipe.error(
            f"with data.preferences, the objective {settings.objective} would learn the rejected answers too. Set "
            f"train.objective to one of {built_in}."
        )
    if settings.attend_across and (has_pairs or settings.objective == "distill"):
        raise recipe.error(f"{settings.objective} needs each span to stand alone. Remove train.attend_across.")


def _check_model_keys(recipe: Recipe, train: Mapping[str, Any], settings: Settings, needs: Collection[str]) -> None:
    given = [name for name in _MODEL_KEYS if train.get(name)]
    if "model" not in needs:
        if not settings.optimize:
            given.append("optimize")
        if given:
            raise recipe.error(f"{settings.objective} makes its own model, and has no train.{given[0]}. Remove it.")
        return
    for name in given:
        if "rollouts" in needs and name in ("config", "attend_across", "dropout"):
            raise recipe.error(f"with train.{name}, the policy would not be the one that generates. Remove it.")
    if (settings.model is None) == (settings.config is None):
        raise recipe.error(
            "give either train.model, to go on from pretrained weights, or train.config, to start from random "
            "ones, as in `config: {model_type: llama, hidden_size: 256, …}`."
        )
