"""The record of one episode, and the exception that rejects its group."""

import copy
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepfeed.documents import Array
from stepfeed.encode.chat.conversation import ToolCall
from stepfeed.encode.chat.prompts import EncodedPrompt

NOT_GENERATED = -1
_TOOL_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


class Rejected(Exception):
    """An internal signal that a group is not trained on. Its prompt is not tried again in this pass."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind
        self.reason = reason


class AnswerPlace(NamedTuple):
    """Where one answer of a play lies in the sequences that hold it."""

    turn: int
    start: int
    stop: int


@dataclass(eq=False)
class Episode:
    """A prompt with all the answers and replies that followed it."""

    input_ids: list[int]  # the whole episode, as the engine read and wrote it
    logprobs: list[float]  # aligned with `input_ids`
    versions: list[int]  # for each token, the version of the weights that generated it, or -1 if it was given
    messages: list[dict[str, Any]]
    _opening: EncodedPrompt = field(repr=False)
    tokens: list[int] = field(default_factory=list)  # the last answer, with its stop token
    text: str = ""  # the last answer, without its stop token
    stop_reason: str = "length"  # `stop`, `length`, or `tool_calls` if the prompt has tools and the answer calls one
    reward: float | None = None  # `play` may set it, in place of the reward function
    routed_experts: Array | None = field(default=None, repr=False)  # [all positions but the last, layers, top-k]
    seconds: float = 0.0  # the time spent waiting for engines
    first_token_seconds: float | None = None  # None if the engine does not report it
    drafts: tuple[int, int, int] = (0, 0, 0)  # speculative decoding's model passes, drafted tokens and accepted tokens
    sequences: list["Episode"] = field(default_factory=list, repr=False)  # all of an agent's, which are trained instead
    _turns: tuple[AnswerPlace, ...] = field(default=(), repr=False)
    _calls: tuple[str, Sequence[ToolCall]] = field(default=("", ()), repr=False)  # a text, and the calls read from it

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """The `name` and `arguments` of each well-formed call in `text`.

        If the prompt has tools, the calls may be in the model's own format. `<tool_call>{…}</tool_call>` always counts.
        """
        text, own_calls = self._calls
        if own_calls and text == self.text:
            return [{"name": call.name, "arguments": copy.deepcopy(call.arguments)} for call in own_calls]
        calls = []
        for body in _TOOL_CALL.findall(self.text):
            with suppress(ValueError, RecursionError):
                call = json.loads(body)
                if isinstance(call, dict) and isinstance(call.get("name"), str):
                    calls.append({"name": call["name"], "arguments": call.get("arguments", {})})
        return calls


# These are functions so that `Episode` gains no public member.


def prompt_of(episode: Episode) -> EncodedPrompt:
    """Return the prompt that the episode began with."""
    return episode._opening  # noqa: SLF001


def turns_of(episode: Episode) -> tuple[AnswerPlace, ...]:
    return episode._turns  # noqa: SLF001


def sequences_of(episode: Episode) -> list[Episode]:
    """Return the sequences that are trained on."""
    return episode.sequences or [episode]


def end_turn(episode: Episode, place: AnswerPlace, calls: Sequence[ToolCall]) -> None:
    """Note the answer that was just appended to the episode."""
    episode._turns += (place,)  # noqa: SLF001
    episode._calls = episode.text, calls  # noqa: SLF001
    episode.messages.append({"role": "assistant", "content": episode.text})
    if episode.stop_reason == "stop" and prompt_of(episode).tools and episode.tool_calls:
        episode.stop_reason = "tool_calls"


def without_prompt(episode: Episode) -> Episode:
    """Return a copy that can be sent to another process. The encoded prompt may hold images and their processor."""
    bare = copy.copy(episode)
    bare._opening = EncodedPrompt([], [], None)  # noqa: SLF001
    bare.sequences = list(map(without_prompt, episode.sequences))
    return bare
