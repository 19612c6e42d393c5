"""A simulation of rollouts: stub servers that sleep for each token, and a trainer that sleeps for each step.

All else is real: HTTP, interruptions, checkpoints on disk, the journal and the batches. The corpus is not read.
"""

import asyncio
import math
import multiprocessing
import random
import statistics
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from harness import GPT2, SMOL, Watch, compare, main

sys.path.append(str(Path(__file__).parent.parent / "tests"))

MEDIAN, SIGMA, LONGEST = 100, 1.0, 1024
MEAN_TOKENS, SLOTS = 160, 24
FIRST = 1000  # an answer counts down to this id, so that a server knows how much of an interrupted one is left


def _answer(ids, seed):
    drawn = min(math.ceil(random.Random(seed).lognormvariate(math.log(MEDIAN), SIGMA)), LONGEST)
    return [*range(ids[-1] - 1 if ids[-1] > FIRST else FIRST + drawn, FIRST, -1), 0]


def _serve(model, count, options, pipe):
    from support.stub_policy import StubPolicy

    servers = [StubPolicy(model, "vllm", **options) for _ in range(count)]
    for server in servers:
        server.answer = _answer
    pipe.send([server.url for server in servers])
    pipe.recv(), pipe.send(sum(server.most_running for server in servers))


@contextmanager
def _run(count, server, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    from stepfeed.rollouts import Rollouts

    sizes = {"hidden_size": 2, "intermediate_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes["vocab_size"] = 49152 if "play" in options else 32000
    policy, model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **sizes)), Path("model").absolute()
    policy.save_pretrained(model)
    pipe, theirs = multiprocessing.Pipe()
    (process := multiprocessing.Process(target=_serve, args=(model, count, server, theirs), daemon=True)).start()
    options |= {"model": model, "urls": pipe.recv(), "run_dir": "run", "epochs": math.inf}
    options |= {"tokenizer": SMOL if "play" in options else GPT2, "prove_weights": False}  # a stub is slow to score
    prompts = [{"input_ids": [5 + number] * 64} for number in range(900)]
    with Rollouts(prompts, reward=lambda *_: 0, max_new_tokens=LONGEST + 1, seq_len=2048, **options) as rollouts:
        yield rollouts, policy, pipe
    process.kill()


def training(slots, token_seconds, staleness, options=()):
    """`of capacity` is the share of the servers' slot time that went into tokens which were trained on."""
    server = {"token_seconds": token_seconds, "slots": slots // 2}
    steps, warm = (40, 4) if staleness else (12, 0)
    options = {"group_size": 8, "groups_per_step": 8, "max_staleness": staleness, **dict(options)}
    with _run(2, server, **options) as (rollouts, policy, _):
        rollouts.publish(policy)
        watch, tokens = Watch(), 0
        for batch in rollouts:
            time.sleep(MEAN_TOKENS * token_seconds), rollouts.publish(policy)
            watch, tokens = (Watch(), 0) if batch.step < warm else (watch, tokens + batch.loss_tokens)
            if batch.step == warm + steps - 1:
                break
        seconds = watch.seconds
    figures = {"of capacity %": 100 * tokens * token_seconds / (slots * seconds), "mean tokens": tokens / steps / 64}
    return {"steps/hour": 3600 * steps / seconds, **figures}


def _compare(token_seconds, **more):
    contenders = {f"staleness {steps}": (training, SLOTS, token_seconds, steps) for steps in (0, 2)}
    compare(contenders | more, "steps/hour", 1)


def staleness(files, scratch):
    """64 episodes a step of log-normal lengths (mean 160 tokens, 10 ms each), and a trainer step of that mean"""
    _compare(0.01)


def fast_tokens(files, scratch):
    """the same at 3 ms a token, where the fixed cost of an update weighs more"""
    restarting = training, SLOTS, 0.003, 2, {"stragglers": "restart"}
    _compare(0.003, restarting=restarting, reproducible=(training, SLOTS, 0.003, 2, {"reproducible": True}))


def many(requests):
    options = {"group_size": 8, "groups_per_step": 64, "max_staleness": 1000, "concurrency": requests}
    with _run(4, {"token_seconds": 0.01}, **options) as (rollouts, _, pipe):
        for _ in range(3):
            next(rollouts)
        watch, used = Watch(), time.process_time()
        episodes = sum(len(next(rollouts).fields["group"]) for _ in range(12))
        figures = {"episodes/s": episodes / watch.seconds, "cores": (time.process_time() - used) / watch.seconds}
        return figures | {"most at once": pipe.send(0) or pipe.recv(), "retries": rollouts.stats()["retries"]}


def concurrency(files, scratch):
    """servers without a limit, 10 ms a token; a group's places are held until its longest episode ends"""
    compare({f"concurrency={requests}": (many, requests) for requests in (1024, 4096)}, "episodes/s", 1)


def calls(way):
    """A call's delay is its time less the time that the server sleeps. Each way's first step is left out."""
    import aiohttp
    import openai

    delays, token_seconds = [], 0.02

    async def play(record, client):
        url, key, messages = client.base_url, client.api_key, []
        await asyncio.sleep(random.uniform(0, 3))
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"}) as session:
            for _ in range(4):
                messages.append({"role": "user", "content": "Go on with the story, please. " * 8})
                body = {"model": "policy", "messages": messages, "max_tokens": 200}
                began = time.perf_counter()
                if way == "direct":
                    episode = await client.generate(messages, max_new_tokens=200)
                    text, tokens = episode.text, len(episode.tokens)
                else:
                    if way == "http":
                        reply = await (await session.post(f"{url}/chat/completions", json=body)).json()
                    else:
                        own = library.with_options(base_url=url, api_key=key)
                        reply = (await own.chat.completions.create(**body)).to_dict()
                    text, tokens = reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]
                delays.append(1000 * (time.perf_counter() - began - tokens * token_seconds))
                messages.append({"role": "assistant", "content": text})
        return 0.0

    library = openai.AsyncOpenAI(api_key="unset")
    options = {"group_size": 1, "groups_per_step": 256, "max_staleness": 1000, "concurrency": 256, "play": play}
    with _run(1, {"token_seconds": token_seconds}, **options) as (rollouts, _, pipe):
        next(rollouts), delays.clear()
        next(rollouts), next(rollouts)
        figures = {"median ms": statistics.median(delays), "99% ms": statistics.quantiles(delays, n=100)[-1]}
        return figures | {"calls": len(delays), "most at the server": pipe.send(0) or pipe.recv()}


def agents(files, scratch):
    """256 agents at once, each with four calls that extend each other; 20 ms a token"""
    ways = {"client.generate": "direct", "the endpoint, from aiohttp": "http", "the endpoint, from openai": "openai"}
    compare({name: (calls, way) for name, way in ways.items()}, "median ms", 1)


if __name__ == "__main__":
    main([staleness, fast_tokens, concurrency, agents], globals())
