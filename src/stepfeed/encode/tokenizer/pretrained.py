"""A model's tokenizer files, from a folder or the Hub, and whether transformers would take them as they are."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from stepfeed.encode.tokenizer.definition import AddedToken, Definition, canonical
from stepfeed.errors import ConfigError, brief, printable

_MAIN_FILES = ("tokenizer_config.json", "tokenizer.json")
_FILES = (*_MAIN_FILES, "config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_CHANGES_IDS = ("auto_map", "add_prefix_space", "split_special_tokens", "fix_mistral_regex")
_STRIPS = ("lstrip", "rstrip", "single_word")


class Pretrained:
    """The contents of a model's tokenizer files."""

    @staticmethod
    def in_folder(folder: Path) -> "Pretrained":
        paths = [folder / name for name in _FILES] + sorted(folder.glob("additional_chat_templates/*.jinja"))
        return Pretrained(str(folder), [path for path in paths if path.is_file()], None)

    @staticmethod
    def on_hub(name: str) -> "Pretrained":
        """Fetch the files, preferring earlier downloads, so that a restart needs no network and keeps its revision."""
        import huggingface_hub as hub

        paths: list[Path] = []
        revision = None
        try:
            for file in _FILES:
                path = hub.try_to_load_from_cache(name, file, revision=revision)
                absence = _absence_marker(paths[0].parent, file) if paths else None
                if path is None and not (absence and absence.exists()):
                    try:
                        path = hub.hf_hub_download(name, file, revision=revision)
                    except hub.errors.RemoteEntryNotFoundError:
                        continue
                    except hub.errors.LocalEntryNotFoundError as error:  # offline, the other files are optional
                        if file in _MAIN_FILES:
                            raise
                        if absence and getattr(getattr(error.__cause__, "response", None), "status_code", 0) == 404:
                            with suppress(OSError):
                                absence.parent.mkdir(parents=True, exist_ok=True)
                                absence.touch()
                if isinstance(path, str):
                    paths.append(Path(path))
                    revision = paths[0].parent.name
        except Exception as error:  # the client's errors share no base
            raise ConfigError(
                f"The tokenizer {brief(name)} is no local path, and the Hugging Face Hub did not give it "
                f"({type(error).__name__}). Check the name, the network, and `hf auth login` for a gated model."
            ) from error
        return Pretrained(name, paths, revision)

    def __init__(self, name: str, paths: list[Path], revision: str | None) -> None:
        self.name = name
        self.revision = revision
        self.files = {path.name: path.read_bytes() for path in paths}
        self._config = self._read_json("config.json")
        self._settings = settings = self._read_json("tokenizer_config.json")
        tokens_map = self._read_json("special_tokens_map.json")
        self._merged_settings = settings if "added_tokens_decoder" in settings else settings | tokens_map
        by_type = "GPT2Tokenizer" if self._config.get("model_type") == "gpt2" else ""
        class_name = settings.get("tokenizer_class") or self._config.get("tokenizer_class") or by_type
        self._class = class_name.removesuffix("Fast")

    def named_tokens(self, definition: Definition) -> dict[str, str]:
        named = dict(_GPT2_TOKENS) if self._class == "GPT2Tokenizer" else {}
        for token in definition.added_tokens:
            if token.id == self._config.get("eos_token_id"):
                named.setdefault("eos_token", token.content)
        for name, token in self._merged_settings.items():
            if name.endswith("_token") and not isinstance(token, bool):
                named[name] = _token_text(token)
        return {name: token for name, token in named.items() if token}

    def chat_templates(self) -> dict[str, str]:
        files = {
            "default" if name == "chat_template.jinja" else name.removesuffix(".jinja"): data.decode()
            for name, data in self.files.items()
            if name.endswith(".jinja")
        }
        return files or templates_by_name(self._settings.get("chat_template"))

    def response_template(self) -> Any:
        """Return the description of the model's answers for transformers' parser, or None."""
        return self._settings.get("response_template")

    def stands_alone(self, definition: Definition) -> bool:
        """Return whether every version of transformers gives the ids of `tokenizer.json` itself.

        The ids often differ: a model's tokenizer class may rebuild the pipeline, and the other files may add tokens.
        """
        settings = self._merged_settings
        model_type = self._config.get("model_type")
        if self._class == "GPT2Tokenizer":
            same_pipeline = (
                model_type in (None, "gpt2")
                and definition.normalizer is None
                and canonical(definition.pre_tokenizer) == {"type": "ByteLevel", "use_regex": True}
                and not definition.model_options()
                and not settings.get("add_bos_token")
            )
        else:
            generic = self._class in ("PreTrainedTokenizer", "TokenizersBackend")
            same_pipeline = (generic and model_type in (None, "llama")) or not (self._class or model_type)
        listed = [
            msgspec.convert({"id": int(number), **token}, AddedToken)
            for number, token in settings.get("added_tokens_decoder", {}).items()
        ]
        mentioned = [*self.named_tokens(definition).values(), *self._read_json("added_tokens.json")]
        for key in ("additional_special_tokens", "extra_special_tokens"):
            more = settings.get(key) or []
            mentioned += map(_token_text, more.values() if isinstance(more, dict) else more)
        return (
            same_pipeline
            and not any(map(settings.get, _CHANGES_IDS))
            and (not listed or sorted(listed, key=lambda token: token.id) == definition.added_tokens)
            and not any(isinstance(token, dict) and any(map(token.get, _STRIPS)) for token in settings.values())
            and set(mentioned) <= {token.content for token in definition.added_tokens}
        )

    def _read_json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.files.get(name, b"{}")))
        except (ValueError, TypeError) as error:
            raise ConfigError(f"{name} of {printable(self.name)} is broken ({error}). Download it again.") from error


def _absence_marker(snapshot: Path, file: str) -> Path:
    """Return the path that records a mirror's bare 404. The Hub's client forgets it, and would ask at each start."""
    return snapshot.parent.parent / ".no_exist" / snapshot.name / f"stepfeed-{file}"


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not name.endswith((".json", ".model"))


def templates_by_name(template: Any) -> dict[str, str]:
    """Return chat templates by name. Transformers keeps a single template, a mapping, or a list of named entries."""
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}
    return {"default": template} if isinstance(template, str) else dict(template or {})


def _token_text(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token or "")
