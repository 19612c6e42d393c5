"""Against real servers of SmolLM2-135M-Instruct, which you start. docs/engines.md says how: `make test-servers`."""

import json
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import SMOL, chat, texts
from teaching import STATES

from stepfeed import EngineError, Feed
from stepfeed.teacher import Teacher

pytestmark = pytest.mark.real


def given(request, name):
    if (value := request.config.getoption(name)) is None:
        pytest.skip(f"needs a real server: make test-servers ARGS='{name} URL'")
    return value


@pytest.fixture
def extracting(request):
    url, folder, master = given(request, "--teacher"), *map(request.config.getoption, ("--folder", "--mooncake"))
    mooncake = {"master_server_address": master, "local_hostname": "127.0.0.1", "local_buffer_size": 1 << 28}
    return {"urls": [url], "strict": True} | ({"mooncake": mooncake} if master else {"shared_storage_path": folder})


def batches_of(**teacher):
    """Chats share their system prompt, and the second pass all of it, which puts the prefix cache to work."""
    said = texts(24, words=60)
    records = [chat(*said[n : n + 2]) for n in range(0, 24, 2)]
    options = {"tokenizer": SMOL, "seq_len": 512, "batch_size": 2, "epochs": 2}
    with Feed(records, teacher=Teacher(SMOL, dtype="float32", **teacher), **options) as feed:
        return list(feed), feed.stats()["teacher"]


def test_the_states_of_vllm_equal_the_embedded_engines(extracting, request):
    (served, counts), (embedded, _) = batches_of(**extracting), batches_of()
    assert (counts["generated"], counts["retries"]) == (24, 0)
    errors = []
    for theirs, ours in zip(served, embedded, strict=True):
        found, expected = (torch.cat([batch[key] for key in STATES], -1)[ours.token_mask] for batch in (theirs, ours))
        found, expected = found.unflatten(-1, (4, -1)), expected.unflatten(-1, (4, -1))
        errors.append((found - expected).norm(dim=-1) / expected.norm(dim=-1))
    print(f"error by token and layer: median {torch.cat(errors).median():.1e}, most {torch.cat(errors).max():.1e}")
    assert torch.cat(errors).max() < request.config.getoption("--tolerance")


def test_nothing_is_left_behind_also_after_timeouts(extracting):
    impatient = extracting | {"strict": False, "retries": 0, "timeout": 0.05, "max_failures": 100}
    with pytest.warns(match="timeout"):
        with Feed(
            [{"input_ids": list(range(400))}], seq_len=400, batch_size=1, teacher=Teacher(SMOL, **impatient)
        ) as feed:
            for _ in range(40):  # the handshake needs time too
                assert feed[0].lost_tokens == 399
                time.sleep(0.25)
            batches_of(**extracting)  # queued behind those that were given up
    if "mooncake" in extracting:
        from mooncake.store import MooncakeDistributedStore

        store, master = MooncakeDistributedStore(), extracting["mooncake"]["master_server_address"]
        store.setup("127.0.0.1", "P2PHANDSHAKE", 0, 1 << 24, "tcp", "", master)
        assert store.remove_by_regex(".*stepfeed.*", force=True) == 0
    else:
        assert not list(Path(extracting["shared_storage_path"]).glob("*stepfeed*"))


def test_other_layers_than_the_servers_are_refused(extracting):
    """It needs VLLM_SERVER_DEV_MODE=1."""
    with pytest.raises(EngineError, match=r"extracts the layers \[2, 15, 27, 30\]"):
        batches_of(**extracting, layers=[1, 14, 26])


def test_vllm_accepts_the_drafts_of_the_example(request):
    url, prompts = given(request, "--drafter"), Path(__file__).parent.parent / "runs" / "drafter" / "test.jsonl"

    def counters():
        lines = urllib.request.urlopen(f"{url}/metrics").read().decode().splitlines()
        names = [f"vllm:spec_decode_num_{name}_total{{" for name in ("accepted_tokens", "drafts")]
        return torch.tensor([sum(float(line.split()[-1]) for line in lines if line.startswith(name)) for name in names])

    def ask(line):
        body = {"model": SMOL, "messages": json.loads(line)["messages"][:1], "temperature": 0, "max_tokens": 128}
        headers = {"Content-Type": "application/json"}
        urllib.request.urlopen(urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers))

    before = counters()
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(ask, prompts.read_text().splitlines()))
    accepted, drafts = (counters() - before).tolist()
    print(f"acceptance length {1 + accepted / drafts:.3f}, over {drafts:.0f} drafts")
    assert 1 + accepted / drafts >= 1.5
