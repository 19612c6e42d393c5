"""Finds a record's images, and leaves one character in its text where each belongs."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from stepfeed.encode.chat.conversation import IMAGE, is_listed, read_conversation
from stepfeed.errors import BadRecord, brief

MARKER = "<image>"
_PARTS = ("image", "image_url", "input_image")
# In the order in which a conversation has them.
_TEXTS = (
    *("system", "history", "messages", "conversations", "prompt", "instruction", "input", "question", "problem"),
    *("text", "completion", "output", "answer"),
)


def find_images(fields: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """The images are as the record gives them. Those of a list go to the markers, and to parts that bring none."""
    fields, listed = dict(fields), _listed(fields)
    if "input_ids" in fields and listed and not has_image_parts(fields.get("messages")):
        return fields | {"messages": None}, listed
    for attempt in range(2):
        found: list[Any] = []
        marked = {name: _marked(fields[name], found, bool(listed), name) for name in _TEXTS if name in fields}
        bare = found.count(None)
        if found and not bare and "images" not in fields:
            listed = []  # a column that its parts were made from
        if attempt or bare or "images" in fields or not listed:
            break
        fields = _led_by_marker(fields)  # a lone `image` needs none
    if bare != len(listed):
        raise BadRecord(
            f"the record has {len(listed)} image(s) and {bare} {MARKER} marker(s) for them. Make these equal."
        )
    waiting: Iterator[Any] = iter(listed)
    return fields | marked, [next(waiting) if image is None else image for image in found]


def for_server(shape: str, fields: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """What `find_images` left of a plain conversation, as OpenAI's messages with a bare part for each image."""
    if shape == "text" or (shape == "tokens" and not isinstance(fields.get("messages"), list)):
        return None
    return [
        {
            "role": message.role,
            "content": content if isinstance(content := message.content, str) else list(map(_part, message.texts)),
        }
        for message in read_conversation("messages" if shape == "tokens" else shape, fields).messages
    ]


def _part(text: str) -> dict[str, str]:
    return {"type": "image"} if text == IMAGE else {"type": "text", "text": text}


def has_image_parts(messages: object) -> bool:
    contents = (
        (message.get("content") for message in messages if isinstance(message, dict))
        if isinstance(messages, list)
        else ()
    )
    return any(_is_part(part) for content in contents if isinstance(content, list) for part in content)


def _listed(fields: Mapping[str, Any]) -> list[Any]:
    given = fields.get("images", fields.get("image"))
    if isinstance(given, str) and given.startswith("["):  # a table's cell
        with suppress(ValueError, RecursionError):
            given = json.loads(given)
    if given is None or (isinstance(given, str) and not given):
        return []
    return list(given) if isinstance(given, list | tuple) else [given]


def _is_part(value: object) -> bool:
    return isinstance(value, dict) and value.get("type") in _PARTS


def _marked(value: Any, found: list[Any], has_list: bool, name: str) -> Any:
    if isinstance(value, str):
        if name in ("messages", "conversations", "prompt") and (
            is_listed(value) or (name != "prompt" and value.startswith("["))
        ):
            try:
                return _marked(json.loads(value), found, has_list, "")
            except (ValueError, RecursionError):
                return value
        if IMAGE in value:
            raise BadRecord(f"the text holds U+FDD2, which stands for an image here, near {brief(value)}. Remove it.")
        found += [None] * (value.count(MARKER) if has_list else 0)
        return value.replace(MARKER, IMAGE) if has_list else value
    if _is_part(value):
        given = next((value[key] for key in ("image_url", "image", "url", "path", "base64") if value.get(key)), None)
        found.append(given.get("url", given) if isinstance(given, dict) else given)
        return {"type": "text", "text": IMAGE}
    if isinstance(value, dict):
        inner = ("content", "value", "text")
        return {key: _marked(item, found, has_list, "") if key in inner else item for key, item in value.items()}
    return [_marked(item, found, has_list, "") for item in value] if isinstance(value, list) else value


def _led_by_marker(fields: dict[str, Any]) -> dict[str, Any]:
    for name in ("messages", "conversations", "prompt", "instruction", "question", "problem", "text"):
        value = json.loads(value) if isinstance(value := fields.get(name), str) and is_listed(value) else value
        if isinstance(value, str):
            return fields | {name: MARKER + value}
        messages = value if isinstance(value, list) else []
        for at, message in enumerate(messages):
            if isinstance(message, dict) and message.get("role", message.get("from")) in ("user", "human"):
                key = "content" if "content" in message else "value"
                content = message.get(key) or ""
                led = [{"type": "image"}, *content] if isinstance(content, list) else f"{MARKER}{content}"
                return fields | {name: [*messages[:at], message | {key: led}, *messages[at + 1 :]]}
    return fields
