"""The trainer on several real processes."""

import json
import os
import re
import signal

import pytest
import torch
from support import finish, free_port, lengths_of, numbered, python, start_ranks, wait_until, write_jsonl
from support.forks import NO_GPU
from support.models import tiny_model
from support.training import invoke, latest, losses, metrics, recipe_in, weights

HOOKS = """
import os, pathlib, time
import safetensors.torch

def mark(name):
    pathlib.Path(os.environ["MARKS"], name).touch()

if os.environ.get("STALL_RANK") == os.environ.get("RANK", "none"):
    save, calls = safetensors.torch.save, []
    def stalling(*arguments, **options):
        calls.append(None)
        if len(calls) == 3:
            mark("stalled")
            time.sleep(600)
        return save(*arguments, **options)
    safetensors.torch.save = stalling

def keep(record):
    if os.environ.get("FAIL_RANK") == os.environ.get("RANK", "none") and record.get("last"):
        raise OSError("a fault of this node")
    return record
"""


def train_on(ranks, recipe, *arguments, **options):
    return start_ranks(ranks, "-m", "stepfeed", "train", recipe, *arguments, **options)


@pytest.fixture
def hooked(tmp_path, monkeypatch):
    """Overrides that import `HOOKS` in each process."""
    (tmp_path / "hooks.py").write_text(HOOKS)
    monkeypatch.setenv("MARKS", str(tmp_path))
    return "--set", "data.sources={path: data.jsonl, transform: 'hooks:keep', version: 1}"


@pytest.mark.parametrize(("ranks", "first", "second"), [(3, "ddp", "fsdp"), (2, "fsdp", "ddp")])
def test_killed_during_a_save_and_resumed_on_other_ranks_and_on_one(tmp_path, tiny, hooked, ranks, first, second):
    recipe = recipe_in(
        tmp_path, tiny, save_every=3, micro_batch_size=2, schedule="cosine", weight_decay=0.1, val_every=4
    )
    options = *hooked, "--set", "data.max_steps=24", "--set", "data.batch_size=7", "--set", "data.val_fraction=0.1"
    invoke("train", recipe, *options, "--set", "train.output_dir=whole", "--set", "train.micro_batch_size=7")
    output = tmp_path / "runs" / "recipe"

    processes = train_on(
        ranks, recipe, *options, "--set", f"train.parallel={first}", environment=lambda rank: {"STALL_RANK": "1"}
    )
    try:
        wait_until(
            lambda: ((tmp_path / "stalled").exists() and len(losses(output)) == 12) or processes[0].poll() is not None
        )
    finally:
        for process in processes:
            process.kill()
    finish(processes, -signal.SIGKILL)
    assert latest(output).name == "000002-step-6"

    resuming = recipe, *options, "--set", f"train.parallel={second}", "--stop-at", 17
    if second == "fsdp":  # the real torchrun is slow to start, so once will do
        torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
        python(*torchrun, f"--master-port={free_port()}", "-m", "stepfeed", "train", *resuming, env=os.environ | NO_GPU)
    else:
        finish(train_on(3, *resuming))
    assert latest(output).name.endswith("step-17")
    invoke("train", recipe, *options)

    for key in ("loss", "grad_norm", "val_loss"):
        found, expected = (
            {row["step"]: row[key] for row in metrics(run) if key in row} for run in (output, tmp_path / "whole")
        )
        assert found == pytest.approx(expected, abs=1e-4)
    assert len(losses(output)) == 24
    torch.testing.assert_close(weights(output / "model"), weights(tmp_path / "whole" / "model"), atol=1e-4, rtol=0)


def test_a_sharded_model_with_lora_and_tied_weights_is_exported_whole(tmp_path, tiny):
    recipe = recipe_in(tmp_path, tiny, parallel="fsdp", lora={"rank": 1}, gradient_checkpointing=True)
    options = "--set", "train.config.tie_word_embeddings=true", "--set", "data.batch_size=1"
    finish(train_on(2, recipe, *options, "--stop-at", 4)), finish(train_on(2, recipe, *options))
    invoke("train", recipe, *options, "--set", "train.output_dir=whole")
    torch.testing.assert_close(
        weights(tmp_path / "runs/recipe/model"), weights(tmp_path / "whole/model"), atol=1e-4, rtol=0
    )


LOADING = """
import sys, torch, torch.distributed.fsdp
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion
from stepfeed.train.models import Build, build_model
from stepfeed.train.settings import Lora, Settings
from stepfeed.train.sharding import Sharding
from stepfeed.train.world import World

class Watched(Sharding):
    def shard_layer(self, layer):
        whole = [one for one in self.model.parameters() if not isinstance(one, DTensor) and one.stride(0)]
        self.most_whole = max(self.most_whole, sum(one.numel() for one in whole))
        super().shard_layer(layer)

import stepfeed.train.layered as layered
fill = layered.LayeredLoad.fill
def watched_fill(load, model, sharding, *others):
    sharding.model, sharding.most_whole = model, 0
    return fill(load, model, sharding, *others)
layered.LayeredLoad.fill = watched_fill

world = World("cpu")
for folder in sys.argv[1:]:
    for lora in (None, Lora(rank=1, modules=["c_attn", "q_proj"])):
        settings, sharding = Settings(model=folder, lora=lora), Watched(world, False)
        expected, expected_identity = build_model(settings, Build(None, False))
        model, identity = build_model(settings, Build(None, False, sharding=sharding))
        share = sharding.most_whole / sum(one.numel() for one in expected.parameters())
        sharding.model = model
        sharding.shard(model)
        tensors = dict(model.named_parameters()) | dict(model.named_buffers())
        tensors = {name: one.full_tensor() if isinstance(one, DTensor) else one for name, one in tensors.items()}
        whole = dict(expected.named_parameters()) | dict(expected.named_buffers())
        torch.testing.assert_close(tensors, whole, atol=0, rtol=0)
        assert identity == expected_identity
        assert [one.requires_grad for one in model.parameters()] == [one.requires_grad for one in expected.parameters()]
        if lora is None:
            assert revert_weight_conversion(model, tensors).keys() == revert_weight_conversion(expected, tensors).keys()
            print(f"{folder.rpartition('/')[2]} is whole to {share:.0%}")
world.close()
"""


def test_under_fsdp_pretrained_weights_load_a_layer_at_a_time_and_equal_those_loaded_whole(tmp_path):
    """Experts are joined on loading, GPT-2's checkpoint lacks a prefix, and Gemma has a buffer that no file holds."""
    layers = {"num_hidden_layers": 12, "tie_word_embeddings": True}
    tiny_model("mixtral", **layers).bfloat16().save_pretrained(tmp_path / "mixtral", max_shard_size="50KB")
    tiny_model("gpt2", **layers).transformer.save_pretrained(tmp_path / "gpt2")
    tiny_model("gemma3_text", **layers).bfloat16().save_pretrained(tmp_path / "gemma")
    tiny_model("llama", num_hidden_layers=12).model.save_pretrained(tmp_path / "headless")
    folders = [tmp_path / name for name in ("mixtral", "gpt2", "gemma", "headless")]
    for said in finish(start_ranks(2, "-c", LOADING, *folders)):
        shares = dict(re.findall(r"(\w+) is whole to (\d+)%", said))
        assert all(0 < int(shares[name]) <= 9 for name in ("mixtral", "gpt2", "gemma")), said
        assert set(re.findall(r"(\w+) cannot be loaded layer by layer", said)) == {"headless"}


def test_sigterm_on_one_rank_saves_and_ends_all(tmp_path, tiny):
    output, recipe = tmp_path / "runs" / "recipe", recipe_in(tmp_path, tiny, parallel="fsdp", precision="bfloat16")
    processes = train_on(2, recipe, "--set", "data.max_steps=1000000")
    try:
        wait_until(lambda: len(losses(output)) > 8 or processes[0].poll() is not None)
    finally:
        processes[1].terminate()
        finish(processes, 143)
    assert json.loads((latest(output) / "feed.json").read_text())["step"] == len(losses(output))
    assert losses(output)[8] < losses(output)[0]


def test_a_data_error_on_one_rank_ends_all_with_its_cause(tmp_path, tiny, hooked):
    recipe = recipe_in(tmp_path, tiny)
    records = [{"input_ids": [1] * length, "unused": "x" * 2000} for length in lengths_of(100)]
    write_jsonl(tmp_path / "data.jsonl", [*records, numbered([5])[0] | {"last": True}])
    options = *hooked, "--set", "data.shuffle=false", "--set", "data.shuffle_window=1", "--set", "data.max_steps=99"
    processes = train_on(
        2, recipe, *options, environment=lambda rank: {"FAIL_RANK": "1", "STEPFEED_CACHE": str(tmp_path / f"c{rank}")}
    )
    for said in finish(processes, 1):
        assert "On rank 1: " in said and "data.jsonl:101" in said and "a fault of this node" in said
        assert "Traceback" not in said
    output = tmp_path / "runs" / "recipe"
    assert latest(output).name == f"000001-step-{len(losses(output))}"


MESH = """
import json, sys, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from stepfeed import Feed
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
groups = mesh["dp"], mesh.get_group("dp"), None
feeds = [Feed(sys.argv[1], seq_len=8, batch_size=4, data_parallel=group) for group in groups]
print(json.dumps([feed[3]["input_ids"].tolist() for feed in feeds]))
dist.barrier()
dist.destroy_process_group()
"""


def test_tensor_parallel_peers_get_identical_batches(tmp_path):
    from stepfeed import Feed

    path = write_jsonl(tmp_path / "a.jsonl", numbered(lengths_of(50)))
    whole = Feed(path, seq_len=8, batch_size=4)[3]["input_ids"].tolist()
    for rank, said in enumerate(finish(start_ranks(4, "-c", MESH, path))):
        half = whole[rank // 2 * 2 :][:2]
        assert json.loads(next(line for line in said.splitlines() if line.startswith("[["))) == [
            half,
            half,
            whole[rank : rank + 1],
        ]
