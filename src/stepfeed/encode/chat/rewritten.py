"""Finds an earlier answer in the whole rendering, where the template has rewritten it: for `split_turns=False`."""

import dataclasses
from collections.abc import Sequence

from stepfeed.encode.chat.conversation import Message
from stepfeed.encode.chat.dialect import sentinel
from stepfeed.encode.chat.probe import MARKER, shared
from stepfeed.encode.chat.template import Spelled
from stepfeed.encode.chat.turns import Turn, Turns
from stepfeed.errors import BadRecord

_BEFORE, _AFTER = sentinel(1), sentinel(2)


def place_in(
    whole: str, turns: Turns, turn: Turn, messages: Sequence[Message], number: int, tools: Sequence[Spelled] | None
) -> tuple[int, int]:
    """Sentinels in the two neighbouring messages fence the answer in, with nothing but headers beside it."""
    unplaced = BadRecord(
        f"message {number + 1} cannot be found in the conversation as the chat template rewrites it. "
        "Use split_turns=True, which trains each turn as it was last."
    )
    if not 0 < number < len(messages) - 1 or "assistant" in (messages[number - 1].role, messages[number + 1].role):
        raise unplaced
    marked = list(messages)
    marked[number - 1], marked[number + 1] = _mark_end(marked[number - 1]), _mark_start(marked[number + 1])
    spelled, frame = turns.dialect.spell(marked), turns.frame
    head, _, rest = turns.template.render(spelled, tools).partition(_BEFORE)
    fenced, _, tail = rest.partition(_AFTER)
    if head + fenced + tail != whole:
        raise unplaced

    prompt = turns.template.render(spelled[:number], tools, prompt=True).partition(_BEFORE)[2]
    start = shared(prompt, fenced)
    if frame.prompt and not prompt.endswith(frame.prompt) and fenced.startswith(frame.prompt, start):
        start += len(frame.prompt)
    if frame.prompt is None or not frame.earlier_lead.startswith(frame.after_user):
        filler = frame.earlier_lead[shared(frame.after_user, frame.earlier_lead) :]  # such as an emptied think block
        start += len(filler) * fenced.startswith(filler, start)

    if frame.ending:
        own, earlier = MARKER.findall(turn.text[turn.start : turn.stop]), MARKER.findall(frame.earlier_gap)
        endings = [frame.ending.strip(), *own[-1:], *earlier[:1]]
        stop = max((fenced.rfind(ending) + len(ending) for ending in endings if ending in fenced[start:]), default=0)
    else:
        last_line = turn.text[turn.start : turn.stop].strip().rpartition("\n")[2][-20:]
        stop = fenced.rfind(last_line) + len(last_line) if last_line in fenced[start:] else 0
    if stop <= start:
        raise unplaced
    return len(head) + start, len(head) + stop


def _mark_end(message: Message) -> Message:
    """Inside any white space, so that the template trims the same."""
    *others, text = message.texts or [""]
    at = len(text.rstrip())
    return _with_texts(message, [*others, text[:at] + _BEFORE + text[at:]])


def _mark_start(message: Message) -> Message:
    text, *others = message.texts or [""]
    at = len(text) - len(text.lstrip())
    return _with_texts(message, [text[:at] + _AFTER + text[at:], *others])


def _with_texts(message: Message, texts: list[str]) -> Message:
    return dataclasses.replace(message, content=texts if isinstance(message.content, list) else texts[0])
