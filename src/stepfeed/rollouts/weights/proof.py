"""Proves that a server samples from the weights that it was sent, by its logprobs of some fixed tokens.

A label proves nothing, since we set it ourselves. One limit on the gap between a server and the trainer is not enough
either: a step changes logprobs by less than 16-bit arithmetic does. So there are three tests.

1. The server's logprobs are near the trainer's. This finds scrambled tensors, and weights that are far behind.
2. If the server was sent other values than it had, its logprobs are not the same to the last bit. This finds a server
   that loaded nothing, however small the step.
3. Once the trainer's logprobs have moved well beyond the noise between both sides, the server's are nearer to the new
   ones than to the old ones. This needs no server that repeats its results exactly.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stepfeed.batch.arrays import import_torch
from stepfeed.documents import Array
from stepfeed.encode.tokenizer.base import Tokenizer
from stepfeed.errors import ConfigError, EngineError, brief
from stepfeed.notices import Notices
from stepfeed.rollouts.weights.policy import is_sharded, logprobs_of
from stepfeed.rollouts.weights.weights import ADAPTER_PREFIX, SAMPLE_SIZE, Weights

_TEXT = (
    "The ferry left the harbour at 7:45, ten minutes late. Anna counted the crates on deck: 12 of apples and 9 of "
    "pears, so 21 in all. When the fog lifted, she could see the lighthouse, and behind it the green hills of the "
    "island.\n\ndef total(crates):\n    return sum(crate.weight for crate in crates)\n\n"
    "Question: Why does the tide rise twice a day? Answer: Because the moon pulls on the water, and the earth turns."
)
_MOST_TOKENS = 128
_FLOAT32_GAP = 0.02  # the most that the mean gap may be if both sides compute in float32
_LEAST_GAP = 0.05  # otherwise the most is this, plus a share of the logprobs' spread, with which rounding errors grow
_SHARE_OF_SPREAD = 0.06
_CLEAR_OF_NOISE = 4.0
_LEAST_MOVE = 1e-4  # of logprobs, for the third test
_LEAST_ROUNDED_MOVE = 0.1  # the same if the servers get rounded weights, which lack the smallest changes
_LEAST_CHANGE = 1e-5  # of a matrix's values, as a root mean square, for the second test


def fixed_tokens(tokenizer: Tokenizer, vocabulary: int, seq_len: int) -> list[int]:
    """Return the tokens whose logprobs are compared. Rounding errors are smallest on ordinary text."""
    ids = tokenizer.prefix + tokenizer.backend([], "prompts").encode([_TEXT]).values.tolist()
    return [token for token in ids if token < vocabulary][: max(min(_MOST_TOKENS, seq_len // 2), 2)]


def trainer_logprobs(
    weights: Weights, ids: list[int], own_way: Callable[[list[int]], Any] | None, leads: bool
) -> Array | None:
    """Return the trainer's logprobs of the fixed tokens. All ranks call this together, since it may be a collective."""
    if not ids or (own_way is None and (weights.policy is None or not (leads or is_sharded(weights.policy)))):
        return None
    given = logprobs_of(weights.policy, ids) if own_way is None else own_way(list(ids))
    if not leads:
        return None
    logprobs = np.asarray(given.tolist() if hasattr(given, "tolist") else given, np.float64).reshape(-1)
    if len(logprobs) != len(ids) - 1:
        raise ConfigError(
            f"logprobs must give a number for each of the {len(ids)} ids but the first, not {brief(given)}."
        )
    return logprobs


class Claim(NamedTuple):
    """What is known of one version of the weights."""

    version: int
    logprobs: Array | None  # the trainer's; None for named tensors without a function that computes them
    samples: Mapping[str, Array]  # the first values of some matrices
    first_samples: Mapping[str, Array]  # the same values in a server that has never been updated
    is_float32: bool  # whether the trainer computes in float32
    is_rounded: bool  # whether the servers get less precise weights than the trainer has


@dataclass
class _Record:
    """What a server was last seen to do."""

    logprobs: Array  # its own, when it had the values `samples`
    samples: Mapping[str, Array] | None  # None for the weights that it started with
    old_logprobs: Array  # those that the third test must tell new ones from
    noise: float | None  # its gap from the trainer at that time


class Proof:
    """The tests of all servers of a run. `max_gap` replaces the first test's limit."""

    def __init__(self, ids: Sequence[int], max_gap: float | None, notices: Notices) -> None:
        self._ids = ids
        self._max_gap = max_gap
        self._notices = notices
        self._records: dict[str, _Record] = {}
        self._first_samples: dict[str, Array] | None = None
        self._noise: float | None = None  # the gap of the last server that passed
        self._first_answer: tuple[Claim, Array] | None = None  # stands in for the logprobs that a claim lacks
        self.gap: float | None = None  # the mean gap in the last test

    def claim(self, weights: Weights, logprobs: Array | None) -> Claim:
        """Describe weights that a transport has read."""
        torch = import_torch()
        if self._first_samples is None:
            self._first_samples = _first_samples(weights)
        samples = {name: values.float().cpu().numpy() for name, values in weights.samples.items()}
        parameters = list(weights.model.parameters()) if weights.model else []
        is_float32 = bool(parameters) and all(one.dtype == torch.float32 and not one.is_cuda for one in parameters)
        is_more_precise = not parameters or any(one.dtype == torch.float32 for one in parameters)
        is_rounded = weights.dtype not in (None, torch.float32) and (
            is_more_precise or weights.policy is not weights.model
        )
        return Claim(weights.version, logprobs, samples, self._first_samples, is_float32, is_rounded)

    async def meet(self, server: Any, has_first_weights: bool) -> None:
        """Note the logprobs of a server that has just connected, if it is known to have the checkpoint's weights."""
        self._records.pop(server.name, None)
        logprobs = await self._ask(server, None) if has_first_weights else None
        if logprobs is not None:
            self._records[server.name] = _Record(logprobs, None, logprobs, None)

    async def check(self, server: Any, claim: Claim, adapter: str | None) -> None:
        """Raise `EngineError` unless the server has the weights of the claim."""
        logprobs = await self._ask(server, adapter)
        if logprobs is None:
            return
        record = self._records.get(server.name)
        was_sent_other = record is not None and _differ(claim.samples, record.samples or claim.first_samples)
        if record is not None and was_sent_other and np.array_equal(logprobs, record.logprobs):
            raise _mismatch(server, claim, "its logprobs are exactly those of its old weights")
        gap = self._check_gap(server, claim, logprobs)
        if record is None:
            self._records[server.name] = record = _Record(logprobs, claim.samples, logprobs, None)
        elif was_sent_other:
            record.logprobs = logprobs
            record.samples = claim.samples
        if claim.logprobs is not None:
            self._check_move(server, claim, logprobs, record)
            self.gap = self._noise = gap

    def _check_gap(self, server: Any, claim: Claim, logprobs: Array) -> float:
        expected, owner = claim.logprobs, "the trainer's"
        if expected is None:
            if self._first_answer is None or self._first_answer[0] is not claim:
                self._first_answer = claim, logprobs
            expected, owner = self._first_answer[1], "another server's"
        limit = _LEAST_GAP + _SHARE_OF_SPREAD * float(expected.std())
        if claim.is_float32 and server.facts.dtype == "float32":
            limit = _FLOAT32_GAP
        limit = limit if self._max_gap is None else self._max_gap
        gap = _distance(logprobs, expected)
        if not gap <= limit:  # also for NaN
            problem = f"its logprobs are {gap:.3g} from {owner} on average, and {limit:.3g} is the most"
            raise _mismatch(server, claim, problem, " If it is only imprecise, as with 8 bits, raise max_logprob_gap.")
        return gap

    def _check_move(self, server: Any, claim: Claim, logprobs: Array, record: _Record) -> None:
        assert claim.logprobs is not None
        gap = _distance(logprobs, claim.logprobs)
        noise = self._noise if record.noise is None else record.noise
        least = _LEAST_ROUNDED_MOVE if claim.is_rounded else _LEAST_MOVE
        move = _distance(claim.logprobs, record.old_logprobs)
        has_moved = noise is not None and move > max(_CLEAR_OF_NOISE * noise, least)
        if has_moved and gap >= _distance(logprobs, record.old_logprobs):
            problem = f"the trainer's logprobs have moved by {move:.3g}, and its own are nearer to the old ones"
            raise _mismatch(server, claim, problem)
        if has_moved or record.noise is None:
            record.old_logprobs = claim.logprobs
            record.noise = gap

    async def _ask(self, server: Any, adapter: str | None) -> Array | None:
        logprobs = await server.score(self._ids, adapter)
        if logprobs is None or len(logprobs) != len(self._ids) - 1:
            self._notices.add(
                "unproved", f"{server.name} gives no logprobs of a prompt, so its weights are not proved."
            )
            return None
        return np.array(logprobs, np.float64)


def _first_samples(weights: Weights) -> dict[str, Array]:
    """Return the samples of a server that was never updated: the checkpoint's values, or an adapter of zeros."""
    torch = import_torch()
    samples = {}
    for name, sent in weights.samples.items():
        if name.startswith(ADAPTER_PREFIX):
            samples[name] = np.zeros(len(sent), np.float32)
        elif weights.checkpoint and (values := weights.checkpoint.first_values(name, SAMPLE_SIZE)) is not None:
            samples[name] = torch.from_numpy(values).to(sent.dtype).float().numpy()
    return samples


def _differ(samples: Mapping[str, Array], others: Mapping[str, Array]) -> bool:
    changes = (samples[name] - others[name] for name in samples.keys() & others.keys())
    return any(np.sqrt(np.mean(change**2)) >= _LEAST_CHANGE for change in changes)


def _distance(first: Array, second: Array) -> float:
    return float(np.abs(first - second).mean())


def _mismatch(server: Any, claim: Claim, problem: str, further_remedy: str = "") -> EngineError:
    return EngineError(
        f"{server.name} does not have the weights of version {claim.version}: {problem}. It gets no work. Look in its "
        f"log for tensors that it skipped, and check that it serves the policy's model, or try another transport."
        f"{further_remedy}"
    )
