"""The text between one generated answer and the next, which holds a user's reply or the results of tools."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from stepfeed.encode.chat.conversation import Message, ToolCall
from stepfeed.encode.chat.dialect import sentinel
from stepfeed.encode.chat.specials import SpecialTokens
from stepfeed.encode.chat.stops import Stops
from stepfeed.encode.chat.template import TemplateRefusal
from stepfeed.encode.chat.turns import MARKER, Frame
from stepfeed.errors import BadRecord

_ANSWER = sentinel(0)
_REPLY = sentinel(1)
_MOST_OUTLINES = 256

Render = Callable[[Sequence[Message], bool], str]  # renders messages after a prompt's, with a generation prompt or not


class _StandIn(NamedTuple):
    """How the generated answer is stood in for. Its real text cannot be rendered, since templates rewrite answers."""

    has_calls: bool
    closing: str  # the text that closes its last call, which the model has written itself


class Joints:
    """A renderer of the joints of one chat template."""

    def __init__(self, frame: Frame, stops: Stops, specials: SpecialTokens) -> None:
        self._frame = frame
        self._stops = stops
        self._specials = specials
        self._stand_ins: dict[tuple[str, ...], _StandIn] = {}  # by the roles of the new messages

    def text(self, render: Render, calls: Sequence[ToolCall], new: Sequence[Message], last_text: str) -> str:
        """Return the text from the end of an answer to the start of the next, which holds the `new` messages.

        The answer has these `calls`, and its last tokens have the text `last_text`.
        """
        roles = tuple(message.role for message in new)
        if roles not in self._stand_ins:
            if len(self._stand_ins) >= _MOST_OUTLINES:
                self._stand_ins = {}
            self._stand_ins[roles] = self._find_stand_in(render, calls, new)
        stand_in = self._stand_ins[roles]
        answer = _calling(calls, new) if stand_in.has_calls else Message("assistant", _ANSWER)
        text = render([answer, *new], True).partition(_ANSWER)[2]
        closing = os.path.commonprefix([text, stand_in.closing])  # noqa: RUF071
        return self._without_written_marker(text.removeprefix(closing), last_text)

    def _find_stand_in(self, render: Render, calls: Sequence[ToolCall], new: Sequence[Message]) -> _StandIn:
        """Find an answer after which the template shows all new messages. Some show a result only after its call."""
        marked = [dataclasses.replace(message, content=_REPLY, result_object=None) for message in new]
        plain = Message("assistant", _ANSWER)
        has_results = any(message.role == "tool" for message in new)
        for answer in (_calling(calls, new), plain) if has_results else (plain, _calling(calls, new)):
            with suppress(TemplateRefusal):
                if render([answer, *marked], True).partition(_ANSWER)[2].count(_REPLY) < len(new):
                    continue
                if answer is plain:
                    return _StandIn(False, "")
                rest = render([answer], False).partition(_ANSWER)[2].removesuffix(self._frame.trailer).rstrip()
                return _StandIn(True, rest.removesuffix(self._stops.markers[-1]))
        render([plain, *new], True)  # may refuse
        raise BadRecord(
            f"the chat template drops earlier answers or messages of role {new[0].role!r}, so an episode cannot go on. "
            "Use another chat_template, such as chatml."
        )

    def _without_written_marker(self, text: str, last_text: str) -> str:
        """Remove the marker at the text's start if the model has ended its answer with it, or with another ending."""
        stripped = text.lstrip()
        ending = self._frame.ending.strip()  # may be several markers
        if ending and stripped.startswith(ending) and last_text.endswith(ending):
            return stripped.removeprefix(ending)
        marker = self._first_marker(stripped)
        if not marker:
            return text
        is_ending = bool(self._frame.ending) and marker == self._first_marker(self._frame.earlier_gap.lstrip())
        has_other_ending = is_ending and self._specials.find(marker) and self._specials.ends(last_text)
        return stripped.removeprefix(marker) if last_text.endswith(marker) or has_other_ending else text

    def _first_marker(self, text: str) -> str:
        """Return the special token or the marker with which the text begins, if any."""
        start, stop = self._specials.first_range(text)
        match = MARKER.match(text)
        return text[:stop] if stop and not start else match[0] if match else ""


def _calling(calls: Sequence[ToolCall], new: Sequence[Message]) -> Message:
    """Return an answer with a call for each result among the new messages. Templates may look up its name or id."""
    results = [message.extra for message in new if message.role == "tool"] or [{}]
    names = {call.id: call.name for call in calls if call.id}
    stand_ins = []
    for number, keys in enumerate(results):
        id = str(keys.get("tool_call_id") or "") or None
        name = keys.get("name") or names.get(id or "") or (calls[number].name if number < len(calls) else "tool")
        stand_ins.append(ToolCall(str(name), {"key": _ANSWER} if number == len(results) - 1 else {}, id))
    return Message("assistant", None, calls=tuple(stand_ins))
