"""Replies that are late, lost or cut, and the limits of servers and of the machine."""

import asyncio
import resource
import subprocess
import sys

import pytest
from support import wait_until
from support.rollouts import assert_versions_true
from support.stub_policy import EOS

from stepfeed import EngineError, StepfeedWarning


@pytest.mark.parametrize("variant", ["vllm", "vllm without labels", "sglang"])
def test_an_aborted_reply_that_comes_late_keeps_its_tokens(arena, variant):
    server = arena.server(variant.split()[0], token_seconds=0.02)
    server.late_seconds, server.token_path = 0.5, "without" not in variant
    server.answer = lambda ids, seed: [EOS] if ids[0] == 5 else [*range(max(ids[-1] + 1, 250), 280), EOS]
    prompts = [{"input_ids": [5 + number], "number": number} for number in range(2)]
    options = {"groups_per_step": 1, "max_staleness": 1, "max_new_tokens": 40, "shuffle": False}
    rollouts = arena.rollouts(server, sources=prompts, prove_weights=False, **options)
    next(rollouts), wait_until(lambda: server.running == 3)
    server.run(asyncio.sleep(0.1))
    arena.publish(rollouts)
    assert_versions_true([batch := next(rollouts)], 1)
    assert batch["versions"].unique().tolist() == [-1, 0, 1] and not rollouts.stats()["lost_replies"]


def test_a_reply_that_never_comes_after_an_update_is_counted_and_asked_for_again(arena, monkeypatch):
    monkeypatch.setattr("stepfeed.rollouts.fleet._LATE_SECONDS", 0.2)
    server = arena.server()
    server.fault = lambda ids: "hang" if ids[0] == 6 and server.weights == 1 else None
    prompts = [{"input_ids": [5 + number], "number": number} for number in range(2)]
    rollouts = arena.rollouts(server, sources=prompts, groups_per_step=1, max_staleness=1, shuffle=False)
    next(rollouts), wait_until(lambda: len(server.requests) == 6)
    arena.publish(rollouts)
    assert next(rollouts)["versions"].max() == 1 and rollouts.stats()["lost_replies"] == 3


@pytest.mark.parametrize("limits", [(20, 14), (99, 10)])
def test_sglangs_own_limits_are_heeded(arena, limits):
    server = arena.server("sglang")
    server.settings = dict(zip(("max_req_len", "max_req_input_len"), limits, strict=True))
    with pytest.raises(EngineError, match=f"takes {limits[0]} tokens in all"):
        next(arena.rollouts(server))


def test_an_answer_that_a_server_cuts_short_is_reported(arena):
    (server := arena.server()).answer = lambda ids, seed: [50, 51]
    with pytest.warns(StepfeedWarning, match="has cut an answer short"):
        next(rollouts := arena.rollouts(server))
    assert rollouts.stats()["cut_by_server"] == 6


def test_the_limit_on_open_files_is_raised(arena):
    server = arena.server(token_seconds=0.1)
    program = f"""
import resource
from stepfeed.rollouts import Rollouts
resource.setrlimit(resource.RLIMIT_NOFILE, (64, {resource.getrlimit(resource.RLIMIT_NOFILE)[1]}))
sizes = dict(group_size=50, groups_per_step=2, max_new_tokens=4, seq_len=64, retries=0, reward=lambda *_: 0)
sizes |= dict(run_dir="run", tensors="numpy")
rollouts = Rollouts("prompts.jsonl", model={str(arena.model)!r}, urls={server.url!r}, **sizes)
next(rollouts)
"""
    subprocess.run([sys.executable, "-c", program], cwd=arena.folder, timeout=120, check=True)
    assert server.most_running > 64
