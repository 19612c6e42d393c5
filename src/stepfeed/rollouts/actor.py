"""The policy's side of one play: it answers prompts and replies, whether they come from `play` or from an agent."""

import asyncio
import dataclasses
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stepfeed.documents import digest
from stepfeed.encode.chat.answers import Answer
from stepfeed.encode.chat.conversation import Message
from stepfeed.encode.chat.prompts import Chat, EncodedPrompt, read_reply
from stepfeed.encode.unread import warnings_for
from stepfeed.errors import BadRecord
from stepfeed.rollouts.episode import NOT_GENERATED, AnswerPlace, Episode, Rejected, end_turn, prompt_of
from stepfeed.rollouts.fleet import Fleet
from stepfeed.rollouts.generating import EpisodeWriter, GenerationSettings
from stepfeed.rollouts.prompts import Prompt
from stepfeed.rollouts.transcript import Transcript, Turn
from stepfeed.workers.threads import in_thread

_CLOSING_TOKENS = 64  # enough to hold the markers that end an answer, even if they are spelled in bytes


class Asking(NamedTuple):
    """What one call asks of its answer."""

    max_new_tokens: int | None = None
    stop: Sequence[str] = ()
    is_agents: bool = False  # whether the call came through the endpoint
    most_calls: int | None = None  # of tools


class Actor:
    """The answers of one play, with all that they share."""

    def __init__(self, settings: GenerationSettings, fleet: Fleet, prompt: Prompt, key: tuple[int, int, int]) -> None:
        self.settings = settings
        self.notices = fleet.notices
        self.transcript = Transcript()
        self.has_agent = False  # whether a call came through the endpoint
        self.failure: Exception | None = None  # of such a call; the agent may have caught what it was told
        self.refusal: Rejected | None = None  # the last such call that was the agent's own fault
        self._encoder = settings.prompt_encoder
        self._writer = EpisodeWriter(settings, fleet, key)
        self._prompt = prompt
        self._key = key
        self._turn_numbers = itertools.count()
        self._full_episodes: set[Episode] = set()

    async def answer(self, fields: Mapping[str, Any] | None, asking: Asking) -> Turn:
        """Answer a prompt, by default the record's. A chat that extends an earlier answer continues its tokens."""
        self.transcript.note_call()
        fields = self._prompt.fields if fields is None else fields
        chat = self._encoder.read_chat(fields)
        earlier = self.transcript.find_start(chat) if chat else None
        if chat and earlier:
            new = chat.conversation.messages[len(earlier.history) + 1 :]
            try:
                longer = self._with_reply(earlier.episode, earlier.answer, new)
            except BadRecord as bad:
                raise Rejected("bad_record", bad.reason) from None
            if longer is not None:  # otherwise it may still fit as the template renders it, without old reasoning
                earlier.is_continued = True
                longer.messages = earlier.episode.messages + self._encoder.spell(prompt_of(longer), new)
                return await self._append_answer(longer, chat, asking)
        return await self._append_answer(await self._begin(fields, asking.is_agents), chat, asking)

    async def reply(self, episode: Episode, given: Any, asking: Asking) -> Episode:
        if episode in self._full_episodes:
            raise Rejected("play", "play went on with an episode that fills seq_len. End it on the stop reason length")
        self.transcript.note_call()
        earlier = self.transcript.turn_of(episode)
        try:
            new = read_reply(given)
            longer = self._with_reply(episode, earlier.answer if earlier else Answer(episode.text), new)
        except BadRecord as bad:
            raise Rejected("play", f"play gave a reply that cannot be used: {bad.reason}") from None
        if longer is None:
            full = dataclasses.replace(episode, stop_reason="length")
            self._full_episodes.add(full)
            return full
        added = {"role": "user", "content": given} if isinstance(given, str) else given
        longer.messages = episode.messages + ([added] if isinstance(added, dict) else list(added))
        chat = None
        if earlier and earlier.asked:
            earlier.is_continued = True
            chat = earlier.asked.followed_by([Message("assistant", earlier.text), *new])
        return (await self._append_answer(longer, chat, asking)).episode

    async def _begin(self, fields: Mapping[str, Any], escapes: bool) -> Episode:
        """Return a new sequence that holds a prompt."""
        try:
            encoded = await self._encode_prompt(fields, escapes)
        except BadRecord as bad:
            raise Rejected("bad_record", bad.reason) from None
        size = len(encoded.ids)
        if size >= self.settings.seq_len:
            raise Rejected("too_long", f"the prompt has {size} tokens, and seq_len is {self.settings.seq_len}")
        self._check_ids(encoded.ids)
        return Episode(list(encoded.ids), [0.0] * size, [NOT_GENERATED] * size, list(encoded.messages), encoded)

    async def _encode_prompt(self, fields: Mapping[str, Any], escapes: bool) -> EncodedPrompt:
        """Encode a prompt. Images are decoded in a thread, and a record's own images only once for the whole group."""

        def encode() -> EncodedPrompt:
            counts = Counter[str]()
            encoded = self._encoder.encode_prompt(fields, self._prompt.data, counts, escapes)
            self._report(counts)
            if encoded.media is not None:
                encoded.media.check()  # otherwise the trainer would be the first to find a damaged image
            return encoded

        if self._encoder.vision is None:
            return encode()
        futures = self._prompt.opened if fields is self._prompt.fields else []
        if not futures:
            futures.append(in_thread(encode))
        return await asyncio.wrap_future(futures[0])

    def _with_reply(self, episode: Episode, answer: Answer, new: Sequence[Message]) -> Episode | None:
        """Return a copy of the episode that ends in the new messages, or None if they leave no room for an answer."""
        counts = Counter[str]()
        last_ids = episode.tokens[-_CLOSING_TOKENS:]
        ids = self._encoder.encode_between_answers(prompt_of(episode), answer.calls, new, last_ids, counts)
        self._report(counts)
        if len(episode.input_ids) + len(ids) >= self.settings.seq_len:
            return None
        self._check_ids(ids)
        return dataclasses.replace(
            episode,
            input_ids=episode.input_ids + ids,
            logprobs=episode.logprobs + [0.0] * len(ids),
            versions=episode.versions + [NOT_GENERATED] * len(ids),
            reward=None,  # it judged an earlier answer
        )

    async def _append_answer(self, episode: Episode, chat: Chat | None, asking: Asking) -> Turn:
        start = len(episode.input_ids)
        await self._writer.append_answer(episode, asking.max_new_tokens or self.settings.max_new_tokens, asking.stop)
        text = episode.text
        for stop in asking.stop:  # an agent expects its answer without the stop string
            text = text.partition(stop)[0]
        answer = self._read(episode, text, asking)
        end_turn(episode, AnswerPlace(next(self._turn_numbers), start, len(episode.input_ids)), answer.calls)
        turn = Turn(episode, episode.text, answer, chat)
        self.transcript.turns.append(turn)
        return turn

    def _read(self, episode: Episode, text: str, asking: Asking) -> Answer:
        """Return the parts of the last answer. The ids of its calls are the same in every run."""
        opening = prompt_of(episode)
        if not (asking.is_agents or self._encoder.can_call_tools(opening)):
            return Answer(text)
        answer = self._encoder.read_answer(opening, text, with_calls=asking.most_calls != 0)
        calls = answer.calls[: asking.most_calls]
        name = digest(self._key, episode.input_ids)[:20] if calls else ""
        return answer._replace(calls=tuple(call._replace(id=f"call_{name}_{n}") for n, call in enumerate(calls)))

    def _check_ids(self, ids: Sequence[int]) -> None:
        highest_id = max(ids, default=0)
        if highest_id >= self.settings.vocabulary:
            raise Rejected("bad_record", f"the prompt has the token id {highest_id}, which the model does not have")

    def _report(self, counts: Counter[str]) -> None:
        for text in warnings_for(counts, self._prompt.ignored_fields) if counts else ():
            self.notices.add(doubt(self._prompt.source, text), doubt(self._prompt.source, text))


def doubt(source: str, text: str) -> str:
    return f"In source {source!r}: {text}"
