"""Appends one answer to an episode. An answer that an update interrupts continues under the new weights."""

import bisect
import dataclasses
import itertools
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from stepfeed.documents import digest
from stepfeed.encode.chat.prompts import PromptEncoder
from stepfeed.encode.tokenizer.base import Tokenizer
from stepfeed.engines.generation import GeneratedTokens, Request, Sampling
from stepfeed.errors import EngineError
from stepfeed.plan.shuffle import key_of
from stepfeed.rollouts.episode import NOT_GENERATED, Episode, Rejected, prompt_of
from stepfeed.rollouts.fleet import Fleet
from stepfeed.rollouts.replicas import Replica

_STOP_MARGIN = 8  # extra tokens to search for a stop string, which spans at most as many tokens as it has bytes


class GenerationSettings(NamedTuple):
    """The settings that all episodes of a run share."""

    tokenizer: Tokenizer
    prompt_encoder: PromptEncoder
    sampling: Sampling
    max_new_tokens: int
    seq_len: int
    routed_experts: bool
    vocabulary: int
    cohort_size: int = 0  # in a reproducible run, the size of a group


class EpisodeWriter:
    """The maker of one episode's requests. `key` is the seed, the group, and the episode's number in the group."""

    def __init__(self, settings: GenerationSettings, fleet: Fleet, key: tuple[int, int, int]) -> None:
        self._settings = settings
        self._fleet = fleet
        self._seed, self._group, self._number_in_group = key
        self._replica: Replica | None = None  # the episode stays with the engine that served it last
        self._request_numbers = itertools.count()
        self._times_asked = Counter[str]()  # by the digest of a request's tokens

    async def append_answer(self, episode: Episode, max_new_tokens: int, stop: Sequence[str]) -> None:
        """Append one answer, with a new request after each interruption. `stop` adds to the run's stop strings."""
        settings = self._settings
        sampling = dataclasses.replace(settings.sampling, stop=(*settings.sampling.stop, *stop))
        began = time.monotonic()
        start = len(episode.input_ids)
        limit = min(start + max_new_tokens, settings.seq_len)
        reason = "abort"
        while reason == "abort":
            request = self._next_request(episode, sampling, start, limit)
            generated, version, self._replica = await self._fleet.generate(request, self._group, self._replica)
            _extend(episode, generated, version, settings.routed_experts)
            reason = generated.reason
            if answer_length := self._length_until_stop(sampling, episode.input_ids[start:]):
                _truncate(episode, start + answer_length)
                reason = "stop"
            elif reason == "abort" and len(episode.input_ids) == limit:
                reason = "length"
        episode.tokens = tokens = episode.input_ids[start:]
        if settings.prompt_encoder.vision is not None and settings.prompt_encoder.vision.token_id in tokens:
            raise Rejected("image_token", "the policy generated an image token, for which there are no pixels")
        episode.text = settings.tokenizer.decode(tokens[:-1] if tokens[-1] in sampling.stop_ids else tokens)
        episode.stop_reason = reason
        episode.seconds += time.monotonic() - began

    def _next_request(self, episode: Episode, sampling: Sampling, start: int, limit: int) -> Request:
        """Return the request for the rest of an answer that begins at position `start` and must end by `limit`."""
        size = len(episode.input_ids)
        if sampling.min_new_tokens:
            sampling = dataclasses.replace(sampling, min_new_tokens=max(sampling.min_new_tokens - (size - start), 0))
        prompt = prompt_of(episode)
        positions_with_experts = 0 if episode.routed_experts is None else len(episode.routed_experts)
        continues = size > len(prompt.ids)
        seed, cohort = self._seeds(episode.input_ids, continues)
        return Request(
            ids=list(episode.input_ids),
            sampling=sampling,
            max_new_tokens=limit - size,
            seed=seed,
            experts_from=positions_with_experts if self._settings.routed_experts else None,
            is_over=partial(self._tail_has_stop_text, sampling) if sampling.stop else None,
            media=prompt.media,
            unexpanded_ids=prompt.unexpanded_ids and prompt.unexpanded_ids + episode.input_ids[len(prompt.ids) :],
            continues=continues,
            cohort=cohort,
        )

    def _seeds(self, ids: Sequence[int], continues: bool) -> tuple[int, tuple[int, ...]]:
        """Return a request's seed, and in a reproducible run the seeds of the requests that are decoded with it."""

        def seed_of(number_in_group: int, *parts: int | str) -> int:
            return key_of(self._seed, self._group, number_in_group, *parts) >> 33  # every server takes 31 bits

        if not self._settings.cohort_size:
            return seed_of(self._number_in_group, next(self._request_numbers)), ()
        # The order of an agent's parallel calls depends on timing, so the seed goes by a request's tokens.
        tokens = digest(ids)
        self._times_asked[tokens] += 1
        seeds = [seed_of(number, tokens, self._times_asked[tokens]) for number in range(self._settings.cohort_size)]
        own = seeds[self._number_in_group]
        return own, (own,) if continues else tuple(seeds)

    def _length_until_stop(self, sampling: Sampling, tokens: list[int]) -> int | None:
        """Count an answer's tokens through its first stop. Engines miss a stop string that spans an interruption."""
        lengths = [length for length, token in enumerate(tokens, 1) if token in sampling.stop_ids]
        has_stop = partial(self._has_stop_text, sampling)
        if sampling.stop and has_stop(tokens):
            lengths.append(bisect.bisect_left(range(len(tokens)), True, key=lambda size: has_stop(tokens[:size])))
        return min(lengths, default=None)

    def _has_stop_text(self, sampling: Sampling, tokens: Sequence[int]) -> bool:
        text = self._settings.tokenizer.decode(tokens)
        return any(stop in text for stop in sampling.stop)

    def _tail_has_stop_text(self, sampling: Sampling, tokens: list[int]) -> bool:
        longest = max(len(stop.encode()) for stop in sampling.stop)
        return self._has_stop_text(sampling, tokens[-longest - _STOP_MARGIN :])


def _extend(episode: Episode, generated: GeneratedTokens, version: int, with_experts: bool) -> None:
    if with_experts and generated.tokens:
        if generated.experts is None:
            raise EngineError("The engine gave no routed experts. Start a server with --enable-return-routed-experts.")
        earlier = [] if episode.routed_experts is None else [episode.routed_experts]
        episode.routed_experts = np.concatenate([*earlier, generated.experts.astype(np.int16)])
    if max(episode.versions) == NOT_GENERATED:
        episode.first_token_seconds = generated.first_token_seconds
    episode.input_ids += generated.tokens
    episode.logprobs += generated.logprobs
    episode.versions += [version] * len(generated.tokens)
    passes, drafted, accepted = map(sum, zip(episode.drafts, generated.drafts, strict=True))
    episode.drafts = passes, drafted, accepted


def _truncate(episode: Episode, size: int) -> None:
    del episode.input_ids[size:], episode.logprobs[size:], episode.versions[size:]
    if episode.routed_experts is not None:
        episode.routed_experts = episode.routed_experts[: size - 1]
