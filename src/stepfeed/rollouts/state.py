"""The saved state of rollouts: which prompts are finished, and enough of the arguments to refuse other arguments."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import msgspec

from stepfeed.documents import digest
from stepfeed.errors import RecipeChanged, StateMismatchError, brief
from stepfeed.feed.resume import differences
from stepfeed.feed.state import Options, compact
from stepfeed.rollouts.generating import GenerationSettings
from stepfeed.rollouts.prompts import Prompts
from stepfeed.rollouts.scheduler import PromptPosition, SchedulingRules

STATE_VERSION = 1


class RolloutsState(msgspec.Struct, kw_only=True):
    """The stored form of the state. Like `FeedState`, it holds no mapping below its top level."""

    version: int
    step: int
    next: int  # each prompt with a lower number is finished, unless it is in `open`
    open: tuple[int, ...]
    last: str | None  # the journal's id of the step before
    prompts: str  # the state of the prompts' feed at its start, as JSON
    fixed: Options  # the arguments that cannot change on resume
    amendable: Options

    @staticmethod
    def first(
        prompts: Prompts, generation: GenerationSettings, rules: SchedulingRules, options: Mapping[str, Any]
    ) -> "RolloutsState":
        """Return the state before step 0. `options` are the amendable arguments that the other parameters lack."""
        amendable = {
            "groups_per_step": rules.groups_per_step,
            "max_staleness": rules.max_staleness,
            "max_new_tokens": generation.max_new_tokens,
            "seq_len": generation.seq_len,
            "routed_experts": generation.routed_experts,
            **options,
            **generation.prompt_encoder.identity,
            **dataclasses.asdict(generation.sampling),
            "stop_ids": sorted(generation.sampling.stop_ids),
        }
        return RolloutsState(
            version=STATE_VERSION,
            **msgspec.structs.asdict(PromptPosition()),
            last=None,
            prompts=_identify(prompts),
            fixed=compact({"tokenizer": generation.tokenizer.identity}),
            amendable=compact(amendable),
        )

    def at(self, position: PromptPosition, last_id: str | None) -> "RolloutsState":
        return msgspec.structs.replace(self, **msgspec.structs.asdict(position), last=last_id)

    def with_prompts(self, prompts: Prompts) -> "RolloutsState":
        return msgspec.structs.replace(self, prompts=_identify(prompts))

    def settings_digest(self) -> str:
        """Return a digest of all that a group depends on, besides the weights."""
        return digest(self.fixed, self.amendable, self.prompts)

    @staticmethod
    def parse(saved: object) -> "RolloutsState":
        if isinstance(saved, Mapping) and saved.get("version", STATE_VERSION) != STATE_VERSION:
            raise StateMismatchError(f"The state has version {brief(saved['version'])}. Upgrade stepfeed.")
        try:
            state = msgspec.convert(saved, RolloutsState)
            msgspec.json.decode(state.prompts, type=dict[str, Any])
            if min(state.step, state.next, *state.open) < 0 or max(state.open, default=-1) >= state.next:
                raise ValueError("its parts do not fit together")
        except ValueError as error:
            raise StateMismatchError(
                f"This is no state of rollouts ({error}). Pass what state_dict() returned."
            ) from None
        return state

    def check_resumable(self, current: "RolloutsState", amend: bool) -> None:
        fixed_changes = differences(dict(self.fixed), dict(current.fixed))
        amendable_changes = [] if amend else differences(dict(self.amendable), dict(current.amendable))
        if changes := "; ".join(fixed_changes + amendable_changes):
            raise RecipeChanged(f"The saved state belongs to other rollouts: {changes}.", not fixed_changes)


def _identify(prompts: Prompts) -> str:
    return json.dumps(prompts.first_state() | {"epochs": None})
