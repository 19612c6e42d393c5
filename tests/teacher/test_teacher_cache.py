"""States on disk: the cache, `stepfeed prepare`, and the files that speculators prepared."""

import shutil
import signal
import subprocess
import sys

import datasets
import pytest
import safetensors.torch
import torch
import yaml
from support import command, forked_command, lengths_of, numbered, wait_until, write_jsonl
from support.stub_vllm import fake_states
from support.teachers import HIDDEN, LAYERS, SLOTS, STATES, assert_right, records_of, spans_in
from transformers import AutoModelForCausalLM

from stepfeed import ConfigError, EngineError, Feed, StepfeedWarning
from stepfeed.teacher import Teacher, UniformNoise

ONE = records_of([1, 2, 3])


def files_in(folder):
    return sorted(folder.rglob("*.safetensors"))


def same(one, other):
    return all(torch.equal(a[key], b[key]) for a, b in zip(one, other, strict=True) for key in a)


def test_nothing_is_cached_unless_asked_and_the_folder_comes_with_the_first_span(served, cache, tmp_path):
    list(served.feed(ONE, {"epochs": 2}))
    assert len(served.server.prompts) == 2 and not files_in(cache)
    feed = served.feed(ONE, cache=tmp_path / "states")
    assert not (tmp_path / "states").exists()
    feed[0]
    [tensors] = map(safetensors.torch.load_file, files_in(tmp_path / "states"))
    assert tensors["token_ids"].tolist() == [1, 2, 3] and torch.equal(
        tensors["hidden_states"], served.server.states([1, 2, 3])
    )


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"cache_fp8": True}, {"transform": UniformNoise()}])
def test_each_span_is_generated_once_and_a_warm_run_equals_a_cold_one(served, options):
    records, feed = numbered(lengths_of(30, longest=8)), {"epochs": 3, "shuffle": True, "packing": "whole"}
    cold, warm = (served.feed(records, feed, cache=True, **options) for _ in range(2))
    assert same(list(cold), list(warm)) and len(served.server.prompts) == 30
    assert [(stats["generated"], stats["cached"]) for stats in (cold.stats()["teacher"], warm.stats()["teacher"])] == [
        (30, 60),
        (0, 90),
    ]


def test_fp8_halves_the_cache_and_keeps_a_small_layer_beside_a_large_one(served, tmp_path):
    def states(ids):
        values = torch.randn(len(ids), 3, 256, generator=torch.manual_seed(0)) * torch.tensor([[1e-3], [1], [1e4]])
        values[1:, 1] = 0
        return values

    served.server.states = states
    (served.model / "config.json").write_text('{"num_hidden_layers": 4, "hidden_size": 256, "vocab_size": 999}')
    for fp8 in (False, True):
        batch = served.feed(
            numbered([64]), {"seq_len": 64}, dtype="bfloat16", cache=tmp_path / str(fp8), cache_fp8=fp8
        )[0]
    expected = states(range(64))
    for found, wanted in ((batch[STATES[0]][0, :, :256], expected[:, 0]), (batch[STATES[1]][0], expected[:, 2])):
        assert (found - wanted).norm() / wanted.norm() < 0.03
    [plain], [small] = files_in(tmp_path / "False"), files_in(tmp_path / "True")
    assert small.stat().st_size < 0.53 * plain.stat().st_size
    assert safetensors.torch.load_file(small)["hidden_states"].dtype == torch.float8_e4m3fn


def test_the_key_follows_the_weights_the_layers_and_the_dtype_but_not_the_folder(pretrained, tmp_path):
    def generated(model, **options):
        with Feed(ONE, seq_len=8, batch_size=1, teacher=Teacher(model, cache=True, **options)) as feed:
            feed[0]
            return feed.stats()["teacher"]["generated"]

    shutil.copytree(pretrained, tmp_path / "moved")
    tuned = AutoModelForCausalLM.from_pretrained(pretrained)
    tuned.model.layers[1].self_attn.v_proj.weight.data *= 1.01
    tuned.save_pretrained(tmp_path / "tuned")
    assert [generated(pretrained), generated(tmp_path / "moved"), generated(tmp_path / "tuned")] == [1, 0, 1]
    assert [generated(pretrained, layers=[1]), generated(pretrained, dtype="float16"), generated(tuned)] == [1, 1, 1]


@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "swap"])
def test_a_damaged_file_is_generated_anew_or_lost_but_never_used(served, cache, damage):
    records = records_of([1, 2, 3], [4, 5, 6])

    def spoil():
        first, second = files_in(cache)
        data = first.read_bytes()
        flipped = data[:-4] + bytes([data[-4] ^ 1]) + data[-3:]
        first.write_bytes({"flip": flipped, "cut": data[:-1], "empty": b"", "swap": second.read_bytes()}[damage])

    expected = list(served.feed(records, cache=True))
    spoil()
    with pytest.warns(StepfeedWarning, match="generated anew"):
        assert same(served.feed(records, cache=True), expected)
    assert same(served.feed(records, cache=True, on_missing="raise"), expected)
    spoil()
    with pytest.warns(StepfeedWarning, match="damaged|do not match"):
        assert sum(batch.lost_tokens for batch in served.feed(records, cache=True, on_missing="skip")) == 2


def test_the_cache_keeps_its_limit_and_spares_the_chunks(served, cache):
    for batch in served.feed(numbered([8] * 200), cache=True, cache_limit="30kB", concurrency=2):
        assert_right(batch)
    assert 15_000 < sum(path.stat().st_size for path in files_in(cache)) <= 30_000 and list(cache.rglob("*.chunk"))
    assert "states of" in command("cache", "list").stdout
    command("cache", "prune", "--all")
    assert not files_in(cache)


def test_a_cache_that_cannot_be_written_changes_no_batch(served, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(StepfeedWarning, match="Cannot write states.*unaffected"):
        assert_right(served.feed(ONE, cache=tmp_path / "file")[0])


def test_missing_states_are_skipped_warned_of_or_raised_and_are_no_failures(served):
    records, options = records_of([1, 2], [3, 4, 5]), {"cache": True, "max_failures": 1}
    list(served.feed(records[:1], **options))
    feed = served.feed(records, on_missing="skip", **options)
    assert [(batch.lost_tokens, batch.fatal) for batch in feed] == [(0, False), (2, False)]
    assert feed.stats()["teacher"]["missing"] == 1
    with pytest.warns(StepfeedWarning, match=":2 without states: its states are neither stored nor cached"):
        assert not served.feed(records, on_missing="warn", **options)[1].fatal
    batches = iter(served.feed(records, on_missing="raise", **options))
    assert_right(next(batches))
    with pytest.raises(EngineError, match=r"Step 1 .*stepfeed prepare"):
        next(batches)
    assert len(served.server.prompts) == 1


def recipe_of(served, folder, data, **teacher):
    write_jsonl(folder / "ids.jsonl", numbered(lengths_of(80, longest=16)))
    usual = {"model": str(served.model), "layers": LAYERS, "urls": [served.server.url], "dtype": "float32"}
    usual |= {"shared_storage_path": str(served.folder), "cache": True, "on_missing": "raise", "concurrency": 2}
    data = {"sources": "ids.jsonl", "seq_len": 16, "batch_size": 3, **data}
    (folder / "recipe.yaml").write_text(yaml.safe_dump({"data": data, "teacher": usual | teacher}))
    return folder / "recipe.yaml"


@pytest.mark.parametrize(
    "data", [{"packing": "none", "epochs": 5, "batch_size": 7, "drop_last": True}, {"packing": "concat", "epochs": 2}]
)
def test_prepare_fills_the_cache_for_the_whole_run_and_continues_after_a_kill(served, tmp_path, cache, data):
    recipe, server = recipe_of(served, tmp_path, data | {"val_fraction": 0.1}), served.server
    server.fault = lambda ids, attempt: "hang" if len(server.prompts) >= 30 else None
    with subprocess.Popen([sys.executable, "-m", "stepfeed", "prepare", recipe]) as process:
        wait_until(lambda: len(files_in(cache)) == 30)
        process.send_signal(signal.SIGKILL)
    server.fault, server.prompts = (lambda ids, attempt: None), []
    said = forked_command("prepare", recipe)
    assert len(server.prompts) == len(files_in(cache)) - 30 and f"Generated {len(server.prompts)} of" in said
    server.die()
    for overrides in ({"rank": 1, "world_size": 2}, {}, {"split": "val", "epochs": 1}):
        with Feed.from_recipe(recipe, **overrides) as feed:
            assert sum(assert_right(batch) is None for batch in feed)


def test_prepare_fails_with_the_reason_when_the_cache_cannot_be_whole(served, tmp_path):
    served.server.fault = lambda ids, attempt: "nan" if ids[0] == 1 else None
    recipe = recipe_of(served, tmp_path, {"packing": "whole"}, retries=0)
    assert "1 span(s) got no hidden states. The last is of" in (error := forked_command("prepare", recipe, code=1))
    assert "ids.jsonl:1, as the states hold non-finite values" in error
    endless = ("--set", "data.packing=concat", "--set", "data.epochs=inf")
    assert "endless spans" in forked_command("prepare", recipe, *endless, code=1)
    small = ("--set", "teacher.cache=small", "--set", "teacher.cache_limit=5kB")
    assert "do not fit in teacher.cache_limit" in forked_command("prepare", recipe, *small, code=1)


@pytest.fixture
def prepared(tmp_path):
    """As speculators leaves it, in three shards."""
    datasets.disable_progress_bars()
    folder, rows = tmp_path / "prepared", numbered(lengths_of(30, longest=8))
    message = [{"role": "user", "content": "not what the ids say"}]
    rows = [
        {
            "input_ids": (ids := row["input_ids"]),
            "loss_mask": [0] + [1] * (len(ids) - 1),
            "seq_len": len(ids),
            "messages": message,
        }
        for row in rows
    ]
    datasets.Dataset.from_list(rows).with_format("torch").save_to_disk(folder, num_shards=3)
    (folder / "hidden_states").mkdir(), (folder / "token_freq.pt").write_bytes(b"never read")
    for number, row in enumerate(rows):
        store(folder, number, row["input_ids"])
    return folder


def store(folder, number, ids, change=lambda tensors: tensors):
    tensors = {"token_ids": torch.tensor(ids), "hidden_states": fake_states(ids, len(SLOTS), HIDDEN)}
    safetensors.torch.save_file(change(tensors), folder / "hidden_states" / f"hs_{number}.safetensors")


@pytest.mark.filterwarnings("ignore:.*truncated")
@pytest.mark.parametrize(
    "options", [{}, {"val_fraction": 0.5, "split": "val"}, {"seq_len": 4}, {"world_size": 2, "rank": 1}]
)
def test_a_dataset_and_states_of_speculators_are_read_in_place(served, prepared, cache, options):
    options = {"packing": "auto", "shuffle": True, "batch_size": 2, **options}
    feed, spans = served.feed(prepared, options, stored=True, cache=True), 0
    for batch in feed:
        assert_right(batch)
        spans += len(list(spans_in(batch)))
    assert feed.stats()["teacher"]["stored"] == spans > 8 and not served.server.greetings and not files_in(cache)


def test_the_fp8_files_of_speculators_are_restored(served, prepared):
    def fp8(tensors):
        scales = tensors["hidden_states"].abs().amax((1, 2), keepdim=True) / 448
        return tensors | {
            "hidden_states": (tensors["hidden_states"] / scales).to(torch.float8_e4m3fn),
            "hidden_states_scales": scales,
        }

    ids = datasets.load_from_disk(prepared)[0]["input_ids"].tolist()
    store(prepared, 0, ids, fp8)
    saved = safetensors.torch.load_file(prepared / "hidden_states" / "hs_0.safetensors")
    batch = served.feed(prepared, stored=prepared / "hidden_states", on_missing="raise")[0]
    assert_right(batch, lambda ids: saved["hidden_states"].float() * saved["hidden_states_scales"])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda tensors: tensors | {"token_ids": tensors["token_ids"] + 1}, "token ids do not match"),
        (lambda tensors: tensors | {"hidden_states": tensors["hidden_states"] / 0}, "non-finite"),
        (lambda tensors: tensors | {"hidden_states": tensors["hidden_states"] * 0}, "all zero"),
        (lambda tensors: tensors | {"hidden_states": tensors["hidden_states"][:, 1:].clone()}, "shape"),
        (lambda tensors: tensors | {"hidden_states": tensors["hidden_states"].long()}, "int64"),
        (lambda tensors: {"token_ids": tensors["token_ids"]}, "no tensor 'hidden_states'"),
    ],
)
def test_a_wrong_stored_file_is_replaced_lost_or_raised(served, prepared, change, reason):
    store(prepared, 0, datasets.load_from_disk(prepared)[0]["input_ids"].tolist(), change)
    with pytest.raises(EngineError, match=rf"arrow:1 without states: .*hs_0\.safetensors: .*{reason}"):
        served.feed(prepared, stored=True, strict=True)[0]
    with pytest.warns(StepfeedWarning, match=reason):
        batch = served.feed(prepared, stored=True, on_missing="skip")[0]
    assert batch.lost_tokens == batch.loss_tokens and not batch.fatal
    with pytest.warns(StepfeedWarning, match=f"generated anew.*{reason}"):
        assert_right(served.feed(prepared, stored=True)[0])
    assert (prepared / "hidden_states" / "hs_0.safetensors").exists()


def test_stored_states_need_their_folder(served):
    with pytest.raises(ConfigError, match="Set stored to the folder"):
        served.feed(ONE, stored=True)[0]


def test_a_missing_a_damaged_and_a_sound_span_in_one_batch(served, cache):
    records, row = numbered([3, 4, 5]), {"batch_size": 3}
    served.feed(records[1:2], cache=True)[0]
    [file] = cache.rglob("*.safetensors")
    served.feed(records[2:], cache=True)[0], file.write_bytes(b"cut")
    with pytest.warns(StepfeedWarning, match="damaged"):
        batch = (feed := served.feed(records, row, cache=True, on_missing="skip"))[0]
    assert batch.token_mask.sum(1).tolist() == [0, 0, 5] and batch.lost_tokens == 5
    assert [feed.stats()["teacher"][kind] for kind in ("missing", "failed", "cached")] == [1, 1, 1]


def test_a_handle_that_cannot_be_removed_is_a_warning(served, monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as patched, pytest.warns(StepfeedWarning, match="Permission denied"):
        patched.setattr("stepfeed.engines.transfers.os.unlink", refuse)
        assert_right(batch := served.feed(numbered([3]))[0])
    assert not batch.lost_tokens
