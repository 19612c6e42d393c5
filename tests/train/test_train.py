"""The trainer in one process."""

import json
import shlex
import signal
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from support import ROOT, SMOL, chat, command, finish, start_ranks, text_records, wait_until, write_jsonl
from support.training import (
    COMPILES,
    CONFIG,
    invoke,
    latest,
    losses,
    metrics,
    naive_loss,
    naive_run,
    recipe_in,
    weights,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

from stepfeed import ConfigError, DataError, Feed, StateMismatchError, StepfeedError, StepfeedWarning, StorageError


@pytest.fixture
def recipe(tmp_path, tiny):
    return recipe_in(tmp_path, tiny)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "runs" / "recipe"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"micro_batch_size": 1},
        {"micro_batch_size": 4},
        {"optimize": False},
        pytest.param({"compile": True}, marks=COMPILES),
    ],
    ids=str,
)
def test_losses_and_weights_equal_a_naive_loop_over_single_documents(tmp_path, tiny, pretrained, output, options):
    recipe = recipe_in(tmp_path, tiny, model=str(pretrained), config=None, **options)
    invoke("train", recipe)
    model = AutoModelForCausalLM.from_pretrained(pretrained)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, (0.9, 0.95), eps=1e-5, weight_decay=0)
    assert losses(output) == pytest.approx(naive_run(model, optimizer, Feed.from_recipe(recipe), clip=1.0), abs=1e-4)
    torch.testing.assert_close(weights(output / "model"), weights(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "extra", [[], ["train.dropout=true", "train.config.attention_dropout=0.3"], ["train.lora=true"]], ids=str
)
def test_a_stopped_run_goes_on_exactly(recipe, output, tmp_path, extra):
    options = [word for one in [*extra, "train.schedule=cosine", "train.warmup_steps=2"] for word in ("--set", one)]
    invoke("train", recipe, *options, "--set", "train.output_dir=whole")
    invoke("train", recipe, *options, "--stop-at", 5)
    assert (len(losses(output)), (output / "model").exists()) == (5, False)
    invoke("train", recipe, *options)
    assert losses(output) == losses(tmp_path / "whole")
    torch.testing.assert_close(weights(output / "model"), weights(tmp_path / "whole" / "model"), atol=0, rtol=0)
    rates = [row["lr"] for row in metrics(output)]
    assert rates[:3] == pytest.approx([0.005, 0.01, 0.01])
    assert rates[7] == pytest.approx(0.0055)


def test_metrics_that_cannot_be_written_are_a_clear_error(recipe, output):
    (output / "metrics.jsonl").mkdir(parents=True)
    with pytest.raises(StorageError, match=r"Cannot write metrics to .*set train\.output_dir"):
        invoke("train", recipe)


def test_metrics_and_validation(recipe, output):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    sets = "data.val_fraction=0.2", "train.val_every=5", "train.val_steps=99", "train.tensorboard=true"
    invoke("train", recipe, *(word for one in sets for word in ("--set", one)))
    first, batch = metrics(output)[0], Feed.from_recipe(recipe, val_fraction=0.2)[0]
    assert (first["step"], first["epoch"], first["source_tokens"]) == (0, 0, {"data": batch.token_mask.sum()})
    assert first["fill"] == pytest.approx(batch.token_mask.float().mean())
    assert 0 < first["data_wait"] <= 1
    assert first["tokens_per_second"] == pytest.approx(first["tokens"] / first["seconds"])
    assert first["memory"]["host_anon_mb"] > 10 or sys.platform != "linux"

    validations = [row for row in metrics(output) if "val_loss" in row]
    model, feed = (
        AutoModelForCausalLM.from_pretrained(output / "model"),
        Feed.from_recipe(recipe, val_fraction=0.2, split="val", max_steps=None),
    )
    total = sum(model(**batch.model_inputs(model)).loss.item() * batch.loss_tokens for batch in feed)
    assert [row["step"] for row in validations] == [4, 9, 11]
    assert validations[-1]["val_loss"] == pytest.approx(total / feed.stats()["loss_tokens"], abs=1e-5)
    board = EventAccumulator(str(output / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(losses(output))
    assert len(board.Scalars("source_tokens/data")) == 12


def test_bfloat16_stays_near_float32(recipe, output, tmp_path):
    invoke(
        "train",
        recipe,
        "--set",
        "train.output_dir=half",
        "--set",
        "train.precision=bfloat16",
        "--set",
        "train.gradient_checkpointing=true",
    )
    invoke("train", recipe)
    assert losses(output) != losses(tmp_path / "half") == pytest.approx(losses(output), abs=0.05)


def test_the_last_checkpoints_are_kept_and_an_earlier_one_can_be_resumed(recipe, output):
    invoke("train", recipe, "--set", "train.save_every=2", "--set", "train.keep_checkpoints=2")
    expected = losses(output)
    assert sorted(path.name for path in (output / "checkpoints").iterdir()) == [
        "000005-step-10",
        "000006-step-12",
        "LATEST",
    ]
    assert {path.suffix for path in latest(output).iterdir()} == {".json", ".safetensors"}
    invoke("train", recipe, "--resume-from", output / "checkpoints" / "000005-step-10")
    assert (losses(output), latest(output).name) == (expected, "000007-step-12")


def test_without_the_optimizer(recipe, output):
    invoke(
        "train",
        recipe,
        "--stop-at",
        3,
        "--set",
        "train.save_optimizer=false",
        "--set",
        "train.save_in_background=false",
    )
    small = sum(path.stat().st_size for path in latest(output).iterdir())
    with pytest.warns(StepfeedWarning, match="no state of this optimizer"):
        invoke("train", recipe)
    assert sum(path.stat().st_size for path in latest(output).iterdir()) > 2.5 * small


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["*.safetensors", "feed.json", "manifest.json"])
@pytest.mark.parametrize("missing", [False, True])
def test_a_damaged_checkpoint_is_refused_by_name_and_left_alone(recipe, output, name, missing):
    invoke("train", recipe, "--stop-at", 3)
    [file] = latest(output).glob(name)
    file.unlink() if missing else file.write_bytes(file.read_bytes().replace(b"3", b"4"))
    before = contents(output)
    with pytest.raises(StateMismatchError, match=rf"000001-step-3 is damaged: {file.name}"):
        invoke("train", recipe)
    assert contents(output) == before


@pytest.mark.parametrize(
    "change", ["data.seed=1", "data.batch_size=2", "train.config.hidden_size=64", "train.lr=0.5", "train.lora=true"]
)
def test_a_checkpoint_of_another_recipe_is_refused_and_left_alone(recipe, output, change):
    invoke("train", recipe, "--stop-at", 3)
    before = contents(output)
    with pytest.raises(StateMismatchError, match=f"000001-step-3.*{change.partition('=')[0].rpartition('.')[2]}"):
        invoke("train", recipe, "--set", change)
    assert contents(output) == before


def test_an_amended_run_and_its_explanation(recipe, output):
    invoke("train", recipe, "--stop-at", 3)
    invoke("train", recipe, "--amend", "--set", "data.batch_size=2", "--set", "train.lr=0.001")
    assert [(row["tokens"], row["lr"]) for row in metrics(output)[2:4]] == [(6 * 32, 0.01), (2 * 32, 0.001)]
    for step, rows, state in ((2, 6, ()), (3, 2, ()), (2, 6, ("--state", latest(output)))):
        done = command("explain", recipe, "--set", "data.batch_size=2", "--step", step, *state, "--json")
        assert {span["row"] for span in json.loads(done.stdout)} == set(range(rows))
    assert "not the run in" in command("explain", recipe, "--set", "data.seed=1e3", "--step", 2).stderr


def test_a_rollback_keeps_the_checkpoint_that_it_went_back_to(recipe, output):
    invoke("train", recipe, "--set", "train.save_every=4")
    with pytest.raises(StateMismatchError, match=r"does not exist.*000001-step-4"):
        invoke("train", recipe, "--resume-from", output)
    good = output / "checkpoints" / "000001-step-4"
    invoke("train", recipe, "--set", "data.skip_steps=5-6", "--resume-from", good, "--stop-at", 8)
    assert sorted(path.name for path in good.parent.glob("0*")) == [good.name, "000003-step-12", "000004-step-8"]


def test_a_failed_save_leaves_the_previous_checkpoint_in_force(recipe, output, monkeypatch):
    invoke("train", recipe, "--stop-at", 3)

    def full(*arguments, **options):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("safetensors.torch.save", full)
        with pytest.raises(StorageError, match="No space left"):
            invoke("train", recipe, "--set", "train.save_every=2")
    assert latest(output).name == "000001-step-3"
    invoke("train", recipe)
    assert sorted(path.name.partition("-")[2] for path in (output / "checkpoints").glob("0*")) == ["step-12", "step-3"]


def test_a_loss_that_is_not_finite_stops_the_run_and_says_how_to_see_the_step(recipe, output):
    with pytest.raises(StepfeedError, match="skip_steps") as caught:
        invoke("train", recipe, "--set", "train.lr=1e30", "--set", "data.seq_len=20")
    step, printed = len(losses(output)), shlex.split(str(caught.value).splitlines()[1])
    assert (printed[0], latest(output).name) == ("stepfeed", f"000001-step-{step}")
    spans = Feed.from_recipe(recipe, seq_len=20).explain(step)
    assert [line.split()[-1] for line in command(*printed[1:]).stdout.splitlines() if line.startswith("row ")] == [
        f"{s.file}:{s.line}" for s in spans
    ]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_that_is_not_finite_changes_neither_weights_nor_optimizer(tmp_path, tiny, output, ranks):
    recipe = recipe_in(tmp_path, tiny, lr=1e30, parallel="fsdp")
    for said in finish(start_ranks(ranks, "-m", "stepfeed", "train", recipe), 1):
        assert "was not learned from" in said
    saved = [one for path in latest(output).glob("*.safetensors") for one in safetensors.torch.load_file(path).items()]
    assert all(tensor.isfinite().all() for _, tensor in saved)
    assert {int(tensor) for name, tensor in saved if name.endswith(".step")} == {len(losses(output))}


def test_a_data_error_saves_what_was_learned(recipe, output, tmp_path):
    write_jsonl(
        tmp_path / "data.jsonl", [*(record | {"unused": "x" * 2000} for record in text_records(60)), {"text": 1}]
    )
    with pytest.raises(DataError, match=r"data\.jsonl:61"):
        invoke(
            "train",
            recipe,
            "--set",
            "data.shuffle=false",
            "--set",
            "data.shuffle_window=1",
            "--set",
            "data.max_steps=99",
        )
    assert latest(output).name == f"000001-step-{len(losses(output))}"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("train.learning_rate=1", "unknown key 'learning_rate'"),
        ("train.lr=fast", r"train\.lr"),
        ("train.schedule=cosin", r"train\.schedule"),
        ("train.config.hiden_size=8", "Did you mean 'hidden_size'"),
        ("train.config.model_type=lama", "Did you mean 'llama'"),
        ("train.config.vocab_size=10", "token id"),
        ("train.config={model_type: gpt2, n_embd: 16, n_head: 2, n_layer: 1, n_positions: 8}", "Lower data.seq_len"),
        ("train.config={model_type: bloom, hidden_size: 16, n_head: 2}", "attend_across"),
        ("train.model=x", "either"),
        ("train.lora.modules=[nope]", r"train\.lora"),
    ],
)
def test_a_faulty_recipe_is_named(recipe, change, message):
    with pytest.raises(ConfigError, match=message):
        invoke("train", recipe, "--set", change)


def test_ctrl_c_saves_and_exits_and_a_second_run_in_the_folder_is_refused(recipe, output):
    process = subprocess.Popen(
        [sys.executable, "-m", "stepfeed", "train", recipe, "--set", "data.max_steps=1000000"],
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        wait_until(lambda: len(losses(output)) > 3)
        with pytest.raises(ConfigError, match="Another run"):
            invoke("train", recipe)
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=120)[1]
    finally:
        process.kill()
    assert process.returncode == 130
    assert all(text in said for text in ("loss", "tokens/s", "data wait", "Stopped and saved")), said
    assert json.loads((latest(output) / "feed.json").read_text())["step"] == len(losses(output))


def test_export_brings_the_template_that_was_trained_with_and_the_processor(tmp_path, tiny, pretrained, output):
    recipe = recipe_in(tmp_path, tiny, model=str(pretrained), config=None)
    write_jsonl(tmp_path / "data.jsonl", [chat("Hi", "Hello")] * 99)
    write_jsonl(tmp_path / "text.jsonl", [{"text": "Plain text."}] * 999)
    options = "--set", "data.sources=[{path: text.jsonl, weight: 1}, {path: data.jsonl, weight: 1, role_markers: true}]"
    invoke("train", recipe, *options, "--stop-at", 2), invoke("export", recipe, *options)
    ids = AutoTokenizer.from_pretrained(output / "model").apply_chat_template(chat("Hi", "Hello")["messages"])[
        "input_ids"
    ]
    assert Feed.from_recipe(recipe, role_markers=True)[0]["input_ids"][0, : len(ids)].tolist() == ids
    assert (output / "model" / "preprocessor_config.json").read_text() == (
        pretrained / "preprocessor_config.json"
    ).read_text()
    assert AutoModelForCausalLM.from_pretrained(output / "model").config.hidden_size == CONFIG["hidden_size"]


@pytest.mark.parametrize("lora", [False, True])
def test_the_fine_tuning_example_gives_a_model_that_transformers_loads(tmp_path, lora):
    recipe = ROOT / "examples" / "finetune.yaml"
    sets = f"train.output_dir={tmp_path}", f"train.lora={lora}", "train.save_optimizer=false"
    sets += "data.max_steps=2", "data.seq_len=128"
    invoke("train", recipe, *(word for one in sets for word in ("--set", one)))
    feed = Feed.from_recipe(recipe, seq_len=128)
    models = [AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (SMOL, tmp_path / "model")]
    with torch.no_grad():
        before, after = (naive_loss(model, feed, feed[0]).item() for model in models)
    assert before == pytest.approx(losses(tmp_path)[0], abs=1e-3)
    assert after < before - 0.02
    assert (tmp_path / "adapter" / "adapter_config.json").exists() == lora
    assert (
        AutoTokenizer.from_pretrained(tmp_path / "model").chat_template
        == AutoTokenizer.from_pretrained(SMOL).chat_template
    )


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_run_moves_from_a_gpu_to_the_cpu(recipe, output, tmp_path):
    invoke("train", recipe, "--set", "train.output_dir=cpu")
    invoke("train", recipe, "--set", "train.device=cuda", "--set", "train.precision=float32", "--stop-at", 6)
    invoke("train", recipe)
    assert losses(output) == pytest.approx(losses(tmp_path / "cpu"), abs=1e-3)
    assert metrics(output)[0]["memory"]["device_total_gb"] > 0


def test_a_section_of_another_objective_is_refused(recipe):
    with pytest.raises(ConfigError, match=r"no use for train\.grpo"):
        invoke("train", recipe, "--set", "train.grpo.clip=0.1")
