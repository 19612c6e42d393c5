"""An agent's call in the form that both of OpenAI's APIs come down to, and the policy's completion of it."""

from typing import Annotated, Any, NamedTuple

import msgspec

from stepfeed.encode.chat.answers import Answer
from stepfeed.rollouts.actor import Actor, Asking

Count = Annotated[int, msgspec.Meta(ge=1)]
Json = dict[str, Any]

_SAMPLING = ("temperature", "top_p", "frequency_penalty")


class BadCall(Exception):
    """An error for a request that the endpoint cannot serve. The message is for the agent's author."""


class Call(msgspec.Struct, kw_only=True):
    """The parameters that both APIs have."""

    model: str = "policy"
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    chat_template_kwargs: Json | None = None


class Completion(NamedTuple):
    """The policy's answer to a call."""

    answer: Answer
    is_cut: bool  # whether it ended at the limit of tokens
    prompt_tokens: int
    answer_tokens: int


async def complete(
    actor: Actor, call: Call, messages: list[Json], most_tokens: int | None, stop: list[str], output_format: Json | None
) -> Completion:
    """Answer chat messages. The run's sampling holds, since training needs the logprobs of one distribution."""
    _report_ignored(actor, call, output_format)
    for tool in call.tools or ():
        if tool.get("type") != "function":
            raise BadCall(f"Only tools of the type function can be used, not {tool.get('type')!r}.")
    # Open models' templates know no developer.
    messages = [message | {"role": "system"} if message.get("role") == "developer" else message for message in messages]
    fields = {"prompt": messages, "tools": call.tools, "chat_template_kwargs": call.chat_template_kwargs}
    most_calls = 0 if call.tool_choice == "none" else 1 if call.parallel_tool_calls is False else None
    limit = min(most_tokens or actor.settings.max_new_tokens, actor.settings.max_new_tokens)
    asking = Asking(limit, [text for text in stop if text], is_agents=True, most_calls=most_calls)
    turn = await actor.answer({name: value for name, value in fields.items() if value}, asking)
    episode = turn.episode
    answer_tokens = len(episode.tokens)
    return Completion(
        turn.answer, episode.stop_reason == "length", len(episode.input_ids) - answer_tokens, answer_tokens
    )


def spelled_calls(answer: Answer) -> list[Json]:
    """Return the answer's calls as the Chat Completions API spells them."""
    functions = [
        {"name": call.name, "arguments": msgspec.json.encode(call.arguments).decode()} for call in answer.calls
    ]
    pairs = zip(answer.calls, functions, strict=True)
    return [{"id": call.id, "type": "function", "function": function} for call, function in pairs]


def _report_ignored(actor: Actor, call: Call, output_format: Json | None) -> None:
    for name in _SAMPLING:
        own = getattr(actor.settings.sampling, name)
        if getattr(call, name) not in (None, own):
            message = f"An agent asks for {name}={getattr(call, name):g}, and gets the rollouts' {name}={own:g}."
            actor.notices.add(f"agent {name}", message)
    constraints = {
        "tool_choice": call.tool_choice not in (None, "auto", "none"),
        "an output format": (output_format or {}).get("type", "text") != "text",
    }
    for name, is_asked in constraints.items():
        if is_asked:
            message = f"An agent sets {name}, which is not enforced: training needs free samples. Ask in the prompt."
            actor.notices.add(f"agent {name}", message)
