"""What the tests of drafters share."""

import json

import pytest
import safetensors.torch
import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

from support import chat, texts, write_jsonl
from support.training import CONFIG, invoke


def save_teacher(folder, tokenizer, shard_size="1GB", **config):
    """Large weights, so that its predictions are far from uniform."""
    torch.manual_seed(0)
    config = CONFIG | {"num_hidden_layers": 4, "num_key_value_heads": 1, "initializer_range": 0.2} | config
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config, vocab_size=len(tokenizer)))
    for name, value in model.named_parameters():
        if value.ndim == 1 and ".layers." not in name:
            value.data.uniform_(0.5, 1.5)
    model.save_pretrained(folder, max_shard_size=shard_size), tokenizer.save_pretrained(folder)
    return folder


def recipe_in(folder, teacher, data=None, served=None, **train):
    said = texts(120, words=4)
    write_jsonl(folder / "chats.jsonl", [chat(*said[n : n + 2]) for n in range(0, 120, 2)])
    usual = {"sources": "chats.jsonl", "tokenizer": str(teacher), "seq_len": 128, "batch_size": 3, "max_steps": 6}
    sections = {
        "data": usual | (data or {}),
        "teacher": {"model": str(teacher), "dtype": "float32", "device": "cpu"} | (served or {}),
        "train": {"objective": "eagle3", "lr": 0.01, "eps": 1e-5, "device": "cpu", "tensorboard": False}
        | {"output_dir": "out", **train},
    }
    if "dflash" in train:
        sections["train"] |= {"objective": "dflash", "dflash": {"block_size": 4, "layers": 2} | train["dflash"]}
    else:
        sections["train"].setdefault("eagle3", {"draft_vocab_size": 64})
    (folder / "recipe.yaml").write_text(yaml.safe_dump(sections))
    return folder / "recipe.yaml"


def tensors_in(folder, output="out"):
    return safetensors.torch.load_file(folder / output / "model" / "model.safetensors")


def in_speculators(model_folder):
    speculators = pytest.importorskip("speculators", reason="needs speculators, which `make test` installs")
    config = speculators.SpeculatorModelConfig.from_pretrained(model_folder)
    config.transformer_layer_config._attn_implementation = "eager"
    return speculators.SpeculatorModel.from_pretrained(model_folder, config=config).float()


def acceptance(recipe, capsys, *options):
    capsys.readouterr(), invoke("acceptance", recipe, "--json", *options)
    return json.loads(capsys.readouterr().out)
