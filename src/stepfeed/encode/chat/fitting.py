"""Fits a conversation to a template, and counts what of it the template cannot read."""

import json
import re
from collections import Counter
from collections.abc import Collection

from stepfeed.corrections import counted_as
from stepfeed.encode.chat.conversation import Conversation, Message
from stepfeed.encode.rendered import RenderedText, TargetRanges
from stepfeed.encode.unread import DOUBT, keys_for
from stepfeed.errors import BadRecord

_LINK_KEYS = ("tool_call_id", "name")  # which tie a result to its call
_MESSAGE_SUSPICIONS = frozenset({"mask", "image", "answer"})
_TAGGED_RESULT = re.compile(r"\s*<tool_response>\s*(.*?)\s*</tool_response>\s*", re.DOTALL)
_EMPTY_QUESTION = (
    "Some records have an empty question, so their answers are trained as replies to nothing. Check which field holds "
    "the question."
)


def fit_to_template(
    conversation: Conversation, source: str, words: Collection[str], counts: Counter[str]
) -> Conversation:
    """Return the conversation without what the template, whose `source` has these `words`, would render twice."""
    has_results = False
    for message in conversation.messages:
        if message.notes:
            counts.update(message.notes)
        if message.extra:
            _count_unread_keys(message, words, counts)
        if message.role == "user":
            if not message.content or not "".join(message.texts).strip():
                counts[DOUBT + _EMPTY_QUESTION] += 1
        elif message.role == "tool":
            has_results = True
    if has_results and "<tool_response>" in source:
        conversation = _without_result_tags(conversation, counts)
    if conversation.tools and _system_lists_tools(conversation):
        counts[counted_as("rendered_tools")] += 1
        conversation = conversation._replace(tools=None)
    if conversation.template_arguments:
        used = {name: value for name, value in json.loads(conversation.template_arguments).items() if name in words}
        conversation = conversation._replace(template_arguments=json.dumps(used) if used else "")
        if used:
            counts[counted_as("template_arguments")] += 1
    return conversation


def without_untrained(documents: list[RenderedText], conversation: Conversation) -> list[RenderedText]:
    """Return the documents with each answer's `untrained` characters cut out of its target."""
    answers = conversation.messages[conversation.prompt_size :]
    answers = [message for message in answers if message.role == "assistant" and message.weight]
    result = []
    for document in reversed(documents):  # from the end, since train_on="last" leaves the first answers out
        targets: TargetRanges = []
        for start, stop in reversed(document.targets or ()):
            answer = answers.pop() if answers else Message("assistant", None)
            edges = [start, *_untrained_edges(answer, document.text, start, stop), stop]
            targets[:0] = [(low, high) for low, high in zip(edges[::2], edges[1::2], strict=True) if low < high]
        result.append(document._replace(targets=targets))
    return result[::-1]


def _untrained_edges(answer: Message, rendered: str, start: int, stop: int) -> list[int]:
    """Return where the answer's untrained ranges start and stop within its target, which is `rendered[start:stop]`."""
    if not answer.untrained:
        return []
    text = "".join(answer.texts)
    offset = rendered.rfind(text.strip(), start, stop)
    if offset < 0:
        raise BadRecord(
            "an answer is trained only in part, and the chat template rewrites its text, so the parts cannot be found. "
            "Mark whole answers, or use another chat_template."
        )
    indent = len(text) - len(text.lstrip())
    return [offset + min(max(edge - indent, 0), len(text.strip())) for pair in answer.untrained for edge in pair]


def _count_unread_keys(message: Message, words: Collection[str], counts: Counter[str]) -> None:
    """Count a message's further keys that the template never names."""
    links = _LINK_KEYS if message.role == "tool" else ()
    unread = {key: value for key, value in message.extra.items() if key not in words and key not in links}
    if "function_calls" in unread and not (message.content or message.calls):
        raise BadRecord("the chat template silently drops a message's function_calls. Give them as tool_calls.")
    counts.update(keys_for("messages.", unread, _MESSAGE_SUSPICIONS))


def _without_result_tags(conversation: Conversation, counts: Counter[str]) -> Conversation:
    """Take results out of the tags that the template writes itself. A message may hold several."""
    messages = []
    prompt_size = conversation.prompt_size
    for number, message in enumerate(conversation.messages):
        text = message.content if message.role == "tool" and isinstance(message.content, str) else ""
        results = _TAGGED_RESULT.findall(text)
        if not results or _TAGGED_RESULT.sub("", text):
            messages.append(message)
            continue
        counts[counted_as("rendered_tools")] += 1
        messages += [Message("tool", result, extra=message.extra if len(results) == 1 else {}) for result in results]
        if number < conversation.prompt_size:
            prompt_size += len(results) - 1
    return conversation._replace(messages=messages, prompt_size=prompt_size)


def _system_lists_tools(conversation: Conversation) -> bool:
    """Return whether the system prompt has each tool's schema already, as in Hermes' and Glaive's data."""
    first = conversation.messages[0]
    text = "".join(first.texts) if first.role == "system" else ""
    functions = [tool.get("function") for tool in conversation.tools or ()]
    names = [re.escape(str(function.get("name"))) if isinstance(function, dict) else "(?!)" for function in functions]
    not_a_call = r"""(?!\s*,\s*["']arguments["'])"""  # an example of a call is no schema
    return all(re.search(rf"""["']name["']:\s*["']{name}["']{not_a_call}""", text) for name in names)
