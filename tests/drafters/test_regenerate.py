"""`stepfeed regenerate` and `init --drafter`."""

import json
import os

import pytest
import torch
import yaml
from support import chat, texts, wait_until, write_jsonl
from support.drafters import acceptance
from support.forks import Forked
from support.stub_policy import EOS
from support.training import invoke, losses
from transformers import AutoModelForCausalLM

from stepfeed import ConfigError, DataError, EngineError, StateMismatchError

pytestmark = pytest.mark.filterwarnings("ignore::stepfeed.StepfeedWarning")


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def contents(record):
    return [message["content"] for message in record["messages"]]


class Bench:
    """A stub server that answers with the number of the prompt's tokens, and runs of the command against it."""

    def __init__(self, arena, tokenizer, capsys):
        self.folder, self.model, self.capsys = arena.folder, arena.model, capsys
        self.server = arena.server()
        self.server.answer = lambda ids, seed: [*tokenizer.encode(f"size {len(ids)}"), EOS]
        self.output = self.folder / "out" / "answers.jsonl"

    def arguments(self, *options):
        usual = ("--model", self.model, "--output", self.output, "--url", self.server.url, "--json")
        return ["regenerate", self.folder / "in.jsonl", *usual, "--set", "regenerate.seq_len=400", *options]

    def run(self, records=None, *options):
        if records is not None:
            write_jsonl(self.folder / "in.jsonl", records)
        self.capsys.readouterr(), invoke(*self.arguments(*options))
        return {name: count for name, count in json.loads(self.capsys.readouterr().out).items() if count}


@pytest.fixture
def bench(arena, oracle, capsys):
    return Bench(arena, oracle, capsys)


def test_each_answer_is_what_transformers_generates_after_the_teachers_own_earlier_answers(
    tmp_path, drafted_teacher, oracle
):
    """Answers end at a common token, and hold no bytes that are not text."""
    model = AutoModelForCausalLM.from_pretrained(drafted_teacher)
    is_text = torch.tensor(
        [oracle.decode([token]).isascii() and oracle.decode([token]).isalpha() for token in range(320)]
    )
    model.lm_head.weight.data[0] *= 3
    model.lm_head.weight.data[1:] *= is_text[1:, None]
    model.save_pretrained(tmp_path / "teacher"), oracle.save_pretrained(tmp_path / "teacher")
    said = texts(24, words=3)
    source = write_jsonl(tmp_path / "in.jsonl", [chat(*said[n : n + 4], system="Be brief.") for n in range(0, 24, 4)])
    invoke("regenerate", source, "--model", tmp_path / "teacher", "-o", tmp_path / "out.jsonl", "--max-new-tokens", 20)
    expected = {}
    for line, record in enumerate(lines_of(source), 1):
        messages = record["messages"][:1]
        for question in record["messages"][1::2]:
            messages.append(question)
            ids = oracle.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
            new = model.generate(ids, max_new_tokens=20, do_sample=False, eos_token_id=EOS)[0, ids.shape[1] :]
            messages.append({"role": "assistant", "content": oracle.decode(new, skip_special_tokens=True)})
            if new[-1] != EOS:
                break
        if all(contents({"messages": messages})):
            expected[line] = {"messages": messages, "origin": {"file": str(source), "line": line, "cut": bool(new[-1])}}
    assert lines_of(tmp_path / "out.jsonl") == list(expected.values())
    assert any(len(record["messages"]) == 5 for record in expected.values())


def test_every_layout_of_a_chat_or_a_prompt_is_answered(bench):
    examples = chat("Say a.", "a", "Say b.")["messages"]
    context = chat("One?", "Kept.", "Two?", "Old.")
    context["messages"][1]["weight"] = 0
    records = [
        {"question": "Why?", "answer": "Old."},
        {"prompt": "Why?"},
        {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Old."}]},
        chat("Why?"),
        {"prompt": examples, "completion": [{"role": "assistant", "content": "Old."}]},
        context,
    ]
    assert bench.run(records).items() >= {"records": 6, "answers": 6}.items()
    found = list(map(contents, lines_of(bench.output)))
    assert all(texts[-1].startswith("size ") for texts in found) and found[1:4] == [found[0]] * 3
    assert found[4][:-1] == ["Say a.", "a", "Say b."] and found[5][:-1] == ["One?", "Kept.", "Two?"]
    assert lines_of(bench.output)[5]["messages"][1]["weight"] == 0


def test_tool_results_stay_only_if_the_teacher_makes_the_same_call(bench, oracle):
    def with_call(city):
        call = {"type": "function", "function": {"name": "tide", "arguments": {"city": city}}}
        messages = chat("Tide?", "")["messages"]
        messages[1]["tool_calls"] = [call]
        messages += [{"role": "tool", "content": "High."}, {"role": "assistant", "content": "Old."}]
        return {"messages": messages, "tools": [{"type": "function", "function": {"name": "tide"}}]}

    def answer(ids, seed):
        call = '<tool_call>\n{"name": "tide", "arguments": {"city": "Oslo"}}\n</tool_call>'
        return [*oracle.encode("New." if "High." in oracle.decode(ids) else call), EOS]

    bench.server.answer = answer
    options = ("--set", "regenerate.chat_template=chatml", "--set", "regenerate.seq_len=1000", "--max-new-tokens", 99)
    assert bench.run([with_call("Oslo"), with_call("Rome")], *options)["diverged"] == 1
    same, other = lines_of(bench.output)
    assert contents(same) == ["Tide?", "", "High.", "New."] and other["messages"] == same["messages"][:2]
    assert same["tools"] == with_call("Oslo")["tools"]


def test_failed_and_cut_answers_are_counted_and_named(bench, oracle):
    def answer(ids, seed):
        text = oracle.decode(ids)
        return [EOS] if "mute" in text else [50] * 99 if "long" in text else [50, EOS]

    bench.server.answer = answer
    records = [
        chat("a"),
        chat("mute"),
        chat("long", "Old.", "More?", "Old."),
        chat("x " * 400),
        {"text": "t"},
        chat("b"),
    ]
    counts = bench.run(records, "--max-new-tokens", 5)
    assert counts == {"records": 3, "answers": 3, "tokens": 9, "cut": 1, "failed": 3}
    assert [(*record["origin"].values(), len(record["messages"]))[1:] for record in lines_of(bench.output)] == [
        (1, False, 2),
        (3, True, 2),
        (6, False, 2),
    ]
    log = bench.output.with_suffix(".jsonl.log").read_text()
    assert all(part in log for part in (":2: the teacher's answer is empty", ":4: the prompt has", ":5: it is a text"))
    assert bench.run(None, "--max-new-tokens", 5) == counts | {"resumed": 6}


def test_an_answer_in_two_messages_is_one_answer_and_a_begun_answer_fails(bench):
    asked, answer = chat("Q?", "Old.")["messages"]
    records = [{"messages": [asked, answer, answer]}, {"messages": [asked, answer | {"weight": 0}, answer]}]
    counts = bench.run([*records, {"prompt": [asked, answer], "completion": [answer]}])
    assert (counts["answers"], counts["failed"], len(lines_of(bench.output)[0]["messages"])) == (1, 2, 2)


def test_a_long_stretch_of_unfit_records_is_passed(bench):
    counts = bench.run([chat("a"), *[chat("x " * 400)] * 120, chat("b")])
    assert (counts["records"], counts["failed"]) == (2, 120)


def test_a_killed_run_continues_with_no_record_lost_or_doubled(bench, oracle):
    bench.run([chat(f"n{number}?", "Old.", "And?", "Old.") for number in range(40)])
    whole = bench.output.read_bytes()
    bench.output.unlink()
    bench.server.fault = lambda ids: "hang" if "n25?" in oracle.decode(ids) else None
    process = Forked(("-m", "stepfeed", *bench.arguments()), dict(os.environ))
    log = bench.output.with_suffix(".jsonl.log")
    try:
        wait_until(
            lambda: (bench.output.exists() and log.read_bytes().count(b"\n") == 26) or process.poll() is not None
        )
        with pytest.raises(ConfigError, match="Another run is writing"):
            bench.run()
    finally:
        process.kill(), process.communicate()
    recipe = bench.folder / "recipe.yaml"
    recipe.write_text(yaml.safe_dump({"regenerate": {"output": str(bench.output)}, "train": {"model": "none"}}))
    with pytest.raises(ConfigError, match="not all there"):
        invoke("train", recipe)
    assert bench.run(None, "--limit", 9)["records"] == 25
    with pytest.raises(ConfigError, match="data"):
        invoke("train", recipe)
    bench.server.fault, bench.server.requests = (lambda ids: None), []
    assert bench.run()["resumed"] == 25 and bench.output.read_bytes() == whole
    assert len(bench.server.requests) == 2 * 15


@pytest.mark.parametrize(("lost_of_output", "lost_of_log"), [(1, 0), (0, 1), (500, 7), (7, 300), (10**6, 0)])
def test_files_that_a_crash_left_at_different_places_give_the_same_output(bench, lost_of_output, lost_of_log):
    counts = bench.run([chat(f"n{number}?") for number in range(12)])
    whole = bench.output.read_bytes()
    for path, lost in ((bench.output, lost_of_output), (bench.output.with_suffix(".jsonl.log"), lost_of_log)):
        path.write_bytes(path.read_bytes()[: -lost or None])
    again = bench.run()
    assert again.pop("resumed", 0) < 12 and again == counts and bench.output.read_bytes() == whole


def test_a_limit_can_be_raised_and_other_settings_or_sources_are_refused(bench):
    records = [chat(f"n{number}?") for number in range(6)]
    assert bench.run(records, "--limit", 2)["records"] == 2
    assert bench.run().items() >= {"records": 6, "resumed": 2}.items()
    with pytest.raises(StateMismatchError, match="temperature"):
        bench.run(None, "--temperature", 1)
    with pytest.raises(StateMismatchError, match="sources"):
        bench.run(records[::-1])
    bench.output.with_suffix(".jsonl.log").unlink()
    with pytest.raises(ConfigError, match="has no log"):
        bench.run()
    assert len(lines_of(bench.output)) == 6


@pytest.mark.parametrize(
    ("used", "asked", "is_short"), [(2, None, True), (2, 3, True), (2, 2, False), (3, 2, False), (6, 9, False)]
)
def test_training_warns_of_fewer_answers_than_the_recipe_asks_for(bench, recwarn, used, asked, is_short):
    bench.run([chat(f"n{number}?") for number in range(6)], "--limit", used)
    recipe = bench.folder / "recipe.yaml"
    section = {"output": str(bench.output), "limit": asked}
    recipe.write_text(yaml.safe_dump({"regenerate": section, "train": {"model": "none"}}))
    with pytest.raises(ConfigError, match="data"):
        invoke("train", recipe)
    assert any(f"Only the first {used} records" in str(warning.message) for warning in recwarn) == is_short


def test_a_dead_server_or_a_wrong_source_stops_the_run_and_fails_no_record(bench):
    with pytest.raises(DataError, match=r"in.jsonl:2.*has no question"):
        bench.run([{"text": "a"}, {"text": "b"}])
    bench.server.fault = lambda ids: "error_engine_dead"
    with pytest.raises(EngineError, match="run the command again"):
        bench.run([chat("a"), chat("b")], "--set", "regenerate.retries=0")
    bench.server.fault = lambda ids: None
    assert bench.run().keys() == {"records", "answers", "tokens"}


@pytest.mark.parametrize(("family", "server"), [("eagle3", "sglang"), ("dflash", "vllm")])
def test_the_recipe_of_init_leads_from_prompts_to_a_drafter(tmp_path, drafted_teacher, capsys, family, server):
    prompts = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": text} for text in texts(30, words=4)])
    recipe = tmp_path / "recipe.yaml"
    invoke(
        "init", prompts, "--model", drafted_teacher, "--drafter", "--family", family, "--server", server, "-o", recipe
    )
    assert yaml.safe_load(recipe.read_text())["train"][family] == {"server": server}
    with pytest.raises(ConfigError, match="Run `stepfeed regenerate` first"):
        invoke("train", recipe)
    invoke("regenerate", recipe, "--max-new-tokens", 6)
    invoke("train", recipe)
    assert len(losses(tmp_path / "runs" / "recipe")) >= 3
    found = acceptance(recipe, capsys, "--prompts", 2, "--max-new-tokens", 4)
    assert found["prompts"] == found["identical_to_greedy"] == 2
