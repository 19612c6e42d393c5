"""torchtitan's real Trainer, against each span run alone in transformers.

Importing torchtitan changes PyTorch and the logging of the whole process, so only other processes import it.
"""

import json

import pytest
import torch
import yaml
from support import ROOT, chat, finish, forked_python, start_ranks, texts, write_jsonl
from support.training import naive_run
from transformers import LlamaConfig, LlamaForCausalLM

from stepfeed import Feed

HERE = ROOT / "tests" / "integrations"


def debug_llama(weights):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = LlamaConfig(
        vocab_size=2048,
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=2,
        num_attention_heads=16,
        rms_norm_eps=1e-5,
        max_position_embeddings=2**17,
        rope_parameters=rope | {"original_max_position_embeddings": 8192},
    )
    model = LlamaForCausalLM(config)
    model.load_state_dict(weights)
    return model


def test_the_trainer_learns_as_from_each_span_alone_and_resumes_under_other_parallelism(tmp_path, tiny):
    chats = [chat(text, text[: 1 + n % 5 * 12]) for n, text in enumerate(texts(200, words=8))]
    write_jsonl(tmp_path / "val.jsonl", chats[:12])
    options = {"tokenizer": str(tiny), "seq_len": 128, "batch_size": 3}
    write_jsonl(tmp_path / "train.jsonl", chats[12:])
    sections = {"data": {"sources": "train.jsonl", **options}, "train": {"val_sources": "val.jsonl", "val_every": 1}}
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(yaml.safe_dump(sections))
    finish(start_ranks(2, HERE / "titan_job.py", tmp_path, tiny.parent))

    model = debug_llama(torch.load(tmp_path / "0.pt"))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1, betas=(0.0, 0.0), eps=1.0)
    [held_out] = Feed(tmp_path / "val.jsonl", **options | {"batch_size": 12}, packing="none", pad_to_multiple_of=1)
    losses = json.loads((tmp_path / "losses.json").read_text())
    for step in range(5):
        feed = Feed.from_recipe(recipe, max_steps=step + 1)
        feed.seek(step)
        [loss] = naive_run(model, optimizer, feed)
        with torch.no_grad():
            val_loss = model(held_out["input_ids"], labels=held_out["labels"]).loss.item()
        tolerance = 1e-5 if step < 4 else 1e-4  # torchtitan's varlen attention rounds to bfloat16
        assert [losses["train"][step], losses["val"][step]] == pytest.approx([loss, val_loss], abs=tolerance)
        if step:
            weights = torch.load(tmp_path / f"{step + 1}.pt")
            torch.testing.assert_close(weights, model.state_dict(), atol=tolerance, rtol=0)


def test_the_loader(tmp_path):
    forked_python("-m", "pytest", HERE / "titan_loader.py", "--basetemp", tmp_path / "inner", "-p", "no:cacheprovider")
