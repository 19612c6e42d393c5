"""OpenAI's Chat Completions API."""

import asyncio
import time
import uuid
from collections.abc import Iterator
from typing import Annotated

import msgspec

from stepfeed.rollouts.actor import Actor
from stepfeed.rollouts.endpoint.calls import Call, Completion, Count, Json, complete, spelled_calls


class ChatCall(Call, kw_only=True):
    """The body of a request. Other parameters are ignored."""

    messages: Annotated[list[Json], msgspec.Meta(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: Annotated[int, msgspec.Meta(ge=1, le=128)] | None = None
    stop: str | list[str] | None = None
    response_format: Json | None = None
    stream_options: Json | None = None


async def reply_to(call: ChatCall, actor: Actor) -> Json:
    stop = [call.stop] if isinstance(call.stop, str) else call.stop or []
    arguments = actor, call, call.messages, call.max_completion_tokens or call.max_tokens, stop, call.response_format
    if (call.n or 1) == 1:
        completions = [await complete(*arguments)]
    else:
        completions = await asyncio.gather(*(complete(*arguments) for _ in range(call.n or 1)))
    usage = {"prompt_tokens": completions[0].prompt_tokens}
    usage["completion_tokens"] = sum(completion.answer_tokens for completion in completions)
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": call.model,
        "choices": [_choice(index, completion) for index, completion in enumerate(completions)],
        "usage": usage | {"total_tokens": sum(usage.values())},
    }


def stream_of(call: ChatCall, reply: Json) -> Iterator[bytes]:
    """Yield the reply as server-sent events: for each choice its text, then each call, then its end."""

    def event(choices: list[Json], usage: Json | None = None) -> bytes:
        chunk = reply | {"object": "chat.completion.chunk", "choices": choices, "usage": usage}
        return b"data: " + msgspec.json.encode(chunk) + b"\n\n"

    for choice in reply["choices"]:
        message = dict(choice["message"])
        calls = [{"tool_calls": [one | {"index": index}]} for index, one in enumerate(message.pop("tool_calls", ()))]
        for delta in (message, *calls):
            yield event([{"index": choice["index"], "delta": delta, "finish_reason": None}])
        yield event([{"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}])
    if (call.stream_options or {}).get("include_usage"):
        yield event([], reply["usage"])
    yield b"data: [DONE]\n\n"


def _choice(index: int, completion: Completion) -> Json:
    answer = completion.answer
    message: Json = {"role": "assistant", "content": answer.content or (None if answer.calls else "")}
    if answer.reasoning:
        message["reasoning_content"] = answer.reasoning
    if answer.calls:
        message["tool_calls"] = spelled_calls(answer)
    reason = "length" if completion.is_cut else "tool_calls" if answer.calls else "stop"
    return {"index": index, "message": message, "finish_reason": reason, "logprobs": None}
