"""Where reward functions run, and that no reward becomes a wrong advantage without a word."""

import functools
import itertools
import math
import os
import re
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import openai
import pytest
from math_verify import parse, verify
from support import is_alive, wait_until
from support.rollouts import groups_in, numbered_prompts

from stepfeed import ConfigError, Source, StepfeedWarning

WEIGHTS = {"pid": 1}
SEEN = []
CALLS = 0
SCALE = 1


def pid_reward(record, episode):
    return os.getpid() * WEIGHTS["pid"]


def appending(record, episode):
    return note(record) or os.getpid()


def note(record):
    SEEN.append(record["number"])


def counting(record, episode):
    global CALLS
    CALLS += 1
    return os.getpid()


class Judge:
    def __init__(self, counts):
        self.counts, self.calls = counts, 0

    def __call__(self, record, episode):
        self.calls += self.counts
        return os.getpid()


def holding(thing):
    return lambda record, episode: os.getpid() + 0 * id(thing)


def with_torch(record, episode):
    import torch

    return torch.tensor(os.getpid())


async def later(value):
    return value


@pytest.mark.parametrize(
    ("reward", "is_apart"),
    [
        (pid_reward, True),
        (functools.partial(lambda scale, record, episode: scale * os.getpid(), 1), True),
        (holding({"read": ["only"]}), True),
        (Judge(0), True),
        (holding(threading.Lock()), False),
        (holding(bytes(5 << 20)), False),
        (with_torch, False),
        (lambda record, episode: later(os.getpid()), False),
    ],
)
def test_a_reward_runs_in_a_worker_if_it_can(arena, reward, is_apart):
    pids = set(next(arena.rollouts(arena.server(), reward=reward)).fields["reward"])
    assert os.getpid() not in pids if is_apart else pids == {os.getpid()}


def test_functions_that_keep_state_see_every_call_once(arena):
    judge, numbers, server = Judge(1), itertools.count(), arena.server()
    SEEN.clear()
    before = CALLS
    for number, reward in enumerate((appending, counting, judge, lambda *_: os.getpid() + 0 * next(numbers))):
        batch = next(arena.rollouts(server, reward=reward, max_steps=1, run_dir=arena.folder / str(number)))
        assert set(batch.fields["reward"]) == {os.getpid()}
    assert [len(SEEN), CALLS - before, judge.calls, next(numbers)] == [6] * 4


def test_a_reward_sees_what_the_program_changes(arena, monkeypatch):
    rollouts = arena.rollouts(arena.server(), reward=lambda record, episode: SCALE)
    assert set(next(rollouts).fields["reward"]) == {1}
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 2)
    rollouts.publish(arena.policy)
    assert set(next(rollouts).fields["reward"]) == {2}


@functools.cache
def cached_settings():
    return {"scale": 1}


@pytest.mark.parametrize("place", ["submodule", "cache", "environment"])
def test_a_reward_sees_changes_in_every_place_where_programs_keep_settings(arena, monkeypatch, place):
    (arena.folder / "own_package").mkdir()
    (arena.folder / "own_package" / "settings.py").write_text("SCALE = 1")
    (arena.folder / "own_package" / "__init__.py").touch()
    monkeypatch.syspath_prepend(arena.folder)
    import own_package.settings

    reward, values, name = {
        "submodule": (lambda *_: own_package.settings.SCALE, vars(own_package.settings), "SCALE"),
        "cache": (lambda *_: float(cached_settings()["scale"]), cached_settings(), "scale"),
        "environment": (lambda *_: float(os.environ["SCALE"]), os.environ, "SCALE"),
    }[place]
    rollouts = arena.rollouts(arena.server(), reward=reward)
    for scale in (1, 2):
        monkeypatch.setitem(values, name, str(scale) if place == "environment" else scale)
        rollouts.publish(arena.policy)
        assert set(next(rollouts).fields["reward"]) == {scale}


def test_workers_draw_different_random_numbers(arena):
    rollouts = arena.rollouts(arena.server(), reward=lambda *_: time.sleep(0.2) or np.random.rand())  # noqa: NPY002
    assert len(set(next(rollouts).fields["reward"])) == 6


def test_changes_to_an_episode_that_cannot_come_back_from_a_worker_are_made_in_the_program(arena):
    def noting(record, episode):
        episode.match = re.match("", episode.text)
        return 1

    def masking(record, episode):
        episode.sequences[0].versions[-1] = -1
        return 1

    async def play(record, client):
        async with openai.AsyncOpenAI(base_url=client.base_url, api_key=client.api_key) as api:
            await api.chat.completions.create(model="any", messages=[{"role": "user", "content": "Q"}])

    server = arena.server()
    server.answer = lambda ids, seed: [50, 51, 0]
    with arena.rollouts(server, reward=noting) as rollouts:
        assert rollouts.evaluate(numbered_prompts(1))[0].match
    assert next(arena.rollouts(server, reward=masking, play=play)).loss_tokens == 6 * 2


def test_a_reward_stays_with_its_answer_if_a_reply_does_not_fit(arena):
    async def play(record, client):
        episode = await client.generate()
        episode.reward = 0.5
        return await client.reply(episode, "x " * 99)

    assert set(next(arena.rollouts(arena.server(), play=play, reward=None)).fields["reward"]) == {0.5}


def test_a_reward_that_uses_the_programs_connection_runs_in_the_program(arena):
    ours, theirs = socket.socketpair()
    descriptor = ours.fileno()
    with ours, theirs:
        next(arena.rollouts(arena.server(), reward=lambda *_: os.write(descriptor, b"x"), max_steps=1))
        assert theirs.recv(99) == b"x" * 6


def test_what_a_worker_sets_on_an_episode_comes_back(arena):
    def reward(record, episode):
        episode.judged_by = os.getpid()
        return 1

    [episode] = arena.rollouts(arena.server(), reward=reward).evaluate(numbered_prompts(1))
    assert episode.judged_by != os.getpid()


def checking_math(record, episode):
    return float(verify(parse(record["gold"]), parse(record["said"])))


def test_math_verify_works_and_is_warned_of_where_it_cannot(arena):
    records = [{"question": "Q", "gold": "$\\frac{1}{2}$", "said": said} for said in ("So it is 0.5", "It is 2")]
    server = arena.server()
    with arena.rollouts(server, reward=checking_math) as rollouts:
        assert [episode.reward for episode in rollouts.evaluate(records)] == [1, 0]
    lock = threading.Lock()
    with pytest.warns(StepfeedWarning, match="outside a main thread, since it holds something that cannot be copied"):
        next(arena.rollouts(server, reward=lambda *_: bool(lock) + bool(parse)))


def backtracking(record, episode):
    if record["number"] == 1:
        helper = subprocess.Popen(["sleep", "600"])
        Path(record["folder"], f"{os.getpid()} {helper.pid}.pids").touch()
        re.match(r"(\w+\s?)+$", "a" * 60 + "!")
    return 1.0


def stuck_prompts(folder):
    return [record | {"folder": str(folder)} for record in numbered_prompts(4)]


def stuck_processes(folder):
    return [[int(pid) for pid in path.stem.split()] for path in folder.glob("*.pids")]


def test_a_timeout_ends_a_reward_that_holds_the_lock_with_all_that_it_started(arena):
    options = {"reward": backtracking, "reward_timeout": 1, "shuffle": False, "max_steps": 1}
    rollouts = arena.rollouts(arena.server(), sources=stuck_prompts(arena.folder), **options)
    with pytest.warns(StepfeedWarning, match="took more than 1 s"):
        assert groups_in(list(rollouts)) == [0, 2]
    pids = [*itertools.chain(*stuck_processes(arena.folder))]
    wait_until(lambda: pids and not any(map(is_alive, pids)), 10)


def test_a_stuck_reward_does_not_outlive_a_killed_program(arena):
    program = f"""
import os, pathlib, re, time
from stepfeed.rollouts import Rollouts
def reward(record, episode):
    pathlib.Path(f"{{os.getpid()}}.pids").touch(), os.kill(os.getppid(), 9)
    re.match(r"(\\w+\\s?)+$", "a" * 60 + "!")
sizes = dict(group_size=1, groups_per_step=1, max_new_tokens=4, seq_len=64, reward_timeout=0.3, tensors="numpy")
sizes |= dict(run_dir="run", reward=reward)
next(Rollouts("prompts.jsonl", model={str(arena.model)!r}, urls={arena.server().url!r}, **sizes))
"""
    subprocess.run([sys.executable, "-c", program], cwd=arena.folder, timeout=120)
    [[pid]] = stuck_processes(arena.folder)
    wait_until(lambda: not is_alive(pid), 120)


def test_rewards_that_wait_run_side_by_side_and_a_crash_costs_one_group(arena):
    def reward(record, episode):
        if record["number"] == 1:
            os._exit(3)
        Path(record["folder"], f"{os.getpid()}.pids").touch()
        while len(stuck_processes(Path(record["folder"]))) < 6:
            time.sleep(0.01)
        return 1

    rollouts = arena.rollouts(arena.server(), sources=stuck_prompts(arena.folder), reward=reward, shuffle=False)
    with pytest.warns(StepfeedWarning, match="the reward function died"):
        assert groups_in([next(rollouts)]) == [0, 2]
    rollouts.close()
    assert not any(is_alive(pid) for [pid] in stuck_processes(arena.folder))


def spoiling(how):
    def group_filter(record, episodes):
        return how(episodes) if record["number"] == 1 else True

    return group_filter


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        (lambda episodes: not setattr(episodes[0], "reward", math.nan), "after group_filter, a reward is nan"),
        (lambda episodes: not setattr(episodes[0], "reward", None), "a reward is None"),
        (lambda episodes: not episodes.clear(), "leave some episodes"),
        (lambda episodes: episodes[0].versions.pop() or True, "lists aligned"),
        (lambda episodes: np.array([True, False]), "true or false"),
    ],
)
def test_a_filter_that_spoils_a_group_rejects_it(arena, how, reason):
    rollouts = arena.rollouts(arena.server(), group_filter=spoiling(how), shuffle=False)
    with pytest.warns(StepfeedWarning, match=reason):
        batch = next(rollouts)
    assert groups_in([batch]) == [0, 2] and batch["advantages"].isfinite().all()


def test_an_earlier_turns_reward_is_not_the_episodes(arena):
    async def play(record, client):
        first = await client.generate()
        first.reward = -1
        return await client.reply(first, "Again.")

    batch = next(arena.rollouts(arena.server(), play=play, reward=lambda *_: 1, shuffle=False))
    assert batch.fields["reward"] == [1] * 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 1}, "all advantages are 0"),
        ({"top_p": 0.9, "top_k": 5}, "With top_p and top_k, the policy gradient is biased"),
        ({"min_new_tokens": 2}, "With min_new_tokens"),
    ],
)
def test_settings_that_spoil_the_gradient_are_warned_of(arena, options, message):
    with pytest.warns(StepfeedWarning, match=message):
        next(arena.rollouts(**options))


def test_evaluate_gives_pass_at_k_by_source_and_counts_failures(arena):
    def reward(record, episode):
        return 1 / 0 if record["number"] == 5 else float(episode.tokens[0] % 3 == 0)

    sources = [Source(numbered_prompts(4), name="easy"), Source(numbered_prompts(6)[4:], name="hard")]
    rollouts = arena.rollouts(arena.server(), reward=reward)
    with pytest.warns(StepfeedWarning, match="5 of 30 samples gave no episode"):
        evaluation = rollouts.evaluate(sources, samples=5)
    outcomes = [[episode.reward for episode in prompt.episodes] or [0] * 5 for prompt in evaluation.prompts]

    def naive(outcomes, k):
        return np.mean([[any(chosen) for chosen in itertools.combinations(own, k)] for own in outcomes])

    summary = evaluation.summary()
    for k in (1, 2, 4, 5):
        assert summary[f"pass@{k}"] == pytest.approx(naive(outcomes, k))
        assert summary["sources"]["easy"][f"pass@{k}"] == pytest.approx(naive(outcomes[:4], k))
    assert 0 < summary["pass@1"] < summary["pass@4"] and evaluation.failures == {"reward": 5}
    assert (len(evaluation), summary["sources"]["hard"]["failures"], summary["sources"]["easy"]["failures"]) == (
        25,
        5,
        0,
    )
    with pytest.raises(ConfigError, match="samples=6"):
        evaluation.pass_at(6)
    first, again, other = ([one.tokens for one in rollouts.evaluate(sources[0], seed=seed)] for seed in (0, 0, 1))
    assert first == again != other
