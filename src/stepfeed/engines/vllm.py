"""Generates with a stock vLLM server."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

import msgspec
import numpy as np

from stepfeed.documents import Array
from stepfeed.engines.engine import Failure, Invalid
from stepfeed.engines.generation import DraftCounts, GeneratedTokens, Request, Sampling
from stepfeed.engines.remote import RemoteGenerator, ServerFacts, WeightVersion
from stepfeed.engines.server import Forbidden, NotFound
from stepfeed.errors import EngineError

_TOKENS = "/inference/v1/generate"  # says which weights made each token, but some versions have it off by default
_COMPLETIONS = "/v1/completions"


class _Logprob(msgspec.Struct):
    """One generated token with its logprob."""

    token_id: int
    logprob: float


class _Logprobs(msgspec.Struct):
    """The logprobs of a choice. The tokens endpoint fills `content`, and the completions endpoint the other fields."""

    content: list[_Logprob] | None = None
    token_logprobs: list[float] = []
    top_logprobs: list[dict[str, float]] = []


class _PromptLogprob(msgspec.Struct):
    """The logprob of one token of a prompt."""

    logprob: float


class _Choice(msgspec.Struct):
    """One generated sequence."""

    finish_reason: str
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    prompt_logprobs: list[dict[int, _PromptLogprob] | None] | None = None
    weight_versions: list[WeightVersion] | None = None
    routed_experts: str | None = None


class _Speculation(msgspec.Struct):
    """The counts of speculative decoding, in the order of `DraftCounts`."""

    num_spec_steps: int = 0
    num_draft_tokens: int = 0
    num_accepted_draft_tokens: int = 0


class _Metrics(msgspec.Struct):
    """The measurements of one request."""

    time_to_first_token_ms: float | None = None
    speculative_decoding: _Speculation | None = None


class _Reply(msgspec.Struct):
    """The reply of either endpoint."""

    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1, max_length=1)]
    metrics: _Metrics | None = None
    prompt_token_ids: list[int] | None = None


class _Replies(msgspec.Struct):
    """The reply to several prompts, in their order."""

    choices: list[_Choice]


class Vllm(RemoteGenerator):
    """The client of a vLLM server that generates."""

    kind = "vllm"
    _label_path = "/weight_info"
    _adapter_prefix = "/v1"
    _temperature_advice = "Start it with --logprobs-mode processed_logprobs"
    _path = _TOKENS  # until the server turns out to have only `_COMPLETIONS`

    async def greet(self) -> None:
        config: Any = None
        with suppress(Forbidden, Failure):  # only a server in development mode tells
            info = await self._server.call("/server_info?config_format=json", None, dict[str, Any], admin=True)
            config = info.get("vllm_config")
        if isinstance(config, dict):
            model, lora, transfer = (
                config.get(f"{name}_config") or {} for name in ("model", "lora", "weight_transfer")
            )
            self.facts = ServerFacts(
                dtype=str(model.get("dtype") or "").removeprefix("torch.") or None,
                quantization=model.get("quantization"),
                adapts_towers=bool(lora.get("enable_tower_connector_lora")),
                transfer_backend=transfer.get("backend"),
            )

    async def generate(self, request: Request, adapter: str | None) -> GeneratedTokens:
        self._check_context(request)
        reply = await self._ask(request, adapter or self._card.id)
        [choice] = reply.choices
        tokens = choice.token_ids or []
        logprobs = choice.logprobs or _Logprobs()
        if logprobs.content is not None and [entry.token_id for entry in logprobs.content] != tokens:
            raise Invalid(f"{self.name} gave {len(logprobs.content)} logprobs of other tokens than its {len(tokens)}")
        metrics = reply.metrics or _Metrics()
        return GeneratedTokens(
            tokens,
            logprobs.token_logprobs if logprobs.content is None else [entry.logprob for entry in logprobs.content],
            "stop" if choice.finish_reason == "repetition" else choice.finish_reason,
            frozenset(span.version for span in choice.weight_versions or ()),
            None if request.experts_from is None else self._decode_experts(choice.routed_experts),
            DraftCounts(*msgspec.structs.astuple(metrics.speculative_decoding or _Speculation())),
            metrics.time_to_first_token_ms and metrics.time_to_first_token_ms / 1000,
        )

    async def pause(self) -> None:
        try:
            await self.post("/pause?mode=abort")
        except NotFound as failure:
            raise EngineError(f"{failure}. To take new weights, start it with VLLM_SERVER_DEV_MODE=1.") from None

    async def resume(self) -> None:
        await self.post("/resume")

    async def load_folder(self, folder: str, label: str) -> None:
        await self.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": folder}})
        await self.take_label(label)

    async def take_label(self, label: str) -> None:
        """Forget the old weights' prefixes, and name the new weights."""
        await self.post("/reset_prefix_cache")
        await self.post("/update_weight_version", {"new_version": label})

    async def workers(self) -> int:
        return int((await self._server.call("/get_world_size", None, dict[str, Any], admin=True))["world_size"])

    async def _prompt_logprobs(self, ids: Sequence[int], adapter: str | None) -> list[float]:
        if adapter:
            return await self._adapter_logprobs(ids, adapter)
        body = {"model": self._card.id, "prompt": ids, "max_tokens": 1, "prompt_logprobs": 0}
        [choice] = (await self._server.call(_COMPLETIONS, body, _Reply)).choices
        pairs = zip(ids, choice.prompt_logprobs or [], strict=False)
        return [by_token[token].logprob for token, by_token in pairs if by_token and token in by_token]

    async def _adapter_logprobs(self, ids: Sequence[int], adapter: str) -> list[float]:
        """Ask what follows each prefix. In a batch, `prompt_logprobs` mixes adapters up, and kills a CPU server."""
        ends = range(len(ids) - 1, 0, -1)  # the longest goes first, so the others find its prefix in the cache
        body = {"model": adapter, "prompt": [ids[:end] for end in ends], "max_tokens": 1, "logprobs": 0}
        body |= {"logprob_token_ids": sorted(set(ids[1:])), "return_tokens_as_token_ids": True}
        body |= {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
        choices = (await self._server.call(_COMPLETIONS, body, _Replies)).choices
        tops = [top for choice in choices if choice.logprobs for top in choice.logprobs.top_logprobs]
        names = [f"token_id:{token}" for token in ids[1:]]
        return [top[name] for name, top in zip(names, reversed(tops), strict=False) if name in top]

    async def _ask(self, request: Request, model: str) -> _Reply:
        sampling = _sampling_params(request)
        body: dict[str, Any] = {"model": model, "token_ids": request.ids, "sampling_params": sampling}
        if urls := await self._image_urls(request):
            parts = [{"type": "image_url", "url": url} for url in urls]
            body |= {"token_ids": request.unexpanded_ids, "content_parts": parts, "return_token_ids": True}
            try:
                reply = await self._server.call(_TOKENS, body, _Reply)
            except (Forbidden, NotFound) as failure:
                raise type(failure)(f"{failure} For images, some versions need --enable-scale-out") from None
            if reply.choices[0].token_ids and reply.prompt_token_ids != list(request.ids):
                raise self._expansion_error(request)
            return reply
        if self._path == _TOKENS:
            with suppress(Forbidden, NotFound):  # if the key or the model is at fault, the other path says so too
                return await self._server.call(_TOKENS, body, _Reply)
        body = {"model": model, "prompt": request.ids, **sampling}
        body |= {"return_token_ids": True, "return_weight_versions": True}
        reply = await self._server.call(_COMPLETIONS, body, _Reply)
        self._path = _COMPLETIONS
        return reply

    async def _best_logprob(self, sampling: Sampling) -> float:
        request = Request([self._model.vocabulary // 2], sampling, 1, 0)
        body = {"model": self._card.id, "prompt": request.ids, **_sampling_params(request), "logprobs": 1}
        logprobs = (await self._server.call(_COMPLETIONS, body, _Reply)).choices[0].logprobs
        if not (logprobs and logprobs.top_logprobs and logprobs.top_logprobs[0]):
            raise Invalid(f"{self.name} gave no top logprobs")
        return max(logprobs.top_logprobs[0].values())

    def _decode_experts(self, encoded: str | None) -> Array | None:
        try:
            return np.lib.format.read_array(io.BytesIO(base64.b64decode(encoded)), False) if encoded else None
        except (ValueError, EOFError, MemoryError):
            raise Invalid(f"{self.name} gave routed experts that are no .npy array") from None


def _sampling_params(request: Request) -> dict[str, Any]:
    """Return every sampling parameter, since vLLM fills the gaps from the model's own generation config."""
    sampling = request.sampling
    experts = {} if request.experts_from is None else {"routed_experts_prompt_start": request.experts_from}
    return {
        "max_tokens": request.max_new_tokens,
        "min_tokens": min(sampling.min_new_tokens, request.max_new_tokens),
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "min_p": 0.0,
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": 0.0,
        "repetition_penalty": 1.0,
        "stop_token_ids": sorted(sampling.stop_ids),
        "stop": sampling.stop,
        "skip_special_tokens": False,
        "ignore_eos": sampling.ignore_eos,
        "seed": request.seed,
        "logprobs": 0,
        **experts,
    }
