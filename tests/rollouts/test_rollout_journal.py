"""Nothing lost and nothing twice: resuming, kills, ranks, and a simulation of the scheduler."""

import contextlib
import json
import random
import shutil
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import forked_python, plain, through_json, wait_until
from support.rollouts import assert_versions_true, groups_in, numbered_prompts

from stepfeed import ConfigError, EngineError, StateMismatchError, StorageError
from stepfeed.rollouts.scheduler import PromptPosition, Scheduler, SchedulingRules


def simulate(seed):
    """One run, with stragglers, rejections, failed servers, skipped publishes and kills. A token is its version."""
    dice = random.Random(seed)
    size, staleness, prompts = dice.randint(1, 5), dice.randint(0, 3), dice.randint(1, 70)
    rules = SchedulingRules(
        size, staleness, dice.randint(1, 20), dice.choice([0, 1, 16]), dice.random() < 0.5, dice.choice([6, 999])
    )
    steps, pending, events = [], {}, Counter()  # the journal: each step's groups, rejections and position; and groups
    scheduler, rejected = Scheduler(rules, PromptPosition(), {}), []
    scheduler.version, playing = 0, {}
    for _ in range(200_000):
        while (group := scheduler.admit()) is not None:
            assert group not in playing and group not in pending and len(playing) < rules.max_running
            playing[group] = {"left": dice.choice([1, 1, 2, 3, 40]), "tokens": []}
        assert (
            len(scheduler.running) + len(scheduler.finished)
            <= (scheduler.version + staleness + 1 - scheduler.step) * size
            or events["kill"]
        )
        event = dice.choices(["work", "step", "publish", "abort", "kill"], [70, 20, 10, 2, 0.3])[0]
        if event == "work" and playing:
            one = playing[group := dice.choice(sorted(playing))]
            one["tokens"].append(scheduler.version)
            one["left"] -= 1
            if group >= prompts:
                scheduler.past_end(group), playing.pop(group)
            elif not one["left"] and dice.random() < 0.2:
                scheduler.reject(group), playing.pop(group), rejected.append(group)
            elif not one["left"]:
                pending[group] = playing.pop(group)["tokens"]
                scheduler.finish(group, min(pending[group]))
        elif event == "step" and scheduler.step - staleness <= scheduler.version:
            if scheduler.is_over:
                break
            if (plan := scheduler.plan()) is not None:
                taken = {group: pending.pop(group) for group in plan.groups}
                assert 0 < len(taken) <= size
                assert all(
                    len(steps) - staleness <= token <= len(steps) for tokens in taken.values() for token in tokens
                )
                steps.append((taken, rejected, plan.after)), scheduler.close(plan)
                rejected = []
                for group in scheduler.expire():
                    playing.pop(group, None), pending.pop(group, None)
                    events["stale"] += 1
        elif event == "publish":
            scheduler.version = scheduler.step
        elif event == "abort" and playing:
            scheduler.put_back(group := dice.choice(sorted(playing))), playing.pop(group)
        elif event == "kill" and events["kill"] < 5:
            saved = dice.randint(max(len(steps) - 3, 0), len(steps))
            pending |= {group: tokens for taken, _, _ in steps[saved:] for group, tokens in taken.items()}
            pending = {
                group: tokens
                for group, tokens in pending.items()
                if saved - staleness <= min(tokens) <= max(tokens) <= saved
            }
            del steps[saved:]
            scheduler = Scheduler(
                rules,
                steps[-1][2] if steps else PromptPosition(),
                {group: min(tokens) for group, tokens in pending.items()},
            )
            scheduler.version, playing, rejected = saved, {}, []
            events.update(kill=1, reused=len(pending))
    else:
        raise AssertionError("the run never ended")
    settled = [group for taken, refused, _ in steps for group in (*taken, *refused)]
    if len(steps) == rules.max_steps:
        assert sorted(settled + [n for n in steps[-1][2].open if n < prompts]) == list(
            range(min(steps[-1][2].next, prompts))
        )
    else:
        assert sorted(settled + rejected) == list(range(prompts))
    assert not (rules.waits_for_stragglers and events["stale"] and not events["kill"]), "waiting wastes nothing"
    return events


def test_a_simulation_finds_no_breach_of_staleness_or_of_exactly_once():
    events = sum(map(simulate, range(600)), Counter())
    assert min(events["kill"], events["stale"], events["reused"]) > 200


@pytest.mark.parametrize("stragglers", ["wait", "restart"])
def test_a_straggler_is_waited_for_or_begun_anew_but_never_stale_or_lost(arena, oracle, stragglers):
    server = arena.server(token_seconds=0.02)
    server.answer = lambda ids, seed: [50] * (60 if "n0?" in oracle.decode(ids) else 1) + [0]
    options = {"max_staleness": 1, "shuffle": False, "max_new_tokens": 50, "sources": numbered_prompts(16)}
    batches = arena.run(rollouts := arena.rollouts(server, stragglers=stragglers, **options))
    assert_versions_true(batches, 1)
    assert groups_in(batches) == list(range(16)) and rollouts.stats()["stale"] == (stragglers == "restart")
    assert [batch.step for batch in batches if 0 in batch.fields["group"]] in (
        [[1]] if stragglers == "wait" else [[2], [3]]
    )


def test_a_step_whose_handing_out_is_interrupted_is_handed_out_next(arena, monkeypatch):
    rollouts = arena.rollouts(arena.server(), max_staleness=1)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(torch, "as_tensor", lambda array: signal.default_int_handler(signal.SIGINT, None))
        next(rollouts)
    assert rollouts.state_dict()["step"] == 0 and [next(rollouts).step, next(rollouts).step] == [0, 1]


def test_admission_stops_at_the_staleness_bound_and_the_concurrency(arena):
    server = arena.server()
    server.fault = lambda ids: "hang"
    rollouts = iter(arena.rollouts(server, max_staleness=2, concurrency=12))
    wait_until(lambda: len(server.requests) == 12)
    assert [rollouts.stats()[name] for name in ("running", "enqueued", "accepted")] == [4, 2, 0]


def test_a_resume_reuses_the_groups_that_fit_the_restored_weights_and_plays_the_others_again(arena):
    options = {"max_staleness": 2, "sources": numbered_prompts(30)}
    first = arena.rollouts(server := arena.server(), **options)
    before = arena.run(first, 3)
    state = through_json(first.state_dict())
    wait_until(lambda: first.stats()["waiting"] == 6)
    valid = {
        span.group: span.text
        for batch in arena.run(first, 5)
        for span in first.explain(batch.step)
        if span.versions[1] <= 3
    }
    assert first.state_dict(3) == state and len(json.dumps(state)) < 4000
    first.close()
    (second := arena.rollouts(server, **options)).load_state_dict(state)
    with pytest.raises(ConfigError, match="A state was loaded, so call publish"):
        next(second)
    arena.publish(second)
    after = arena.run(second)
    assert_versions_true(before + after, 2)
    assert groups_in(before + after) == list(range(30)) and second.stats()["reused"] == len(valid) == 6
    assert [batch.step for batch in after] == list(range(3, 15)) and second.stats()["accepted"] == 18
    assert [plain(second[step]) for step in range(15)] == list(map(plain, before + after))
    assert len(list((arena.folder / "run" / "journal" / "abandoned").glob("from-3-*/*.json"))) == 5


def test_after_kills_at_random_moments_no_prompt_is_skipped_or_trained_twice(arena):
    """The program forks for each life, so that it imports once. A checkpoint is a line with the state."""
    program = f"""
import json, os, random, signal, sys, time, warnings
from pathlib import Path
from support.rollouts import assert_versions_true, length_reward
from stepfeed.rollouts import Rollouts
from transformers import AutoModelForCausalLM
import torch, transformers.core_model_loading
torch.set_num_threads(1), warnings.simplefilter("ignore")
policy, saved, dice = AutoModelForCausalLM.from_pretrained({str(arena.model)!r}), Path("saved.json"), random.Random(0)
def live():
    sizes = dict(group_size=2, groups_per_step=3, max_new_tokens=8, seq_len=64, max_staleness=2, epochs=3)
    keep = lambda record, episodes: record["number"] % 10
    task = dict(model={str(arena.model)!r}, urls=sys.argv[1], reward=length_reward, group_filter=keep)
    rollouts = Rollouts("prompts.jsonl", run_dir="run", **task, **sizes)
    if saved.exists():
        rollouts.load_state_dict(json.loads(saved.read_text()))
    def publish():
        policy.model.norm.weight.data[0] = rollouts.step + 1
        rollouts.publish(policy)
    publish()
    for batch in rollouts:
        assert_versions_true([batch], 2), publish()
        if batch.step % 3 == 0:
            Path("part").write_text(json.dumps(rollouts.state_dict())), os.replace("part", saved)
            os.write(ready, b"x")
    print(rollouts.step, flush=True)
for life in range(200):
    heard, ready = os.pipe()
    if not (pid := os.fork()):
        live(), os._exit(0)
    os.close(ready), life % 3 and os.read(heard, 1), time.sleep(dice.uniform(0, 0.25))
    os.kill(pid, signal.SIGKILL)
    if (status := os.waitpid(pid, 0)[1]) != signal.SIGKILL:
        sys.exit(print(life) or status)
"""
    server = arena.server(token_seconds=0.005)
    with contextlib.chdir(arena.folder):
        said = forked_python("-c", program, server.url)
    assert "Traceback" not in said, said
    steps, kills = map(int, said.split()[-2:])
    replay = arena.rollouts(server)
    server.die()
    assert_versions_true(batches := [replay[step] for step in range(steps)], 2)
    lines = Counter(
        line for step in range(steps) for _, line in {(span.group, span.line) for span in replay.explain(step)}
    )
    assert (
        lines == {line: 3 for line in range(1, 61) if line % 10 != 1}
        and len(set(groups_in(batches))) == 162
        and kills > 5
    )


def test_a_state_refuses_other_arguments_by_name_and_amend_takes_some(arena):
    first = arena.rollouts(server := arena.server(), max_staleness=1)
    before = arena.run(first, 2)
    wait_until(lambda: first.stats()["waiting"] == 4)
    state = first.state_dict()
    first.close()
    for options, message in [
        ({"seed": 1}, "prompts have changed.*seed"),
        ({"sources": numbered_prompts(5)}, "prompts have changed"),
    ]:
        with pytest.raises(StateMismatchError, match=message):
            arena.rollouts(server, max_staleness=1, **options).load_state_dict(state, amend=True)
    changed = arena.rollouts(server, group_size=2, epochs=2)
    for wrong, message in [(state, "group_size was 3 and is now 2.*amend=True"), ({"step": 1}, "no state of rollouts")]:
        with pytest.raises(StateMismatchError, match=message):
            changed.load_state_dict(wrong)
    changed.load_state_dict(state, amend=True), arena.publish(changed)
    after = arena.run(changed, 3)
    assert groups_in(before + after) == list(range(10)) and {len(batch.fields["group"]) for batch in after} == {4}


def test_a_state_goes_on_without_its_journal_but_not_with_another_runs(arena):
    first = arena.rollouts(server := arena.server())
    before, early = arena.run(first, 1), first.state_dict()
    before += arena.run(first, 2)
    late = first.state_dict()
    first.load_state_dict(early), arena.publish(first), arena.run(first, 2)
    with pytest.raises(StateMismatchError, match="does not lead to this state"):
        first.load_state_dict(late)
    first.close(), shutil.rmtree(arena.folder / "run")
    (second := arena.rollouts(server)).load_state_dict(late), arena.publish(second)
    assert groups_in(before + arena.run(second, 2)) == list(range(10))
    with pytest.raises(IndexError, match="has no step 1"):
        second[1]
    second.load_state_dict(late), arena.publish(second)
    assert groups_in(arena.run(second, 1)) == [6, 7]


def test_damage_to_the_journal_is_found_and_costs_no_prompt(arena):
    first = arena.rollouts(server := arena.server(), max_staleness=1)
    before, journal = arena.run(first, 2), arena.folder / "run" / "journal"
    wait_until(lambda: first.stats()["waiting"] == 4)
    first.close()
    for path in (min(journal.glob("pending/*")), journal / "steps" / "00000000.chunk"):
        path.write_bytes(path.read_bytes()[:-9] + b"\xff" * 9)
    (second := arena.rollouts(server, max_staleness=1)).load_state_dict(first.state_dict()), arena.publish(second)
    assert groups_in(before + arena.run(second, 3)) == list(range(10)) and second.stats()["reused"] == 3
    with pytest.raises(StorageError, match=r"00000000\.chunk is damaged"):
        second[0]
    (path := journal / "steps" / "00000001.json").write_text(path.read_text().replace('"seq_len": 96', '"seq_len": 97'))
    with pytest.raises(StorageError, match="checksum"):
        second.explain(1)


@pytest.mark.parametrize("folder", ["pending", "steps"])
def test_a_journal_that_cannot_be_written_is_an_error_that_loses_nothing(arena, folder):
    rollouts = arena.rollouts(arena.server())
    batches, path = [next(rollouts)], arena.folder / "run" / "journal" / folder
    path.rename(path.with_name("away")), arena.publish(rollouts)
    with pytest.raises(StorageError, match="No prompt is lost"):
        next(rollouts)
    wait_until(lambda: not rollouts.stats()["running"])
    path.with_name("away").rename(path)
    assert groups_in(batches + arena.run(rollouts, 2)) == list(range(6))


def test_ranks_get_level_shares_of_the_same_step_and_resume_on_another_number(arena):
    server, state, groups = arena.server(), None, []
    for world_size in (3, 2):
        ranks = [
            arena.rollouts(server, rank=rank, world_size=world_size, seq_len=60, max_staleness=1)
            for rank in range(world_size)
        ]
        for rollouts in reversed(ranks):
            state and rollouts.load_state_dict(state), arena.publish(rollouts)
        for number in range(4):
            batches = [next(rollouts) for rollouts in ranks]
            whole = arena.rollouts(server)[batches[0].step]
            assert len({batch["input_ids"].shape for batch in batches}) == 1
            for key, rows in whole.items():
                assert torch.equal(torch.cat([batch[key] for batch in batches])[: len(rows)], rows)
            assert [reward for batch in batches for reward in batch.fields["reward"]] == whole.fields["reward"]
            assert {batch.loss_divisor for batch in batches} == {whole.loss_tokens / world_size}
            for rollouts in ranks:
                arena.publish(rollouts)
            if number == 1:
                [state] = map(json.loads, {json.dumps(rollouts.state_dict()) for rollouts in ranks})
            groups += groups_in([whole]) * (number <= 1 or world_size == 2)
        for rollouts in ranks:
            rollouts.close()
    assert len(groups) == len(set(groups)) == 12


def test_a_rank_that_starts_first_does_not_read_what_the_killed_run_left(arena):
    server = arena.server()
    with arena.rollouts(server, rank=0, world_size=2) as old:
        state = arena.run(old, 1) and old.state_dict()
        arena.run(old, 2)
    leader, follower = (arena.rollouts(server, rank=rank, world_size=2) for rank in range(2))
    server.answer = lambda ids, seed: [77, 0]
    follower.load_state_dict(state), arena.publish(follower)
    with ThreadPoolExecutor(1) as thread:
        batches = thread.submit(lambda: [next(follower), follower.publish(arena.policy), next(follower)])
        time.sleep(0.5)
        assert not batches.done()
        leader.load_state_dict(state), arena.publish(leader), arena.run(leader, 2)
        assert (
            set(batches.result(60)[2].fields["text"]) == {leader.explain(2)[0].text}
            and follower.state_dict() == leader.state_dict()
        )


@pytest.mark.filterwarnings("ignore::stepfeed.StepfeedWarning")
def test_other_ranks_hear_of_the_end_of_an_error_and_of_closing(arena):
    server = arena.server()
    leader, follower = (
        iter(arena.rollouts(server, rank=rank, world_size=2, retries=0, sources=numbered_prompts(3), max_staleness=2))
        for rank in range(2)
    )
    assert [len(list(rollouts)) for rollouts in (leader, follower)] == [2, 2]
    server.die()
    leader, follower = (
        iter(arena.rollouts(server, rank=rank, world_size=2, retries=0, run_dir=arena.folder / "dead"))
        for rank in range(2)
    )
    for rollouts, message in ((leader, "^No server"), (follower, "On rank 0: No server")):
        with pytest.raises(EngineError, match=message):
            next(rollouts)
    with ThreadPoolExecutor(1) as thread:
        again = thread.submit(next, follower)
        time.sleep(0.3), server.start()
        assert next(leader).step == again.result(60).step == 0
    leader.close(), follower.publish(arena.policy)
    with pytest.raises(EngineError, match="Rank 0 closed"):
        next(follower)
