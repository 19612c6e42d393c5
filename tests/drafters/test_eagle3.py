"""`stepfeed train` with the objective eagle3, against speculators' own model."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import safetensors.torch
import torch
from support import finish, forked_command, start_ranks, texts, write_jsonl
from support.attention_kernel import emulated_kernel
from support.drafters import in_speculators, recipe_in, tensors_in
from support.models import Largest
from support.stub_vllm import StubVllm
from support.teachers import STATES, spans_in
from support.training import invoke, losses, metrics
from transformers import AutoConfig, AutoModelForCausalLM

from stepfeed import ConfigError, EngineError, Feed, StepfeedError

pytestmark = pytest.mark.filterwarnings("ignore:.*became padding", "ignore:.*is fatal", "ignore::FutureWarning")


@pytest.fixture
def teacher(drafted_teacher):
    return drafted_teacher


def their_figures(model_folder, batch, depths=3, decay=1.0):
    """speculators loads the export, and takes the step's spans in one row, as its collator lays them out."""
    model = in_speculators(model_folder)
    from speculators.losses import resolve_loss_config

    samples = []
    for number, (row, span) in enumerate(spans_in(batch)):
        sample = {key: batch[key][row][span][1:] for key in ("input_ids", "position_ids", STATES[1])}
        sample |= {STATES[0]: batch[STATES[0]][row][span][:-1], "loss_mask": batch.loss_mask[row][span][1:]}
        samples.append(sample | {"document_ids": torch.full_like(sample["input_ids"], number)})
    row = {key: torch.cat([sample[key] for sample in samples])[None] for key in samples[0]}
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        options = {
            "ttt_steps": depths,
            "ttt_step_loss_decay": decay,
            "loss_config": resolve_loss_config("kl_div", "eager"),
        }
        sums = model(**row, **options)[2]
    names = [name.removesuffix("_sum") for name in sums if name.endswith("_sum")]
    return {name: float(sums[f"{name}_sum"] / sums[f"{name}_total"].clamp(min=1)) for name in names}


@pytest.mark.parametrize(
    "options",
    [
        {"draft_vocab_size": 64},
        {"depths": 4, "decay": 0.8, "norm_before_fc": False, "norm_before_residual": False, "norm_output": False},
        {
            "draft_vocab_size": 50,
            "norm_before_fc": False,
            "fc_norm": True,
            "block": {"sliding_window": 5, "head_dim": 8},
        },
    ],
)
def test_on_the_same_weights_and_batch_the_loss_and_accuracies_equal_those_of_speculators(tmp_path, teacher, options):
    recipe = recipe_in(tmp_path, teacher, {"max_steps": 25}, eagle3=options, micro_batch_size=2)
    invoke("train", recipe, "--stop-at", 24), invoke("export", recipe)
    shutil.copytree(tmp_path / "out" / "model", tmp_path / "before")
    invoke("train", recipe)
    with Feed.from_recipe(recipe) as feed:
        theirs = their_figures(tmp_path / "before", feed[24], options.get("depths", 3), options.get("decay", 1.0))
    rows = metrics(tmp_path / "out")
    assert len(theirs) == 1 + 3 * options.get("depths", 3) and theirs["full_acc_1"] > 0
    for name in [name for name in theirs if name.startswith("cond_acc") and name != "cond_acc_0"]:
        assert 1 >= rows[24][name] >= theirs.pop(name) - 1e-6  # they count a draft at a document's end as wrong
    assert {name: rows[24][name] for name in theirs} == pytest.approx(theirs, rel=1e-4)
    assert rows[24]["loss"] < 0.8 * rows[0]["loss"]


def test_no_draft_runs_across_documents(tmp_path, teacher):
    """Every token of a text is a target, so a leak would show. A row for each document is the oracle."""
    path = write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in texts(9, words=3)])
    found = []
    for packing, rows in (("whole", 2), ("none", 9)):
        data = {"sources": str(path), "packing": packing, "batch_size": rows, "max_steps": 3}
        invoke("train", recipe_in(tmp_path, teacher, data, output_dir=packing))
        found.append([[row[f"loss_{depth}"] for depth in range(3)] for row in metrics(tmp_path / packing)])
    np.testing.assert_allclose(*found, rtol=1e-4)


def test_gradients_equal_those_through_a_dense_mask_and_no_tensor_grows_with_the_row_squared():
    """The oracle is the drafter's decoding step, with the mask that a draft at every position would have."""
    from stepfeed.models.spans import Spans, kernel_types
    from stepfeed.train.objectives.eagle3.drafter import Drafter, Norms

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
    lengths, depths = torch.tensor([700, 30, 1, 290, 3]), 3
    documents = torch.tensor([0, 1, 2, 3, -1]).repeat_interleave(lengths)
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    states, ids, upstream = torch.randn(1, 1024, 32), torch.randint(50, (1, 1024)), torch.randn(depths, 1, 1024, 32)
    for window in (None, 9):
        config = AutoConfig.for_model("llama", **sizes, initializer_range=0.2, sliding_window=window)
        norms = Norms(norm_before_fc=True, fc_norm=False, norm_before_residual=True, norm_output=True)
        drafter = Drafter(config, norms, 1, torch.randn(50, 32), torch.randn(50, 32), torch.arange(50))

        def gradient(outputs, drafter=drafter):
            found = torch.autograd.grad((torch.stack(outputs) * upstream).sum(), list(drafter.parameters()))
            return torch.cat([one.flatten() for one in found])

        mask = (documents[:, None] == documents) & drafter.earlier(torch.arange(1024), torch.arange(1024))
        hidden, past, outputs = drafter.features(states), None, []
        for depth in range(depths):
            output, hidden, past = drafter.step(ids.roll(-depth, 1), hidden, positions + depth, past, mask)
            mask = torch.cat([mask, torch.eye(1024, dtype=torch.bool)], 1)
            outputs.append(output)
        expected, cpu = gradient(outputs), torch.device("cpu")
        found = gradient(drafter(states, ids, positions, Spans(documents[None].numpy(), cpu, ()), depths))
        assert (found - expected).norm() < 1e-4 * expected.norm()
        with emulated_kernel(), torch.autocast("cpu", torch.bfloat16):
            spans = Spans(documents[None].numpy(), cpu, kernel_types(cpu, 8))
            assert (gradient(drafter(states, ids, positions, spans, depths)) - expected).norm() < 0.05 * expected.norm()
    with Largest() as largest:
        spans = Spans(documents.repeat(1, 8).numpy(), cpu, ())
        drafter(states.repeat(1, 8, 1), ids.repeat(1, 8), positions.repeat(1, 8), spans, depths)
    assert largest.size < 8192**2 / 32


def test_the_draft_vocabulary_is_the_commonest_targets_topped_up_with_the_lowest_ids(tmp_path, teacher):
    ids = [200] * 20 + [7] * 5 + [3] * 5 + [9]
    path = write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": ids, "loss_mask": [int(n != 200) for n in ids]}])
    invoke(
        "train", recipe_in(tmp_path, teacher, {"sources": str(path), "max_steps": 1}, eagle3={"draft_vocab_size": 4})
    )
    tensors = tensors_in(tmp_path)
    assert tensors["d2t"].tolist() == [0, 2, 5, 6] and tensors["t2d"].nonzero().flatten().tolist() == [0, 3, 7, 9]
    assert torch.equal(
        tensors["lm_head.weight"], AutoModelForCausalLM.from_pretrained(teacher).lm_head.weight[[0, 3, 7, 9]]
    )


def test_the_vocabulary_of_speculators_is_taken_and_a_resumed_run_keeps_its_own(tmp_path, teacher):
    recipe = recipe_in(tmp_path, teacher)
    with Feed.from_recipe(recipe, teacher=None, max_steps=None) as feed:
        counts = Counter(token for batch in feed for token in batch["input_ids"][batch.loss_mask].tolist())
    kept = sorted(sorted(range(320), key=lambda token: (-counts[token], token))[:64])
    invoke("train", recipe, "--stop-at", 2), invoke("train", recipe)
    assert (tensors_in(tmp_path)["d2t"] + torch.arange(64)).tolist() == kept
    np.save(tmp_path / "d2t.npy", np.array([1, 1, 5]))
    invoke(
        "train", recipe_in(tmp_path, teacher, {"max_steps": 1}, eagle3={"vocabulary": "d2t.npy"}, output_dir="given")
    )
    assert json.loads((tmp_path / "given" / "model" / "config.json").read_text())["draft_vocab_size"] == 3
    np.save(tmp_path / "d2t.npy", np.ones(320, bool))
    with pytest.raises(ConfigError, match="not the t2d"):
        invoke("train", tmp_path / "recipe.yaml")


@pytest.fixture
def server(tmp_path, teacher):
    server = StubVllm(teacher, tmp_path / "transfer", [0, 2, 3, 4], 32)
    server.options = {"urls": [server.url], "shared_storage_path": "transfer", "retries": 0}
    yield server
    server.close()


def on_two_ranks(recipe, *arguments, code=0):
    return finish(start_ranks(2, "-m", "stepfeed", "train", recipe, *arguments), code)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_ranks_that_lose_spans_get_the_loss_of_a_run_without_them(tmp_path, teacher, server, parallel):
    """Each step is a pass over all the data, so leaving the failing records out gives the oracle."""
    records = [{"input_ids": [n, *range(50, 55 + n)], "loss_mask": [0, 0] + [1] * (4 + n)} for n in range(8)]
    data, options = {"packing": "whole", "seq_len": 30, "batch_size": 4, "max_steps": 4}, {"eagle3": {}}
    kept = write_jsonl(tmp_path / "kept.jsonl", records[2:])
    invoke(
        "train",
        recipe_in(tmp_path, teacher, data | {"sources": str(kept)}, server.options, output_dir="one", **options),
    )
    server.fault = lambda ids, attempt: "nan" if ids[0] < 2 else None
    data["sources"] = str(write_jsonl(tmp_path / "all.jsonl", records))
    recipe = recipe_in(tmp_path, teacher, data, server.options, parallel=parallel, micro_batch_size=1, **options)
    invoke("train", recipe, "--stop-at", 1)
    assert "lost tokens: 27" in on_two_ranks(recipe)[0]
    assert losses(tmp_path / "out") == pytest.approx(losses(tmp_path / "one"), rel=1e-4)
    assert {(row["lost_tokens"], row["loss_tokens"]) for row in metrics(tmp_path / "out")} == {(9, 51)}
    assert [row["source_loss"]["all"] for row in metrics(tmp_path / "out")] == pytest.approx(
        losses(tmp_path / "one"), rel=1e-4
    )
    expected = safetensors.torch.load_file(tmp_path / "one" / "model" / "model.safetensors")
    torch.testing.assert_close(tensors_in(tmp_path), expected, atol=1e-3, rtol=0)


def test_a_breaker_on_one_rank_stops_all_with_a_checkpoint_and_no_step_is_lost(tmp_path, teacher, server):
    recipe = recipe_in(tmp_path, teacher, {"batch_size": 2}, server.options | {"max_failures": 1})
    with Feed.from_recipe(recipe, teacher=None, rank=1, world_size=2) as feed:
        row, span = next(spans_in(batch := feed[3]))
    server.fault = lambda ids, attempt: "nan" if ids == batch["input_ids"][row][span].tolist() else None
    for output in on_two_ranks(recipe, code=1):
        assert "On rank 1: The run stops before step 3" in output and "Traceback" not in output
    assert len(losses(tmp_path / "out")) == 3
    with pytest.raises(EngineError, match="non-finite"):
        invoke("train", recipe)
    server.fault = lambda ids, attempt: None
    invoke("train", recipe), invoke("train", recipe, "--set", "train.output_dir=smooth")
    assert losses(tmp_path / "out") == pytest.approx(losses(tmp_path / "smooth"), rel=1e-4)


def test_a_run_without_any_states_fails_and_keeps_its_steps(tmp_path, teacher):
    for steps in (3, 30):
        recipe = recipe_in(tmp_path, teacher, {"max_steps": steps}, {"cache": True, "on_missing": "skip"})
        with pytest.raises(StepfeedError, match=f"last {min(steps, 10)} step.* lost all their targets"):
            invoke("train", recipe)
    assert not metrics(tmp_path / "out") and not list((tmp_path / "out").rglob("*.safetensors"))


def test_prepare_caches_the_states_of_every_source_that_validation_reads(tmp_path, teacher):
    for name, count in (("many", 300), ("few", 1)):
        records = [
            {"input_ids": [count % 7, n % 90, n // 90, 5, 6], "loss_mask": [0, 0, 1, 1, 1]} for n in range(count)
        ]
        write_jsonl(tmp_path / f"{name}.jsonl", records)
    options = {"lr": 0, "val_sources": ["many.jsonl", "few.jsonl"], "val_steps": 1}
    data = {"sources": "few.jsonl", "max_steps": 1, "seq_len": 8, "batch_size": 2}
    recipe = recipe_in(tmp_path, teacher, data, {"cache": True, "on_missing": "raise"}, **options)
    invoke("prepare", recipe, "--workers", 1)
    invoke("train", recipe)
    step, validation = metrics(tmp_path / "out")
    assert validation["val_source_loss"] == pytest.approx({"many": validation["val_loss"], "few": step["loss"]})


def test_validation_gets_no_noise(tmp_path, teacher):
    found = []
    for name, served in (("plain", {}), ("noisy", {"transform": {"gaussian_noise": 5}})):
        options = {"lr": 0, "val_sources": "chats.jsonl", "val_steps": 2, "output_dir": name}
        invoke("train", recipe_in(tmp_path, teacher, {"max_steps": 1}, served, **options))
        found.append(metrics(tmp_path / name))
    assert found[0][0]["loss"] != found[1][0]["loss"] and found[0][1] == found[1][1]
    assert found[0][1]["val_loss"] == pytest.approx(sum(found[0][1][f"val_loss_{depth}"] for depth in range(3)))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.objective=lm", "go together"),
        ("train.model=gpt2", "has no train.model"),
        ("train.eagle3.depth=2", "Did you mean 'depths'"),
        ("train.eagle3.fc_norm=true", "replaces norm_before_fc"),
        ("train.eagle3.block={heads: 2}", "has no key 'heads'"),
        ("train.eagle3.block={num_key_value_heads: 3}", "must divide"),
        ("teacher.layers=[]", "Name some"),
    ],
)
def test_a_recipe_that_cannot_train_a_drafter_says_why(tmp_path, teacher, override, message):
    with pytest.raises(ConfigError, match=message):
        invoke("train", recipe_in(tmp_path, teacher), "--set", override)


def test_a_checkpoint_refuses_other_layers_and_acceptance_needs_a_drafter(tmp_path, teacher):
    recipe = recipe_in(tmp_path, teacher, val_sources="chats.jsonl")
    invoke("train", recipe, "--stop-at", 1)
    with pytest.raises(StepfeedError, match="holds no drafter"):
        invoke("acceptance", recipe)
    with pytest.raises(StepfeedError, match="did not train on"):
        invoke("acceptance", recipe, "--set", "train.val_sources=null", "--set", "data.val_fraction=0.1")
    with pytest.raises(StepfeedError, match=r"'layers': \[0, 2, 3\]"):
        invoke("train", recipe, "--amend", "--set", "teacher.layers=[1,2,3]")
    assert "chats.jsonl:" in forked_command("explain", recipe, "--step", 0)
