"""A drafter's training step, beside speculators' model. The corpus is JSONL with `messages`.

Both start from the same weights, and get the same rows with the same cached states. The teacher has SmolLM2's width and
random weights. On a CPU, speculators has dense masks, since FlexAttention has no backward pass there.
"""

import json
import resource
import time
from pathlib import Path

import torch
from harness import SMOL, compare, main, once

ON_GPU = torch.cuda.is_available()
ROWS, WARM_STEPS, STEPS = ((8192, 32768), 3, 10) if ON_GPU else ((1024, 4096), 1, 3)
VOCABULARY, BLOCK, POSITIONS_PER_ANCHOR = 8192, 8, 16


def _write_recipe(files, scratch, family, seq_len, **train):
    options = {"draft_vocab_size": VOCABULARY}
    if family == "dflash":
        options |= {"block_size": BLOCK, "anchors": seq_len // POSITIONS_PER_ANCHOR}
    data = {"sources": files, "tokenizer": SMOL, "seq_len": seq_len, "batch_size": 1, "max_steps": STEPS}
    teacher = {"model": f"{scratch}/teacher", "cache": f"{scratch}/states"}
    train = {"objective": family, family: options, "tensorboard": False, "output_dir": "out"} | train
    Path("recipe.yaml").write_text(json.dumps({"data": data, "teacher": teacher, "train": train}))


def _train():
    from stepfeed.cli.main import app

    app(["train", "recipe.yaml"], standalone_mode=False)


def _result(seconds):
    peak = torch.cuda.max_memory_allocated() if ON_GPU else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return {"seconds/step": sum(seconds[WARM_STEPS:]) / (STEPS - WARM_STEPS), "peak GiB": peak / 2**30}


def prepare(files, scratch, family):
    """Saves the teacher, its states, and the drafter that speculators loads."""
    from transformers import AutoConfig, AutoModelForCausalLM

    from stepfeed import Feed

    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(SMOL, num_hidden_layers=3)).save_pretrained(
        f"{scratch}/teacher"
    )
    for seq_len in reversed(ROWS):
        _write_recipe(files, scratch, family, seq_len, lr=0, output_dir=f"{scratch}/start")
        list(Feed.from_recipe("recipe.yaml"))
    _train()
    return {}


def stepfeed_steps(*recipe):
    """The real command, timed by its own metrics."""
    _write_recipe(*recipe, export=False, save_optimizer=False)  # the last checkpoint's copy is no part of a step
    _train()
    return _result([json.loads(line)["seconds"] for line in Path("out/metrics.jsonl").read_text().splitlines()])


def speculators_steps(files, scratch, family, seq_len):
    import speculators
    from speculators.losses import resolve_loss_config

    from stepfeed import Feed

    _write_recipe(files, scratch, family, seq_len)
    device = "cuda" if ON_GPU else "cpu"
    config = speculators.SpeculatorModelConfig.from_pretrained(f"{scratch}/start/model")
    config.transformer_layer_config._attn_implementation = "simple_flex_attention" if ON_GPU else "sdpa"
    model = speculators.SpeculatorModel.from_pretrained(f"{scratch}/start/model", config=config).to(device).float()
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 3e-4, fused=True)
    loss = resolve_loss_config("kl_div" if family == "eagle3" else "ce", "fused" if ON_GPU else "eager")
    options = {"max_anchors": seq_len // POSITIONS_PER_ANCHOR, "per_position_loss_weight": "dpace"}
    options = {"loss_config": loss} | ({"ttt_steps": 3} if family == "eagle3" else options)
    torch.compiler.set_stance("default" if ON_GPU else "force_eager")
    seconds = []
    for batch in Feed.from_recipe("recipe.yaml"):
        began = time.perf_counter()
        batch = (batch.shifted() if family == "eagle3" else batch).to(device)
        row = {key: one.float() if one.is_floating_point() else one for key, one in batch.items() if key != "labels"}
        with torch.autocast(device, torch.bfloat16, enabled=ON_GPU):
            total = model(**row, loss_mask=batch.loss_mask, **options)[1]
        total.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad(), total.item()
        seconds.append(time.perf_counter() - began)
    return _result(seconds)


def _compare(files, scratch, family):
    once(prepare, files, scratch, family)
    for seq_len in ROWS:
        trials = {"stepfeed": stepfeed_steps, "speculators": speculators_steps}
        contenders = {
            f"{name}, a row of {seq_len}": (trial, files, scratch, family, seq_len) for name, trial in trials.items()
        }
        compare(contenders, "seconds/step", 1)


def eagle3(files, scratch):
    """three depths"""
    _compare(files, scratch, "eagle3")


def dflash(files, scratch):
    """five layers, blocks of 8, and an anchor for every 16 positions"""
    _compare(files, scratch, "dflash")


if __name__ == "__main__":
    main([eagle3, dflash], globals())
