"""Reads a recipe: a YAML file whose sections are `regenerate`, `data`, `teacher`, `rollouts` and `train`."""

import importlib
import inspect
import math
import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from stepfeed.checks import check_int
from stepfeed.errors import ConfigError, brief, printable, suggest
from stepfeed.sources.source import Source, named_sources

if TYPE_CHECKING:
    from stepfeed.teacher import Teacher

_SECTIONS = ("regenerate", "data", "teacher", "rollouts", "train")
VAL_STEPS = 20
_SHARES = ("weight", "tokens", "epochs")  # the keys that say how much of a source a mixture takes


class _Loader(yaml.SafeLoader):
    """A YAML loader that reads `3e-4` as a float, `1e5` as an int and a date as text, and refuses a repeated key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def _construct_number(loader: _Loader, node: yaml.Node) -> float:
    number = float(node.value)
    return int(number) if number.is_integer() and number < 2**53 else number


_Loader.add_constructor("!number", _construct_number)
_Loader.add_implicit_resolver("!number", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


@dataclass(frozen=True)
class Recipe:
    """A parsed recipe, with its overrides applied. Relative paths in it start at the recipe's folder."""

    path: Path
    sections: dict[str, Any]
    overrides: tuple[str, ...]

    @staticmethod
    def load(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> "Recipe":
        """Read a recipe's file. An override looks like `data.seq_len=512`."""
        path = Path(path).absolute()
        try:
            sections = _parse(path.read_bytes(), printable(str(path)))
        except OSError as error:
            raise ConfigError(f"The recipe {printable(str(path))} cannot be read ({error.strerror}).") from error
        return Recipe.from_sections(path, sections, overrides)

    @staticmethod
    def from_sections(path: Path, sections: dict[str, Any], overrides: Iterable[str]) -> "Recipe":
        recipe = Recipe(path, sections, tuple(overrides))
        recipe.check_keys("the recipe", sections, _SECTIONS)
        for override in recipe.overrides:
            _apply_override(sections, override)
        recipe.check_keys("--set", sections, _SECTIONS)
        return recipe

    def section(self, name: str, known: Collection[str] | None) -> dict[str, Any]:
        section = self.sections.get(name) or {}
        if not isinstance(section, Mapping):
            raise self.error(f"{name} must be a mapping of keys to values, not {brief(section)}.")
        self.check_keys(name, section, section if known is None else known)
        return dict(section)

    def validation(self) -> dict[str, Any] | None:
        """Return the overrides that make the data section describe the validation data, if there is any.

        In a mixture, every source gets an equal share and no limit, whatever the training makes of it.
        """
        data = self.section("data", None)
        train = self.section("train", None)
        val_sources = train.get("val_sources")
        if val_sources is None and not data.get("val_fraction"):
            return None
        given = data.get("sources") if val_sources is None else val_sources
        sources = self.sources(given)
        steps = check_int("train.val_steps", train.get("val_steps", VAL_STEPS), 1)
        length: dict[str, Any] = {"epochs": 1, "max_steps": steps, "max_tokens": None, "skip_steps": ()}
        # The held-out files of a mixture need no weights, and may still differ in their packing.
        if _is_mixture(given) or _is_mixture(data.get("sources")):
            sources = [_with_equal_share(name, source) for name, source in named_sources(sources).items()]
            length["epochs"] = None
        split: dict[str, Any] = {"split": "val"}
        if val_sources is not None:  # these are often the very sources that the training data is cleared of
            split = {"split": "train", "val_fraction": 0.0, "decontaminate": None}
        return {"sources": sources, "drop_last": False, **length, **split}

    def data(self, feed: inspect.Signature, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments of `Feed`."""
        data = self.arguments("data", feed)
        if "teacher" not in data | dict(overrides):
            data["teacher"] = self.teacher()
        return self.with_overrides("data", data, feed, overrides)

    def arguments(self, name: str, signature: inspect.Signature) -> dict[str, Any]:
        """Return the section of a feed or of rollouts, with its paths resolved."""
        options = self.section(name, signature.parameters)
        if "sources" in options:
            options["sources"] = self.sources(options["sources"])
        if options.get("decontaminate") is not None:
            options["decontaminate"] = self.sources(options["decontaminate"])
        for key in options.keys() & {"tokenizer", "chat_template"}:
            options[key] = self.path_or_name(options[key])
        self._resolve_paths(options, "cache_dir", "image_root")
        if places := options.get("allow_images_from"):
            options["allow_images_from"] = [self.resolve(str(place)) for place in _as_list(places)]
        if options.get("processor") is not None:
            options["processor"] = self._processor(options["processor"])
        if options.get("epochs") == "inf":
            options["epochs"] = math.inf
        return options

    def with_overrides(
        self, name: str, options: dict[str, Any], signature: inspect.Signature, overrides: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Merge in a program's `overrides`, whose paths are left alone, and check that no argument is missing."""
        self.check_keys("the overrides", overrides, signature.parameters)
        for key, parameter in signature.parameters.items():
            if parameter.default is parameter.empty and key not in options and key not in overrides:
                raise self.error(f"{name}.{key} is missing. Add it.")
        return options | dict(overrides)

    def output_dir(self) -> str:
        return self.resolve(str(self.section("train", None).get("output_dir") or f"runs/{self.path.stem}"))

    def teacher(self) -> "Teacher | None":
        if not self.sections.get("teacher"):
            return None
        from stepfeed.teacher import GaussianNoise, Teacher, UniformNoise

        options = self.section("teacher", inspect.signature(Teacher).parameters)
        if "model" not in options:
            raise self.error("teacher.model is missing. Add it.")
        options["model"] = self.path_or_name(options["model"])
        if self.section("train", None).get("objective") == "distill":  # it reads only the last hidden states
            options.setdefault("layers", [])
        self._resolve_paths(options, "shared_storage_path", "cache", "stored")
        transform = options.get("transform")
        if isinstance(transform, Mapping):
            noises = {"uniform_noise": UniformNoise, "gaussian_noise": GaussianNoise}
            self.check_keys("teacher.transform", transform, noises)
            if len(transform) != 1:
                raise self.error("teacher.transform takes one kind of noise, as in {uniform_noise: 0.05}.")
            [options["transform"]] = [noises[kind](scale) for kind, scale in transform.items()]
        elif transform is not None:
            options["transform"] = self.import_function(transform)
        return Teacher(**options)

    def resolve(self, path: str) -> str:
        return path if "://" in path else os.path.normpath(self.path.parent / os.path.expanduser(path))

    def path_or_name(self, value: Any) -> Any:
        """Resolve a value that is spelled as a path or exists beside the recipe. Leave a Hub name or template alone."""
        if not isinstance(value, str) or "{" in value:
            return value
        looks_like_path = value.startswith((".", "~")) or value.endswith((".json", ".model", ".jinja"))
        return self.resolve(value) if looks_like_path or os.path.exists(self.resolve(value)) else value

    def import_function(self, name: object) -> Any:
        """Import `module:function`. A module beside the recipe is found too."""
        module, colon, function = str(name).partition(":")
        if not colon:
            raise self.error(f"name a function as module:function, not {brief(name)}.")
        if str(self.path.parent) not in sys.path:
            sys.path.append(str(self.path.parent))
        try:
            return getattr(importlib.import_module(module.removesuffix(".py")), function)
        except Exception as error:  # the module is the user's, and can raise anything
            raise self.error(f"{brief(name)} cannot be imported ({brief(error, 200)}). Check the name.") from error

    def check_keys(self, where: str, mapping: object, known: Collection[str]) -> None:
        if not isinstance(mapping, Mapping):
            raise self.error(
                f"{where} must be a mapping with keys such as {next(iter(known))!r}, not {brief(mapping)}."
            )
        for key in mapping:
            if key not in known:
                raise self.error(f"unknown key {brief(key)} in {where}. {suggest(key, known)}")

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{printable(str(self.path))}: {message}")

    def sources(self, given: object) -> list[str | Source]:
        return [self._source(source) for source in _as_list(given)]

    def _resolve_paths(self, options: dict[str, Any], *keys: str) -> None:
        options |= {key: self.resolve(options[key]) for key in keys if isinstance(options.get(key), str)}

    def _processor(self, given: object) -> Any:
        """Read a name, a mapping with `name` and settings, `multi_scale` with its arguments, or `module:function`."""
        from stepfeed.images import MultiScalePatcher, TransformersProcessor

        if not isinstance(given, Mapping):
            return self.import_function(given)() if ":" in str(given) else self.path_or_name(given)
        if list(given) == ["multi_scale"]:
            self.check_keys("multi_scale", given["multi_scale"] or {}, inspect.signature(MultiScalePatcher).parameters)
            return MultiScalePatcher(**given["multi_scale"] or {})
        if "name" not in given:
            raise self.error("a processor's mapping needs its name, as in {name: …, do_image_splitting: false}.")
        settings = {key: value for key, value in given.items() if key != "name"}
        return TransformersProcessor(self.path_or_name(given["name"]), **settings)

    def _source(self, source: object) -> str | Source:
        if isinstance(source, str):
            return self.resolve(source)
        self.check_keys("data.sources", source, inspect.signature(Source).parameters)
        options = dict(source)  # type: ignore[call-overload]
        path = options.get("path")
        if not path or not all(isinstance(item, str) for item in _as_list(path)):
            raise self.error("each entry of data.sources needs a path, or a list of paths.")
        if isinstance(path, list):
            options["path"] = [self.resolve(item) for item in path]
        self._resolve_paths(options, "path", "image_root")
        options["chat_template"] = self.path_or_name(options.get("chat_template"))
        if options.get("transform") is not None:
            options["transform"] = self.import_function(options["transform"])
        for key in ("version", "split", "subset"):
            if type(options.get(key)) in (int, float):
                options[key] = str(options[key])
        return Source(**options)


def _as_list(given: object) -> list[Any]:
    return given if isinstance(given, list) else [given]


def _is_mixture(sources: object) -> bool:
    mappings = [source for source in _as_list(sources) if isinstance(source, Mapping)]
    return any(source.get(key) is not None for source in mappings for key in _SHARES)


def _with_equal_share(name: str, source: Source) -> Source:
    return replace(source, name=name, weight=1, tokens=None, epochs=None)


def _parse(text: bytes | str, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{where}{line}: invalid YAML ({printable(str(error.problem))}). Mend it.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise ConfigError(f"{where}: this is not a YAML recipe ({brief(str(error))}). Check the path.") from None


def _apply_override(sections: dict[str, Any], override: str) -> None:
    key, equals, value = override.partition("=")
    *parents, last = key.strip().split(".")
    if not equals or not parents:
        raise ConfigError(f"--set takes section.key=value, such as data.seq_len=512, not {brief(override)}.")
    place: Any = sections
    for parent in parents:
        if isinstance(place, list) and parent.isdecimal() and int(parent) < len(place):
            place = place[int(parent)]
        elif isinstance(place, dict):
            if place.get(parent) is None:
                place[parent] = {}
            place = place[parent]
        else:
            place = None
    if not isinstance(place, dict):
        raise ConfigError(f"--set {printable(key)}: {'.'.join(parents)} is not a mapping, so set it as a whole.")
    place[last] = _parse(value, f"--set {printable(key)}")
