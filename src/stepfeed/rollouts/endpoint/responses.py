"""OpenAI's Responses API, which the OpenAI Agents SDK uses by default."""

import time
import uuid
from collections.abc import Iterator
from typing import Any

import msgspec

from stepfeed.encode.chat.answers import Answer
from stepfeed.errors import brief
from stepfeed.rollouts.actor import Actor
from stepfeed.rollouts.endpoint.calls import BadCall, Call, Count, Json, complete, spelled_calls

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


class ResponsesCall(Call, kw_only=True):
    """The body of a request. Other parameters are ignored."""

    input: str | list[Json]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    previous_response_id: str | None = None
    text: Json | None = None


async def reply_to(call: ResponsesCall, actor: Actor, stored: dict[str, list[Json]]) -> Json:
    """Answer a call. `stored` has the items up to the end of each of the play's earlier responses, by its id."""
    if call.previous_response_id is not None and call.previous_response_id not in stored:
        raise BadCall(f"The previous response {brief(call.previous_response_id)} is not of this play.")
    items = [{"role": "user", "content": call.input}] if isinstance(call.input, str) else call.input
    items = stored.get(call.previous_response_id or "", []) + items
    system = [{"role": "system", "content": call.instructions}] if call.instructions else []
    as_chat = msgspec.structs.replace(call, tools=[_as_chat_tool(tool) for tool in call.tools or ()])
    messages = system + _as_messages(items)
    completion = await complete(actor, as_chat, messages, call.max_output_tokens, [], (call.text or {}).get("format"))
    name = uuid.uuid4().hex
    output = _output_items(completion.answer, name)
    stored[f"resp_{name}"] = items + output
    return {
        "id": f"resp_{name}",
        "object": "response",
        "created_at": int(time.time()),
        "model": call.model,
        "status": "incomplete" if completion.is_cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if completion.is_cut else None,
        "output": output,
        "tools": call.tools or [],
        "tool_choice": call.tool_choice or "auto",
        "parallel_tool_calls": call.parallel_tool_calls is not False,
        "usage": {
            "input_tokens": completion.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": completion.answer_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": completion.prompt_tokens + completion.answer_tokens,
        },
    }


def stream_of(reply: Json) -> Iterator[bytes]:
    """Yield the reply as server-sent events."""
    begun: Json = reply | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    events: list[tuple[str, Json]] = [("created", {"response": begun}), ("in_progress", {"response": begun})]
    for index, item in enumerate(reply["output"]):
        events += [(kind, event | {"output_index": index}) for kind, event in _item_events(item)]
    events.append((reply["status"], {"response": reply}))
    for number, (kind, event) in enumerate(events):
        data = msgspec.json.encode({"type": f"response.{kind}", "sequence_number": number, **event})
        yield f"event: response.{kind}\ndata: ".encode() + data + b"\n\n"


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    place: Json = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"arguments": "", "status": "in_progress"}}
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"name": item["name"], "arguments": item["arguments"]}
    else:
        [part] = item["content"]
        place |= {"content_index": 0}
        logprobs: Json = {"logprobs": []} if item["type"] == "message" else {}
        yield "output_item.added", {"item": item | {"content": [], "status": "in_progress"}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | logprobs | {"delta": part["text"]}
        yield f"{part['type']}.done", place | logprobs | {"text": part["text"]}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}


def _output_items(answer: Answer, name: str) -> list[Json]:
    items: list[Json] = []
    if answer.reasoning:
        thought = {"type": "reasoning_text", "text": answer.reasoning}
        items.append({"type": "reasoning", "id": f"rs_{name}", "summary": [], "content": [thought]})
    if answer.content or not answer.calls:
        text = {"type": "output_text", "text": answer.content, "annotations": []}
        items.append({"type": "message", "id": f"msg_{name}", "role": "assistant", "content": [text]})
    for number, call in enumerate(spelled_calls(answer)):
        items.append({"type": "function_call", "id": f"fc_{name}{number}", "call_id": call["id"], **call["function"]})
    return [item | {"status": "completed"} for item in items]


def _as_chat_tool(tool: Json) -> Json:
    function = {key: value for key, value in tool.items() if key != "type" and value is not None}
    return {"type": tool.get("type"), "function": function}


def _as_messages(items: list[Json]) -> list[Json]:
    """Return input items as chat messages. An answer's reasoning, text and calls are separate items."""
    messages: list[Json] = []

    def open_answer(*absent: str) -> Json:
        """Return the answer that is being put together, or begin another if it has one of these keys."""
        if not messages or messages[-1].get("role") != "assistant" or messages[-1].keys() & absent:
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        kind = item.get("type") or "message"
        if kind == "message" and item.get("role") == "assistant":
            open_answer("content", "tool_calls")["content"] = _as_content(item.get("content"))
        elif kind == "message":
            messages.append({"role": item.get("role"), "content": _as_content(item.get("content"))})
        elif kind == "reasoning":
            if thought := _as_content(item.get("content") or item.get("summary")):
                open_answer("reasoning_content", "content", "tool_calls")["reasoning_content"] = thought
        elif kind == "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            open_answer().setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            result = _as_content(item.get("output"))
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": result})
        else:
            raise BadCall(f"An input item has the type {brief(kind)}. Use messages, reasoning and function calls.")
    return messages


def _as_content(given: Any) -> Any:
    """Return content as one text if it has only texts, and otherwise with its parts as chat messages have them."""
    if not isinstance(given, list) or not all(isinstance(part, dict) for part in given):
        return given
    if all(part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str) for part in given):
        return "".join(part["text"] for part in given)
    return [
        {"type": "image_url", "image_url": {"url": part.get("image_url")}}
        if part.get("type") == "input_image"
        else part
        for part in given
    ]
