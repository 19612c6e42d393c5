"""Has the teacher answer one chat anew, turn by turn."""

import dataclasses
import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from stepfeed.encode.chat.answers import Answer
from stepfeed.encode.chat.conversation import Conversation, Message
from stepfeed.errors import BadRecord
from stepfeed.rollouts.episode import NOT_GENERATED, Episode, Rejected
from stepfeed.rollouts.generating import EpisodeWriter, GenerationSettings
from stepfeed.sources.records import Record


class ChatRewriter:
    """The new messages of one record. Each answer follows the teacher's own earlier answers, as when it is served."""

    def __init__(self, settings: GenerationSettings, writer: EpisodeWriter) -> None:
        self.counts = Counter[str]()  # answers and tokens, and whether the chat was `cut` or has `diverged`
        self._settings = settings
        self._writer = writer
        self._messages: list[Message] = []

    async def rewrite(self, fields: Record) -> dict[str, Any]:
        """Return the new record, or raise `BadRecord` or `Rejected`."""
        conversation = self._read(fields)
        rest = list(conversation.messages[conversation.prompt_size :])
        self._messages = list(conversation.messages[: conversation.prompt_size])
        if not rest or rest[-1].role != "assistant":
            rest.append(Message("assistant", ""))
        while rest:
            message = rest.pop(0)
            if message.role != "assistant" or not message.weight:
                self._messages.append(message)
                continue
            while rest and rest[0].role == "assistant" and rest[0].weight:  # one answer, in several messages
                message = dataclasses.replace(message, calls=(*message.calls, *rest.pop(0).calls))
            if not await self._answer(conversation, message, rest):
                break
        if not self.counts["answers"]:
            raise BadRecord("all its answers are marked as context")
        while self._messages[-1].role != "assistant":
            self._messages.pop()
        return _record(conversation, self._messages)

    def _read(self, fields: Record) -> Conversation:
        """Return the record's chat. The answers within a `prompt` are examples, and stay."""
        encoder = self._settings.prompt_encoder
        if isinstance(fields.get("prompt"), str) and not encoder.read_chat(fields):
            fields = fields | {"prompt": [{"role": "user", "content": fields["prompt"]}]}
        chat = encoder.read_chat(fields)
        if chat is None:
            encoder.encode_prompt(fields, None)  # raises if the record is malformed
            raise BadRecord("it is a text or token ids, and has no question to answer")
        conversation = chat.conversation
        if "prompt" in fields and not fields.keys() & {"messages", "conversations"}:
            return conversation._replace(prompt_size=len(conversation.messages))
        return conversation

    async def _answer(self, conversation: Conversation, original: Message, rest: list[Message]) -> bool:
        """Append the teacher's answer in place of the `original`. Return whether the `rest` can follow it."""
        settings = self._settings
        if not self._messages:
            raise BadRecord("it begins with an answer")
        if self._messages[-1].role == "assistant":
            raise BadRecord("an answer goes on from one that is only context")
        encoded = settings.prompt_encoder.encode_prompt(_record(conversation, self._messages), None)
        size = len(encoded.ids)
        if size >= settings.seq_len:
            if not self.counts["answers"]:
                raise Rejected("too_long", f"the prompt has {size} tokens, and seq_len is {settings.seq_len}")
            self.counts["cut"] = 1
            return False
        episode = Episode(list(encoded.ids), [0.0] * size, [NOT_GENERATED] * size, [], encoded)
        await self._writer.append_answer(episode, settings.max_new_tokens, ())
        answer = settings.prompt_encoder.read_answer(encoded, episode.text, with_calls=True)
        if not (answer.content.strip() or answer.reasoning or answer.calls):
            raise BadRecord("the teacher's answer is empty")
        self.counts.update(answers=1, tokens=len(episode.tokens))
        calls_are_equal = _calls_in(answer) == _calls_in(original)
        calls = original.calls if calls_are_equal else answer.calls  # the results refer to the original's ids
        self._messages.append(Message("assistant", answer.content, answer.reasoning, calls))
        if episode.stop_reason == "length":
            self.counts["cut"] = 1
            return False
        if not calls_are_equal and rest:
            self.counts["diverged"] = 1
            while rest and rest[0].role != "user":  # the results of the original's calls, and what it made of them
                rest.pop(0)
            return not answer.calls  # nobody can answer the teacher's own calls
        return True


def _calls_in(answer: Answer | Message) -> list[tuple[str, dict[str, Any]]]:
    return [(call.name, call.arguments) for call in answer.calls]


def _record(conversation: Conversation, messages: Sequence[Message]) -> dict[str, Any]:
    record: dict[str, Any] = {"messages": list(map(_spelled, messages))}
    if conversation.tools:
        record["tools"] = conversation.tools
    if conversation.template_arguments:
        record["chat_template_kwargs"] = json.loads(conversation.template_arguments)
    return record


def _spelled(message: Message) -> dict[str, Any]:
    """Return the message in OpenAI's form."""
    content = "".join(message.texts) if message.result_object is None else message.result_object
    spelled = {"role": message.role, "content": content, **message.extra}
    if message.reasoning:
        spelled["reasoning_content"] = message.reasoning
    if message.calls:
        spelled["tool_calls"] = [
            {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            | ({"id": call.id} if call.id else {})
            for call in message.calls
        ]
    if message.role == "assistant" and not message.weight:
        spelled["weight"] = 0
    return spelled
