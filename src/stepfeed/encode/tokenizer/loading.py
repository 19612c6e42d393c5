"""Turns the `tokenizer` argument into a `Tokenizer` whose ids equal transformers'."""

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
from stepfeed.encode.tokenizer.pieces import PieceTokenizer
from stepfeed.encode.tokenizer.pretrained import Pretrained, is_hub_name, templates_of
from stepfeed.encode.tokenizer.wrapped import WrappedTokenizer
from stepfeed.errors import ConfigError, brief, printable, warn


class _Answer(msgspec.Struct):
    """What transformers made of a tokenizer."""

    definition: str
    named_tokens: dict[str, str]
    chat_templates: dict[str, str]

    def tokenizer(self) -> Tokenizer:
        return DefinedTokenizer(self.definition.encode(), self.named_tokens, self.chat_templates)


def load_tokenizer(given: Any, eos_token: str | None, cache_folder: Path) -> Tokenizer:
    if isinstance(given, str | os.PathLike):
        tokenizer = _from_name(os.fspath(given), cache_folder)
    else:
        loaded = _from_object(given)
        tokenizer = loaded.tokenizer() if isinstance(loaded, _Answer) else loaded
    if eos_token is not None:
        if not isinstance(eos_token, str) or tokenizer.token_id(eos_token) is None:
            raise ConfigError(
                f"eos_token={brief(eos_token)} is not a token of this tokenizer. "
                f"Give a token's text; its special ones are {brief(list(tokenizer.special_tokens), 200)}."
            )
        tokenizer.named_tokens["eos_token"] = eos_token
    return tokenizer


def _from_name(name: str, cache_folder: Path) -> Tokenizer:
    path = Path(name).expanduser()
    if path.is_file():
        if path.suffix == ".model":
            return PieceTokenizer(path.read_bytes())
        # The file is taken as it is. Its neighbours name its special tokens and its template.
        data, beside = path.read_bytes(), Pretrained.in_folder(path.parent)
        return DefinedTokenizer(data, beside.named_tokens(_parse(data, name)), beside.chat_templates())
    if name and path.is_dir():
        pretrained = Pretrained.in_folder(path)
        if not pretrained.files and len(models := list(path.glob("*.model"))) == 1:
            return PieceTokenizer(models[0].read_bytes())
    elif is_hub_name(name):
        pretrained = Pretrained.on_hub(name)
    else:
        raise ConfigError(f"The tokenizer {printable(name)} does not exist. Give a Hub name, a folder or a file.")
    if not pretrained.files:
        raise ConfigError(f"The tokenizer {printable(name)} has no tokenizer.json or tokenizer_config.json. Check it.")
    return _from_pretrained(pretrained, cache_folder)


def _from_pretrained(pretrained: Pretrained, cache_folder: Path) -> Tokenizer:
    try:
        version = importlib.metadata.version("transformers")
    except importlib.metadata.PackageNotFoundError:
        version = None
    data = pretrained.files.get("tokenizer.json")
    if data is None:
        if version is None:
            raise ConfigError(f"{pretrained.name} has no tokenizer.json. To convert it: pip install transformers")
        loaded = _ask_transformers(pretrained)
        return loaded.tokenizer() if isinstance(loaded, _Answer) else loaded
    definition = _parse(data, pretrained.name)
    if not pretrained.stands_alone(definition):
        if version is not None:
            return _remembered(pretrained, version, cache_folder)
        warn(
            f"transformers is not installed, so the tokenizer.json of {printable(pretrained.name)} is taken as it is, "
            "and transformers may give other ids. Install it, or name the tokenizer.json itself."
        )
    return DefinedTokenizer(data, pretrained.named_tokens(definition), pretrained.chat_templates())


def _remembered(pretrained: Pretrained, version: str, cache_folder: Path) -> Tokenizer:
    """Importing transformers takes seconds, so its answer is kept, behind a digest that guards against damage."""
    path = cache_folder / "tokenizers-v1" / digest(pretrained.name, pretrained.files, version)
    with suppress(OSError):
        checksum, _, data = path.read_bytes().partition(b"\n")
        if checksum == digest(data).encode():
            return msgspec.json.decode(data, type=_Answer).tokenizer()
    loaded = _ask_transformers(pretrained)
    if not isinstance(loaded, _Answer):
        return loaded
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, digest(data := msgspec.json.encode(loaded)).encode() + b"\n" + data)
    return loaded.tokenizer()


def _ask_transformers(pretrained: Pretrained) -> _Answer | Tokenizer:
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(pretrained.name, revision=pretrained.revision, trust_remote_code=False)
    except Exception as error:  # transformers raises every kind
        raise ConfigError(
            f"transformers cannot load the tokenizer {printable(pretrained.name)} ({brief(str(error), 300)}). "
            "If it needs custom code, load it yourself and pass the object."
        ) from error
    return _from_object(loaded)


def _from_object(given: Any) -> _Answer | Tokenizer:
    if hasattr(given, "serialized_model_proto"):
        return PieceTokenizer(given.serialized_model_proto())
    if hasattr(given, "to_str"):
        return _Answer(given.to_str(), {}, {})
    if not hasattr(given, "special_tokens_map"):
        raise ConfigError(
            "tokenizer must be a Hub name, a path, or a tokenizer of transformers, tokenizers or sentencepiece, "
            f"not {brief(given)}."
        )
    named = {name: token for name, token in given.special_tokens_map.items() if isinstance(token, str)}
    templates = templates_of(getattr(given, "chat_template", None))
    if hasattr(given, "backend_tokenizer") and not given.split_special_tokens:
        return _Answer(given.backend_tokenizer.to_str(), named, templates)
    return WrappedTokenizer(given, named, templates)


def _parse(data: bytes, name: str) -> Definition:
    try:
        return Definition.parse(data)
    except ValueError as error:
        raise ConfigError(f"{printable(name)} holds no valid tokenizer.json ({error}). Check the path.") from error
