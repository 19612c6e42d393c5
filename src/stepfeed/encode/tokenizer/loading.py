"""The loader that turns the `tokenizer` argument into a `Tokenizer` whose ids equal transformers'."""

import importlib.metadata
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from stepfeed.documents import digest
from stepfeed.durable import write_atomically
from stepfeed.encode.tokenizer.base import Tokenizer
from stepfeed.encode.tokenizer.defined import DefinedTokenizer
from stepfeed.encode.tokenizer.definition import Definition
from stepfeed.encode.tokenizer.pretrained import Pretrained, is_hub_name, templates_by_name
from stepfeed.encode.tokenizer.wrapped import PieceTokenizer, WrappedTokenizer
from stepfeed.errors import ConfigError, brief, printable, warn


class _Exported(msgspec.Struct):
    """A tokenizer object's `tokenizer.json`, with its settings. The cache stores these fields by name."""

    definition: str
    named_tokens: dict[str, str]
    chat_templates: dict[str, str]


def load_tokenizer(given: Any, eos_token: str | None, cache_folder: Path) -> Tokenizer:
    is_name = isinstance(given, str | os.PathLike)
    tokenizer = _from_name(os.fspath(given), cache_folder) if is_name else _from_object(given)
    if isinstance(tokenizer, _Exported):
        tokenizer = DefinedTokenizer(tokenizer.definition.encode(), tokenizer.named_tokens, tokenizer.chat_templates)
    if eos_token is not None:
        if not isinstance(eos_token, str) or tokenizer.token_id(eos_token) is None:
            raise ConfigError(
                f"eos_token={brief(eos_token)} is not a token of this tokenizer. "
                f"Give a token's text; the special tokens are {brief(list(tokenizer.special_tokens), 200)}."
            )
        tokenizer.named_tokens["eos_token"] = eos_token
    return tokenizer


def find_response_template(given: Any) -> Any:
    """Return the response template of what `load_tokenizer` was given, or None if it has none."""
    if not isinstance(given, str | os.PathLike):
        return getattr(given, "response_template", None)
    path = Path(given).expanduser()
    if not path.exists():
        return Pretrained.on_hub(os.fspath(given)).response_template()
    return Pretrained.in_folder(path if path.is_dir() else path.parent).response_template()


def _from_name(name: str, cache_folder: Path) -> _Exported | Tokenizer:
    path = Path(name).expanduser()
    if path.is_file():
        if path.suffix == ".model":
            return PieceTokenizer(path.read_bytes())
        # The file is taken as it is. The files beside it give the named tokens and the chat templates.
        data = path.read_bytes()
        beside = Pretrained.in_folder(path.parent)
        return DefinedTokenizer(data, beside.named_tokens(_parse(data, name)), beside.chat_templates())
    if name and path.is_dir():
        pretrained = Pretrained.in_folder(path)
        models = [] if pretrained.files else list(path.glob("*.model"))
        if len(models) == 1:
            return PieceTokenizer(models[0].read_bytes())
    elif is_hub_name(name):
        pretrained = Pretrained.on_hub(name)
    else:
        raise ConfigError(f"The tokenizer {printable(name)} does not exist. Give a Hub name, a folder or a file.")
    if not pretrained.files:
        raise ConfigError(f"The tokenizer {printable(name)} has no tokenizer.json or tokenizer_config.json. Check it.")
    return _from_pretrained(pretrained, cache_folder)


def _from_pretrained(pretrained: Pretrained, cache_folder: Path) -> _Exported | Tokenizer:
    try:
        version = importlib.metadata.version("transformers")
    except importlib.metadata.PackageNotFoundError:
        version = None
    data = pretrained.files.get("tokenizer.json")
    if data is None:
        if version is None:
            raise ConfigError(f"{pretrained.name} has no tokenizer.json. To convert it: pip install transformers")
        return _ask_transformers(pretrained)
    definition = _parse(data, pretrained.name)
    if not pretrained.stands_alone(definition):
        if version is not None:
            return _ask_and_cache(pretrained, version, cache_folder)
        warn(
            f"transformers is not installed, so the tokenizer.json of {printable(pretrained.name)} is taken as it is, "
            "and transformers may give other ids. Install it, or name the tokenizer.json itself."
        )
    return DefinedTokenizer(data, pretrained.named_tokens(definition), pretrained.chat_templates())


def _ask_and_cache(pretrained: Pretrained, version: str, cache_folder: Path) -> _Exported | Tokenizer:
    """Cache what transformers loads, since importing it takes seconds. A checksum guards the file against damage."""
    path = cache_folder / "tokenizers-v1" / digest(pretrained.name, pretrained.files, version)
    with suppress(OSError):
        checksum, _, data = path.read_bytes().partition(b"\n")
        if checksum == digest(data).encode():
            return msgspec.json.decode(data, type=_Exported)
    loaded = _ask_transformers(pretrained)
    if isinstance(loaded, _Exported):
        data = msgspec.json.encode(loaded)
        with suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, digest(data).encode() + b"\n" + data)
    return loaded


def _ask_transformers(pretrained: Pretrained) -> _Exported | Tokenizer:
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(pretrained.name, revision=pretrained.revision, trust_remote_code=False)
    except Exception as error:  # transformers raises every kind
        raise ConfigError(
            f"transformers cannot load the tokenizer {printable(pretrained.name)} ({brief(str(error), 300)}). "
            "If it needs custom code, load it yourself and pass the object."
        ) from error
    return _from_object(loaded)


def _from_object(given: Any) -> _Exported | Tokenizer:
    if hasattr(given, "serialized_model_proto"):
        return PieceTokenizer(given.serialized_model_proto())
    if hasattr(given, "to_str"):
        return _Exported(given.to_str(), {}, {})
    if not hasattr(given, "special_tokens_map"):
        raise ConfigError(
            "tokenizer must be a Hub name, a path, or a tokenizer of transformers, tokenizers or sentencepiece, "
            f"not {brief(given)}."
        )
    named = {name: token for name, token in given.special_tokens_map.items() if isinstance(token, str)}
    templates = templates_by_name(getattr(given, "chat_template", None))
    if hasattr(given, "backend_tokenizer") and not given.split_special_tokens:
        return _Exported(given.backend_tokenizer.to_str(), named, templates)
    return WrappedTokenizer(given, named, templates)


def _parse(data: bytes, name: str) -> Definition:
    try:
        return msgspec.json.decode(data, type=Definition)
    except ValueError as error:
        raise ConfigError(f"{printable(name)} holds no valid tokenizer.json ({error}). Check the path.") from error
