"""What the tests of training share."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

from stepfeed.cli.main import app
from support import text_records, wait_until, write_jsonl

COMPILES = pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
CONFIG = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 47,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def recipe_in(folder, tokenizer, **train):
    write_jsonl(folder / "data.jsonl", text_records(300))
    data = {"sources": "data.jsonl", "tokenizer": str(tokenizer), "seq_len": 32, "batch_size": 6, "max_steps": 12}
    train = {"config": CONFIG, "lr": 0.01, "eps": 1e-5, "device": "cpu", "tensorboard": False} | train
    (folder / "recipe.yaml").write_text(yaml.safe_dump({"data": data, "train": train}))
    return folder / "recipe.yaml"


def invoke(*arguments):
    """The command, in this process, which has imported torch already."""
    assert not app(list(map(str, arguments)), standalone_mode=False)


def metrics(output):
    path = output / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def losses(output):
    return [row["loss"] for row in metrics(output) if "loss" in row]


def latest(output):
    return output / "checkpoints" / (output / "checkpoints" / "LATEST").read_text().strip()


def kill_after_a_save(processes, output):
    """Gives the run's first checkpoint."""

    def first():
        return next(output.glob("checkpoints/000001-*/manifest.json"), None)

    try:
        wait_until(lambda: first() or processes[0].poll() is not None)
    finally:
        for process in processes:
            process.kill()
    outputs = [process.communicate(timeout=600)[0] for process in processes]
    assert first(), "\n".join(outputs)
    return first().parent


def weights(model):
    return (AutoModelForCausalLM.from_pretrained(model) if isinstance(model, Path) else model).state_dict()


def naive_loss(model, feed, batch):
    """Each span goes through the model alone."""
    total, count = 0, 0
    for span in feed.explain(batch.step):
        ids, labels = (batch[key][span.row, span.start : span.start + span.length] for key in ("input_ids", "labels"))
        total += torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="sum")
        count += int((labels[1:] != -100).sum())
    return total / count


def naive_run(model, optimizer, feed, clip=None):
    """Gives each step's loss."""
    found = []
    for batch in feed:
        loss = naive_loss(model, feed, batch)
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step(), optimizer.zero_grad()
        found.append(loss.item())
    return found
