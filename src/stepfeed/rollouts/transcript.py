"""All answers of one play. It finds the answer that a call continues, and the sequences that train each token once."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stepfeed.encode.chat.answers import Answer
from stepfeed.encode.chat.conversation import Message, ToolCall
from stepfeed.encode.chat.prompts import Chat
from stepfeed.rollouts.episode import NOT_GENERATED, Episode, turns_of


class _Gist(NamedTuple):
    """What must be equal in two copies of a message. Agents drop reasoning, renew ids, and trim answers."""

    role: str
    text: str
    calls: list[ToolCall]


def _gist(message: Message) -> _Gist:
    text = "".join(message.texts)
    calls = [call._replace(id=None) for call in message.calls]
    return _Gist(message.role, text.strip() if message.role == "assistant" else text, calls)


@dataclass(eq=False)
class Turn:
    """One answer, with the sequence that it ends."""

    episode: Episode
    text: str
    answer: Answer  # as the agent was told it
    asked: Chat | None  # what it answers; None if that was no chat
    is_continued: bool = False

    def __post_init__(self) -> None:
        self.history = [_gist(message) for message in self.asked.conversation.messages] if self.asked else []

    def is_start_of(self, chat: Chat, gists: Sequence[_Gist]) -> bool:
        """Return whether the chat is this turn's chat, then its answer, and then only messages of others."""
        size = len(self.history)
        if self.asked is None or len(gists) < size + 2 or gists[:size] != self.history:
            return False
        as_written = _Gist("assistant", self.text.strip(), [])
        as_told = _gist(Message("assistant", self.answer.content, calls=self.answer.calls))
        reasoning = chat.conversation.messages[size].reasoning.strip()
        return (
            gists[size] in (as_written, as_told)
            and reasoning in ("", self.answer.reasoning)
            and all(gist.role != "assistant" for gist in gists[size + 1 :])
            and chat.setting == self.asked.setting
        )


class Transcript:
    """The turns of one play, in the order in which they ended."""

    def __init__(self) -> None:
        self.turns: list[Turn] = []
        self._ended_before_last_call = 0

    def note_call(self) -> None:
        self._ended_before_last_call = len(self.turns)

    def last_turn(self) -> Turn:
        """Return the last turn. Of the last calls that ran at once, the choice does not depend on which ended last."""
        return min(self.turns[self._ended_before_last_call :] or self.turns[-1:], key=lambda one: one.episode.input_ids)

    def find_start(self, chat: Chat) -> Turn | None:
        """Return the turn that the chat continues. Of equal turns, one that nothing has continued yet comes first."""
        gists = [_gist(message) for message in chat.conversation.messages]
        turns = [turn for turn in self.turns if turn.is_start_of(chat, gists)]
        return min(turns, key=lambda turn: (turn.is_continued, turn.episode.input_ids), default=None)

    def turn_of(self, episode: Episode) -> Turn | None:
        last = turns_of(episode)[-1:]
        return next((turn for turn in reversed(self.turns) if turns_of(turn.episode)[-1:] == last), None)

    def sequences(self) -> list[Episode]:
        """Return the longest sequences, in an order that does not depend on timing.

        Sequences that branch share their first answers. These count as generated only in the first of them.
        """
        episodes = [turn.episode for turn in self.turns]
        continued = {place for episode in episodes for place in turns_of(episode)[:-1]}
        longest = [episode for episode in episodes if turns_of(episode)[-1] not in continued]
        trained = set()
        sequences = []
        for episode in sorted(longest, key=lambda episode: episode.input_ids):
            sequence = copy.copy(episode)
            sequence.versions = list(episode.versions)
            sequence.logprobs = list(episode.logprobs)
            for place in turns_of(episode):
                if place in trained:
                    size = place.stop - place.start
                    sequence.versions[place.start : place.stop] = [NOT_GENERATED] * size
                    sequence.logprobs[place.start : place.stop] = [0.0] * size
                trained.add(place)
            sequences.append(sequence)
        return sequences

    def count_tokens_outside(self, episode: Episode) -> int:
        """Count the generated tokens that are not in the episode's own sequence."""
        places = {turns_of(turn.episode)[-1] for turn in self.turns} - set(turns_of(episode))
        return sum(place.stop - place.start for place in places)
