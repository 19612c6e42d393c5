"""The ways in which models write their tool calls and reasoning, as response templates for transformers' parser."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

_REASONING = {
    "open_pattern": r"<think>|\[THINK\]|<\|channel>thought|<\|channel\|>analysis<\|message\|>|<\|content_thinking\|>"
    r"| to=self<\|message\|>",
    "close_pattern": r"</think>|\[/THINK\]|<channel\|>|<\|end\|>|<\|end_message\|>|<\|eom\|>",
    "repeats": True,
    "join": "\n",
}
_NAME = r"(?P<name>[^\s<>\[\]{}\"]+)"
_NAMED_APART = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_NAMED_WITHIN = {"type": "function", "function": "{content}"}
_LISTED = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}


class CallFormat(NamedTuple):
    """A response template, and what must be done around it."""

    template: dict[str, Any]
    headers: str = "(?!)"  # a pattern for the markers that are left in the content, and are no part of it
    prepare: Callable[[str], str] = str  # rewrites an answer into a form that the parser knows


def response_template(calls: dict[str, Any] | None) -> dict[str, Any]:
    fields = {
        "reasoning_content": _REASONING,
        "content": {"repeats": True, "join": "", "content_args": {"strip": False}},
    }
    return {"start_anchor_pattern": r"\A", "fields": fields | ({"tool_calls": calls} if calls else {})}


def _calls(opening: str, closing: str, content: str, **arguments: Any) -> dict[str, Any]:
    """Return the template of calls between two patterns. The name is in the opening, or else in the content."""
    calls = {"open_pattern": opening, "close_pattern": closing, "repeats": True}
    calls |= {"content": content, "content_args": arguments}
    if content == "python-call-list":
        return response_template(calls | {"repeats": False, "transform": _LISTED, "transform_each": True})
    return response_template(calls | {"transform": _NAMED_APART if _NAME in opening else _NAMED_WITHIN})


def _as_python_list(text: str) -> str:
    """Put brackets around calls that stand on a line each."""
    return re.sub(r"(?s)(?<=<function_calls>).*?(?=</function_calls>)", lambda calls: _listed(calls[0]), text)


def _listed(lines: str) -> str:
    return "[" + re.sub(r"\)\n(?=[\w.-]+\()", "),", lines.strip()) + "]"


WITHOUT_CALLS = CallFormat(response_template(None))

# The first format that reads back what a chat template writes is that template's format.
CALL_FORMATS = {
    "hermes": CallFormat(_calls("<tool_call>", "</tool_call>", "json", allow_non_json=True)),
    "qwen_coder": CallFormat(
        _calls(
            rf"<tool_call>\s*<function={_NAME}>",
            "</tool_call>",
            "xml-inline",
            tag_pattern=r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
        )
    ),
    "glm": CallFormat(
        _calls(
            f"<tool_call>{_NAME}",
            "</tool_call>",
            "xml-inline",
            tag_pattern=r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        )
    ),
    "llama": CallFormat(_calls(r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*"(?:name|type)")', r"\Z", "json")),
    "mistral": CallFormat(_calls(rf"\[TOOL_CALLS\]{_NAME}\[ARGS\]", r"(?=\[TOOL_CALLS\])", "json")),
    "gemma": CallFormat(
        _calls(
            rf"<\|tool_call>call:{_NAME}", r"<tool_call\|>", "json", unquoted_keys=True, string_delims=[['<|"|>'] * 2]
        )
    ),
    "deepseek": CallFormat(
        _calls(
            rf"<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?{_NAME}(?:<｜tool▁sep｜>|\n```json)",
            "(?:```)?<｜tool▁call▁end｜>",
            "json",
        ),
        "<｜tool▁calls▁(?:begin|end)｜>",
    ),
    "dsml": CallFormat(
        _calls(
            rf'<｜DSML｜ ?invoke name="{_NAME}">',
            "</｜DSML｜ ?invoke>",
            "xml-inline",
            tag_pattern=r'<｜DSML｜ ?parameter name="(?P<key>[^"]+)"[^>]*>(?P<value>.*?)</｜DSML｜ ?parameter>',
        ),
        r"</?｜DSML｜ ?\w*calls>",
    ),
    "harmony": CallFormat(
        _calls(rf"(?:<\|channel\|>\w+)? to=functions\.{_NAME}.*?<\|message\|>", r"<\|call\|>", "json"),
        r"<\|start\|>assistant|<\|channel\|>\w+<\|message\|>|<\|end\|>",
    ),
    "lfm": CallFormat(_calls(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", "python-call-list")),
    "olmo": CallFormat(_calls("<function_calls>", "</function_calls>", "python-call-list"), prepare=_as_python_list),
    "inkling": CallFormat(
        _calls(r"[\w.-]*<\|content_invoke_tool_json\|>", r"<\|end_message\|>", "json"),
        r"<\|(?:message_model|content_text|end_message)\|>",
    ),
    "muse": CallFormat(
        _calls(
            rf'<atem:invoke name="{_NAME}">',
            "</atem:invoke>",
            "xml-inline",
            tag_pattern=r'<atem:parameter name="(?P<key>[^"]+)">(?P<value>.*?)</atem:parameter>',
        ),
        r"<\|start\|>assistant|(?: to=\S+?)?<\|message\|>|<\|eom\|>|</?atem:function_calls>",
    ),
}
