"""The interface of an engine that generates tokens, with its requests and replies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from stepfeed.documents import Array
from stepfeed.encode.images.for_engines import EngineMedia
from stepfeed.engines.engine import Invalid
from stepfeed.errors import brief

_NO_LOGPROB = -9999.0  # what vLLM makes of NaN and -inf
_HIGHEST_LOGPROB = 0.01  # rounding can lift a logprob above 0


@dataclass(frozen=True)
class Sampling:
    """The options of sampling. Logprobs come from softmax(logits / temperature), before top_p, top_k and penalties."""

    temperature: float = 1.0  # 0 is greedy, with the logprobs of temperature 1
    top_p: float = 1.0
    top_k: int | None = None
    frequency_penalty: float = 0.0
    min_new_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k is not None

    @property
    def penalises(self) -> bool:
        return bool(self.frequency_penalty or self.min_new_tokens)


class Request(NamedTuple):
    """A request to continue the tokens `ids`."""

    ids: Sequence[int]
    sampling: Sampling
    max_new_tokens: int
    seed: int
    experts_from: int | None = None  # the first position whose routed experts are wanted
    is_over: Callable[[list[int]], bool] | None = None  # finds a stop string, for an engine without a tokenizer
    media: EngineMedia | None = None
    unexpanded_ids: Sequence[int] | None = None  # `ids` with one marker in place of each image's placeholder
    continues: bool = False  # whether `ids` hold generated tokens
    cohort: tuple[
        int, ...
    ] = ()  # if the reply must not depend on timing: the seeds to decode together, `seed` among them


class DraftCounts(NamedTuple):
    """The counts of speculative decoding in one reply."""

    passes: int = 0  # of the model
    drafted: int = 0
    accepted: int = 0


class GeneratedTokens(NamedTuple):
    """An engine's reply: tokens that one set of weights generated."""

    tokens: list[int]
    logprobs: list[float]
    reason: str  # "stop", "length", or "abort" if the engine was paused
    labels: frozenset[str] = frozenset()  # of the weights that the engine says it used
    experts: Array | None = None  # [positions, layers, top-k], from `experts_from` to the last token but one
    drafts: DraftCounts = DraftCounts()
    first_token_seconds: float | None = None

    def checked(self, request: Request, vocabulary: int, engine: str) -> "GeneratedTokens":
        if problem := self._find_problem(request, vocabulary):
            raise Invalid(f"{engine} gave {problem}")
        return self

    def _find_problem(self, request: Request, vocabulary: int) -> str | None:
        count = len(self.tokens)
        if count != len(self.logprobs):
            return f"{count} tokens and {len(self.logprobs)} logprobs"
        if self.reason not in ("stop", "length", "abort") or not (count or self.reason == "abort"):
            return f"{count} tokens with the finish reason {brief(self.reason)}"
        if count > request.max_new_tokens:
            return f"{count} tokens where {request.max_new_tokens} were the most"
        for position, (token, logprob) in enumerate(zip(self.tokens, self.logprobs, strict=True)):
            if not 0 <= token < vocabulary:
                return f"the token id {token} at {position}, which the model does not have"
            if not _NO_LOGPROB < logprob <= _HIGHEST_LOGPROB:
                return f"the logprob {logprob} at {position}"
        if request.experts_from is not None and self.experts is not None and count:
            positions = len(request.ids) + count - 1 - request.experts_from
            if self.experts.ndim != 3 or len(self.experts) != positions:
                return f"routed experts of shape {list(self.experts.shape)} for {positions} positions"
        return None


class Generator(Protocol):
    """An engine that generates: the embedded engine, or a server after its handshake."""

    name: str

    async def generate(self, request: Request, adapter: str | None) -> GeneratedTokens: ...

    async def check_logprobs(self, sampling: Sampling) -> None:
        """Raise `EngineError` unless the engine's logprobs would mean what `Sampling` says."""

    async def pause(self) -> None:
        """End the running requests, which return the tokens that they have so far."""

    async def resume(self) -> None: ...

    async def label(self) -> str | None:
        """Return the label of the weights last loaded. None means the initial weights, or an unknown label."""
