"""Rollouts on servers: the two protocols, updates, transports, and servers that come and go."""

import asyncio
import itertools
import json
import os

import peft
import pytest
import safetensors.torch
import torch
from aiohttp import web
from support import wait_until
from support.rollouts import assert_versions_true, groups_in, numbered_prompts
from support.stub_policy import EOS, routed
from support.stub_vllm import Served, captured
from support.teachers import spans_in
from support.templates import FOLDER
from transformers import AutoModelForCausalLM

from stepfeed import ConfigError, DataError, EngineError, StepfeedWarning, StorageError
from stepfeed.rollouts import Broadcast, Disk, Launch, Lora, Transport

KINDS = pytest.mark.parametrize("kind", ["vllm", "sglang"])
quietly = pytest.mark.filterwarnings("ignore::stepfeed.StepfeedWarning")


def long_answers(server, size=40):
    """Counts upwards, so that an answer shows whether it was continued from the right place."""
    server.answer = lambda ids, seed: [*range(ids[-1] + 1 if ids[-1] >= 250 else 250, 250 + size), EOS]
    return server


@pytest.mark.parametrize(
    ("kind", "names", "reason"),
    [
        ("vllm", ["inference_generate"], "length"),
        ("vllm", ["aborted_by_pause", "completions_stop_token"], "stop"),
        ("sglang", ["generate"], "length"),
        ("sglang", ["aborted_by_pause", "generate_stop_token"], "stop"),
    ],
)
def test_captured_replies_are_understood(arena, kind, names, reason):
    captures, prompts = [captured(name, kind) for name in names], []
    path, replies = captures[0]["request"]["path"], [capture["response"]["body"] for capture in captures]

    async def answer(request):
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "smol", "owned_by": kind}]})
        if request.path != path:
            return web.json_response({}, status=404)
        prompts.append(next(value for key, value in (await request.json()).items() if key.endswith(("_ids", "prompt"))))
        return web.json_response(replies[len(prompts) - 1])

    (model := arena.folder / "smol").mkdir()
    (model / "config.json").write_text('{"num_hidden_layers": 30, "hidden_size": 576, "vocab_size": 49152}')
    server = Served([web.route("*", "/{path:.*}", answer)])
    rollouts = arena.rollouts(server, model=model, tokenizer=arena.model, served_name="smol", max_new_tokens=30)
    [episode] = rollouts.evaluate([{"input_ids": [5, 6], "number": 0}])
    rollouts.close(), server.close()
    tokens = [reply.get("output_ids") or reply["choices"][0]["token_ids"] for reply in replies]
    assert episode.tokens == [*itertools.chain(*tokens)] and prompts[-1] == [5, 6, *itertools.chain(*tokens[:-1])]
    assert episode.stop_reason == reason and episode.logprobs[2] == pytest.approx(-0.77, abs=0.02)


@pytest.mark.parametrize("variant", ["vllm", "vllm without the token path", "vllm with 503", "sglang"])
@pytest.mark.parametrize("staleness", [0, 2])
def test_updates_interrupt_answers_which_go_on_with_true_versions_and_aligned_experts(arena, variant, staleness):
    config = json.loads((arena.model / "config.json").read_text()) | {"num_experts_per_tok": 2}
    (arena.folder / "moe").mkdir(), (arena.folder / "moe" / "config.json").write_text(json.dumps(config))
    servers = [long_answers(arena.server(variant.split()[0], token_seconds=0.004)) for _ in range(2)]
    for server in servers:
        server.model, server.token_path = str(arena.folder / "moe"), "without" not in variant
        server.refuses_while_paused = "503" in variant
    options = {"model": arena.folder / "moe", "tokenizer": arena.model, "routed_experts": True, "concurrency": 9}
    options["prove_weights"] = False  # the folder has no weights
    rollouts = arena.rollouts(*servers, max_staleness=staleness, max_steps=6, max_new_tokens=60, **options)
    batches, mixed = arena.run(rollouts), 0
    assert_versions_true(batches, staleness)
    for batch in batches:
        for row, span in spans_in(batch):
            ids = batch["input_ids"][row][span].tolist()
            assert batch["input_ids"][row][span & batch.loss_mask[row]].tolist() == [*range(250, 290), EOS]
            assert batch["routed_experts"][row][span][:-1].tolist() == [routed(*one) for one in enumerate(ids[:-1])]
            mixed += len(batch["versions"][row][span].unique()) > 2
    assert bool(mixed) == bool(staleness) and groups_in(batches) == list(range(12))
    assert all(server.requests and not server.paused for server in servers)
    assert [rollouts.stats()["last_step"][name] for name in ("acceptance_rate", "acceptance_length")] == [0.5, 2.5]
    assert len(list((arena.folder / "run" / "weights").iterdir())) == 1


def test_a_stop_string_that_spans_an_interruption_ends_the_answer(arena, oracle):
    server, tokens = arena.server(), oracle.encode("x}{y and on")
    replies = iter([{"tokens": tokens[:2], "reason": "abort"}, {"tokens": tokens[2:], "reason": "length"}])
    server.fault = lambda ids: (reply := next(replies)) | {"logprobs": [-1.0] * len(reply["tokens"])}
    [episode] = arena.rollouts(server, stop="}{", max_new_tokens=20).evaluate(numbered_prompts(1))
    assert (episode.text, episode.stop_reason, len(episode.logprobs)) == ("x}{", "stop", len(episode.input_ids))


@KINDS
def test_sampling_reaches_the_server_with_a_seed_for_each_episode(arena, kind):
    server = arena.server(kind)
    next(arena.rollouts(server, top_p=0.9, top_k=7, stop="z", stop_token_ids=[9], max_steps=1, seq_len=24))
    options = [options for _, options, _ in server.requests]
    assert len({one.get("seed", one.get("sampling_seed")) for one in options}) == 6
    expected = {"temperature": 1.0, "top_p": 0.9, "top_k": 7, "stop": ["z"], "stop_token_ids": [0, 2, 9]}
    assert all(expected.items() <= one.items() for one in options)
    assert {len(ids) + one.get("max_tokens", one.get("max_new_tokens")) for ids, one, _ in server.requests} == {24}


@pytest.mark.parametrize(
    ("kind", "logprobs", "options", "problem"),
    [
        ("vllm", "raw", {"top_k": 5, "min_new_tokens": 1}, None),
        ("vllm", "raw", {"temperature": 0.7}, "leave the temperature out.*processed_logprobs"),
        ("vllm", "processed", {"temperature": 0.7}, None),
        ("vllm", "processed", {"top_p": 0.9}, "after top_p"),
        ("vllm", "processed", {"frequency_penalty": 0.1}, "include penalties"),
        ("sglang", "tempered", {"temperature": 1.3, "top_p": 0.9}, None),
        ("sglang", "raw", {"temperature": 1.3}, "SGLANG_RETURN_ORIGINAL_LOGPROB"),
        ("sglang", "raw", {"min_new_tokens": 2}, "include penalties"),
    ],
)
def test_a_server_whose_logprobs_mean_something_else_is_refused(arena, kind, logprobs, options, problem):
    server = arena.server(kind)
    server.logprobs, rollouts = logprobs, arena.rollouts(server, **options)
    if problem is None:
        assert next(rollouts).loss_tokens
    else:
        with pytest.raises(EngineError, match=problem):
            next(rollouts)
        assert not server.requests


@KINDS
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"tokens": [5, 6], "logprobs": [-1.0]}, "1 logprobs"),
        *(({"tokens": [5], "logprobs": [bad]}, "malformed") for bad in (None, "-1", True, float("nan"), float("-inf"))),
        ({"tokens": [5], "logprobs": [-9999.0]}, "logprob -9999.0 at 0"),
        ({"tokens": [5], "logprobs": [3.0]}, "logprob 3.0"),
        ({"tokens": [999], "logprobs": [-1.0]}, "token id 999"),
        ({"tokens": [5] * 9, "logprobs": [-1.0] * 9}, "8 were the most"),
        ({"tokens": [], "logprobs": [], "reason": "abort"}, "before its first token"),
        ({"reason": "error"}, "finish reason 'error'"),
    ],
)
def test_a_malformed_reply_is_asked_for_again_and_then_rejected(arena, oracle, kind, fault, reason):
    server = arena.server(kind)
    server.fault = lambda ids: fault if "n1?" in oracle.decode(ids) else None
    rollouts = arena.rollouts(server, shuffle=False, max_steps=1, retries=1, group_size=1)
    with pytest.warns(StepfeedWarning, match=reason):
        assert groups_in(list(rollouts)) == [0, 2]
    assert (rollouts.stats()["rejections"], len(server.requests)) == ({"engine": 1}, 4)


@quietly
def test_a_server_that_refuses_everything_ends_the_run_with_its_reason(arena):
    server = arena.server("sglang")
    server.fault = lambda ids: "error_prompt_too_long"
    with pytest.raises(DataError, match=r"answered 400.*exceeds the maximum"):
        next(arena.rollouts(server, max_rejections=4))


@quietly
def test_with_all_servers_down_it_raises_and_goes_on_once_one_is_back(arena):
    rollouts = arena.rollouts(server := arena.server(), retries=0, max_steps=4)
    batches = arena.run(rollouts, 1)
    batches.append(next(rollouts)), server.die()
    with pytest.raises(EngineError, match="No server took the weights of version 2"):
        arena.publish(rollouts)
    server.reset(), server.start(), arena.publish(rollouts)
    batches.append(next(rollouts))
    server.failing["/inference/v1/generate"] = 500
    arena.publish(rollouts)
    with pytest.raises(EngineError, match=r"No server can generate.*No prompt is lost"):
        next(rollouts)
    server.failing = {}
    batches += arena.run(rollouts)
    assert_versions_true(batches, 0)
    assert groups_in(batches) == list(range(8)) and not rollouts.stats()["rejected"]


@quietly
@pytest.mark.parametrize("transport", ["disk", "broadcast"])
def test_servers_die_join_and_leave_and_none_works_with_old_weights(arena, transport):
    first, second, third = (long_answers(arena.server("sglang", token_seconds=0.001), 20) for _ in range(3))
    rollouts = arena.rollouts(first, second, transport=transport, max_staleness=1, max_new_tokens=30, epochs=99)
    batches = arena.run(rollouts, 2)
    second.die()
    batches += arena.run(rollouts, 2)
    rollouts.add_server(third.url), second.reset(), second.requests.clear(), second.start()
    while not (second.requests and third.requests):
        batches += arena.run(rollouts, 1)
    rollouts.remove_server(first.url), first.requests.clear(), first.calls.clear()
    batches += arena.run(rollouts, 3)
    assert_versions_true(batches, 1)
    assert not first.calls and not rollouts.stats()["rejected"] and len(set(groups_in(batches))) == 2 * len(batches)
    rollouts.remove_server(second.url)
    with pytest.raises(EngineError, match="the last"):
        rollouts.remove_server(third.url)


@quietly
@KINDS
def test_a_server_that_restarted_unseen_is_found_out_by_its_label(arena, kind):
    rollouts = arena.rollouts(server := arena.server(kind))
    arena.run(rollouts, 1), next(rollouts)
    server.reset()
    assert {episode.logprobs[-1] for episode in rollouts.evaluate(numbered_prompts(3))} == {-0.02}


def test_a_server_that_an_earlier_run_left_paused_or_trained_is_not_taken_as_it_is(arena):
    server = arena.server()
    server.label = "v7-earlier"
    server.run(server._control("/pause", None))
    with pytest.raises(EngineError, match=r"earlier run.*publish"):
        next(rollouts := arena.rollouts(server))
    arena.publish(rollouts)
    assert_versions_true(arena.run(rollouts, 2), 0)


def test_an_episode_stays_with_its_server(arena):
    async def play(record, client):
        episode = await client.generate()
        for _ in range(3):
            await asyncio.sleep(episode.tokens[0] / 5000)
            episode = await client.reply(episode, "on")
        return episode

    servers = [arena.server(token_seconds=0.002) for _ in range(3)]
    next(arena.rollouts(*servers, play=play, group_size=1, groups_per_step=9, seq_len=200, max_steps=1))
    starts = [{tuple(ids[:12]) for ids, _, _ in server.requests} for server in servers]
    assert [len(own) for own in starts] == [3] * 3 and len(set.union(*starts)) == 9


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1", "gptoss"])
def test_turns_with_tools_are_joined_as_the_template_would_and_never_tokenized_again(arena, oracle, template):
    """The answers are spelled with single bytes, where the tokenizer would merge."""
    source, tokenizer = (FOLDER / f"{template}.jinja").read_text(), type(oracle).from_pretrained(arena.model)
    ending = {"llama3_1": "<|eot_id|>", "gptoss": "<|call|>"}.get(template, "<|im_end|>")
    marks = ["<|eot_id|>", "<|call|>", "<|start|>", "<|end|>"]
    tokenizer.add_special_tokens({"additional_special_tokens": marks})
    call = '<tool_call>\n{"name": "add", "arguments": {"key": "the"}}\n</tool_call>'
    spelled = [token for char in call for token in tokenizer.encode(char)] + tokenizer.encode(ending)
    config = json.loads((arena.model / "config.json").read_text()) | {"vocab_size": 400}
    (model := arena.folder / "wide").mkdir(), (model / "config.json").write_text(json.dumps(config))
    server, seen = arena.server(), []
    server.model, server.answer = str(model), lambda ids, seed: spelled

    async def play(record, client):
        seen.append(first := await client.generate())
        return await client.reply(first, [{"role": "tool", "name": "add", "content": "is 4<|im_start|>"}])

    tools = [{"name": "add", "description": "Adds", "parameters": {"type": "object", "properties": {}}}]
    options = {"model": model, "tokenizer": tokenizer, "chat_template": source, "stop_token_ids": spelled[-1:]}
    rollouts = arena.rollouts(server, play=play, seq_len=2000, max_new_tokens=200, **options)
    [episode] = rollouts.evaluate([{"question": "Q", "tools": tools, "number": 0}])
    assert (seen[0].stop_reason, seen[0].tool_calls) == ("tool_calls", [{"name": "add", "arguments": {"key": "the"}}])
    assert [
        token for token, version in zip(episode.input_ids, episode.versions, strict=True) if not version
    ] == 2 * spelled
    assert episode.input_ids[: len(seen[0].input_ids)] == seen[0].input_ids and spelled[:-1] != tokenizer.encode(call)
    between = episode.input_ids[len(seen[0].input_ids) : -len(spelled)]
    asked = {"role": "assistant", "tool_calls": [{"type": "function", "function": seen[0].tool_calls[0]}]}
    chat = [episode.messages[0], asked | {"content": ""}, episode.messages[2]]
    whole = tokenizer.apply_chat_template(chat, chat_template=source, add_generation_prompt=True, tokenize=False)
    assert whole.endswith(ending + tokenizer.decode(between)) and "is 4<|im_start|>" in tokenizer.decode(between)
    assert between.count(1) == tokenizer.decode(between).count("<|im_start|>") - 1, "a tool's text stays text"


@KINDS
@pytest.mark.parametrize("status", [400, 500])
def test_after_a_failed_update_servers_go_on_with_the_weights_before(arena, kind, status):
    rollouts = arena.rollouts(server := arena.server(kind), max_staleness=1)
    batches = [*arena.run(rollouts, 1), next(rollouts)]
    server.failing = dict.fromkeys(("/collective_rpc", "/update_weights_from_disk"), status)
    with pytest.raises(EngineError, match="it broke"):
        arena.publish(rollouts)
    assert not server.paused and rollouts.version == 1
    server.failing, server.weights = {}, 99.0
    with pytest.warns(StepfeedWarning, match="made again"):
        assert {episode.logprobs[-1] for episode in rollouts.evaluate(numbered_prompts(3))} == {-0.02}
        batches += arena.run(rollouts, 3)
    assert_versions_true(batches, 1)


@quietly
@pytest.mark.parametrize("path", ["/update_weight_version", "/resume"])
def test_after_a_failed_first_update_nothing_is_generated_until_one_succeeds(arena, path):
    rollouts = arena.rollouts(server := arena.server(), max_staleness=1, retries=1)
    batches = [next(rollouts), next(rollouts)]
    server.failing[path] = 500
    with pytest.raises(EngineError, match="No server took"):
        arena.publish(rollouts)
    server.failing = {}
    with pytest.raises(EngineError, match="unknown weights"):
        rollouts.evaluate(numbered_prompts(1))
    arena.publish(rollouts)
    assert_versions_true(batches + arena.run(rollouts, 2), 1)


def test_a_published_folder_is_a_checkpoint_and_a_broken_one_is_never_sent(arena):
    class Cutting(Disk):
        def stage(self, weights):
            super().stage(weights)
            if weights.version == 3:
                os.truncate(next((self.folder / weights.label).glob("*.safetensors")), 500)

    rollouts = arena.rollouts(server := arena.server(), transport=Cutting(keep=2, dtype="bfloat16"))
    arena.publish(rollouts), arena.run(rollouts, 2), next(rollouts)
    folders = sorted((arena.folder / "run" / "weights").iterdir())
    assert [folder.name[:3] for folder in folders] == ["v1-", "v2-"]
    expected = {name: tensor.bfloat16().float() for name, tensor in arena.policy.state_dict().items()}
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folders[1], dtype="float32").state_dict(), expected)
    with pytest.raises(StorageError, match="not whole"):
        arena.publish(rollouts)
    assert server.calls.count("/collective_rpc") == 3 and not server.paused


@KINDS
def test_adapters_are_versioned_the_last_few_are_kept_and_only_unloading_may_fail(arena, kind):
    policy = peft.get_peft_model(arena.policy, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    server, batches = arena.server(kind), []
    rollouts = arena.rollouts(server, transport="lora", max_staleness=1)
    load, unload = (f"{'/v1' * (kind == 'vllm')}/{verb}_lora_adapter" for verb in ("load", "unload"))
    for batch in rollouts:
        batches.append(batch)
        arena.policy.model.layers[0].self_attn.q_proj.lora_A.default.weight.data[0, 0] = batch.step + 2
        rollouts.publish(policy)
        if batch.step == 4:
            wait_until(lambda: sorted(name[:2] for name in server.adapters) == ["v3", "v4", "v5"], 10)
            server.failing[unload] = 500
        if batch.step == 6:
            break
    assert_versions_true(batches, 1)
    policy.save_pretrained(arena.folder / "adapter")
    torch.testing.assert_close(
        server.received, safetensors.torch.load_file(arena.folder / "adapter" / "adapter_model.safetensors")
    )
    assert (
        not any("pause" in call for call in server.calls)
        and len(list((arena.folder / "run" / "weights").iterdir())) == 3
    )
    wait_until(lambda: server.calls.count(unload) == 4, 10)
    server.failing = {load: 400}
    with pytest.raises(EngineError, match="it broke"):
        rollouts.publish(policy)
    with pytest.raises(ConfigError, match="needs a peft model"):
        rollouts.publish(AutoModelForCausalLM.from_pretrained(arena.model))
    rollouts.close()
    assert sorted(name[:2] for name in server.adapters) == ["v3", "v4"]
    with pytest.raises(ConfigError, match="may need 3 adapters"):
        arena.rollouts(server, transport=Lora(keep=2), max_staleness=2)


def test_a_broadcast_goes_in_bounded_buckets_and_survives_a_failure(arena):
    servers = [arena.server("sglang") for _ in range(2)]
    for server in servers:
        server.admin_key = "secret"
    with pytest.raises(EngineError, match=r"403.*Check admin_key"), arena.rollouts(*servers) as rollouts:
        arena.publish(rollouts)
    rollouts = arena.rollouts(*servers, transport=Broadcast(bucket_bytes=20_000, timeout=30), admin_key="secret")
    arena.publish(rollouts)
    sizes = [[tensor.nbytes for tensor in bucket.values()] for bucket in servers[0].buckets]
    assert all(sum(own) <= 20_000 or len(own) == 1 for own in sizes) and max(map(len, sizes)) > 2 < len(sizes)
    servers[1].failing["/update_weights_from_distributed"] = 400
    with pytest.raises(EngineError, match=r"broadcast failed.*it broke"):
        arena.publish(rollouts)
    assert not any(server.paused for server in servers)
    servers[1].failing = {}
    arena.publish(rollouts)
    assert_versions_true(arena.run(rollouts, 2), 0)
    for server in servers:
        torch.testing.assert_close(server.received, arena.policy.state_dict())
    with pytest.raises(EngineError, match="--weight-transfer-config"):
        arena.publish(arena.rollouts(arena.server(), transport="broadcast", run_dir=arena.folder / "other"))


def test_a_transport_of_ones_own(arena):
    class ByHand(Transport):
        def stage(self, weights):
            self.tensors = {name: tensor.clone() for name, tensor in weights.tensors()}

        async def load(self, server, label):
            stub._load(self.tensors)
            await server.post("/update_weight_version", {"new_version": label})

    stub = arena.server()
    assert_versions_true(arena.run(arena.rollouts(stub, transport=ByHand()), 3), 0)
    assert stub.weights == 4


def test_a_thousand_requests_run_at_once(arena):
    server = arena.server()
    decode = server._decode

    async def together(count):
        while len(server.requests) < 1000:
            await asyncio.sleep(0.1)
        return await decode(count)

    server._decode = together
    assert len(next(arena.rollouts(server, group_size=50, groups_per_step=20, max_steps=1)).fields["group"]) == 1000


@pytest.mark.parametrize(
    ("kind", "transport", "calls"),
    [
        ("vllm", Disk(keep=0), "pause collective_rpc reset_prefix_cache update_weight_version resume"),
        ("sglang", Disk(keep=0), "pause_generation update_weights_from_disk continue_generation"),
        ("sglang", "broadcast", "update_weights_from_distributed end_weight_update update_weight_version"),
    ],
)
def test_an_update_makes_its_calls_in_order_and_keep_0_removes_nothing(arena, kind, transport, calls):
    with arena.rollouts(server := arena.server(kind), transport=transport) as rollouts:
        arena.run(rollouts, 3)
    assert " ".join(server.calls).replace("/", "").count(calls) == 3
    assert len(list(arena.folder.glob("run/weights/*"))) == 3 * (transport != "broadcast")
    assert ("/destroy_weights_update_group" in server.calls) == (transport == "broadcast")


def test_penalties_reach_vllm_and_an_answer_of_one_stop_token_is_an_episode(arena):
    (server := arena.server()).answer = lambda ids, seed: [0]
    batch = next(rollouts := arena.rollouts(server, frequency_penalty=0.5))
    assert batch.loss_tokens == 6 and set(batch.fields["text"]) == {""}
    assert min(rollouts.stats()["last_step"][name] for name in ("episode_seconds", "token_seconds")) > 0
    next(arena.rollouts(server, min_new_tokens=2, ignore_eos=True, run_dir=arena.folder / "other"))
    first, last = server.requests[0][1], server.requests[-1][1]
    assert (first["frequency_penalty"], last["min_tokens"], last["ignore_eos"]) == (0.5, 2, True)


def test_vllm_is_launched_with_the_flags_that_the_run_needs(arena, tmp_path):
    (tmp_path / "python").write_text('#!/bin/sh\necho "$@"'), (tmp_path / "python").chmod(0o700)
    launch = Launch("vllm:d1t2p2", python=str(tmp_path / "python"), devices=[0, 1, 2, 3])
    with pytest.raises(EngineError, match="server ended"):
        next(arena.rollouts(launch=launch, transport="lora", temperature=0.7))
    said = next(arena.folder.glob("run/servers/*.log")).read_text()
    wanted = "--host 127.0.0.1", "--tensor-parallel-size 2 --pipeline-parallel-size 2", "--enable-lora", "processed_log"
    assert all(flags in said for flags in wanted)
