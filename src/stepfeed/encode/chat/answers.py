"""Reads a generated answer: its text, its reasoning, and its tool calls in the model's own format."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from stepfeed.encode.chat.call_formats import CALL_FORMATS, WITHOUT_CALLS, CallFormat
from stepfeed.encode.chat.conversation import REASONING_KEYS, Message, ToolCall
from stepfeed.encode.chat.dialect import Dialect
from stepfeed.encode.chat.stops import Stops
from stepfeed.encode.chat.template import Tools
from stepfeed.encode.chat.turns import AnswerFinder
from stepfeed.errors import BadRecord, optional

_PARSING = "transformers.utils.chat_parsing"
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_TRIAL_CALL = ToolCall("look_up", {"word": "a b", "count": 7}, "a1b2c3d4e")
_TRIAL_PROPERTIES = {"word": {"type": "string", "description": "A"}, "count": {"type": "integer", "description": "B"}}
_TRIAL_SCHEMA = {"type": "object", "properties": _TRIAL_PROPERTIES, "required": ["word"]}
_TRIAL_TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "C", "parameters": _TRIAL_SCHEMA}}]


class Answer(NamedTuple):
    """The parts of a generated answer."""

    content: str
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()


class _Parser:
    """transformers' parser with one format. `prefix` is the part of the answer that the prompt has written."""

    def __init__(self, call_format: CallFormat, prefix: str) -> None:
        needed_for = "Reading a model's tool calls and reasoning"
        self._parse = optional(_PARSING, needed_for, "train").parse_response
        templates = optional(f"{_PARSING}.response_templates", needed_for, "train")
        self._template = templates.load_response_template(call_format.template)
        self._headers = re.compile(call_format.headers)
        self._prepare = call_format.prepare
        self.prefix = prefix

    def read(self, text: str, tools: Tools, prefix: str) -> Answer | None:
        """Return the answer's parts, or None if it has calls and none of them is well-formed."""
        try:
            message = self._parse(self._prepare(text), self._template, prefix=prefix, tools=tools)
        except (ValueError, KeyError, TypeError, RecursionError):
            return None
        given_calls = message.get("tool_calls") or []
        calls = tuple(filter(None, map(_as_call, given_calls if isinstance(given_calls, list) else [given_calls])))
        if given_calls and not calls:
            return None
        reasoning = next(filter(None, map(message.get, REASONING_KEYS)), "")
        content = self._headers.sub("", str(message.get("content") or ""))
        return Answer(content.strip() if calls or reasoning else content, str(reasoning).strip(), calls)


class AnswerReader:
    """A reader of one chat template's answers. It finds their format by reading back a call that the template writes.

    `own_template` is the tokenizer's response template, which is tried first.
    """

    def __init__(
        self, dialect: Dialect, answers: AnswerFinder, stops: Stops, own_template: Mapping[str, Any] | None
    ) -> None:
        opening = answers.frame.thought_opening
        parsers = [_Parser(call_format, opening) for call_format in CALL_FORMATS.values()]
        if own_template:
            with suppress(ValueError):  # this version of transformers may not know all its keys
                parsers.insert(0, _Parser(CallFormat(dict(own_template)), answers.frame.after_user))
        trial = _trial_text(dialect, answers, stops)
        expected = (_TRIAL_CALL._replace(id=None),)
        fitting = (one for one in parsers if (one.read(trial, _TRIAL_TOOLS, "") or Answer("")).calls == expected)
        self._parser = next(fitting, parsers[0])
        self._without_calls = _Parser(WITHOUT_CALLS, opening)

    def read(self, text: str, tools: Tools) -> Answer:
        """Return the parts of an answer without its stop token. Without `tools`, any calls stay in the content."""
        answer = self._parser.read(text, tools, self._parser.prefix)
        if answer is None or (answer.calls and not tools):
            answer = self._without_calls.read(text, None, self._without_calls.prefix)
        return answer or Answer(text)


def _trial_text(dialect: Dialect, answers: AnswerFinder, stops: Stops) -> str:
    """Return what a model generates for the trial's call, or nothing if the template writes no calls."""
    messages = [Message("user", "A"), Message("assistant", None, calls=(_TRIAL_CALL,))]
    with suppress(BadRecord):
        turn = answers.find_last(dialect.spell(messages), _TRIAL_TOOLS)
        return turn.text[turn.start : turn.stop].removesuffix(stops.markers[-1])
    return ""


def _as_call(given: object) -> ToolCall | None:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return None
    arguments: Any = next((function[key] for key in _ARGUMENT_KEYS if key in function), {})
    with suppress(ValueError, RecursionError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()  # an agent must be able to read them
        if isinstance(arguments, dict):
            return ToolCall(function["name"], arguments)
    return None
