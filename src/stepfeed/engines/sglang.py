"""Generates with a stock SGLang server."""

import base64
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from stepfeed.documents import Array
from stepfeed.engines.engine import Invalid, Refused
from stepfeed.engines.generation import DraftCounts, GeneratedTokens, Request, Sampling
from stepfeed.engines.remote import RemoteGenerator, ServerFacts, WeightVersion
from stepfeed.engines.server import Forbidden, NotFound
from stepfeed.errors import EngineError

_DTYPES = {"half": "float16", "float": "float32", "auto": None}


class _Finish(msgspec.Struct):
    """The reason why a generation ended."""

    type: str


class _Meta(msgspec.Struct):
    """The details of a reply. Each logprob comes as (logprob, token id, text)."""

    finish_reason: _Finish
    prompt_tokens: int | None = None
    input_token_logprobs: list[tuple[float | None, int, Any]] | None = None
    output_token_logprobs: list[tuple[float, int, Any]] | None = None
    output_top_logprobs: list[list[tuple[float, int, Any]] | None] | None = None
    weight_versions: list[WeightVersion] | None = None
    routed_experts: str | None = None
    spec_verify_ct: int = 0
    spec_num_proposed_drafts: int = 0
    spec_num_correct_drafts: int = 0


class _Reply(msgspec.Struct):
    """The reply of /generate."""

    meta_info: _Meta
    output_ids: list[int] = []
    prompt_token_ids: list[int] | None = None


class Sglang(RemoteGenerator):
    """The client of an SGLang server."""

    kind = "sglang"
    _always_penalises_logprobs = True
    _label_path = "/model_info"
    _adapter_prefix = ""
    _temperature_advice = "Start it without SGLANG_RETURN_ORIGINAL_LOGPROB"
    _settings: Mapping[str, Any] = {}

    async def generate(self, request: Request, adapter: str | None) -> GeneratedTokens:
        self._check_context(request)
        body: dict[str, Any] = _body(request) | ({"lora_path": adapter} if adapter else {})
        # In this mode, requests without a seed all get the same seed. In other modes, a seed forces a slower sampler.
        if self._settings.get("enable_deterministic_inference"):
            body["sampling_params"]["sampling_seed"] = request.seed
        if urls := await self._image_urls(request):
            body |= {"input_ids": request.unexpanded_ids, "image_data": urls, "return_prompt_token_ids": True}
        reply = await self._server.call("/generate", body, _Reply)
        meta = reply.meta_info
        tokens = reply.output_ids
        # For LLaVA, SGLang returns the ids that it was sent. An aborted request's reply has no count.
        ids_match = reply.prompt_token_ids in (None, list(request.ids), list(request.unexpanded_ids or ()))
        if urls and tokens and not (ids_match and meta.prompt_tokens in (None, len(request.ids))):
            raise self._expansion_error(request)
        entries = meta.output_token_logprobs or []
        if [token for _, token, _ in entries] != tokens:
            raise Invalid(f"{self.name} gave {len(entries)} logprobs of other tokens than its {len(tokens)}")
        return GeneratedTokens(
            tokens,
            [logprob for logprob, _, _ in entries],
            meta.finish_reason.type,
            frozenset(span.version for span in meta.weight_versions or ()),
            self._decode_experts(meta.routed_experts) if request.experts_from is not None and tokens else None,
            DraftCounts(meta.spec_verify_ct, meta.spec_num_proposed_drafts, meta.spec_num_correct_drafts),
        )

    async def pause(self) -> None:
        await self.post("/pause_generation", {"mode": "abort"})

    async def resume(self) -> None:
        await self.post("/continue_generation")

    async def load_folder(self, folder: str, label: str) -> None:
        await self.post("/update_weights_from_disk", {"model_path": folder, "weight_version": label})

    async def workers(self) -> int:
        if any(self._settings.get(name, 1) != 1 for name in ("pp_size", "dp_size")):
            raise Refused(f"{self.name} has pipeline or data parallelism, and a broadcast reaches only tensor shards")
        return int(self._settings.get("tp_size", 1))

    async def greet(self) -> None:
        with suppress(Forbidden, NotFound):
            self._settings = await self._server.call("/server_info", None, dict[str, Any], admin=True)
        settings = self._settings
        drafter = settings.get("speculative_draft_model_path")
        self.facts = ServerFacts(
            dtype=_DTYPES.get(settings.get("dtype", "auto"), settings.get("dtype")),
            quantization=settings.get("quantization") or settings.get("torchao_config") or None,
            has_own_drafter=bool(drafter) and drafter != settings.get("model_path"),
        )

    def _check_context(self, request: Request) -> None:
        """SGLang's limits are lower than its context if its cache is small, and lower again for a prompt."""
        super()._check_context(request)
        longest = self._settings.get("max_req_len")
        longest_prompt = self._settings.get("max_req_input_len")
        size = len(request.ids)
        if (longest and size + request.max_new_tokens > longest) or (longest_prompt and size > longest_prompt):
            raise EngineError(
                f"{self.name} takes {longest} tokens in all, and {longest_prompt} in a prompt. Raise its "
                "--context-length or --max-total-tokens until both are above seq_len."
            )

    async def _prompt_logprobs(self, ids: Sequence[int], adapter: str | None) -> list[float]:
        body = _body(Request(ids, Sampling(), 1, 0)) | {"logprob_start_len": 0}
        reply = await self._server.call("/generate", body | ({"lora_path": adapter} if adapter else {}), _Reply)
        entries = (reply.meta_info.input_token_logprobs or [])[1:]
        return [float("nan") if logprob is None else logprob for logprob, _, _ in entries]

    async def _best_logprob(self, sampling: Sampling) -> float:
        body = _body(Request([self._model.vocabulary // 2], sampling, 1, 0)) | {"top_logprobs_num": 1}
        top = (await self._server.call("/generate", body, _Reply)).meta_info.output_top_logprobs
        if not (top and top[0]):
            raise Invalid(f"{self.name} gave no top logprobs")
        return top[0][0][0]

    def _decode_experts(self, encoded: str | None) -> Array | None:
        shape = (-1, self._model.layers, self._model.experts_per_token)  # the reply does not give the shape
        try:
            return np.frombuffer(base64.b64decode(encoded), "<i4").reshape(shape) if encoded else None
        except ValueError:
            raise Invalid(f"{self.name} gave routed experts that do not have the shape {shape}") from None


def _body(request: Request) -> dict[str, Any]:
    sampling = request.sampling
    parameters = {
        "max_new_tokens": request.max_new_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "stop_token_ids": sorted(sampling.stop_ids),
        "stop": list(sampling.stop) or None,
        "no_stop_trim": True,
        "skip_special_tokens": False,
        "ignore_eos": sampling.ignore_eos,
    }
    body: dict[str, Any] = {"input_ids": request.ids, "sampling_params": parameters, "return_logprob": True}
    if request.experts_from is not None:
        body |= {"return_routed_experts": True, "routed_experts_start_len": request.experts_from}
    return body
