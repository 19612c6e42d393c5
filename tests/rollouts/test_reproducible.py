"""Reproducible runs, bounded journals, and ranks that share their rows."""

import asyncio
import json
import random
import shutil
import time

import pytest
import torch
from support import finish, plain, start_ranks, through_json
from support.images import encoded, noise
from support.models import tiny_model
from support.rollouts import assert_versions_true, groups_in, numbered_prompts, shake
from transformers import AutoModelForCausalLM

from stepfeed import ConfigError, StateMismatchError

quietly = pytest.mark.filterwarnings("ignore::stepfeed.StepfeedWarning")
USUAL = {"reproducible": True, "max_staleness": 2, "max_steps": 6}


async def dawdling(record, client):
    """Two calls at once and then a reply, all at random times."""

    async def ask(question):
        await asyncio.sleep(random.random() / 100)
        return await client.generate([{"role": "user", "content": question}], max_new_tokens=4)

    first, _ = await asyncio.gather(ask(record["question"]), ask("Other?"))
    return sum((await client.reply(first, "On.", max_new_tokens=3)).tokens) % 5


def fickle(record, episodes):
    time.sleep(random.random() / 100)
    return sum(episodes[0].tokens) % 3


def train(arena, rollouts, steps=None):
    """The weights after a step depend on the step alone."""
    batches = []
    for batch in rollouts:
        batches.append((plain(batch), batch.fields, rollouts.rejections(batch.step)))
        if len(batches) == steps:
            break
        rollouts.publish(weights_of(arena, rollouts.step))
    return batches


def weights_of(arena, version):
    shake(policy := AutoModelForCausalLM.from_pretrained(arena.model), version, 0.1 * bool(version))
    return policy


def test_weights_published_before_the_first_batch_are_version_0_also_after_iter(arena):
    found = []
    for begins in (iter, lambda rollouts: rollouts):
        with arena.rollouts(**USUAL, run_dir=arena.folder / str(len(found))) as rollouts:
            begins(rollouts).publish(weights_of(arena, 5))
            found.append(plain(next(rollouts)))
    assert found[0] == found[1]


def test_a_state_does_not_wait_for_the_step_that_its_own_weights_sample(arena):
    server = arena.server()
    rollouts = arena.rollouts(server, **USUAL, shuffle=False)
    server.fault = lambda ids: "hang" if len(server.requests) > 3 * 6 else None
    arena.run(rollouts, 1)
    assert rollouts.state_dict()["step"] == 1


@pytest.mark.parametrize(
    "options", [{}, {"play": dawdling}, {"group_filter": fickle, "refill": 1}], ids=["plain", "agent", "filter"]
)
def test_batches_are_the_same_whatever_the_timing_and_after_a_resume(arena, options):
    first = arena.rollouts(**USUAL | options)
    expected = train(arena, first)
    assert len(expected) == 6
    for (step, *_, arrays), _, _ in expected:
        assert {version for row in arrays["versions"] for version in row} == {-1, max(step - 2, 0)}
    if not options:
        assert [sorted(set(fields["group"])) for _, fields, _ in expected] == [[2 * n, 2 * n + 1] for n in range(6)]

    options = USUAL | options | {"run_dir": arena.folder / "other", "concurrency": 3}
    with arena.rollouts(**options) as stopped:
        batches = train(arena, stopped, 3)
        state = through_json(stopped.state_dict())  # before the publish, which must not matter
    resumed = arena.rollouts(**options)
    resumed.load_state_dict(state), resumed.publish(weights_of(arena, 3))
    assert batches + train(arena, resumed) == expected
    assert resumed.state_dict() == first.state_dict()


@pytest.mark.parametrize("staleness", [0, 3])
def test_servers_sample_each_step_with_one_version_until_the_prompts_end(arena, staleness):
    server = arena.server(token_seconds=0.002)
    options = {"sources": numbered_prompts(11), "reproducible": True, "max_staleness": staleness}
    batches = arena.run(arena.rollouts(server, **options))
    assert_versions_true(batches, staleness)
    assert [batch["versions"].unique().tolist() for batch in batches] == [[-1, max(n - staleness, 0)] for n in range(6)]
    assert groups_in(batches) == list(range(11))


@quietly
def test_a_run_that_cannot_be_reproduced_says_why(arena):
    with arena.rollouts(**USUAL) as rollouts:
        train(arena, rollouts, 2)
        state = rollouts.state_dict()
        next(rollouts)
        with pytest.raises(ConfigError, match="version 2 was not published"):
            rollouts.publish(arena.policy)
    elsewhere = arena.rollouts(run_dir=arena.folder / "other", **USUAL)
    with pytest.raises(StateMismatchError, match=r"Step 2 of a reproducible run.*amend=True"):
        elsewhere.load_state_dict(state)
    elsewhere.load_state_dict(state, amend=True), elsewhere.publish(arena.policy)
    assert groups_in(arena.run(elsewhere)) == list(range(4, 12))
    with pytest.raises(StateMismatchError, match="reproducible"):
        arena.rollouts(**USUAL | {"reproducible": False}).load_state_dict(state)


def test_a_bounded_journal_keeps_its_last_steps_and_any_state_resumes(arena):
    options = {"keep_steps": 2, "max_steps": 8, "max_staleness": 1, "prove_weights": False}
    with arena.rollouts(server := arena.server(), **options) as rollouts:
        early = arena.run(rollouts, 1)
        state = rollouts.state_dict()
        batches = early + arena.run(rollouts, 5)
        assert [plain(rollouts[step]) for step in (4, 5)] == list(map(plain, batches[4:]))
        assert rollouts.state_dict(4)["step"] == 4
        with pytest.raises(IndexError, match="as keep_steps says"):
            rollouts[3]
    assert len(list(arena.folder.glob("run/journal/steps/*"))) == 5
    resumed = arena.rollouts(server, **options)
    resumed.load_state_dict(state), arena.publish(resumed)
    assert groups_in(early + arena.run(resumed)) == list(range(16))
    assert not list(arena.folder.glob("run/journal/abandoned/*"))


def test_a_bounded_journal_keeps_only_the_images_of_its_steps(arena, vlm):
    records = [{"question": "Q", "image": encoded(noise(number, 32, 32))} for number in range(4)]
    options = {"model": vlm, "processor": vlm, "seq_len": 400, "groups_per_step": 1, "max_new_tokens": 1}
    rollouts = arena.rollouts(sources=records, reward=lambda *_: 0, keep_steps=2, max_staleness=3, **options)
    last = list(rollouts)[-2]
    assert len(list(arena.folder.glob("run/journal/images/*"))) == 2
    torch.testing.assert_close(rollouts[2]["pixel_values"], last["pixel_values"])


TENSOR_PARALLEL = """
import json, sys, torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM
from support.rollouts import length_reward, shake
from stepfeed.rollouts import Rollouts

folder, model, url = sys.argv[1:]
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
shake(policy := AutoModelForCausalLM.from_pretrained(model), 0)
for layer in policy.model.layers:
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    parallelize_module(layer.mlp, mesh["tp"], plan)
sizes = dict(group_size=4, groups_per_step=2, max_new_tokens=8, seq_len=32, max_steps=2, reward=length_reward)
sizes |= dict(run_dir=f"{folder}/run", data_parallel=mesh["dp"])
seen = []
with Rollouts(f"{folder}/prompts.jsonl", model=model, urls=url, **sizes) as rollouts:
    for batch in rollouts:
        seen.append(batch["input_ids"].tolist())
        rollouts.publish(policy)
    torch.distributed.barrier()
json.dump(seen, open(f"{folder}/{torch.distributed.get_rank()}.json", "w"))
"""


def test_tensor_parallel_ranks_get_the_same_rows_and_publish_whole_tensors(arena):
    (script := arena.folder / "job.py").write_text(TENSOR_PARALLEL)
    (policy := tiny_model("llama", vocab_size=320)).save_pretrained(
        model := shutil.copytree(arena.model, arena.folder / "even")
    )
    server = arena.server(model=model)
    finish(start_ranks(4, script, arena.folder, model, server.url))
    seen = [json.loads((arena.folder / f"{rank}.json").read_text()) for rank in range(4)]
    assert seen[0] == seen[1] != seen[2] == seen[3]
    whole = arena.rollouts(seq_len=32)[1]["input_ids"].tolist()
    assert (seen[0][1] + seen[2][1])[: len(whole)] == whole
    shake(policy, 0)
    torch.testing.assert_close(server.received, policy.state_dict())
