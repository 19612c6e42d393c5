"""What EAGLE-3 and DFlash share: teachers, exports, further training and `stepfeed acceptance`."""

import json

import numpy as np
import pytest
import torch
from support import write_jsonl
from support.drafters import acceptance, recipe_in, tensors_in
from support.models import tiny_model, tiny_multimodal_model
from support.teachers import spans_in
from support.training import invoke, losses, metrics
from transformers import AutoModelForCausalLM

from stepfeed import ConfigError, Feed

pytestmark = pytest.mark.filterwarnings("ignore:The teacher runs a span at a time", "ignore::FutureWarning")
FAMILIES = pytest.mark.parametrize("family", ["eagle3", "dflash"])
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 32, "sliding_window": 6}
TEXT_TEACHERS = {
    "phi": {"tie_word_embeddings": True},
    "gemma2": {"final_logit_softcapping": 2.0},
    "cohere": {"logit_scale": 3.0},
    "granite": {"logits_scaling": 0.4},
    "qwen3_moe": {},
    "gpt_oss": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
MULTIMODAL_TEACHERS = {
    "gemma3": {},
    "gemma4": GEMMA4 | {"final_logit_softcapping": 2.0, "vocab_size_per_layer_input": 320},
    "mistral3": {},
    "llama4": {"intermediate_size_mlp": 24},
    "qwen3_5": LINEAR,
    "qwen3_vl_moe": ROPE,
}


@pytest.mark.parametrize("kind", [*TEXT_TEACHERS, *MULTIMODAL_TEACHERS])
def test_the_targets_are_each_teachers_own_predictions(tmp_path, oracle, capsys, kind):
    """The first step sets all of the drafter's weights to zero, so it then predicts the uniform distribution."""
    make = tiny_model if kind in TEXT_TEACHERS else tiny_multimodal_model
    model = make(kind, vocab_size=320, **(TEXT_TEACHERS | MULTIMODAL_TEACHERS)[kind])
    for parameter in model.parameters():  # so that norms and biases matter
        parameter.data += 0.3 * torch.randn_like(parameter) * (parameter.ndim == 1)
    model.save_pretrained(tmp_path / "teacher"), oracle.save_pretrained(tmp_path / "teacher")
    zeroing = {"lr": 1, "weight_decay": 1, "eps": 1e30, "val_sources": "chats.jsonl", "val_steps": 1}
    recipe = recipe_in(tmp_path, tmp_path / "teacher", {"max_steps": 2, "batch_size": 1}, eagle3={}, **zeroing)
    invoke("train", recipe)
    total = 0
    with Feed.from_recipe(recipe, teacher=None) as feed, torch.no_grad():
        for row, span in spans_in(batch := feed[1]):
            taught = model(batch["input_ids"][row][span][None]).logits[0, batch.loss_mask[row][span]].log_softmax(-1)
            total += float((taught.exp() * (taught + np.log(320))).sum())
    assert metrics(tmp_path / "out")[1]["loss_0"] == pytest.approx(total / batch.loss_tokens, rel=1e-4)
    assert "d2t" not in tensors_in(tmp_path)
    assert acceptance(recipe, capsys, "--prompts", 1, "--max-new-tokens", 6)["identical_to_greedy"] == 1


@FAMILIES
def test_speculative_decoding_accepts_drafts_and_gives_the_teachers_greedy_output(
    tmp_path, drafted_teacher, capsys, family
):
    """The drafter learns the answers of one source by heart, and never sees the other."""
    model = AutoModelForCausalLM.from_pretrained(drafted_teacher)
    model.generation_config.eos_token_id = None
    for name, firsts in (("known", range(10, 16)), ("new", range(100, 103))):
        answers = model.generate(torch.tensor([[n, n + 1, n + 2] for n in firsts]), max_new_tokens=17, do_sample=False)
        records = [{"input_ids": ids, "loss_mask": [0] * 3 + [1] * 17} for ids in answers.tolist()]
        write_jsonl(tmp_path / f"{name}.jsonl", records)
    data = {"sources": "known.jsonl", "seq_len": 20, "batch_size": 6, "max_steps": 120}
    train = {family: {"draft_vocab_size": 120}, "val_sources": ["known.jsonl", "new.jsonl"]}
    recipe = recipe_in(tmp_path, drafted_teacher, data, {"cache": True}, **train)
    invoke("train", recipe)
    found = acceptance(recipe, capsys, "--max-new-tokens", 16)
    known, new = found["sources"]["known"], found["sources"]["new"]
    assert (known["prompts"], new["prompts"], found["identical_to_greedy"]) == (6, 3, 9)
    assert known["acceptance_length"] > 2.5 and new["acceptance_length"] < 1.5
    assert known["tokens"] > 2 * known["drafts"] and found["drafts"] == known["drafts"] + new["drafts"]
    assert found["acceptance_length"] == pytest.approx(1 + sum(found["accepted_per_depth"]))
    assert known["accepted_per_depth"] == sorted(known["accepted_per_depth"], reverse=True)


@FAMILIES
@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_a_finished_drafter_is_trained_further_with_its_own_vocabulary(tmp_path, drafted_teacher, family, server):
    layers = {"layers": [1, 2, 3]}
    options = {"server": server} | ({} if (family, server) == ("dflash", "sglang") else {"draft_vocab_size": 64})
    recipe = recipe_in(tmp_path, drafted_teacher, {"max_steps": 10}, layers, **{family: options}, output_dir="first")
    invoke("train", recipe)
    further = {family: options | {"start_from": "first/model"}}
    invoke("train", recipe_in(tmp_path, drafted_teacher, {"max_steps": 1}, layers, **further, lr=0, output_dir="same"))
    assert losses(tmp_path / "same")[0] < 0.9 * losses(tmp_path / "first")[0]
    other = write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": list(range(200, 320))}])
    recipe = recipe_in(tmp_path, drafted_teacher, {"max_steps": 1, "sources": str(other)}, layers, **further, lr=0)
    invoke("train", recipe)
    torch.testing.assert_close(tensors_in(tmp_path), tensors_in(tmp_path, "first"), atol=0, rtol=0)
    with pytest.raises(ConfigError, match=r"not the one that the recipe describes: teacher.layers"):
        invoke("train", recipe, "--set", "teacher.layers=[1,3]", "--set", "train.output_dir=other")
    with pytest.raises(ConfigError, match="holds no drafter"):
        invoke("train", recipe, "--set", f"train.{family}.start_from=nowhere", "--set", "train.output_dir=other")


def test_the_layout_for_sglang_is_flat_and_counts_layers_by_their_blocks(tmp_path, drafted_teacher):
    configs = {}
    for family in ("eagle3", "dflash"):
        train = {family: {"server": "sglang"}, "output_dir": family}
        invoke("train", recipe_in(tmp_path, drafted_teacher, {"max_steps": 1}, {"layers": [1, 2, 3]}, **train))
        configs[family] = json.loads((tmp_path / family / "model" / "config.json").read_text())
    eagle, dflash = configs.values()
    assert (eagle["architectures"], eagle["model_type"]) == (["LlamaForCausalLMEagle3"], "llama")
    assert eagle["eagle_config"] == {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    assert (eagle["norm_before_residual"], eagle["tie_word_embeddings"], eagle["num_hidden_layers"]) == (0, 0, 1)
    assert "target_hidden_size" not in eagle and eagle["draft_vocab_size"] == 320
    assert dflash["dflash_config"] == {"mask_token_id": 319, "target_layer_ids": [0, 1, 2]}
    assert (dflash["block_size"], dflash["num_target_layers"]) == (4, 4)


@pytest.mark.parametrize(
    ("family", "options", "layers", "message"),
    [
        ("eagle3", {"norm_before_residual": True}, [1, 2, 3], "cannot serve a drafter with norm_before_residual"),
        ("eagle3", {"block": {"sliding_window": 8}}, [1, 2, 3], "ignores the sliding_window"),
        ("eagle3", {}, [1, 2, 4], "from 0 to 3"),
        ("eagle3", {}, [2], "at least 2"),
        ("dflash", {}, [0, 2, 3], "from 1 to 3"),
        ("dflash", {"draft_vocab_size": 64}, [1, 2, 3], "whole head"),
    ],
)
def test_what_sglang_cannot_honour_is_refused_before_training(
    tmp_path, drafted_teacher, family, options, layers, message
):
    recipe = recipe_in(tmp_path, drafted_teacher, served={"layers": layers}, **{family: options | {"server": "sglang"}})
    with pytest.raises(ConfigError, match=message):
        invoke("train", recipe)
    assert not metrics(tmp_path / "out")
