"""Checks the arguments of `Rollouts`, and reads them from a recipe."""

import inspect
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stepfeed.checks import check_amount, check_choice, check_int
from stepfeed.config.recipe import Recipe
from stepfeed.encode.chat.prompts import PromptEncoder
from stepfeed.encode.tokenizer.base import Tokenizer
from stepfeed.encode.transforms.transform import callable_name
from stepfeed.encode.unread import warnings_for
from stepfeed.engines.generation import Sampling
from stepfeed.engines.launch import Launch
from stepfeed.engines.model import Model
from stepfeed.errors import BadRecord, ConfigError, DataError, brief, warn
from stepfeed.notices import Notices
from stepfeed.rollouts.actor import doubt
from stepfeed.rollouts.prompts import Prompts
from stepfeed.rollouts.weights.broadcast import Broadcast
from stepfeed.rollouts.weights.folders import Disk, Lora
from stepfeed.rollouts.weights.transports import InProcess, Transport

_TRANSPORTS: dict[str, type[Transport]] = {"disk": Disk, "lora": Lora, "broadcast": Broadcast}
_FUNCTIONS = ("reward", "play", "group_filter")
_FIRST_PROMPTS = 16


def check_functions(reward: object, play: object, group_filter: object) -> dict[str, str]:
    """Check the user's functions. Return the name of each given function, for the state."""
    pairs = zip(_FUNCTIONS, (reward, play, group_filter), strict=True)
    given = {name: function for name, function in pairs if function is not None}
    for name, function in given.items():
        if not callable(function):
            raise ConfigError(f"{name} must be a function, not {brief(function)}.")
    if reward is None and play is None:
        raise ConfigError("Rollouts need a reward(record, episode), or a play that sets episode.reward.")
    if inspect.isfunction(play) and not inspect.iscoroutinefunction(play) and play.__name__ != "<lambda>":
        raise ConfigError("play must be defined with `async def`, since it awaits its client.")
    return {name: callable_name(function) for name, function in given.items()}


def check_top_p(given: object) -> float:
    top_p = check_amount("top_p", given)
    if not 0 < top_p <= 1:
        raise ConfigError(f"top_p must be above 0 and at most 1, not {top_p}.")
    return top_p


def describe_bias(sampling: Sampling) -> str | None:
    """Return a warning if tokens are drawn from another distribution than the one whose logprobs the batches hold."""
    is_set = {
        "top_p": sampling.top_p < 1,
        "top_k": sampling.top_k is not None,
        "frequency_penalty": sampling.frequency_penalty,
        "min_new_tokens": sampling.min_new_tokens,
    }
    names = " and ".join(name for name, value in is_set.items() if value)
    if not names or not sampling.temperature:
        return None
    return (
        f"With {names}, the policy gradient is biased: tokens are drawn from a changed distribution, but their "
        "logprobs are those of the whole one, and no weight can make up for tokens that are never drawn. "
        "Leave that out for an unbiased gradient. Temperature is accounted for."
    )


def stop_texts(given: object) -> tuple[str, ...]:
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) and text for text in texts):
        raise ConfigError(f"stop must be a list of texts that are not empty, not {brief(texts)}.")
    return tuple(texts)


def stop_ids(given: object, ignore_eos: bool, model: Model, tokenizer: Tokenizer) -> frozenset[int]:
    """Return the given ids and, unless they are to be ignored, the ids with which the model ends an answer."""
    if not isinstance(given, list | tuple | set | frozenset):
        raise ConfigError(f"stop_token_ids must be a list of ids, not {brief(given)}.")
    ids: set[int | None] = {check_int("A stop token id", token_id, 0) for token_id in given}
    if not ignore_eos:
        ids |= {*model.end_ids(), tokenizer.named_id("eos_token")}
    return frozenset(token_id for token_id in ids if token_id is not None and token_id < model.vocabulary)


def make_transport(given: object, embedded: bool, max_staleness: int) -> Transport:
    """Return the transport that `given` is or names. A `Lora` must keep the adapters that running requests use."""
    if embedded:
        if given is not None:
            raise ConfigError("A transport takes weights to servers. Set urls or launch, or leave it out.")
        return InProcess()
    if not isinstance(given, Transport):
        given = _TRANSPORTS[check_choice("transport", given or "disk", _TRANSPORTS)]()
    if isinstance(given, Lora):
        if given.keep < 0:
            given.keep = max_staleness + 2
        if 0 < given.keep <= max_staleness:
            raise ConfigError(f"Running requests may need {max_staleness + 1} adapters. Raise the transport's keep.")
    return given


def check_run_dir(given: object) -> Path:
    if not isinstance(given, str | os.PathLike) or "://" in os.fspath(given):
        raise ConfigError(f"run_dir must be a folder that all ranks share, not {brief(given)}.")
    return Path(given).expanduser().absolute()


def check_first_prompt(prompts: Prompts, prompter: PromptEncoder, notices: Notices) -> None:
    """Raise if none of the first prompts is valid, so that a file of the wrong shape fails before servers start."""
    errors = []
    for prompt in filter(None, map(prompts.at, range(_FIRST_PROMPTS))):
        try:
            counts = Counter[str]()
            prompter.encode_prompt(prompt.fields, prompt.data, counts)
            for text in warnings_for(counts, prompts.ignored_fields[prompt.source]):
                notices.mark_told(doubt(prompt.source, text))
                warn(doubt(prompt.source, text))
            return
        except BadRecord as bad:
            errors.append(DataError(bad.reason, prompt.file, prompt.line))
    raise errors[0]


def from_recipe(recipe: Recipe, rollouts: inspect.Signature, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `Rollouts`. `model` and `run_dir` default to the model and the folder of training."""
    options = recipe.arguments("rollouts", rollouts)
    train = recipe.section("train", None)
    options["model"] = recipe.path_or_name(options.get("model") or train.get("model"))
    options["run_dir"] = recipe.resolve(str(options["run_dir"])) if "run_dir" in options else recipe.output_dir()
    for name in _FUNCTIONS:
        if options.get(name) is not None and name not in overrides:
            options[name] = recipe.import_function(options[name])
    launch = options.get("launch")
    if isinstance(launch, Mapping):
        recipe.check_keys("rollouts.launch", launch, inspect.signature(Launch).parameters)
        python = {"python": recipe.resolve(str(launch["python"]))} if "/" in str(launch.get("python")) else {}
        options["launch"] = Launch(**dict[str, Any]({"allocation": None, **launch, **python}))
    chosen = options.get("transport")
    if isinstance(chosen, Mapping):
        recipe.check_keys("rollouts.transport", chosen, _TRANSPORTS)
        if len(chosen) != 1:
            raise recipe.error("rollouts.transport takes one way, as in {disk: {dtype: bfloat16}}.")
        [(name, settings)] = chosen.items()
        recipe.check_keys(f"rollouts.transport.{name}", settings or {}, inspect.signature(_TRANSPORTS[name]).parameters)
        options["transport"] = _TRANSPORTS[name](**settings or {})
    elif isinstance(chosen, str) and ":" in chosen:
        options["transport"] = recipe.import_function(chosen)()
    options = {key: value for key, value in options.items() if value is not None}
    return recipe.with_overrides("rollouts", options, rollouts, overrides)
