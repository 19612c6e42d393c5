"""Rollouts on the embedded engine, against transformers."""

import asyncio
import copy
import gc
import math
import threading
import time

import numpy as np
import pytest
import torch
from support import plain, wait_until, write_jsonl
from support.rollouts import groups_in, length_reward, numbered_prompts, shake
from support.teachers import spans_in
from support.training import CONFIG
from transformers import AutoConfig, AutoModelForCausalLM

from stepfeed import ConfigError, DataError, Source, StepfeedWarning
from stepfeed.rollouts import Rollouts, rewards_differ

quietly = pytest.mark.filterwarnings("ignore::stepfeed.StepfeedWarning")


@torch.no_grad()
def logprobs_of(model, ids, temperature=1.0):
    logits = model(torch.as_tensor(ids)[None]).logits[0, :-1] / temperature
    return torch.cat([torch.zeros(1), logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]])


def collecting(episodes):
    return lambda record, episode: episodes.append(episode) or 0.0


@pytest.mark.parametrize(("staleness", "temperature"), [(0, 1.0), (2, 0.7)])
def test_each_logprob_is_that_of_its_tokens_own_version(arena, staleness, temperature):
    async def play(record, client):
        return await client.generate(max_new_tokens=4 + record["number"] % 3 * 30)

    options = {"max_staleness": staleness, "temperature": temperature, "top_k": 50, "ignore_eos": True, "play": play}
    rollouts, versions, mixed = arena.rollouts(max_steps=8, concurrency=9, **options), [copy.deepcopy(arena.policy)], 0
    for batch in rollouts:
        assert [batch[key].dtype for key in ("logprobs", "advantages", "versions")] == [torch.float32] * 2 + [
            torch.int64
        ]
        assert torch.equal(batch.loss_mask, batch["versions"] >= 0) and batch.loss_tokens == batch.loss_mask.sum()
        for row, span in spans_in(batch):
            ids, own, recorded = (batch[key][row][span] for key in ("input_ids", "versions", "logprobs"))
            assert (
                batch.step - staleness <= own[own >= 0].min() <= own.max() <= batch.step and not recorded[own < 0].any()
            )
            mixed += len(own.unique()) > 2
            for version in own[own >= 0].unique():
                expected = logprobs_of(versions[version], ids, temperature)
                torch.testing.assert_close(recorded[own == version], expected[own == version], atol=2e-4, rtol=1e-4)
        shake(arena.policy, batch.step), versions.append(copy.deepcopy(arena.policy))
        rollouts.publish(arena.policy)
    assert rollouts.version == len(versions) - 1 == 8 and (staleness or not mixed)


def test_an_interrupted_answer_goes_on_under_the_new_weights(arena):
    """The second step's answers stop to let the update in, at the engine's check for a stop string."""
    reached, episodes = threading.Event(), []
    rollouts = arena.rollouts(
        max_staleness=1,
        max_steps=2,
        group_size=1,
        groups_per_step=1,
        stop="never",
        ignore_eos=True,
        play=lambda record, client: client.generate(max_new_tokens=2 + 60 * record["number"]),
        shuffle=False,
        reward=collecting(episodes),
    )
    decode = rollouts._run.encoding.tokenizer.decode

    def slowly(ids):
        if len(ids) > 5:
            reached.set(), time.sleep(0.05 * (not rollouts.version))
        return decode(ids)

    rollouts._run.encoding.tokenizer.decode = slowly
    next(rollouts), reached.wait(30)
    before = copy.deepcopy(arena.policy)
    shake(arena.policy, 0), rollouts.publish(arena.policy), next(rollouts)
    ids, versions, logprobs = (
        torch.tensor(getattr(episodes[1], name)) for name in ("input_ids", "versions", "logprobs")
    )
    assert versions.unique_consecutive().tolist() == [-1, 0, 1] and len(episodes[1].tokens) == 62
    for version, model in enumerate([before, arena.policy]):
        torch.testing.assert_close(
            logprobs[versions == version], logprobs_of(model, ids)[versions == version], atol=2e-4, rtol=0
        )


def test_greedy_answers_equal_transformers_whatever_their_neighbours(arena, oracle):
    shake(arena.policy, 0)
    records = [{"messages": [{"role": "user", "content": "a feed " * n}], "number": n} for n in range(1, 7)]
    episodes = arena.rollouts(model=arena.policy, temperature=0, max_new_tokens=12).evaluate(records)
    for record, episode in zip(records, episodes, strict=True):
        ids = oracle.apply_chat_template(record["messages"], add_generation_prompt=True, return_tensors="pt")[
            "input_ids"
        ]
        expected = arena.policy.generate(ids, do_sample=False, max_new_tokens=12, eos_token_id=[0, 2])[0].tolist()
        assert episode.input_ids == expected and episode.tokens == expected[ids.shape[1] :]
        assert episode.text == oracle.decode(episode.tokens[: -1 if episode.stop_reason == "stop" else None])
        assert episode.messages == [*record["messages"], {"role": "assistant", "content": episode.text}]
        assert 0 < episode.first_token_seconds <= episode.seconds


def test_an_answer_that_ends_at_the_models_last_position_does_not_disturb_those_that_go_on(arena, oracle):
    sizes = {"n_positions": 24, "n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": len(oracle)}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", **sizes, initializer_range=0.5)).eval()
    options = {"tokenizer": oracle, "seq_len": 24, "max_new_tokens": 16, "temperature": 0, "ignore_eos": True}
    rollouts = arena.rollouts(model=model, reward=lambda record, episode: 0, **options)
    prompts = [[7] * 21, *([number] * 4 for number in range(10, 25))]
    for prompt, episode in zip(prompts, rollouts.evaluate([{"input_ids": ids} for ids in prompts]), strict=True):
        logits = model(torch.tensor([[*prompt, *episode.tokens]])).logits[0, len(prompt) - 1 : -1]
        assert list(episode.tokens) == logits.argmax(-1).tolist() and len(logits) == min(16, 24 - len(prompt))


@pytest.mark.parametrize("options", [{}, {"top_k": 3}, {"top_p": 0.5, "temperature": 2.0}])
def test_tokens_are_drawn_from_the_distribution_asked_for(arena, options):
    arena.policy.lm_head.weight.data *= 30
    prompt, draws = [5, 6, 7], 1500
    rollouts = arena.rollouts(model=arena.policy, max_new_tokens=1, reward=lambda record, episode: 0, **options)
    tokens = [episode.tokens[0] for episode in rollouts.evaluate([{"input_ids": prompt}] * draws)]
    shares = (arena.policy(torch.tensor([prompt])).logits[0, -1].detach() / options.get("temperature", 1)).softmax(0)
    ordered = shares.sort(descending=True).values
    kept = options.get("top_k") or int((ordered.cumsum(0) < options.get("top_p", 2)).sum()) + 1
    shares = shares * (shares >= ordered[min(kept, len(ordered)) - 1])
    shares, found = shares / shares.sum(), torch.bincount(torch.tensor(tokens), minlength=len(shares)) / draws
    assert not found[shares == 0].any() and ((found - shares).abs() < 4.5 * (shares / draws).sqrt() + 2 / draws).all()


def test_stops_minimum_lengths_and_penalties(arena, oracle):
    def answer(**options):
        rollouts = arena.rollouts(temperature=0, max_new_tokens=20, model=arena.policy, **options)
        with rollouts:
            return rollouts.evaluate(numbered_prompts(1))[0]

    free = answer(ignore_eos=True)
    third = free.tokens[2]
    first = free.tokens.index(third) + 1
    assert (free.stop_reason, len(free.tokens)) == ("length", 20) and len(set(free.tokens)) < 20
    stopped = answer(ignore_eos=True, stop_token_ids=[third])
    assert (stopped.stop_reason, stopped.tokens, stopped.text) == (
        "stop",
        free.tokens[:first],
        oracle.decode(free.tokens[: first - 1]),
    )
    assert third not in answer(ignore_eos=True, stop_token_ids=[third], min_new_tokens=9).tokens[:9]
    assert len(set(answer(ignore_eos=True, frequency_penalty=100).tokens)) == 20
    text = oracle.decode(free.tokens[:2])
    by_text = answer(ignore_eos=True, stop=text)
    assert (by_text.stop_reason, by_text.text) == ("stop", text)


def test_advantages_go_by_group_also_when_episodes_are_left_out(arena):
    async def play(record, client):
        episode = await client.generate()
        episode.reward = float(sum(episode.tokens) % 7)
        return None if episode.tokens[0] % 3 == 0 else episode

    rollouts = arena.rollouts(reward=None, play=play, group_size=6, groups_per_step=5, max_steps=1)
    batch = next(rollouts)
    rewards, groups = (np.array(batch.fields[name]) for name in ("reward", "group"))
    assert len(set(np.bincount(groups).tolist())) > 1
    for (row, span), reward, group, told in zip(spans_in(batch), rewards, groups, rollouts.explain(0), strict=True):
        generated, own = span & batch.loss_mask[row], rewards[groups == group]
        assert reward == batch["input_ids"][row][generated].sum() % 7 == told.reward
        expected = (reward - own.mean()) / (own.std(ddof=1) + 1e-5) if len(own) > 1 else 0
        np.testing.assert_allclose(batch["advantages"][row][generated], expected, rtol=1e-6)
        assert (told.row, told.start, told.length, told.file) == (
            row,
            span.int().argmax(),
            span.sum(),
            str(arena.prompts),
        )
    assert not batch["advantages"][~batch.loss_mask].any()


def test_a_synchronous_run_is_the_same_each_time_and_a_pass_has_each_prompt_once(arena):
    runs = []
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        rollouts = arena.rollouts(run_dir=arena.folder / name, seed=seed, groups_per_step=7, epochs=2, group_size=2)
        batches = [batch for batch in rollouts if not rollouts.publish(arena.policy)]
        lines = {span.group: span.line for batch in batches for span in rollouts.explain(batch.step)}
        assert groups_in(batches) == list(range(120)) and len(batches) == rollouts.num_steps() == 18
        assert sorted(lines[n] for n in range(60)) == sorted(lines[n] for n in range(60, 120)) == list(range(1, 61))
        assert [batch.epoch for batch in batches] == [0] * 9 + [1] * 9 and rollouts.progress() == 1
        assert [plain(rollouts[batch.step]) for batch in batches] == list(map(plain, batches))
        runs.append([batch["input_ids"].tolist() for batch in batches])
    assert runs[0] == runs[1] != runs[2]


def test_a_batch_that_needs_an_unpublished_version_raises_and_can_be_asked_for_again(arena):
    rollouts = arena.rollouts(max_staleness=1)
    assert [next(rollouts).step, next(rollouts).step] == [0, 1]
    with pytest.raises(ConfigError, match=r"Step 2 needs weights of version 1.*publish"):
        next(rollouts)
    rollouts.publish(arena.policy)
    assert next(rollouts)["versions"].max() == 2 == rollouts.version


def test_a_lora_is_merged_and_wrappers_are_seen_through(arena):
    import peft

    config = peft.LoraConfig(r=2, lora_alpha=8, target_modules="all-linear", init_lora_weights=False)
    policy, rollouts = peft.get_peft_model(arena.policy, config), arena.rollouts()
    rollouts.publish(torch.nn.DataParallel(policy))
    [episode] = rollouts.evaluate(numbered_prompts(1))
    generated = torch.tensor(episode.versions) >= 0
    torch.testing.assert_close(
        torch.tensor(episode.logprobs)[generated], logprobs_of(policy, episode.input_ids)[generated]
    )
    other = AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIG, vocab_size=99))
    for wrong, message in ((other, "does not fit"), ({"weights": 1}, "takes a transformers model")):
        with pytest.raises(ConfigError, match=message):
            rollouts.publish(wrong)


def test_routed_experts_are_those_of_a_plain_forward_pass(arena, oracle):
    sizes = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "num_key_value_heads": 2}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**CONFIG | {"model_type": "qwen3_moe"}, **sizes, vocab_size=320)
    )

    async def play(record, client):
        return await client.reply(await client.generate(), "a" * record["number"])

    batch = next(arena.rollouts(model=model, tokenizer=oracle, routed_experts=True, play=play, seq_len=200))
    assert batch["routed_experts"].shape == (*batch["input_ids"].shape, 2, 2)
    for row, span in spans_in(batch):
        routers = model(batch["input_ids"][row][span][None], output_router_logits=True).router_logits
        expected = torch.stack([logits.topk(2).indices for logits in routers], 1)
        assert torch.equal(batch["routed_experts"][row][span][:-1].long(), expected[:-1])
        assert (batch["routed_experts"][row][span][-1] == -1).all()
    assert (batch["routed_experts"][~batch.token_mask] == -1).all()


@pytest.mark.parametrize(
    ("record", "fields", "text"),
    [
        ({"prompt": "a feed"}, None, "a feed"),
        ({"text": "a feed"}, None, "a feed"),
        ({"question": "Q", "answer": "A"}, None, "[user\nQ]\n[assistant\n"),
        ({"prompt": "no", "ask": "Q"}, {"question": "ask"}, "[user\nQ]\n[assistant\n"),
        ({"prompt": "Q", "system": "S"}, None, "[system\nS]\n[user\nQ]\n[assistant\n"),
        ({"instruction": "Q", "input": "I"}, None, "[user\nQ\n\nI]\n[assistant\n"),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            None,
            "[user\nQ]\n[assistant\n",
        ),
    ],
)
def test_prompts_come_in_the_shapes_that_people_have(arena, oracle, record, fields, text):
    import pyarrow
    import pyarrow.parquet

    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([record | {"number": 3}]), path := arena.folder / "prompts.parquet"
    )
    seen = []
    next(arena.rollouts(sources=Source(path, fields=fields), reward=lambda *pair: seen.append(pair) or 0))
    given, episode = seen[0]
    prompt = oracle.decode(episode.input_ids[: -len(episode.tokens)])
    assert prompt.replace("<|im_start|>", "[").replace("<|im_end|>", "]") == text and given == record | {"number": 3}


def test_sources_mix_by_weight_and_pass_through_their_transforms(arena):
    odd = Source(arena.prompts, name="odd", weight=3, version="1", transform=lambda r: r if r["number"] % 2 else None)
    rollouts = arena.rollouts(
        sources=[odd, Source(numbered_prompts(9), name="few", weight=1)], groups_per_step=16, group_size=1
    )
    next(rollouts)
    assert sorted(span.source for span in rollouts.explain(0)) == ["few"] * 4 + ["odd"] * 12
    assert all(span.line % 2 == 0 for span in rollouts.explain(0) if span.source == "odd")


def failing(how):
    def reward(record, episode):
        return how() if record["number"] == 1 else 1.0

    return reward


async def slow_reward(record, episode):
    await asyncio.sleep(60 * (record["number"] == 1))
    return 1.0


async def cancelling_play(record, client):
    if record["number"] == 1:
        raise asyncio.CancelledError
    return await client.generate()


async def endless_play(record, client):
    episode = await client.generate()
    while record["number"] == 1:
        episode = await client.reply(episode, "more")
    return episode


async def voiding_play(record, client):
    return None if record["number"] == 1 else await client.generate()


async def stuck_play(record, client):
    await slow_reward(record, None)
    return await client.generate()


@pytest.mark.parametrize(
    ("options", "kind", "reason"),
    [
        ({"reward": failing(lambda: 1 / 0)}, "reward", "raised ZeroDivisionError"),
        ({"reward": failing(exit)}, "reward", "SystemExit"),
        ({"reward": failing(lambda: math.nan)}, "reward", "is nan"),
        ({"reward": failing(lambda: None)}, "reward", "is None"),
        ({"reward": failing(lambda: "1")}, "reward", "is '1'"),
        ({"reward": failing(lambda: time.sleep(5)), "reward_timeout": 1}, "reward", "more than 1 s"),
        ({"reward": slow_reward, "reward_timeout": 0.3}, "reward", "more than 0.3 s"),
        ({"play": cancelling_play}, "play", "CancelledError"),
        ({"play": voiding_play}, "too_few", ""),
        ({"play": endless_play}, "play", "fills seq_len"),
        ({"play": stuck_play, "episode_timeout": 2}, "timeout", "more than 2 s"),
        ({"group_filter": lambda record, episodes: 1 / (record["number"] - 1)}, "filter", "ZeroDivisionError"),
        (
            {"sources": [*numbered_prompts(1), {"question": "long " * 99}, *numbered_prompts(4)[2:]]},
            "too_long",
            "seq_len is 96",
        ),
        (
            {"sources": [*numbered_prompts(1), {"ask": "what"}, *numbered_prompts(4)[2:]]},
            "bad_record",
            "a prompt is one of",
        ),
    ],
)
def test_a_group_that_fails_is_counted_named_and_replaced(arena, options, kind, reason):
    rollouts = arena.rollouts(shuffle=False, max_steps=1, **options)
    with pytest.warns(StepfeedWarning, match=f":2 is rejected: .*{reason}"):
        assert groups_in(list(rollouts)) == [0, 2]
    stats = rollouts.stats()
    assert [stats[name] for name in ("accepted", "rejected", "running", "enqueued", "rejections")] == [
        2,
        1,
        0,
        0,
        {kind: 1},
    ]
    assert [(one.group, one.line, one.kind) for one in rollouts.rejections(0)] == [(1, 2, kind)]


@quietly
@pytest.mark.parametrize(
    "options",
    [{"group_filter": rewards_differ, "reward": lambda *_: 1}, {"seq_len": 8}, {"reward": lambda *_: math.inf}],
)
def test_when_everything_is_rejected_the_run_ends_with_the_reason(arena, options):
    rollouts = arena.rollouts(max_steps=5, max_rejections=10, **options)
    with pytest.raises(DataError, match=r"prompts.jsonl:\d+: 10 groups in a row were rejected"):
        next(rollouts)
    assert 10 <= rollouts.stats()["rejected"] <= 12


def test_a_pass_of_which_everything_is_rejected_is_an_error_too(arena):
    with pytest.raises(DataError, match="3 groups in a row were rejected"):
        list(arena.rollouts(sources=numbered_prompts(3), group_filter=lambda *_: False))


@pytest.mark.parametrize(("refill", "sizes"), [(16, [4, 4, 4]), (0, [1, 1, 1])])
def test_filtered_groups_are_replaced_as_far_as_refill_allows(arena, refill, sizes):
    options = {"group_filter": lambda record, episodes: record["number"] % 4 == 0, "shuffle": False, "concurrency": 1}
    batches = arena.run(arena.rollouts(groups_per_step=4, group_size=1, max_steps=3, refill=refill, **options))
    assert [len(batch.fields["group"]) for batch in batches] == sizes and groups_in(batches) == list(
        range(0, 4 * sum(sizes), 4)
    )


def test_closed_or_forgotten_rollouts_leave_no_threads_and_free_their_folder(arena):
    before = set(threading.enumerate())
    options = {"model": arena.model, "reward": length_reward, "groups_per_step": 2, "max_new_tokens": 50, "seq_len": 96}
    options |= {"run_dir": arena.folder, "max_staleness": 3}
    with Rollouts(arena.prompts, **options) as first:
        next(first)
        with pytest.raises(ConfigError, match="Another run is using"):
            next(Rollouts(arena.prompts, **options))
    with pytest.warns(StepfeedWarning, match="no state was loaded"):
        next(Rollouts(arena.prompts, **options))
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= before, 20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": None}, "need a reward"),
        ({"reward": 1}, "must be a function"),
        ({"play": length_reward}, "async def"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"stop": [""]}, "not empty"),
        ({"min_group_size": 4}, "above group_size"),
        ({"transport": "disk"}, "Set urls or launch"),
        ({"transport": "nccl", "urls": "http://127.0.0.1:1"}, "transport cannot be"),
        ({"launch": "fsdp:d8"}, "torchrun"),
        ({"launch": "sglang:d2+vllm:d1"}, "as in sglang:d4t2"),
        ({"routed_experts": True}, "mixture of experts"),
        ({"run_dir": "s3://bucket"}, "all ranks share"),
    ],
)
def test_bad_arguments_are_named(arena, options, message):
    with pytest.raises(ConfigError, match=message):
        arena.rollouts(**options)


def test_a_file_without_prompts_fails_at_once(arena):
    with pytest.raises(DataError, match=r"other.jsonl:1: .*\['ask'\].*fields="):
        arena.rollouts(sources=write_jsonl(arena.folder / "other.jsonl", [{"ask": "what"}]))


def test_a_source_of_prompts_with_an_option_that_would_be_ignored_is_refused(arena):
    with pytest.raises(ConfigError, match="cannot have its own image_root"):
        arena.rollouts(sources=Source(arena.prompts, image_root=arena.folder))
