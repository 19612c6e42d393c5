"""Against real servers of SmolLM2-135M-Instruct, which you start. CONTRIBUTING.md says how: `make test-servers`."""

import copy
import json
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import SMOL, chat, texts, write_jsonl
from support.commands import output
from support.teachers import STATES, spans_in
from transformers import AutoModelForCausalLM, AutoTokenizer

from stepfeed import Feed
from stepfeed.rollouts import Rollouts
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
    assert 1 + accepted / drafts > 2


def test_regenerated_answers_are_the_greedy_answers_of_transformers(request, tmp_path):
    """The server must run in float32, and still have its first weights."""
    url, answers = given(request, "--policy"), tmp_path / "answers.jsonl"
    records = [chat(f"What is {n} + {n}? Be brief.", "old", "Is that even?", "old") for n in range(4)]
    source = write_jsonl(tmp_path / "chats.jsonl", records)
    output("regenerate", source, "--model", SMOL, "--url", url, "--output", answers, "--max-new-tokens", 40)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"), AutoTokenizer.from_pretrained(SMOL)
    chats = [json.loads(line)["messages"] for line in answers.read_text().splitlines()]
    assert len(chats) == 4 and max(map(len, chats)) == 4
    for messages in chats:
        for place in range(1, len(messages), 2):
            prompt = tokenizer.apply_chat_template(messages[:place], add_generation_prompt=True, return_tensors="pt")
            tokens = model.generate(**prompt, max_new_tokens=40, do_sample=False)[0, prompt["input_ids"].shape[1] :]
            assert messages[place]["content"] == tokenizer.decode(tokens, skip_special_tokens=True)


def test_an_agents_calls_become_one_sequence_with_the_policys_logprobs(request, tmp_path):
    import openai

    url, policy = given(request, "--policy"), AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")

    async def play(record, client):
        messages = []
        async with openai.AsyncOpenAI(base_url=client.base_url, api_key=client.api_key) as api:
            for question in (record["question"], "Go on."):
                messages.append({"role": "user", "content": question})
                reply = await api.chat.completions.create(model="any", messages=messages)
                messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        return len(messages[-1]["content"])

    prompts = [{"question": f"What is {n} + {n}?"} for n in range(2)]
    options = {"group_size": 2, "groups_per_step": 2, "max_new_tokens": 12, "seq_len": 128, "run_dir": tmp_path}
    options |= {"transport": "disk", "admin_key": request.config.getoption("--admin-key")}
    with Rollouts(prompts, model=SMOL, play=play, urls=url, **options) as rollouts:
        rollouts.publish(policy)
        batch = next(rollouts)
    errors = []
    for row, span in spans_in(batch):
        ids, made, recorded = (batch[key][row][span] for key in ("input_ids", "versions", "logprobs"))
        logprobs = policy(ids[None]).logits[0, :-1].detach().log_softmax(-1)
        errors.append((logprobs[range(len(ids) - 1), ids[1:]] - recorded[1:]).abs()[made[1:] >= 0])
        assert (made >= 0).diff().sum() >= 3, "the span does not hold two answers"
    print(f"the agent's logprobs are off by at most {torch.cat(errors).max():.1e}")
    assert len(errors) == 4 and torch.cat(errors).max() < request.config.getoption("--tolerance")


def test_each_logprob_of_a_server_is_that_of_its_tokens_own_version(request, tmp_path):
    """Adapters need a server that has never had other weights."""
    import peft

    url, transport = given(request, "--policy"), request.config.getoption("--transport")
    policy, temperature = (
        AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"),
        request.config.getoption("--temperature"),
    )
    if transport == "lora":
        policy = peft.get_peft_model(policy, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj", "down_proj"]))

    async def play(record, client):
        episode = await client.generate(max_new_tokens=record["length"])
        return await client.reply(episode, "Go on.", max_new_tokens=2)

    prompts = [{"question": f"Tell story number {n}.", "length": (3, 60, 4)[n % 3]} for n in range(8)]
    options = {"group_size": 2, "groups_per_step": 2, "max_new_tokens": 60, "seq_len": 128, "max_staleness": 2}
    options |= {"temperature": temperature, "admin_key": request.config.getoption("--admin-key"), "ignore_eos": True}
    rollouts = Rollouts(
        prompts,
        model=SMOL,
        play=play,
        reward=lambda *_: 0,
        urls=url,
        transport=transport,
        run_dir=tmp_path,
        shuffle=False,
        **options,
    )
    versions, own, other, mixed = [], [], [], 0

    def publish():
        for name, parameter in policy.named_parameters():
            if name.endswith(("post_attention_layernorm.weight", "lora_B.default.weight")) and parameter.requires_grad:
                parameter.data += 0.02 * torch.randn_like(parameter)
        versions.append(copy.deepcopy(policy)), rollouts.publish(policy)

    with rollouts:
        publish()
        batches = [batch for batch in rollouts if not publish()]
    for batch in batches:
        for row, span in spans_in(batch):
            ids, made, recorded = (batch[key][row][span] for key in ("input_ids", "versions", "logprobs"))
            mixed += len(made[:-9].unique()) > 2
            for version in made[made >= 0].unique().tolist():
                for errors, model in ((own, versions[version]), (other, versions[version + 1])):
                    logprobs = (model(ids[None]).logits[0, :-1].detach() / temperature).log_softmax(-1)
                    errors.append((logprobs[range(len(ids) - 1), ids[1:]] - recorded[1:]).abs()[made[1:] == version])
    own, other = torch.cat(own), torch.cat(other)
    print(f"{len(own)} logprobs: off by {own.mean():.1e}, at most {own.max():.1e}; by {other.mean():.1e} from the next")
    print(f"{mixed} answers were interrupted; {rollouts.stats()}")
    assert len(batches) == 4 and own.mean() < other.mean() / 3 and (mixed or transport == "lora")
    assert not rollouts.stats()["retries"] and not rollouts.stats()["rejected"]
