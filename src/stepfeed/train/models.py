"""The construction of the transformers model that a recipe names."""

from typing import Any, NamedTuple

import msgspec
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from stepfeed.documents import digest
from stepfeed.encode.tokenizer.base import Tokenizer
from stepfeed.engines.local import auto_class
from stepfeed.engines.model import sample_weights
from stepfeed.engines.tensor_names import is_in_tower
from stepfeed.errors import ConfigError, brief, optional, printable, suggest, warn
from stepfeed.models import optimize
from stepfeed.models.scores import score_by_span
from stepfeed.pipeline.pipeline import default_pad_id
from stepfeed.train.frozen import frozen_in, narrow
from stepfeed.train.settings import Lora, Settings
from stepfeed.train.sharding import Sharding

_SCORE = "score"  # the head of transformers' sequence classifiers


class Build(NamedTuple):
    """How a recipe's model is made."""

    tokenizer: Tokenizer | None
    sees_images: bool
    gives_scores: bool = False  # whether it is a reward model, with one score in place of logits
    frozen_dtype: torch.dtype = torch.float32  # of the matrices beneath a LoRA
    sharding: Sharding | None = None  # with it, the layers of a pretrained model come sharded already
    adapts_towers: bool = True  # whether a LoRA of all linear layers includes those of a vision tower


def build_model(settings: Settings, build: Build) -> tuple[Any, dict[str, Any]]:
    """Return the model, with weights that are equal on every rank, and its identity for checkpoints."""
    transformers.utils.logging.disable_progress_bar()
    if build.sharding is not None and settings.model is not None:
        try:
            return _load_by_layer(settings, settings.model, build, build.sharding)
        except ConfigError:
            raise
        except Exception as error:  # transformers raises every kind
            reason = brief(str(error), 200)
        built = build_model(settings, build._replace(sharding=None))  # raises if the model cannot be loaded at all
        warn(f"{printable(settings.model)} cannot be loaded layer by layer ({reason}), so each rank loads it whole.")
        return built
    torch.manual_seed(settings.seed)
    options = {"dtype": torch.float32, "attn_implementation": settings.attention, "trust_remote_code": False}
    try:
        if settings.model is not None:
            config = _pretrained_config(settings.model, build)
            model = _load_whole(settings, _class_for(config, build), config, options)
        else:
            config = _new_config(settings, build.tokenizer)
            if build.gives_scores:
                config.num_labels = 1
            model_class = AutoModelForSequenceClassification if build.gives_scores else auto_class(config)
            model = model_class.from_config(config, **options)
    except ConfigError:
        raise
    except Exception as error:  # transformers raises every kind
        setting = "train.config" if settings.model is None else f"train.model {printable(settings.model)}"
        kind = "a sequence classifier with one label" if build.gives_scores else "a causal language model"
        raise ConfigError(
            f"transformers cannot make {kind} of {setting} ({brief(str(error), 400)}). "
            "Check it. Weights must be safetensors, and custom code is never run."
        ) from error
    samples = sample_weights(model.base_model if build.gives_scores else model)
    identity = _identity(settings, model.config.model_type, samples)
    model = _prepare_for_training(model, settings, build)
    if settings.lora is not None:
        narrow(frozen_in(model), build.frozen_dtype)
    return model, identity


def build_frozen_copy(settings: Settings, build: Build, device: torch.device) -> Any:
    """Return the model as training finds it, ready to run on this rank. All ranks call this together."""
    model, _ = build_model(msgspec.structs.replace(settings, gradient_checkpointing=False, compile=False), build)
    model.requires_grad_(False).eval()
    if build.sharding is not None:
        build.sharding.shard(model)
        return model
    # Autocast rounds these matrices in the trained model too, so both models give the same results at first.
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    linear = [module.weight for module in model.modules() if isinstance(module, torch.nn.Linear)]
    narrow([weight for weight in linear if id(weight) not in embeddings], build.frozen_dtype)
    return model.to(device)


def _pretrained_config(name: str, build: Build) -> Any:
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if build.gives_scores:
        config.num_labels = 1
    return config


def _load_whole(settings: Settings, model_class: Any, config: Any, options: dict[str, Any]) -> Any:
    if model_class is not AutoModelForSequenceClassification:
        return model_class.from_pretrained(settings.model, use_safetensors=True, **options)
    verbosity = transformers.utils.logging.get_verbosity()
    transformers.utils.logging.set_verbosity_error()  # or it would warn of the new head, and of the unused one
    try:
        with torch.random.fork_rng(devices=[]):  # so that a LoRA starts as it does after loading by layer
            model, report = model_class.from_pretrained(
                settings.model, config=config, use_safetensors=True, output_loading_info=True, **options
            )
    finally:
        transformers.utils.logging.set_verbosity(verbosity)
    _require_score(model)
    if missing := set(report["missing_keys"]) - {f"{_SCORE}.weight"}:
        raise LookupError(f"it has no {min(missing)}")
    if report["missing_keys"]:
        model.score.weight.data = _new_score(model, settings.seed)
    return model


def _load_by_layer(settings: Settings, name: str, build: Build, sharding: Sharding) -> tuple[Any, dict[str, Any]]:
    from stepfeed.train.layered import LayeredLoad

    torch.manual_seed(settings.seed)
    config = _pretrained_config(name, build)
    load = LayeredLoad(name, _class_for(config, build), config, settings.attention)
    model = _prepare_for_training(load.model, settings, build)
    defaults = {f"{_SCORE}.weight": _new_score(load.model, settings.seed)} if build.gives_scores else {}
    samples = load.fill(model, sharding, defaults, torch.float32 if settings.lora is None else build.frozen_dtype)
    if build.gives_scores:
        samples.pop()  # a new head depends on the seed
        if settings.lora is not None:  # peft has copied the head before it was read
            score = load.model.score
            score.modules_to_save["default"].weight.data = score.original_module.weight.data.clone()
    if settings.lora is not None:
        narrow(frozen_in(model), build.frozen_dtype)
    return model, _identity(settings, model.config.model_type, samples)


def _class_for(config: Any, build: Build) -> Any:
    """Return the class to load. Data without images gets the text-only class, if any, with no vision tower."""
    if build.gives_scores:
        return AutoModelForSequenceClassification
    is_text_alone = not build.sees_images and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForCausalLM if is_text_alone else auto_class(config)


def _require_score(model: Any) -> None:
    if not isinstance(getattr(model, _SCORE, None), torch.nn.Linear) or model.score.bias is not None:
        raise ConfigError(f"{type(model).__name__} does not score a text by its last token. Start from a causal model.")


def _new_score(model: Any, seed: int) -> torch.Tensor:
    """Return the weight of a new reward head, which does not depend on how the model was loaded."""
    return 0.02 * torch.randn(model.score.weight.shape, generator=torch.Generator().manual_seed(seed))


def _identity(settings: Settings, model_type: str, weight_samples: list[list[float]]) -> dict[str, Any]:
    """Return the JSON that tells this model's checkpoints from another model's."""
    identity = {
        # A folder may move and a Hub name may get new weights, so neither name says which model this is.
        "model": settings.model and [model_type, digest(weight_samples)[:12]],
        "config": settings.config if isinstance(settings.config, dict) else settings.config and model_type,
        "lora": settings.lora,
    }
    return dict(msgspec.json.decode(msgspec.json.encode(identity)))


def _prepare_for_training(model: Any, settings: Settings, build: Build) -> Any:
    if build.gives_scores:
        _require_score(model)
        # transformers finds the end of each text in a batch by this id.
        model.config.get_text_config().pad_token_id = default_pad_id(build.tokenizer)
        score_by_span(model)
    if settings.gradient_checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    if settings.lora is not None:
        model = _with_lora(model, settings.lora, build)
    for part in settings.freeze:
        _freeze(model, part)
    if not settings.dropout:
        _disable_dropout(model)
    if settings.optimize:
        optimize(model, compile=settings.compile)
    return model.train()


def _new_config(settings: Settings, tokenizer: Tokenizer | None) -> Any:
    """Return the config that `train.config` names or describes, for a model with random weights."""
    if not isinstance(settings.config, dict):
        return AutoConfig.from_pretrained(settings.config, trust_remote_code=False)
    options = dict(settings.config)
    kind = options.pop("model_type", None)
    if kind not in transformers.CONFIG_MAPPING:
        hint = suggest(kind or "llama", list(transformers.CONFIG_MAPPING))
        raise ConfigError(f"train.config.model_type cannot be {brief(kind)}. {hint}")
    default = AutoConfig.for_model(kind)
    for name in options:
        # transformers would keep a mistyped size as an unused attribute, and build its default of billions.
        if not hasattr(default, name) and name not in ("rope_theta", "head_dim"):
            raise ConfigError(f"{kind} has no {brief(name)} for train.config. {suggest(name, default.to_dict())}")
    if tokenizer is not None:
        ids = {f"{name}_id": tokenizer.named_id(name) for name in ("bos_token", "eos_token")}
        size = settings.new_vocabulary(tokenizer.size())
        # An embedding never learns its padding row, and the pad token is often the EOS.
        options = {"vocab_size": size, "pad_token_id": None, **ids} | options
    return AutoConfig.for_model(kind, **options)


def _with_lora(model: Any, lora: Lora, build: Build) -> Any:
    peft = optional("peft", "train.lora", "train")
    task = "SEQ_CLS" if build.gives_scores else "CAUSAL_LM"
    config = peft.LoraConfig(task_type=task, r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.modules)
    left_out = {name for name, module in model.named_modules() if _gets_no_lora(name, module, build)}
    if lora.modules == "all-linear" and left_out:
        config.exclude_modules = left_out
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise ConfigError(
            f"train.lora does not fit the model ({brief(str(error), 300)}). Check its modules."
        ) from error


def _gets_no_lora(name: str, module: Any, build: Build) -> bool:
    """Return whether `all-linear` leaves a module out. peft cannot wrap Llama 4's router, which is a linear layer."""
    is_router = isinstance(module, torch.nn.Linear) and type(module).__name__.endswith("Router")
    return is_router or (not build.adapts_towers and is_in_tower(f"{name}."))


def _freeze(model: Any, part: str) -> None:
    frozen = [parameter for name, parameter in model.named_parameters() if f".{part}." in f".{name}."]
    if not frozen:
        paths = [name.removeprefix("base_model.model.").split(".") for name, _ in model.named_modules()]
        parts = {word for path in paths for word in path[:3] if word and not word.isdecimal()}
        raise ConfigError(f"The model has no {brief(part)} for train.freeze. {suggest(part, sorted(parts))}")
    for parameter in frozen:
        parameter.requires_grad_(False)


def _disable_dropout(model: Any) -> None:
    """Turn off dropout, whose random numbers depend on how a step is cut into ranks."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():  # attention layers keep their rate as a plain number
            if isinstance(value, float) and ("dropout" in name or name in ("layerdrop", "jitter_noise")):
                setattr(module, name, 0.0)
