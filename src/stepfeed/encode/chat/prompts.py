"""Encodes prompts for generation and the text between two generated answers, and reads those answers."""

import dataclasses
import functools
import importlib.util
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from stepfeed.encode.chat.answers import Answer, AnswerReader
from stepfeed.encode.chat.conversation import Conversation, Message, ToolCall
from stepfeed.encode.chat.dialect import Dialect
from stepfeed.encode.chat.encoder import ChatEncoder
from stepfeed.encode.chat.joints import Joints
from stepfeed.encode.chat.messages import holds_messages
from stepfeed.encode.chat.readers import read_conversation
from stepfeed.encode.chat.splitter import DroppedContentFinder, dropped_error
from stepfeed.encode.chat.stops import Stops
from stepfeed.encode.chat.template import Tools
from stepfeed.encode.chat.turns import AnswerFinder
from stepfeed.encode.images.finding import find_images
from stepfeed.encode.images.for_engines import EngineMedia
from stepfeed.encode.options import EncodingOptions
from stepfeed.encode.recogniser import ShapeRecogniser
from stepfeed.encode.rendered import RenderedText, TokenArrays
from stepfeed.encode.shapes import SHAPES, Shape
from stepfeed.encode.token_ids import read_token_arrays
from stepfeed.encode.tokenizer.base import Tokenizer
from stepfeed.encode.unread import DOUBT, count_suspects
from stepfeed.errors import BadRecord
from stepfeed.media.access import Picture, inline_bytes
from stepfeed.sources.files import File

_NO_EOS = "\0"  # an episode needs no EOS, since stop strings or a limit may end its answers
_SPECIAL_TEXT = (
    f"{DOUBT}Some prompts spell out a special token, and the model will see the real token. If it is only quoted "
    "there, set escape_special_tokens."
)


class EncodedPrompt(NamedTuple):
    """A prompt's token ids, with what an episode needs in order to continue it."""

    ids: list[int]
    messages: list[dict[str, Any]]
    conversation: Conversation | None  # None unless the prompt went through the chat template
    media: EngineMedia | None = None  # the prompt's images
    unexpanded_ids: list[int] | None = None  # the ids with one marker for each image, which a server expands itself
    tools: Tools = None  # also if the system prompt lists them, or they come from `template_args`


class Chat(NamedTuple):
    """A prompt's messages as they were given, by which a later prompt can be found to continue it."""

    conversation: Conversation
    images: Sequence[Any]

    @property
    def setting(self) -> tuple[object, ...]:
        """All that the prompt's tokens depend on, besides its messages."""
        return self.conversation.tools, self.conversation.template_arguments, list(self.images)

    def followed_by(self, messages: Sequence[Message]) -> "Chat":
        longer = self.conversation._replace(messages=[*self.conversation.messages, *messages])
        return self._replace(conversation=longer)


class PromptEncoder:
    """An encoder of the parts of an episode that the policy does not generate.

    `response_template` gives the tokenizer's own description of its answers, if it has one.
    """

    def __init__(self, options: EncodingOptions, tokenizer: Tokenizer, response_template: Callable[[], Any]) -> None:
        self._chats = ChatEncoder(options, tokenizer)
        self._recogniser = ShapeRecogniser(options, of_prompts=True)
        self._tokenizer = tokenizer
        self._specials = self._chats.specials
        self._escapes = options.escape_special_tokens
        self._backend = tokenizer.backend([], "prompts")
        self.vision = options.image_encoder(tokenizer)
        self.templates = self._chats.templates
        self.identity = self._chats.identity | (self.vision.identity if self.vision else {})
        learn = functools.partial(_Spelling, self._chats, tokenizer, response_template)
        self._spellings = functools.lru_cache(maxsize=64)(learn)
        for name in self.templates:  # an invalid template fails here
            self._spellings(name, "")

    def encode_prompt(
        self, record: Mapping[str, Any], data: File | None, counts: Counter[str] | None = None, escapes: bool = False
    ) -> EncodedPrompt:
        """Encode a record's prompt, and read its images, whose paths are relative to the `data` file.

        With `escapes`, special tokens in a chat stay text whatever the options say.
        """
        escapes = escapes or self._escapes
        counts = Counter() if counts is None else counts
        match, fields = self._recogniser.recognise(dict(record))
        vision = self.vision
        pictures = None
        if vision is not None:
            fields, images = find_images(fields, counts)
            pictures = vision.measure(images, data)
        prompt = self._encode_fields(match.shape, fields, counts, pictures, escapes)
        count_suspects(match.suspects, record, self._tokenizer.decode(prompt.ids) if match.suspects else "", counts)
        if vision is None or pictures is None:
            return prompt
        if match.shape.holds_ids:
            vision.attach_to_tokens(TokenArrays({"input_ids": np.array(prompt.ids)}), pictures)  # only as a check
        if not pictures:
            return prompt
        pairs = zip(images, pictures, strict=True)
        contents = [inline_bytes(image) or vision.read(picture, data) for image, picture in pairs]
        unexpanded = None
        if not match.shape.holds_ids:
            unexpanded = self._encode_fields(match.shape, fields, Counter(), None, escapes).ids
        return prompt._replace(media=EngineMedia(vision, pictures, contents), unexpanded_ids=unexpanded)

    def _encode_fields(
        self,
        shape: Shape,
        fields: Mapping[str, Any],
        counts: Counter[str],
        pictures: Sequence[Picture] | None,
        escapes: bool,
    ) -> EncodedPrompt:
        """As in a feed, a plain `prompt` skips the chat template, and a `question` uses it."""
        if shape.holds_ids:
            given = {name: fields[name] for name in ("input_ids", "attention_mask") if name in fields}
            ids = read_token_arrays(given, False, counts)[0].arrays["input_ids"].tolist()
            return EncodedPrompt(ids, [{"role": "user", "content": self._tokenizer.decode(ids)}], None)
        value = fields[shape.required[0]]
        if shape.read_turns is None and (isinstance(value, list) or holds_messages(str(value))):
            return self._encode_fields(SHAPES["messages"], {"messages": value}, counts, pictures, escapes)
        if shape.read_text and (plain := shape.read_text(fields)):
            return self._encode_plain(plain.text, pictures)
        assert shape.read_turns is not None
        original = read_conversation(fields, shape.read_turns)
        if not self.templates and isinstance(value, str) and len(original.messages) == 1:
            return self._encode_plain("".join(original.messages[0].texts), pictures)
        conversation = self._chats.read(shape.read_turns, self._specials.hide(fields) if escapes else fields, counts)
        begun = ""
        while len(conversation.messages) > 1 and conversation.messages[-1].role == "assistant":
            # As in TRL, the policy continues an answer that ends a `prompt`. Any other is the reference answer.
            last = conversation.messages.pop()
            original.messages.pop()
            begun = "".join(last.texts) if "prompt" in fields else ""
        given_texts = [message.texts for message in conversation.messages if message.role != "assistant"]
        if self._tokenizer.reads_special_tokens and self._specials.find(given_texts):
            counts[_SPECIAL_TEXT] += 1
        spelling = self._spelling(conversation)
        text = spelling.render(conversation.messages, conversation.tools, prompt=True)
        for number, what in spelling.dropped.find_essential(conversation.messages, len(conversation.tools or ())):
            raise dropped_error(number, what)
        ids = self._tokenize(text + begun, pictures)
        tools = original.tools or spelling.dialect.template.tools
        return EncodedPrompt(ids, spelling.dialect.spell(original.messages), conversation, tools=tools)

    def _encode_plain(self, text: str, pictures: Sequence[Picture] | None) -> EncodedPrompt:
        ids = self._tokenize(self._escape(text), pictures, plain=True)
        if not ids:
            raise BadRecord("the prompt is empty. Remove the record.")
        prefix = self._tokenizer.prefix
        return EncodedPrompt(ids if ids[:1] == prefix[-1:] else prefix + ids, [{"role": "user", "content": text}], None)

    def read_chat(self, record: Mapping[str, Any]) -> Chat | None:
        """Return the messages of a prompt that is a chat, or else None. Only `encode_prompt` says what is wrong."""
        with suppress(BadRecord):
            match, fields = self._recogniser.recognise(dict(record))
            images: Sequence[Any] = []
            if self.vision is not None:
                fields, images = find_images(fields, Counter())
            if match.shape.read_turns and not (match.shape.read_text and match.shape.read_text(fields)):
                return Chat(read_conversation(fields, match.shape.read_turns), images)
        return None

    def encode_between_answers(
        self,
        opening: EncodedPrompt,
        calls: Sequence[ToolCall],
        new: Sequence[Message],
        last_ids: Sequence[int],
        counts: Counter[str],
    ) -> list[int]:
        """Return the ids from the end of an answer to the start of the next, which hold the `new` messages.

        The answer has these `calls`, and ends in `last_ids`. Special tokens in the messages stay text, since they come
        from tools.
        """
        hide = self._specials.hide
        new = [
            dataclasses.replace(
                one, content=hide(one.content), result_object=hide(one.result_object), extra=hide(one.extra)
            )
            for one in new
        ]
        conversation = opening.conversation
        if conversation is None:
            return self._tokenize("".join(text for message in new for text in message.texts), plain=True)
        spelling = self._spelling(conversation)
        new = self._chats.fit(Conversation(new, None), spelling.name, counts).messages
        calls = [call._replace(name=hide(call.name)) for call in calls]

        def render(messages: Sequence[Message], prompt: bool) -> str:
            return spelling.render([*conversation.messages, *messages], conversation.tools, prompt)

        return self._tokenize(spelling.joints.text(render, calls, new, self._tokenizer.decode(last_ids)))

    def spell(self, opening: EncodedPrompt, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """Return messages as the prompt's template gets them."""
        assert opening.conversation is not None
        return self._spelling(opening.conversation).dialect.spell(messages)

    def can_call_tools(self, opening: EncodedPrompt) -> bool:
        """Return whether the prompt has tools, and calls of them can be read."""
        return bool(opening.tools) and _can_read_answers()

    def read_answer(self, opening: EncodedPrompt, text: str, with_calls: bool) -> Answer:
        if opening.conversation is None:
            return Answer(text)
        return self._spelling(opening.conversation).reader.read(text, opening.tools if with_calls else None)

    def _spelling(self, conversation: Conversation) -> "_Spelling":
        return self._spellings(self._chats.template_name(conversation), conversation.template_arguments)

    def _escape(self, value: Any) -> Any:
        return self._specials.hide(value) if self._escapes else value

    def _tokenize(self, text: str, pictures: Sequence[Picture] | None = None, plain: bool = False) -> list[int]:
        """Tokenize a rendering, or a `plain` text. Without `pictures`, each image becomes a single marker."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRecord("the text holds half of a surrogate pair. Remove that character.") from None
        rendered = RenderedText(text)
        if self._specials.are_hidden_in(text) or not (plain or self._tokenizer.reads_special_tokens):
            rendered = self._specials.mark(rendered)
        if self.vision and pictures is not None:
            rendered = self.vision.expand_markers(rendered, pictures, needs_all=True)
        elif self.vision:
            rendered = self.vision.write_markers(rendered)
        texts = [rendered.text]
        ids = self._tokenizer.locate_marked(texts).ids if rendered.marked else self._backend.encode(texts)
        return list(ids.values.tolist())


class _Spelling:
    """What is learned about one template with one record's arguments. Most of it is learned when it is first needed."""

    def __init__(
        self, chats: ChatEncoder, tokenizer: Tokenizer, response_template: Callable[[], Any], name: str, arguments: str
    ) -> None:
        self.name = name
        self.dialect = Dialect(chats.make_template(name, arguments))
        self.dropped = DroppedContentFinder(self.dialect.template, self.dialect)
        self._specials = chats.specials
        self._tokenizer = tokenizer
        self._response_template = response_template

    def render(self, messages: Sequence[Message], tools: Tools, prompt: bool) -> str:
        template = self.dialect.template
        return template.render(self.dialect.spell(messages), tools or template.tools, prompt)

    @functools.cached_property
    def joints(self) -> Joints:
        answers, stops = self._endings
        return Joints(answers.frame, stops, self._specials)

    @functools.cached_property
    def reader(self) -> AnswerReader:
        return AnswerReader(self.dialect, *self._endings, self._response_template())

    @functools.cached_property
    def _endings(self) -> tuple[AnswerFinder, Stops]:
        eos = self._tokenizer.named_tokens.get("eos_token", "")
        answers = AnswerFinder(self.dialect.template, self.dialect, eos)
        return answers, Stops(answers, self.dialect, eos or _NO_EOS, self._tokenizer.special_tokens)


@functools.cache
def _can_read_answers() -> bool:
    """Return whether transformers' parser is installed. Rollouts on servers need no transformers otherwise."""
    with suppress(ImportError):
        return importlib.util.find_spec("transformers.utils.chat_parsing.response_templates") is not None
    return False


def read_reply(given: object) -> list[Message]:
    """Read a user's text, a single message, or a list of messages."""
    if isinstance(given, str):
        given = {"role": "user", "content": given}
    return read_conversation({"messages": [given] if isinstance(given, dict) else given}).messages
