"""The choice of a source's chat template, and the rendering of its chat records."""

import functools
import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from stepfeed.checks import check_choice
from stepfeed.corrections import counted_as
from stepfeed.encode.chat.conversation import Conversation, ReadTurns
from stepfeed.encode.chat.fitting import fit_to_template, without_untrained
from stepfeed.encode.chat.readers import read_conversation
from stepfeed.encode.chat.specials import SpecialTokens
from stepfeed.encode.options import EncodingOptions
from stepfeed.encode.rendered import RenderedText
from stepfeed.encode.tokenizer.base import Tokenizer
from stepfeed.encode.tokenizer.pretrained import Pretrained, is_hub_name, templates_by_name
from stepfeed.errors import BadRecord, ConfigError, brief, printable
from stepfeed.once import Once

if TYPE_CHECKING:
    from stepfeed.encode.chat.splitter import TurnSplitter
    from stepfeed.encode.chat.template import Template

_MOST_SPLITTERS = 64
_MARKERS = {role: f"<{role}>" for role in ("system", "user", "assistant", "tool")}
_MARKER_TEMPLATE = (
    "{% for message in messages %}"
    "{{ markers[message['role']] + '\\n' + message['content'] }}"
    "{{ (eos_token if message['role'] == 'assistant' else '') + '\\n' }}"
    "{% endfor %}{{ markers['assistant'] + '\\n' if add_generation_prompt }}"
)


class ChatEncoder:
    """A renderer of chat records, with the templates that the options, the processor or the tokenizer provide."""

    def __init__(self, options: EncodingOptions, tokenizer: Tokenizer) -> None:
        self._escapes = options.escape_special_tokens
        self._always_marks = not tokenizer.reads_special_tokens
        self.specials = SpecialTokens(tokenizer.special_tokens)
        markers = None
        if options.chat_template is not None:
            templates = _load_templates(options.chat_template)
        elif options.role_markers is not False:
            markers = _read_markers(options.role_markers)
            header = "{% set markers = " + json.dumps(markers, ensure_ascii=False) + " %}"
            templates = {"default": header + ("{{ bos_token }}" if tokenizer.prefix else "") + _MARKER_TEMPLATE}
        else:
            processor_template = getattr(getattr(options.processor, "loaded", None), "chat_template", None)
            templates = templates_by_name(processor_template) or dict(tokenizer.chat_templates)
        self.templates = templates
        arguments = _read_arguments(options.template_args)
        self.identity: dict[str, Any] = {
            "chat_template": templates,
            "template_args": arguments,
            "role_markers": markers,
            "keep_turns_together": not options.split_turns,
            "named_tokens": templates and dict(tokenizer.named_tokens),
        }
        self._variables = tokenizer.named_tokens | arguments
        self._eos = tokenizer.named_tokens.get("eos_token", "")
        self._special_tokens = tokenizer.special_tokens
        self._options = options
        self._has_tools = bool(arguments.get("tools"))
        self._words = {name: frozenset(re.findall(r"\w+", source)) for name, source in templates.items()}
        self._splitters: dict[tuple[str, str], Once[TurnSplitter]] = {}  # by template, and the record's arguments

    def stop_markers(self) -> list[tuple[str, ...]]:
        """Return the markers that end a turn, for each template that has rendered a conversation."""
        return [splitter.get().stops.markers for splitter in self._splitters.values() if splitter.is_computed]

    def render(self, read_turns: ReadTurns, fields: Mapping[str, Any], counts: Counter[str]) -> list[RenderedText]:
        conversation = self.read(read_turns, self.specials.hide(fields) if self._escapes else fields, counts)
        key = self.template_name(conversation), conversation.template_arguments
        splitter = self._splitters.get(key)
        if splitter is None:
            if len(self._splitters) >= _MOST_SPLITTERS:
                self._splitters = {}
            splitter = self._splitters.setdefault(key, Once(functools.partial(self._make_splitter, *key)))
        documents = splitter.get().render(conversation, counts)
        has_untrained = False
        for message in conversation.messages:
            has_untrained = has_untrained or bool(message.untrained)
            if message.result_object is not None and splitter.get().dialect.passes_object(message):
                counts[counted_as("object_results")] += 1
        if has_untrained and self._options.train_on != "all":
            if self._escapes and any(self.specials.are_hidden_in(document.text) for document in documents):
                raise BadRecord("an answer is trained only in part, and has an escaped special token. Remove that.")
            documents = without_untrained(documents, conversation)
        return [
            self.specials.mark(rendered)
            if self._always_marks or (self._escapes and self.specials.are_hidden_in(rendered.text))
            else rendered
            for rendered in documents
        ]

    def read(self, read_turns: ReadTurns, fields: Mapping[str, Any], counts: Counter[str]) -> Conversation:
        """Return a record's conversation, fitted to the template that will render it."""
        conversation = read_conversation(fields, read_turns)
        return self.fit(conversation, self.template_name(conversation), counts)

    def fit(self, conversation: Conversation, template_name: str, counts: Counter[str]) -> Conversation:
        return fit_to_template(conversation, self.templates[template_name], self._words[template_name], counts)

    def template_name(self, conversation: Conversation) -> str:
        name = "tool_use" if (conversation.tools or self._has_tools) and "tool_use" in self.templates else "default"
        if name not in self.templates:
            raise ConfigError(
                "The records are conversations, and the tokenizer has no chat template. Use an instruct model's "
                "tokenizer, set chat_template, or turn role_markers on for plain <user> and <assistant> markers."
            )
        return name

    def make_template(self, name: str, arguments: str) -> "Template":
        """Compile a template with a record's own arguments, which are JSON and override `template_args`."""
        from stepfeed.encode.chat.template import Template  # a feed of plain text should not wait for Jinja

        return Template(self.templates[name], self._variables | json.loads(arguments or "{}"))

    def _make_splitter(self, name: str, arguments: str) -> "TurnSplitter":
        from stepfeed.encode.chat.splitter import TurnSplitter

        template = self.make_template(name, arguments)
        return TurnSplitter(template, self._eos, self._options, self._special_tokens)


def _load_templates(given: object) -> dict[str, str]:
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return {"default": given}
    if not isinstance(given, str | os.PathLike):
        raise ConfigError(f"chat_template must be Jinja text or a file's path, not {brief(given)}.")
    try:
        path = Path(__file__).with_name("chatml.jinja") if given == "chatml" else Path(given).expanduser()
        may_be_model = isinstance(given, str) and given.count("/") == 1 and is_hub_name(given)
        on_hub = may_be_model and not path.suffix.startswith(".j") and not path.exists()  # .j as in .jinja or .j2
        if on_hub or path.is_dir():
            model = Pretrained.on_hub(str(given)) if on_hub else Pretrained.in_folder(path)
            if templates := model.chat_templates():
                return templates
            raise ConfigError(f"The model {printable(str(given))} has no chat template. Name an instruct model.")
        text = path.read_text("utf-8-sig")
        return templates_by_name(msgspec.json.decode(text)["chat_template"] if path.suffix == ".json" else text)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(
            f"chat_template {printable(str(given))} is neither Jinja text nor a file that holds a template "
            f"({type(error).__name__}). Give a path, a model's Hub name or folder, or chatml."
        ) from error


def _read_markers(given: object) -> dict[str, str]:
    if given is True:
        return _MARKERS
    if not isinstance(given, Mapping) or not all(isinstance(marker, str) and marker for marker in given.values()):
        raise ConfigError(f'role_markers must be True, or like {{"user": "Question:"}}, not {brief(given)}.')
    return _MARKERS | {check_choice("A key of role_markers", role, _MARKERS): text for role, text in given.items()}


def _read_arguments(given: object) -> dict[str, Any]:
    """Return `template_args` as JSON values, since they enter the cache key and the state."""
    try:
        arguments = msgspec.json.decode(msgspec.json.encode(given or {}), type=dict[str, Any])
    except (TypeError, msgspec.ValidationError):
        raise ConfigError(f"template_args must map names to JSON values, not {brief(given)}.") from None
    for name in ("messages", "add_generation_prompt"):
        if name in arguments:
            raise ConfigError(f"template_args cannot set {name}, which stepfeed sets itself. Remove it.")
    return arguments
