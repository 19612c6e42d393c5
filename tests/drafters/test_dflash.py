"""`stepfeed train` with the objective dflash, against speculators' own model."""

import numpy as np
import pytest
import torch
from support import finish, start_ranks, texts, write_jsonl
from support.drafters import in_speculators, recipe_in, tensors_in
from support.models import Largest
from support.teachers import STATES, spans_in
from support.training import COMPILES, invoke, losses, metrics

from stepfeed import ConfigError, Feed

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
DESCENT = {"lr": 1e8, "eps": 1e8, "clip_norm": 0}  # AdamW's first step then subtracts the gradient itself


def their_loss_and_gradients(model_folder, batch, loss="ce", weights="dpace"):
    """speculators loads the export. Untrained positions follow each span, so that no block reaches the next."""
    model = in_speculators(model_folder)
    from speculators.losses import resolve_loss_config

    samples = []
    for number, (row, span) in enumerate(spans_in(batch)):
        sample = {key: batch[key][row][span] for key in ("input_ids", "position_ids", *STATES)}
        sample["loss_mask"] = batch.loss_mask[row][span]
        sample = {key: torch.cat([one, one.new_zeros(model.block_size, *one.shape[1:])]) for key, one in sample.items()}
        samples.append(sample | {"document_ids": torch.full_like(sample["input_ids"], number)})
    row = {key: torch.cat([sample[key] for sample in samples])[None] for key in samples[0]}
    options = {
        "loss_config": resolve_loss_config({"ce": "ce", "kl": "kl_div"}[loss], "eager"),
        "per_position_loss_weight": {"dpace": "dpace", "decay": "fixed-exp-decay"}[weights],
        "max_anchors": batch.loss_tokens,
    }
    with torch.compiler.set_stance("force_eager"):
        _, total, sums = model(**row, **options)
    total.backward()
    figures = {"loss": total.item()}
    for slot in range(1, model.block_size):
        figures[f"slot_acc_{slot}"] = float(
            sums[f"position_{slot}_acc_sum"] / sums[f"position_{slot}_acc_total"].clamp(1)
        )
    return figures, {name: one.grad for name, one in model.named_parameters() if one.grad is not None}


@pytest.mark.parametrize(
    ("options", "train"),
    [
        ({}, {}),
        ({"weights": "decay", "draft_vocab_size": 64, "block": {"sliding_window": 5, "head_dim": 8}}, {}),
        ({"loss": "kl", "weights": "decay", "block_size": 16}, {"micro_batch_size": 1}),
        pytest.param({"layers": 1}, {"compile": True}, marks=COMPILES),
    ],
    ids=str,
)
def test_on_the_same_weights_and_batch_the_loss_and_gradients_equal_those_of_speculators(
    tmp_path, drafted_teacher, options, train
):
    """The second answers are near the first ones, so blocks also run over the questions between them."""
    said = texts(60, words=2)
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(said)]
    data = {
        "sources": str(write_jsonl(tmp_path / "turns.jsonl", [{"messages": turns[n : n + 4]} for n in range(0, 60, 4)]))
    }
    options = options | {"anchors": 128}
    invoke("train", recipe_in(tmp_path, drafted_teacher, data | {"max_steps": 12}, dflash=options, output_dir="first"))
    further = options | {"start_from": "first/model"}
    recipe = recipe_in(tmp_path, drafted_teacher, data | {"max_steps": 1}, dflash=further, **DESCENT | train)
    invoke("train", recipe)
    with Feed.from_recipe(recipe) as feed:
        method = {name: options[name] for name in options.keys() & {"loss", "weights"}}
        figures, gradients = their_loss_and_gradients(tmp_path / "first" / "model", feed[0], **method)
    [row] = metrics(tmp_path / "out")
    assert {name: row[name] for name in figures} == pytest.approx(figures, rel=1e-4) and figures["slot_acc_1"] > 0
    before, after = tensors_in(tmp_path, "first"), tensors_in(tmp_path)
    assert gradients.keys() == {name for name in before if not torch.equal(before[name], after[name])}
    for name, gradient in gradients.items():
        assert (before[name] - after[name] - gradient).norm() < 1e-3 * gradient.norm() + 1e-6, name


def test_no_block_reaches_across_documents(tmp_path, drafted_teacher):
    """Every token of a text is a target, so a leak would show. A row for each document is the oracle."""
    path = write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in texts(9, words=3)])
    for packing, rows in (("whole", 2), ("none", 9)):
        data = {"sources": str(path), "packing": packing, "batch_size": rows, "max_steps": 3}
        invoke("train", recipe_in(tmp_path, drafted_teacher, data, dflash={"anchors": 40}, output_dir=packing))
    np.testing.assert_allclose(losses(tmp_path / "whole"), losses(tmp_path / "none"), rtol=1e-4)


def test_anchors_depend_on_the_seed_and_the_step_and_on_nothing_else(tmp_path, drafted_teacher):
    """Each step has the same spans, and nothing is learnt, so only the anchors can change the loss."""
    path = write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in texts(9, words=6)])
    data = {"sources": str(path), "packing": "whole", "batch_size": 9, "max_steps": 2}
    invoke("train", recipe_in(tmp_path, drafted_teacher, data, dflash={}, output_dir="first"))
    options = {"anchors": 20, "start_from": "first/model"}
    for name, order, seed in (("plain", 0, 0), ("shuffled", 1, 0), ("reseeded", 0, 1)):
        train = {"dflash": options, "lr": 0, "seed": seed, "output_dir": name}
        invoke("train", recipe_in(tmp_path, drafted_teacher, data | {"seed": order}, **train))
    plain, shuffled, reseeded = (losses(tmp_path / name) for name in ("plain", "shuffled", "reseeded"))
    assert shuffled == pytest.approx(plain, rel=1e-5)
    assert abs(plain[0] - plain[1]) > 1e-3 < abs(plain[0] - reseeded[0])


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_any_world_size_gives_the_same_losses(tmp_path, drafted_teacher, parallel):
    """The second rank has an empty row, which is a pass without anchors."""
    recipe = recipe_in(tmp_path, drafted_teacher, dflash={"anchors": 12}, parallel=parallel, micro_batch_size=1)
    invoke("train", recipe, "--set", "train.output_dir=one", "--set", "train.micro_batch_size=3")
    invoke("train", recipe, "--stop-at", 2)
    finish(start_ranks(2, "-m", "stepfeed", "train", recipe))
    assert losses(tmp_path / "out") == pytest.approx(losses(tmp_path / "one"), rel=1e-4)
    torch.testing.assert_close(tensors_in(tmp_path), tensors_in(tmp_path, "one"), atol=1e-3, rtol=0)


def test_no_tensor_grows_with_the_row_squared(tmp_path, drafted_teacher):
    path = write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in texts(200, words=20)])
    data = {"sources": str(path), "seq_len": 8192, "batch_size": 1, "max_steps": 1}
    with Largest() as largest:
        invoke("train", recipe_in(tmp_path, drafted_teacher, data, dflash={"anchors": 2048}))
    assert 8192 * 32 < largest.size < 8192**2 / 16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "kl", "weights": "dpace"}, "need the loss ce"),
        ({"block_size": 1}, "block_size"),
        ({"mask_token_id": 320}, "below the teacher's vocabulary"),
        ({"block": {"window": 2}}, "Did you mean 'sliding_window'"),
    ],
)
def test_a_recipe_that_cannot_train_says_why(tmp_path, drafted_teacher, options, message):
    with pytest.raises(ConfigError, match=message):
        invoke("train", recipe_in(tmp_path, drafted_teacher, dflash=options))
