"""Servers that the rollouts start and end themselves."""

import contextlib
import os
import signal

import pytest
from support import forked_python, import_path, is_alive, wait_until
from support.rollouts import assert_versions_true, with_lora
from transformers import AutoModelForImageTextToText

from stepfeed import ConfigError, EngineError
from stepfeed.rollouts import Launch

FAKE_SERVER = """
import os, subprocess, sys, time
flags = sys.argv[1:]
assert "RANK" not in os.environ and "--crash" not in flags, "told to crash"
from support.stub_policy import StubPolicy
child = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"])
print("pids", os.getpid(), child.pid, "on", os.environ["CUDA_VISIBLE_DEVICES"], *flags, flush=True)
server = StubPolicy(flags[flags.index("--model-path") + 1], "sglang", port=int(flags[flags.index("--port") + 1]))
server.admin_key = next(flag for flag in flags if flag.startswith("--admin-api-key=")).partition("=")[2]
time.sleep(600)
"""


@pytest.fixture
def fake_sglang(tmp_path):
    (tmp_path / "fake" / "sglang").mkdir(parents=True)
    (tmp_path / "fake" / "sglang" / "launch_server.py").write_text(FAKE_SERVER)
    return {"env": import_path(tmp_path / "fake"), "devices": [0, 1, 2, 3, 4]}


def launched_in(folder):
    logs = [log.read_text().partition("pids ")[2].split() for log in sorted(folder.glob("run/servers/*.log"))]
    return logs, lambda: [pid for log in logs for pid in map(int, log[:2]) if is_alive(pid)]


def test_launched_servers_get_their_devices_and_end_with_all_their_processes(arena, fake_sglang, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    with arena.rollouts(launch=Launch("sglang:d2t2", **fake_sglang)) as rollouts:
        assert_versions_true(arena.run(rollouts, 2), 0)
        logs, alive = launched_in(arena.folder)
        assert [log[3] for log in logs] == ["1,2", "3,4"] and len(alive()) == 4
        assert "--host 127.0.0.1" in " ".join(logs[0]) and "--tp-size 2" in " ".join(logs[0])
    wait_until(lambda: not alive(), 5)
    with pytest.raises(EngineError, match=r"(?s)server ended.*told to crash"):
        next(
            arena.rollouts(launch=Launch("sglang:d1", args=["--crash"], **fake_sglang), run_dir=arena.folder / "other")
        )
    with pytest.raises(ConfigError, match="needs 8 GPUs"):
        next(arena.rollouts(launch=Launch("sglang:d4t2", **fake_sglang), run_dir=arena.folder / "other"))


def test_launched_servers_end_when_the_run_is_killed(arena, fake_sglang):
    program = f"""
import os
from stepfeed.rollouts import Launch, Rollouts
sizes = dict(groups_per_step=1, max_new_tokens=4, seq_len=64, run_dir="run", tensors="numpy", reward=lambda *_: 0)
launch = Launch("sglang:d1", **{fake_sglang})
next(rollouts := Rollouts("prompts.jsonl", model={str(arena.model)!r}, launch=launch, **sizes))
os.kill(os.getpid(), 9)
"""
    with contextlib.chdir(arena.folder):
        forked_python("-c", program, code=-signal.SIGKILL, timeout=120)
    logs, alive = launched_in(arena.folder)
    assert len(logs) == 1
    wait_until(lambda: not alive(), 20)


@pytest.fixture
def launched(arena, monkeypatch):
    """Gives the command and the environment with which a server is started."""
    python = arena.folder / "python"
    python.write_text('#!/bin/sh\necho "$@"; env | grep -E "^(CUDA|NCCL|VLLM)"'), python.chmod(0o700)
    monkeypatch.setattr(os, "environ", os.environ | {"CUDA_VISIBLE_DEVICES": "4,5,6", "LOCAL_WORLD_SIZE": "2"})

    def said(allocation, launch=(), policy=None, **options):
        with arena.rollouts(launch=Launch(allocation, python=str(python), **dict(launch)), **options) as rollouts:
            with pytest.raises(EngineError, match="server ended"):
                rollouts.publish(policy or arena.policy)
        return (arena.folder / "run" / "servers" / "server-0.log").read_text()

    return said


def test_servers_share_gpus_with_training_only_when_told_to(launched):
    apart = launched("vllm:d1", transport="broadcast")
    assert "-m vllm.entrypoints.cli.main serve " in apart and "CUDA_VISIBLE_DEVICES=6" in apart
    assert '{"backend": "nccl"}' in apart and "INSECURE" not in apart
    with pytest.raises(ConfigError, match=r"would take the GPU\(s\) \['5'\], on which training runs"):
        launched("vllm:d2")
    shared = launched("vllm:d1t2", {"devices": [4, 5]}, transport="broadcast")
    assert all(part in shared for part in ('"ipc"', "VLLM_ALLOW_INSECURE_SERIALIZATION=1", "--gpu-memory-utilization"))
    with pytest.raises(ConfigError, match="share all their GPUs"):
        launched("vllm:d2", {"devices": [5, 6]}, transport="broadcast")
    assert "CUDA_VISIBLE_DEVICES=5" in launched("sglang:d2", {"args": ["--mem-fraction-static=0.3"]})


def test_servers_get_the_revision_the_tower_flag_and_the_trainers_nccl_settings(launched, vlm):
    said = launched("sglang:d1", transport="broadcast")
    assert all(f"{name}={os.environ[name]}" in said for name in ("NCCL_CUMEM_ENABLE", "NCCL_NVLS_ENABLE"))
    policy = with_lora(AutoModelForImageTextToText.from_pretrained(vlm))
    said = launched("vllm:d1", policy=policy, model=vlm, processor=vlm, transport="lora")
    assert "--enable-tower-connector-lora" in said and "--revision" not in said
    said = launched("vllm:d1", model="openai-community/gpt2", prove_weights=False)
    assert len(said.partition("--revision ")[2].split()[0]) == 40
