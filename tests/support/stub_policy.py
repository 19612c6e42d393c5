"""A stand-in for a vLLM or SGLang server that generates.

For generating, its weights are one number, the first of the final norm. Each logprob is `-weights / 100`, so it shows
which made it. The logprobs of a prompt are true: transformers computes them from the tensors received.
"""

import asyncio
import base64
import functools
import io
import json
import pickle
import random
import threading
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers
from aiohttp import web
from torch.distributed import distributed_c10d as c10d

from support.stub_vllm import Served, captured

NORM, EOS = "model.norm.weight", 0
_BUILDING = threading.RLock()


def _one_at_a_time(build):
    """Building a model patches transformers for a while, and a stub does that in its own thread."""

    @functools.wraps(build)
    def locked(cls, *arguments, **named):
        with _BUILDING:
            return build(cls, *arguments, **named)

    return classmethod(locked)


for _name in ("from_pretrained", "_from_config"):
    setattr(transformers.PreTrainedModel, _name, _one_at_a_time(getattr(transformers.PreTrainedModel, _name).__func__))


def routed(position, token):
    """`[layers, top-k]`."""
    return [[position, token], [1, position + 1]]


class StubPolicy(Served):
    """`answer(ids, seed)` gives the tokens that would follow, and `fault(ids)` changes the reply or names an error."""

    def __init__(self, model, kind, *, port=0, token_seconds=0.0, slots=100_000):
        self.model, self.kind, self.token_seconds, self._slots = (
            str(model),
            kind,
            token_seconds,
            asyncio.Semaphore(slots),
        )
        self.answer, self.fault, self.failing = self._some_tokens, (lambda ids: None), {}
        self.logprobs, self.refuses_while_paused, self.token_path, self.admin_key = "raw", False, True, None
        self.calls, self.requests, self.running, self.most_running, self.busy_seconds = [], [], 0, 0, 0.0
        self.received, self.buckets, self._groups, self.bodies = {}, [], {}, {}
        self.skips = lambda name: False  # the tensors that it takes and does not load
        self.settings, self.noise, self.late_seconds, self.scored, self._dice = {}, 0.0, 0.0, 0, random.Random(0)
        self.reset()
        super().__init__([web.route("*", "/{path:.*}", self._handle)], port)

    def reset(self):
        """As after a restart."""
        self.weights, self.label, self.adapters, self.renamed = 1.0, "default", {}, None
        self._loaded, self._adapter_files = {}, {}
        self._going, self._pausing = asyncio.Event(), asyncio.Event()
        self._going.set()

    @property
    def paused(self):
        return not self._going.is_set()

    @staticmethod
    def _some_tokens(ids, seed):
        dice = random.Random(seed)
        return [*(dice.randrange(40, 90) for _ in range(dice.randint(1, 6))), EOS]

    async def _handle(self, request):
        path, body = request.path, await request.json() if request.can_read_body else None
        generates = path in ("/generate", "/v1/completions", "/inference/v1/generate")
        if request.method == "POST" and not generates:
            self.calls.append(path)
            self.bodies[path] = body
            if self.admin_key and request.headers.get("Authorization") != f"Bearer {self.admin_key}":
                return _captured("error_admin_key_required", "sglang")
        if (status := self.failing.get(path)) is not None:
            return web.json_response({"error": {"message": "it broke"}}, status=status)
        if path == "/inference/v1/generate" and not self.token_path:
            return _captured("error_scale_out_disabled")
        reply = await (self._generate(path, body) if generates else self._control(path, body))
        return reply if isinstance(reply, web.Response) else web.json_response(reply)

    async def _control(self, path, body):
        match path:
            case "/v1/models":
                card = {"id": self.renamed or self.model, "owned_by": self.kind, "max_model_len": 4096}
                return {"data": [card, *({"id": name, "parent": self.model} for name in self.adapters)]}
            case "/weight_info" | "/model_info" | "/server_info" | "/health":
                usual = {"weight_version": self.label, "tp_size": 1, "enable_deterministic_inference": True}
                return usual | (self.settings if self.kind == "sglang" else {"vllm_config": self.settings})
            case "/get_world_size":
                return {"world_size": 1}
            case "/init_weight_transfer_engine" if "master_port" in body["init_info"]:
                self._groups["vllm"] = await asyncio.to_thread(Communicator, body["init_info"])
            case "/update_weights":
                assert self.paused and [call for call in self.calls if call.endswith("_weight_update")][-1].startswith(
                    "/start"
                )
                info = body["update_info"]
                if "ipc_handles_pickled" in info:  # of the test's own trainer
                    handles = pickle.loads(base64.b64decode(info["ipc_handles_pickled"]))
                    bucket = dict(zip(info["names"], [handle[self.gpu][0] for handle in handles], strict=True))
                else:
                    bucket = await asyncio.to_thread(_receive, self._groups["vllm"].group, info)
                self._take_bucket(bucket)
            case "/pause" | "/pause_generation":
                self._going.clear(), self._pausing.set()
            case "/resume" | "/continue_generation":
                self._pausing = asyncio.Event() if self.paused else self._pausing
                self._going.set()
            case "/collective_rpc" | "/update_weights_from_disk":
                assert self.paused
                folder = Path(body.get("model_path") or body["kwargs"]["weights_path"])
                assert json.loads((folder / "config.json").read_text())["model_type"]
                self.received = {
                    k: v for file in folder.glob("*.safetensors") for k, v in safetensors.torch.load_file(file).items()
                }
                self._load(self.received)
                self.label = body.get("weight_version", self.label)
                self.renamed = body.get("model_path")
            case "/update_weight_version":
                self.label = body["new_version"]
            case "/v1/load_lora_adapter" | "/load_lora_adapter":
                if body["lora_name"] in self.adapters:
                    return web.json_response({"error": {"message": "it is there"}}, status=400)
                self.received = safetensors.torch.load_file(Path(body["lora_path"], "adapter_model.safetensors"))
                self.adapters[body["lora_name"]] = float(self.received[min(self.received)].flatten()[0])
                config = json.loads(Path(body["lora_path"], "adapter_config.json").read_text())
                self._adapter_files[body["lora_name"]] = self.received, config
            case "/v1/unload_lora_adapter" | "/unload_lora_adapter":
                del self.adapters[body["lora_name"]]
            case "/init_weights_update_group":
                self._groups[body["group_name"]] = await asyncio.to_thread(_join, body)
            case "/update_weights_from_distributed":
                assert self.paused and [call for call in self.calls if call.endswith("_weight_update")][-1].startswith(
                    "/begin"
                )
                self._take_bucket(await asyncio.to_thread(_receive, self._groups[body["group_name"]], body))
            case "/destroy_weights_update_group":
                self._groups.pop(body["group_name"], None)
        return {"success": True}

    def _take_bucket(self, bucket):
        self.buckets.append(bucket)
        self.received |= bucket
        self._load(bucket)

    def _load(self, tensors):
        self._loaded |= {name: tensor for name, tensor in tensors.items() if not self.skips(name)}
        self.weights = float(self._loaded[NORM][0]) if NORM in self._loaded else self.weights

    def served_model(self, adapter=None):
        """Its checkpoint with the tensors that it has loaded. Like vLLM, it skips an adapter's unknown layers."""
        files = Path(self.model).glob("*.safetensors")
        tensors = {name: one.float() for file in files for name, one in safetensors.torch.load_file(file).items()}
        tensors |= {name: tensor.float() for name, tensor in self._loaded.items()}
        config = transformers.AutoConfig.from_pretrained(self.model)
        factors, lora = self._adapter_files.get(adapter, ({}, None))
        for name, first in factors.items():
            own = name.removeprefix("base_model.model.").replace("lora_A.", "")
            if own in tensors and not self.skips(own) and own.split(".")[-2] in lora["target_modules"]:
                change = factors[name.replace("lora_A", "lora_B")] @ first * lora["lora_alpha"] / lora["r"]
                tensors[own] = tensors[own] + (change.T if lora["fan_in_fan_out"] else change)
        has_vision = hasattr(config, "vision_config")
        kinds = (
            transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            if has_vision
            else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        )
        return kinds[type(config)].from_pretrained(None, config=config, state_dict=tensors, dtype=torch.float32)

    @torch.no_grad()
    def _score(self, ids, adapter, body=None):
        self.scored += 1
        logits = self.served_model(adapter)(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
        if body:  # its prompts are prefixes of the first
            wanted = body["logprob_token_ids"]
            found = logits.log_softmax(-1)[:, wanted].tolist()
            tops = [
                {
                    f"token_id:{token}": one + self._dice.gauss(0, self.noise)
                    for token, one in zip(wanted, row, strict=True)
                }
                for row in (found[len(prompt) - 1] for prompt in body["prompt"])
            ]
            return {"choices": [{"finish_reason": "length", "logprobs": {"top_logprobs": [top]}} for top in tops]}
        logprobs = logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()
        pairs = [(token, one + self._dice.gauss(0, self.noise)) for token, one in zip(ids[1:], logprobs, strict=True)]
        if self.kind == "sglang":
            entries = [[None, ids[0], None], *([logprob, token, None] for token, logprob in pairs)]
            return {"meta_info": {"finish_reason": {"type": "length"}, "input_token_logprobs": entries}}
        entries = [None, *({token: {"logprob": logprob}} for token, logprob in pairs)]
        return {"choices": [{"finish_reason": "length", "prompt_logprobs": entries}]}

    async def _generate(self, path, body):
        ids, options = (
            body.get("input_ids") or body.get("token_ids") or body["prompt"],
            body.get("sampling_params", body),
        )
        if body.get("logprobs") == 1 or "top_logprobs_num" in body:
            return self._probed(options)
        adapter = body.get("lora_path") or (body.get("model", self.model) != self.model and body["model"])
        if "logprob_token_ids" in body:
            return self._score(ids[0], adapter, body)
        if "prompt_logprobs" in body and adapter:  # as on a CPU, if other requests are running
            return _captured("error_engine_dead")
        if "prompt_logprobs" in body or "logprob_start_len" in body:
            return self._score(ids, adapter)
        urls = body.get("image_data") or [part["url"] for part in body.get("content_parts", ())]
        ids = self.expand(ids, urls) if urls else ids
        self.requests.append((ids, options, path))
        if self.paused and self.refuses_while_paused:
            return web.json_response({"error": "paused"}, status=503)
        await self._going.wait()
        if adapter and adapter not in self.adapters:
            return _captured("error_lora_after_unload")
        if isinstance(fault := self.fault(ids), str):
            return await asyncio.sleep(3600) if fault == "hang" else _captured(fault, self.kind)
        whole = self.answer(ids, options.get("seed", options.get("sampling_seed")))
        tokens = whole[: options.get("max_tokens") or options["max_new_tokens"]]
        weights, label = self.adapters[adapter] if adapter else self.weights, self.label
        made = await self._decode(len(tokens))
        reason = "abort" if made < len(tokens) else "stop" if tokens[-1] == EOS else "length"
        await asyncio.sleep(self.late_seconds * (reason == "abort"))
        first = body.get("routed_experts_start_len", options.get("routed_experts_prompt_start"))
        read = [*ids, *tokens[:made]][:-1]
        experts = None if first is None else np.array([routed(*one) for one in enumerate(read)][first:], np.int32)
        found = {"tokens": tokens[:made], "logprobs": [-weights / 100] * made, "reason": reason, "experts": experts}
        reply = self._reply(path, label, **found | (fault or {}))
        reply.get("meta_info", {}).update({} if reason == "abort" else {"prompt_tokens": len(ids)})
        return reply | {"prompt_token_ids": ids}

    async def _decode(self, count):
        """How many tokens come before the next pause."""
        if not self.token_seconds:
            return count
        pausing = self._pausing
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        async with self._slots:
            began = time.monotonic()
            try:
                await asyncio.wait_for(pausing.wait(), count * self.token_seconds)
                count = min(int((time.monotonic() - began) / self.token_seconds), count - 1)
            except TimeoutError:
                pass
        self.running, self.busy_seconds = self.running - 1, self.busy_seconds + count * self.token_seconds
        return count

    def _reply(self, path, label, tokens, logprobs, reason, experts):
        spans = [{"version": label, "start": 0, "end": len(tokens)}]
        if self.kind == "sglang":
            meta = {"finish_reason": {"type": reason}, "weight_versions": spans}
            meta["output_token_logprobs"] = [[*pair, None] for pair in zip(logprobs, tokens, strict=False)]
            meta["routed_experts"] = "" if experts is None else base64.b64encode(experts.tobytes()).decode()
            meta |= {"spec_verify_ct": 2, "spec_num_proposed_drafts": 6, "spec_num_correct_drafts": 3}
            return {"output_ids": tokens, "meta_info": meta}
        choice = {"finish_reason": reason, "token_ids": tokens, "logprobs": {"token_logprobs": logprobs}}
        if path != "/v1/completions":
            content = [{"token_id": token, "logprob": one} for token, one in zip(tokens, logprobs, strict=False)]
            choice |= {"logprobs": {"content": content}, "weight_versions": spans}
        if experts is not None:
            np.save(stream := io.BytesIO(), experts.astype(np.uint16))
            choice["routed_experts"] = base64.b64encode(stream.getvalue()).decode()
        drafts = {"num_spec_steps": 2, "num_draft_tokens": 6, "num_accepted_draft_tokens": 3}
        return {"choices": [choice], "metrics": {"speculative_decoding": drafts}}

    def _probed(self, options):
        """`logprobs` is `raw`, `tempered`, or `processed`, which also takes top_k into account."""
        logits = torch.linspace(0, 3, 50) / (1 if self.logprobs == "raw" else options["temperature"])
        kept = logits[-options["top_k"] :] if self.logprobs == "processed" and options["top_k"] > 0 else logits
        best = float(kept.log_softmax(0).max())
        if self.kind == "sglang":
            return {"meta_info": {"finish_reason": {"type": "length"}, "output_top_logprobs": [[[best, 7, None]]]}}
        return {"choices": [{"finish_reason": "length", "logprobs": {"top_logprobs": [{"a": best}]}}]}


def _captured(name, engine="vllm"):
    response = captured(name, engine)["response"]
    return web.json_response(response["body"], status=response["status"])


def _join(body):
    """Through the helper of torch that SGLang calls, so that the store's prefixes are not our own guess."""
    place, name = (body["rank_offset"], body["world_size"]), body["group_name"]
    store = next(c10d.rendezvous(f"tcp://{body['master_address']}:{body['master_port']}", *place))[0]
    own_name = _OwnName(f"{name} {place[0]}")
    store, options = c10d.PrefixStore(name, store), {"group_name": own_name, "timeout": timedelta(seconds=20)}
    group = c10d._new_process_group_helper(*place[::-1], [], c10d.Backend(body["backend"]), store, **options)[0]
    # torch is to forget the group, which then ends with its stub.
    world = c10d._world
    for table in (world.pg_map, world.pg_names, world.pg_backend_config):
        del table[group]
    for tag in (world.pg_to_tag.pop(group), ""):
        world.tags_to_pg[tag].remove(group)
    c10d._unregister_process_group(own_name)
    return group


class _OwnName(str):
    """torch wants a name of its own for each group. The store's prefix, an f-string, gets the shared name."""

    def __format__(self, specification):
        return self.partition(" ")[0]


class Communicator:
    """Stands in for vLLM's NCCL communicator, on either side."""

    disabled, device = False, torch.device("cpu")

    def __init__(self, info):
        rank, size = info.get("rank_offset", 0), info["world_size"]
        store = torch.distributed.TCPStore(
            info["master_address"], info["master_port"], size, not rank, timedelta(seconds=20)
        )
        self.group = torch.distributed.ProcessGroupGloo(store, rank, size, timedelta(seconds=20))

    def broadcast(self, tensor, src):
        self.group.broadcast(tensor, src).wait()

    def destroy(self):
        self.group.abort()


def _receive(group, body):
    listed = zip(body["names"], body.get("dtypes") or body["dtype_names"], body["shapes"], strict=True)
    bucket = {name: torch.empty(shape, dtype=getattr(torch, dtype)) for name, dtype, shape in listed}
    for tensor in bucket.values():
        group.broadcast(tensor, 0).wait()
    return bucket
