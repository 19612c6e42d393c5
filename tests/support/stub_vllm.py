"""A stand-in for a vLLM that extracts hidden states. Its replies are captured ones, and its faults are to order."""

import asyncio
import copy
import fcntl
import json
import os
import threading
import uuid
import zlib
from pathlib import Path

import safetensors.torch
import torch
from aiohttp import web

CAPTURES = Path(__file__).parents[1] / "captures"


def captured(name, engine="vllm"):
    return json.loads((CAPTURES / engine / f"{name}.json").read_text())


def fake_states(ids, slots, hidden):
    """`[tokens, slots, hidden]`. As real ones do, each depends on its token and on all before it."""
    sums = torch.tensor(ids).cumsum(0)[:, None, None]
    return (sums * 7 + torch.arange(slots)[:, None] * 31 + torch.arange(hidden)) % 251 / 64 - 2


class Served:
    """An aiohttp application on a loopback port, in a thread."""

    def __init__(self, routes, port=0):
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        self._routes, self.port, self._runner = routes, port, None
        self.start()

    def start(self):
        async def listen():
            app = web.Application(client_max_size=1 << 26)
            app.add_routes(self._routes)
            self._runner = web.AppRunner(app, shutdown_timeout=0.01, access_log=None)
            await self._runner.setup()
            await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=4096).start()
            self.port = self._runner.addresses[0][1]

        self.run(listen())
        self.url = f"http://127.0.0.1:{self.port}"

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self.loop).result(60)

    def die(self):
        if self._runner is not None:
            self.run(self._runner.cleanup())
            self._runner = None

    def close(self):
        async def cancel():
            for task in (tasks := asyncio.all_tasks() - {asyncio.current_task()}):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        self.die()
        self.run(cancel())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()


class StubVllm(Served):
    """`fault(ids, attempt)` names what goes wrong with a request, and `delay(ids)` gives its seconds.

    With a `store`, states go there in Mooncake's layout of that `version`, and otherwise to files in `folder`.
    """

    def __init__(
        self, model, folder, slots, hidden, *, api_key=None, store=None, version="0.9", dtype=torch.float32, port=0
    ):
        self.model, self.folder, self.slots, self.hidden, self.dtype = str(model), Path(folder), slots, hidden, dtype
        self.api_key, self.store, self.version = api_key, store, version
        self.fault, self.delay = (lambda ids, attempt: None), (lambda ids: 0)
        self.prompts, self.bodies, self.peers, self.greetings, self.running, self.most_running = [], [], set(), 0, 0, 0
        self._writers = set()
        self.folder.mkdir(exist_ok=True)
        super().__init__(
            [web.get("/v1/models", self._models), web.post("/v1/{chat:(chat/)?}completions", self._complete)], port
        )

    def states(self, ids):
        return fake_states(ids, len(self.slots), self.hidden).to(self.dtype)

    async def _models(self, request):
        self.greetings += 1
        if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        reply = captured("models")["response"]["body"]
        reply["data"][0] |= {"id": "served", "root": self.model}
        return web.json_response(reply)

    async def _complete(self, request):
        body = await request.json()
        ids = self.tokenize(body["messages"]) if request.match_info["chat"] else body["prompt"]
        fault = self.fault(ids, self.prompts.count(ids) if len(self.prompts) < 1000 else 0)
        self.prompts.append(ids), self.bodies.append(body), self.peers.add(request.transport.get_extra_info("peername"))
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            await asyncio.sleep(3600 if fault == "hang" else self.delay(ids))
        finally:
            self.running -= 1
        if fault in ("error_engine_dead", "error_token_out_of_vocab", "error_unknown_model"):
            response = captured(fault)["response"]
            return web.json_response(response["body"], status=response["status"])
        if fault == "not json":
            return web.Response(text="<html>")
        tensors = {"hidden_states": self.states(ids), "token_ids": torch.tensor(ids)}
        if fault in ("nan", "inf", "-inf"):
            tensors["hidden_states"][-1, -1, -1] = float(fault)
        for zeros, where in (("zero", ...), ("zero layer", (slice(None), 1)), ("zero end", -1)):
            if fault == zeros:
                tensors["hidden_states"][where] = 0
        tensors["token_ids"][-1] += fault == "wrong ids"
        tensors["hidden_states"] = tensors["hidden_states"][fault == "short" :, fault == "few layers" :].contiguous()
        name = f"cmpl-{body.get('request_id', 'x')}-0-{uuid.uuid4().hex[:8]}"
        reply = copy.deepcopy(_REPLY)
        (reply if request.match_info["chat"] else reply["choices"][0])["prompt_token_ids"] = (
            ids[:-1] if fault == "wrong echo" else ids
        )
        reply["kv_transfer_params"] = (self._to_file if self.store is None else self._to_store)(name, tensors, fault)
        if isinstance(fault, dict) or fault == "plain":
            reply["kv_transfer_params"] = None if fault == "plain" else fault
        return web.json_response(reply)

    def _later(self, seconds, work):
        async def wait():
            await asyncio.sleep(seconds)
            work()

        self._writers.add(task := self.loop.create_task(wait()))
        task.add_done_callback(self._writers.discard)

    def _to_file(self, name, tensors, fault):
        path, data = self.folder / f"{name}.safetensors", safetensors.torch.save(tensors)
        if isinstance(fault, dict) or fault == "plain":
            return None
        if fault == "no lock":
            self._later(0.2, lambda: path.write_bytes(data[:-5])), self._later(0.5, lambda: path.write_bytes(data))
            return {"hidden_states_path": str(path)}
        lock = os.open(f"{path}.lock", os.O_CREAT | os.O_WRONLY)
        fcntl.flock(lock, fcntl.LOCK_EX)
        if fault == "late":
            path.write_bytes(data[:20])

        def write():
            if fault != "no file":
                path.write_bytes(data[:-5] if fault == "cut" else data)
            os.close(lock)

        self._later(0.6 if fault == "late" else 0, write)
        return {"hidden_states_path": str(path)}

    def _to_store(self, name, tensors, fault):
        raw = {key: tensor.view(torch.uint8).numpy().tobytes() for key, tensor in tensors.items()}
        listed = {key: {"shape": list(tensor.shape), "dtype": str(tensor.dtype)} for key, tensor in tensors.items()}
        if self.version == "0.7":
            for key, data in raw.items():
                listed[key]["checksum"] = f"{zlib.crc32(data) ^ (fault == 'cut'):08x}"
            manifest = {"version": 1, "status": "ok", "tensors": listed}
            manifest = {"version": 1, "status": "error", "error": "it broke"} if fault == "no file" else manifest
            objects = {f"{name}:{key}": data for key, data in (raw | {"meta": json.dumps(manifest).encode()}).items()}
            handle = {"handle": name}
        else:
            whole = b""
            for key, data in raw.items():
                listed[key] |= {"nbytes": len(data), "offset": len(whole)}
                whole += data + bytes(-len(data) % 64)
            objects = {name: whole[:-70] if fault == "cut" else whole}
            objects = {f"{name}:error": b'{"error": "it broke"}'} if fault == "no file" else objects
            handle = {"handle": name, "version": 1, "tensors": listed, "metadata": {"total_aligned_bytes": len(whole)}}
        self._later(0.6 if fault == "late" else 0.005, lambda: self.store.update(objects))
        return handle


_REPLY = captured("hidden_states_file")["response"]["body"]


class FakeStore(dict):
    """What stepfeed uses of `mooncake.store`, which stands for its client too."""

    refusals = 0

    def MooncakeDistributedStore(self):
        return self

    def setup(self, *settings):
        self.settings, self.refusals = settings, self.refusals - 1
        return -1 if self.refusals >= 0 else 0

    def is_exist(self, key):
        return int(key in self)

    def get(self, key):
        return super().get(key, b"")

    def remove(self, key, force):
        return -704 if self.pop(key, None) is None else 0

    def remove_by_regex(self, pattern, force):
        return 0
