"""Greedy speculative decoding with the embedded engine's model, to measure how many drafts the teacher accepts."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache

from stepfeed.engines.local import Taps, next_logits
from stepfeed.train.objectives.drafting.base import Drafting


class Speculated(NamedTuple):
    """The result of speculative decoding from one prompt."""

    tokens: list[int]
    accepted: list[int]  # for each of the teacher's passes after the prompt's, how many drafted tokens it accepted


@torch.inference_mode()
def speculate(
    teacher: Any, drafting: Drafting, layers: Sequence[int], prompt: list[int], limit: int, stops: Collection[int]
) -> Speculated:
    """Generate up to `limit` new tokens, which end at the first of `stops`."""
    cache = _new_cache(teacher)
    known = list(prompt)  # the prompt and the tokens generated so far
    new = len(known)  # how many of the known tokens the drafter has no states of yet
    draft: list[int] = []
    accepted: list[int] = []
    while True:
        if _is_recurrent(teacher):  # it cannot take back a rejected token, so it reads everything again
            cache = _new_cache(teacher)
        unread = known if _is_recurrent(teacher) else known[-new:]
        with Taps(teacher, layers) as taps:
            logits = next_logits(teacher, torch.tensor([unread + draft], device=teacher.device), cache)
        choices = logits[0, len(unread) - 1 :].argmax(-1).tolist()
        agreed = next((depth for depth, token in enumerate(draft) if token != choices[depth]), len(draft))
        states = taps.states()[:, len(unread) - new : len(unread) + agreed].flatten(2)
        if agreed < len(draft) and not _is_recurrent(teacher):
            cache.crop(agreed - len(draft))
        if draft:
            accepted.append(agreed)
        for token in choices[: agreed + 1]:
            known.append(token)
            if token in stops or len(known) - len(prompt) >= limit:
                return Speculated(known[len(prompt) :], accepted)
        draft = drafting(states, known)
        new = 1


@torch.inference_mode()
def greedy(teacher: Any, prompt: list[int], limit: int, stops: Collection[int]) -> list[int]:
    """Generate the teacher's best tokens one at a time. `generate` would add its generation config's penalties."""
    cache = _new_cache(teacher)
    tokens: list[int] = []
    while len(tokens) < limit and not (tokens and tokens[-1] in stops):
        logits = next_logits(teacher, torch.tensor([tokens[-1:] or prompt], device=teacher.device), cache)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens


def _is_recurrent(teacher: Any) -> bool:
    kinds = set(getattr(teacher.config.get_text_config(), "layer_types", None) or ())
    return getattr(teacher, "_is_stateful", False) or bool(kinds & {"conv", "linear_attention", "mamba"})


def _new_cache(teacher: Any) -> Any:
    """A cache with the teacher's config forgets what lies outside a sliding window, and then cannot go back."""
    return DynamicCache(config=teacher.config) if _is_recurrent(teacher) else DynamicCache()
