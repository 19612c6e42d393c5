"""Chat templates, run as transformers runs them, but with a date that never changes."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox

from stepfeed.errors import BadRecord, ConfigError, brief

Spelled: TypeAlias = dict[str, Any]  # a message or a tool as the template gets it
Tools: TypeAlias = Sequence[Spelled] | None

_DATE = "2025-01-01"
_DICT_ATTRIBUTES = frozenset(dir(dict))
_SAFE_LOOP_ATTRIBUTES = frozenset(("first", "last", "index", "index0", "length"))


class TemplateRefusal(BadRecord):
    """A conversation on which the template raised an error."""


class _Generation(jinja2.ext.Extension):
    """An extension that accepts and ignores `{% generation %}`: masks are found in the same way for every template."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox, less its checks on `message.role` or `loop.first`, which always pass and double the time."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is jinja2.runtime.LoopContext and attribute in _SAFE_LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class Template:
    """A compiled chat template, with the variables that every rendering gets."""

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self._template = _compile(source)
        clock = {"strftime_now": _parse_date(variables.get("date", _DATE)).strftime}
        usual = {**self._template.globals, "raise_exception": _raise, "documents": None}
        self._variables = {**usual, **clock, **variables}
        self.tools: Tools = self._variables.pop("tools", None)  # from `template_args`, for records without tools

    def render(self, messages: Sequence[Spelled], tools: Tools = None, prompt: bool = False) -> str:
        """Return the conversation's text, followed by the generation prompt if `prompt` is set."""
        template = self._template
        variables = {**self._variables, "messages": messages, "tools": tools, "add_generation_prompt": prompt}
        try:
            # `Template.render` would copy the globals through a ChainMap, which takes longer than a short chat.
            context = jinja2.runtime.Context(template.environment, variables, None, template.blocks)
            return "".join(template.root_render_func(context))
        except Exception as error:  # a template can raise anything
            raise TemplateRefusal(
                f"the chat template refuses the conversation: {brief(str(error), 300)}. "
                "Mend the record, or use a chat_template that supports it."
            ) from None


@functools.lru_cache(256)  # a large template takes a tenth of a second, and each source and feed needs it
def _compile(source: str) -> jinja2.Template:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols])
    environment.filters["tojson"] = _to_json
    del environment.filters["random"], environment.globals["lipsum"]  # a batch is a pure function
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(
            f"Line {error.lineno} of the chat template is not valid Jinja ({brief(error.message, 200)}). Mend it."
        ) from None


def _parse_date(value: object) -> datetime.datetime:
    try:
        return datetime.datetime.fromisoformat(str(value))
    except ValueError:
        raise ConfigError(f"template_args['date'] must look like {_DATE!r}, not {brief(value)}.") from None


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Replace Jinja's `tojson` filter, which escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
