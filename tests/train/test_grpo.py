"""`stepfeed train` with the objective grpo, against a naive loop over the journal."""

import copy
import importlib.util

import pytest
import torch
import yaml
from support import ROOT, finish, forked_command, plain, start_ranks, write_jsonl
from support.rollouts import numbered_prompts
from support.teachers import spans_in
from support.training import invoke, kill_after_a_save, metrics, weights
from transformers import AutoModelForCausalLM

from stepfeed import ConfigError
from stepfeed.rollouts import Rollouts


def recipe_in(folder, model, rollouts=None, **train):
    write_jsonl(folder / "prompts.jsonl", numbered_prompts(40))
    (folder / "low_tokens.py").write_text(
        "def reward(record, episode):\n    return sum(token < 60 for token in episode.tokens) / len(episode.tokens)\n"
    )
    usual = {"sources": "prompts.jsonl", "reward": "low_tokens:reward", "group_size": 4, "groups_per_step": 3}
    usual |= {"max_new_tokens": 6, "seq_len": 64, "max_steps": 5, "device": "cpu"}
    own = {"objective": "grpo", "model": str(model), "lr": 0.01, "eps": 1e-5, "device": "cpu", "tensorboard": False}
    sections = {"rollouts": usual | (rollouts or {}), "train": own | {"output_dir": "out", **train}}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(sections))
    return folder / "recipe.yaml"


def naive_run(model, batches, temperature=1.0, updates=1, clip=0.2, clip_high=0.2, max_weight=5.0):
    """The formula, a token at a time. Gives each step's last loss."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01, (0.9, 0.95), 1e-5, 0), []

    def logprobs(model, ids):
        return (model(ids[None]).logits[0, :-1] / temperature).log_softmax(-1)[range(len(ids) - 1), ids[1:]]

    for batch in batches:
        proximal = copy.deepcopy(model).requires_grad_(False)
        for _ in range(updates):
            terms = []
            for row, span in spans_in(batch):
                ids, sampled, advantages, versions = (
                    batch[key][row][span] for key in ("input_ids", "logprobs", "advantages", "versions")
                )
                tokens = zip(
                    logprobs(model, ids),
                    logprobs(proximal, ids),
                    sampled[1:],
                    advantages[1:],
                    versions[1:],
                    strict=True,
                )
                for now, before, behaviour, advantage, version in tokens:
                    ratio, weight = (now - before).exp(), (before - behaviour).exp()
                    gain = min(ratio * advantage, ratio.clamp(1 - clip, 1 + clip_high) * advantage)
                    terms += [-weight * gain * (weight <= max_weight)] * int(version >= 0)
            (loss := sum(terms) / len(terms)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step(), optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def steps_of(folder):
    return [row for row in metrics(folder / "out") if "loss" in row]


def check_against_naive(recipe, pretrained, **options):
    rows, model = steps_of(recipe.parent), AutoModelForCausalLM.from_pretrained(pretrained)
    with Rollouts.from_recipe(recipe) as journal:
        expected = naive_run(model, [journal[row["step"]] for row in rows], **options)
    assert [row["step"] for row in rows] == list(range(5))
    assert [row["loss"] for row in rows] == pytest.approx(expected, abs=2e-4)
    assert [row["source_loss"]["prompts"] for row in rows] == pytest.approx(expected, abs=2e-4)
    torch.testing.assert_close(weights(recipe.parent / "out" / "model"), weights(model), atol=2e-3, rtol=0)
    return rows


def test_the_loss_is_the_decoupled_one(tmp_path, pretrained):
    grpo = {"updates": 2, "clip": 0.05, "clip_high": 0.1, "max_weight": 1.2}
    recipe = recipe_in(tmp_path, pretrained, {"max_staleness": 2, "temperature": 0.8}, grpo=grpo, micro_batch_size=2)
    invoke("train", recipe)
    rows = check_against_naive(recipe, pretrained, temperature=0.8, **grpo)
    assert all(max(row[name] for row in rows) > 0 for name in ("clipped", "masked", "logprob_gap", "staleness_max"))


def gspo(sequences):
    """The sequence-level ratio, its clipping, and the mean over sequences."""
    terms = []
    for now, before, sampled, _, advantage in sequences:
        ratio, weight = (now - before).mean().exp(), (before - sampled).mean().exp()
        terms.append(-weight * min(ratio * advantage, ratio.clamp(1 - 0.01, 1 + 0.02) * advantage))
    return sum(terms) / len(terms)


def cispo(sequences):
    terms = [
        -(now - sampled).exp().clamp(max=1.1).detach() * advantage * now for now, _, sampled, _, advantage in sequences
    ]
    return torch.cat(terms).mean()


def grpo_with_kl(sequences):
    terms = []
    for now, before, sampled, reference, advantage in sequences:
        ratio = (now - before).exp()
        gain = (before - sampled).exp() * torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        terms.append(0.5 * ((reference - now).exp() - (reference - now) - 1) - gain)
    return torch.cat(terms).mean()


@pytest.mark.parametrize(
    ("formula", "options", "ranks"),
    [
        (gspo, {"loss": "gspo", "clip": 0.01, "clip_high": 0.02}, 2),
        (cispo, {"loss": "cispo", "clip_high": 0.1}, 1),
        (grpo_with_kl, {"kl": 0.5}, 1),
    ],
)
def test_the_variants_equal_their_formulas(tmp_path, pretrained, formula, options, ranks):
    rollouts = {"max_staleness": 1, "max_steps": 3, "temperature": 0.8, "stop_token_ids": list(range(3, 60))}
    recipe = recipe_in(tmp_path, pretrained, rollouts, grpo=options | {"updates": 2}, micro_batch_size=1)
    finish(start_ranks(ranks, "-m", "stepfeed", "train", recipe))
    model, reference = (AutoModelForCausalLM.from_pretrained(pretrained) for _ in range(2))
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01, (0.9, 0.95), 1e-5, 0), []

    def sequence(batch, row, span, models):
        ids, is_target = batch["input_ids"][row][span], batch.loss_mask[row][span]
        logits = (one(ids[None]).logits[0, :-1] / 0.8 for one in models)
        now, before, first = (one.log_softmax(-1)[range(len(ids) - 1), ids[1:]][is_target[1:]] for one in logits)
        sampled, advantages = (batch[key][row][span][is_target] for key in ("logprobs", "advantages"))
        return now, before.detach(), sampled, first.detach(), advantages[0]

    with Rollouts.from_recipe(recipe) as journal:
        for batch in map(journal.__getitem__, range(3)):
            models = model, copy.deepcopy(model), reference
            for _ in range(2):
                (loss := formula([sequence(batch, *place, models) for place in spans_in(batch)])).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step(), optimizer.zero_grad()
            losses.append(loss.item())
    rows = steps_of(tmp_path)
    assert [row["loss"] for row in rows] == pytest.approx(losses, abs=2e-4) and any(row["clipped"] for row in rows)
    torch.testing.assert_close(weights(tmp_path / "out" / "model"), weights(model), atol=2e-3, rtol=0)


def test_a_reproducible_run_that_is_killed_and_resumed_has_the_same_batches_and_weights(tmp_path, pretrained):
    options = {"reproducible": True, "max_staleness": 2, "max_steps": 12}
    folders = [tmp_path / name for name in ("whole", "killed")]
    recipes = [folder.mkdir() or recipe_in(folder, pretrained, options, save_every=3) for folder in folders]
    kill_after_a_save(start_ranks(1, "-m", "stepfeed", "train", recipes[1]), folders[1] / "out")
    assert not (folders[1] / "out" / "model").exists()
    runs = []
    for recipe in recipes:
        finish(start_ranks(1, "-m", "stepfeed", "train", recipe))
        with Rollouts.from_recipe(recipe) as journal:
            runs.append([plain(journal[step]) for step in range(12)])
    assert runs[0] == runs[1]
    torch.testing.assert_close(*(weights(folder / "out" / "model") for folder in folders), atol=0, rtol=0)
    with pytest.raises(ConfigError, match=r"more than twice train\.save_every"):
        invoke("train", recipes[0], "--set", "rollouts.keep_steps=6")


def test_a_lora_for_servers_leaves_the_vision_tower_out(arena, vlm):
    server = arena.server(model=vlm)
    served = {"urls": server.url, "transport": "lora", "processor": str(vlm), "max_steps": 1}
    invoke("train", recipe_in(arena.folder, vlm, served, lora=True, export=False, grpo={"kl": 0.1}))
    assert server.received and all(".text_model." in name for name in server.received)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_ranks_publish_the_weights_that_they_train_and_resume_on_another_number(tmp_path, pretrained, parallel):
    recipe = recipe_in(tmp_path, pretrained, parallel=parallel, val_sources="prompts.jsonl", val_prompts=4, val_every=2)
    invoke("train", recipe, "--stop-at", 2)
    finish(start_ranks(2, "-m", "stepfeed", "train", recipe))
    assert max(row["logprob_gap"] for row in check_against_naive(recipe, pretrained)) < 1e-4
    assert [row["step"] for row in metrics(tmp_path / "out") if "val_reward" in row] == [-1, 1, 3, 4]


def test_a_sharded_lora_is_merged_and_broadcast(arena, pretrained):
    server = arena.server("sglang")
    served = {"urls": server.url, "transport": {"broadcast": {"bucket_bytes": "10kB"}}, "max_steps": 2}
    finish(
        start_ranks(
            2,
            "-m",
            "stepfeed",
            "train",
            recipe_in(arena.folder, pretrained, served, parallel="fsdp", lora=True, grpo={"max_weight": 1e9}),
        )
    )
    trained = weights(arena.folder / "out" / "model")
    torch.testing.assert_close(server.received, trained)
    assert any(not torch.equal(trained[name], tensor) for name, tensor in weights(pretrained).items())


def test_the_reward_rises_and_a_step_can_be_explained(tmp_path, pretrained):
    options = {"max_steps": 30, "max_staleness": 1, "group_size": 8}
    invoke("train", recipe := recipe_in(tmp_path, pretrained, options, val_sources="prompts.jsonl", val_samples=2))
    first, last = (row["val_reward"] for row in metrics(tmp_path / "out") if "val_reward" in row)
    assert first < 0.3 and last > 0.8 and steps_of(tmp_path)[-1]["accepted"] == 90
    final = metrics(tmp_path / "out")[-1]
    assert (final["val_episodes"], final["val_failures"], final["val_source_reward"]) == (80, 0, {"prompts": last})
    assert 0 < final["val_pass@1"] <= final["val_pass@2"] == final["val_source_pass@2"]["prompts"]
    assert forked_command("explain", recipe, "--step", 7).count(", advantage ") == 24
    assert "has no step 99" in forked_command("explain", recipe, "--step", 99, code=1)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.objective=lm", "go together"),
        ("train.dropout=true", "not be the one that generates"),
        ("data.seq_len=8", "Remove the data section"),
        ("rollouts.groupsize=2", "Did you mean 'group_size'"),
        ("rollouts.seq_len=null", "rollouts.seq_len is missing"),
        ("rollouts.reward=low_tokens:other", "cannot be imported"),
        ("rollouts.transport={disk: {kep: 2}}", "Did you mean 'keep'"),
    ],
)
def test_a_recipe_that_cannot_work_says_why(tmp_path, pretrained, override, message):
    with pytest.raises(ConfigError, match=message):
        invoke("train", recipe_in(tmp_path, pretrained), "--set", override)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("So 1,250 in all.\n#### 1,250", 1),
        ("\\boxed{1250} after 3 days", 1),
        ("It is $1250.00.", 1),
        ("1250 or 7", 0),
        ("#### -1250", 0),
        ("None.", 0),
    ],
)
def test_the_answer_checker_of_the_example(text, expected):
    spec = importlib.util.spec_from_file_location("checker", ROOT / "examples" / "rl" / "gsm8k.py")
    spec.loader.exec_module(checker := importlib.util.module_from_spec(spec))
    assert (
        checker.reward({"answer": "5 * 250 = <<5*250=1250>>1250\n#### 1,250"}, type("Episode", (), {"text": text}))
        == expected
    )


def test_a_lora_on_bfloat16_weights_is_published(tmp_path, pretrained):
    recipe = recipe_in(tmp_path, pretrained, {"max_staleness": 0}, lora=True, precision="bfloat16")
    invoke("train", recipe)
    assert max(row["logprob_gap"] for row in steps_of(tmp_path)) < 0.01 < steps_of(tmp_path)[-1]["grad_norm"]
