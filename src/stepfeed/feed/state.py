"""The saved state: a position, and enough of the recipe to refuse any other."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from stepfeed.documents import digest
from stepfeed.errors import StateMismatchError, brief
from stepfeed.plan import ORDER_VERSION

STATE_VERSION = 1
_Count = Annotated[int, msgspec.Meta(ge=0)]


class Phase(msgspec.Struct):
    """What holds from `first_step` on. Each amendment to a run adds one."""

    first_step: _Count
    batch_size: int
    seq_len: int


class Data(msgspec.Struct):
    files: int
    bytes: int
    digest: str


class Stream(msgspec.Struct):
    """Whatever has a position of its own: the pool, or one source of a mixture."""

    data: Data
    options: dict[str, Any]
    epoch: _Count
    window: _Count
    row: _Count


class State(msgspec.Struct, kw_only=True):
    version: int = STATE_VERSION
    order: int = ORDER_VERSION
    step: _Count
    epochs: int | None
    max_steps: int | None
    """None is no limit."""
    options: dict[str, Any]
    phases: Annotated[list[Phase], msgspec.Meta(min_length=1)]
    streams: Annotated[list[Stream], msgspec.Meta(min_length=1)]


def compact(options: Mapping[str, Any]) -> dict[str, Any]:
    """Long values become digests. Options that are off are left out, so a new option never outdates a state."""
    return {
        name: msgspec.json.decode(encoded) if len(encoded := msgspec.json.encode(value)) <= 60 else digest(value)
        for name, value in options.items()
        if value is not False and value not in (None, {}, [])
    }


def parse_state(saved: object) -> State:
    if isinstance(saved, Mapping):
        for name, known in (("version", STATE_VERSION), ("order", ORDER_VERSION)):
            if saved.get(name, known) != known:
                raise StateMismatchError(
                    f"The state has {name} {brief(saved[name])}, and this stepfeed knows {known}. Upgrade stepfeed."
                )
    try:
        return msgspec.convert(saved, State)
    except msgspec.ValidationError as error:
        raise StateMismatchError(f"This is not a feed's state ({error}). Pass what state_dict() returned.") from None


def check_state(saved: State, now: State) -> None:
    """Raise unless `now`, a feed's state at step 0, continues the stream that `saved` is part of."""
    differences = _differences(saved.options, now.options)
    if (len(saved.phases), len(saved.streams)) != (len(now.phases), len(now.streams)):
        differences.append("the number of sources or amendments")
    for phase, ours in zip(saved.phases, now.phases, strict=False):
        differences += _differences(msgspec.structs.asdict(phase), msgspec.structs.asdict(ours))
    for stream, own in zip(saved.streams, now.streams, strict=False):
        differences += _differences(stream.options, own.options) + _data_differences(stream.data, own.data)
    if _is_shorter(saved, now):
        limits = [{"epochs": state.epochs, "max_steps": state.max_steps} for state in (saved, now)]
        differences += [f"{difference}: a run can only be made longer" for difference in _differences(*limits)]
    if differences:
        raise StateMismatchError(
            f"The saved state belongs to another recipe or other data: {'; '.join(differences)}. "
            "Resuming would repeat or skip data. Restore what changed, or start a new run."
        )


def _differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    def shown(value: Any) -> str:
        return "not set" if value is None else brief(value)

    return [
        f"{name} was {shown(saved.get(name))} and is now {shown(now.get(name))}"
        for name in {**saved, **now}
        if saved.get(name) != now.get(name)
    ]


def _data_differences(saved: Data, now: Data) -> list[str]:
    if (saved.files, saved.bytes) != (now.files, now.bytes):
        return [
            f"the sources were {saved.files} file(s) of {saved.bytes:,} bytes and are now {now.files} of {now.bytes:,}"
        ]
    return [] if saved.digest == now.digest else ["the sources' data files differ in content, names or order"]


def _is_shorter(saved: State, now: State) -> bool:
    before = (saved.epochs or math.inf, saved.max_steps or math.inf)
    after = (now.epochs or math.inf, now.max_steps or math.inf)
    stream = saved.streams[0]
    already_over = saved.step > after[1] or (stream.epoch, stream.window, stream.row) > (after[0], 0, 0)
    return already_over or (after != before and after[0] <= before[0] and after[1] <= before[1])
