"""Hidden states, beside speculators' loader. The corpus here is JSONL with `messages`.

The server is a stub in a process of its own: it answers after a delay and writes made-up states of SmolLM2's size.
"""

import asyncio
import itertools
import json
import multiprocessing
import random
import socket
import struct
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from harness import SMOL, Watch, compare, feed_class, main, once, records_of

SLOTS, HIDDEN, ROW, WORKERS = 4, 576, 4096, 2
LATENCY, TAIL, TAIL_SHARE = 0.05, 0.5, 0.02
_VALUES = (np.random.default_rng(0).standard_normal(ROW * SLOTS * HIDDEN, np.float32).view(np.uint32) >> 16).astype(
    "<u2"
)


def _write_states(path, ids):
    size, tokens = 2 * len(ids) * SLOTS * HIDDEN, np.array(ids, "<i8")
    head = {
        "token_ids": {"dtype": "I64", "shape": [len(ids)], "data_offsets": [0, tokens.nbytes]},
        "hidden_states": {
            "dtype": "BF16",
            "shape": [len(ids), SLOTS, HIDDEN],
            "data_offsets": [tokens.nbytes, tokens.nbytes + size],
        },
    }
    text = json.dumps(head).encode().ljust(248)
    with open(path, "wb") as file:
        file.writelines([struct.pack("<Q", len(text)), text, tokens, _VALUES[: size // 2]])


def _serve(listener, folder):
    from aiohttp import web

    async def models(request):
        return web.json_response({"object": "list", "data": [{"id": SMOL, "object": "model"}]})

    async def complete(request):
        ids, path = (await request.json())["prompt"], f"{folder}/{uuid.uuid4().hex}.safetensors"
        await asyncio.sleep(TAIL if random.random() < TAIL_SHARE else LATENCY)
        _write_states(path, ids)
        choice = {"index": 0, "text": "", "finish_reason": "length", "prompt_token_ids": ids}
        return web.json_response({"choices": [choice], "kv_transfer_params": {"hidden_states_path": path}})

    random.seed(0)
    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/v1/completions", complete)])
    web.run_app(app, sock=listener, print=None)


@contextmanager
def _server(scratch):
    (folder := scratch / "transfer").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (process := multiprocessing.Process(target=_serve, args=(listener, folder))).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1", folder
        finally:
            process.kill()


def _dataset(files, scratch, count):
    """As speculators prepares one. Each row begins with a token of its own, so that none is a cache hit for another."""
    import datasets

    from stepfeed import Feed

    options = {"seq_len": ROW, "batch_size": 1, "packing": "none", "tensors": "numpy", "cache_dir": scratch / "chunks"}
    with Feed(list(records_of(files)), tokenizer=SMOL, **options) as feed:
        documents = [
            (b["input_ids"][b.token_mask].tolist(), b.loss_mask[b.token_mask].astype(int).tolist()) for b in feed
        ]
    rows = [
        {"input_ids": [number, *ids[1:]], "loss_mask": mask, "seq_len": len(ids)}
        for number, (ids, mask) in zip(range(count), itertools.cycle(documents))
    ]
    datasets.disable_progress_bars()
    datasets.Dataset.from_list(rows).with_format("torch").save_to_disk(scratch / "dataset")
    return scratch / "dataset", rows


def _consume(batches, seconds, step_seconds=0.0):
    """From the first batch on, so that starting workers counts for nobody. Both end with shifted batches.

    speculators shifts in its workers. `shifted()` is the trainer's to call, on its device, so its time is told apart.
    """
    batches = iter(batches)
    next(batches)
    shifting = 0.0
    watch, samples, tokens, steps, waited, asked = Watch(), 0, 0, 0, 0.0, time.perf_counter()
    for batch in batches:
        waited += (given := time.perf_counter()) - asked
        batch = batch if isinstance(batch, dict) else batch.shifted()
        shifting += time.perf_counter() - given
        assert batch["hidden_states"].shape == (1, ROW, (SLOTS - 1) * HIDDEN)
        spans = int(batch["document_ids"].max()) + 1
        samples, tokens, steps = samples + spans, tokens + int((batch["document_ids"] >= 0).sum()) + spans, steps + 1
        time.sleep(step_seconds)
        if watch.seconds > seconds:
            break
        asked = time.perf_counter()
    rates = {"samples/s": samples / watch.seconds, "ktok/s": tokens / watch.seconds / 1e3}
    rates["shift %"] = 100 * shifting / watch.seconds
    return rates | {"wait %": 100 * waited / watch.seconds, "fill %": 100 * tokens / (steps * ROW)}


def stepfeed_states(dataset, options, *timing):
    from stepfeed.teacher import Teacher

    teacher = Teacher(SMOL, strict=True, **options)
    with feed_class()(dataset, seq_len=ROW, batch_size=1, workers=WORKERS, teacher=teacher, epochs=1000) as feed:
        return _consume(feed, *timing)


def speculators_states(dataset, url, workers, *timing):
    from speculators.models.eagle3.data import shift_batch
    from speculators.train.data import ArrowDataset
    from speculators.train.dataloader import _limit_worker_threads, _setup_dataloader

    _limit_worker_threads()
    data = ArrowDataset(ROW, dataset, vllm_endpoint=url, on_missing="generate" if url else "raise")
    loader = _setup_dataloader(data, ROW, HIDDEN, num_workers=workers, preprocess=shift_batch)
    return _consume(itertools.chain.from_iterable(itertools.repeat(loader)), *timing)


def _served(files, scratch, step_seconds, figure):
    dataset, timing = _dataset(files, scratch, 20_000)[0], (60 if step_seconds else 15, step_seconds)
    with _server(scratch) as (url, folder):
        options = {"urls": [url], "shared_storage_path": folder}
        contenders = {
            f"stepfeed, {WORKERS} workers": (stepfeed_states, dataset, options, *timing),
            f"speculators, {WORKERS} workers": (speculators_states, dataset, url, WORKERS, *timing),
        }
        if not step_seconds:
            contenders["speculators, its default 12 workers"] = (speculators_states, dataset, url, 12, *timing)
            contenders["stepfeed, held to 12 requests at once"] = (
                stepfeed_states,
                dataset,
                options | {"concurrency": 12},
                *timing,
            )
        compare(contenders, figure)


def served(files, scratch):
    """as fast as batches come, from a server that takes 50 ms, and 500 ms for one request in fifty"""
    _served(files, scratch, 0, "samples/s")


def waiting(files, scratch):
    """the same server, and a trainer that takes 100 ms for a step of 4,096 tokens"""
    _served(files, scratch, 0.1, "wait %")


def fill_cache(dataset, options):
    from stepfeed.teacher import Teacher

    return {"steps": sum(1 for _ in feed_class()(dataset, seq_len=ROW, batch_size=1, teacher=Teacher(SMOL, **options)))}


def cached(files, scratch):
    """from files in the page cache"""
    dataset, rows = _dataset(files, scratch, 3000)
    (dataset / "hidden_states").mkdir()
    for number, row in enumerate(rows):
        _write_states(Path(dataset, "hidden_states", f"hs_{number}.safetensors"), row["input_ids"])
    plain, fp8 = {"cache": scratch / "states"}, {"cache": scratch / "states", "cache_fp8": True}
    with _server(scratch) as (url, folder):
        for options in (plain, fp8):
            once(fill_cache, dataset, options | {"urls": [url], "shared_storage_path": folder})
    only = {"on_missing": "raise"}
    contenders = {
        "stepfeed, its cache": (stepfeed_states, dataset, plain | only, 10),
        "stepfeed, speculators' files": (stepfeed_states, dataset, {"stored": True} | only, 10),
        "stepfeed, its cache in FP8": (stepfeed_states, dataset, fp8 | only, 10),
        f"speculators, {WORKERS} workers": (speculators_states, dataset, None, WORKERS, 10),
        "speculators, no workers": (speculators_states, dataset, None, 0, 10),
    }
    compare(contenders, "ktok/s")


if __name__ == "__main__":
    main([served, waiting, cached], globals())
