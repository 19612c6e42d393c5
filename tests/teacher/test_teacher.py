"""States in the batch: their values, the shift, transforms, and that a batch stays a pure function."""

import gc
import threading

import numpy as np
import pytest
import torch
from support import chat, lengths_of, numbered, python, texts, through_json, wait_until, write_jsonl
from support.teachers import HIDDEN, STATES, assert_right, config_only, records_of, spans_in, transformers_states
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM

from stepfeed import ConfigError, DataError, EngineError, Feed, StateMismatchError, StepfeedWarning
from stepfeed.teacher import GaussianNoise, Teacher, UniformNoise

PACKED = {"seq_len": 32, "batch_size": 4, "packing": "whole", "shuffle": True}
SMALL = {"hidden_size": 32, "num_hidden_layers": 8, "num_attention_heads": 2, "vocab_size": 400}
WIDE = {"intermediate_size": 40, "num_key_value_heads": 1, "head_dim": 16}


def rows_of(batches):
    return [
        {key: value[row].tolist() for key, value in batch.items()}
        for batch in batches
        for row in range(len(batch["labels"]))
    ]


@pytest.mark.parametrize(
    ("kind", "extra", "packing"),
    [("llama", WIDE, "concat"), ("qwen3", WIDE, "whole"), ("gemma3_text", WIDE, "whole"), ("gpt2", {}, "concat")],
)
def test_the_embedded_engine_gives_each_span_the_states_that_transformers_gives_it_alone(
    tmp_path, kind, extra, packing
):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SMALL, **extra)).eval()
    model.save_pretrained(tmp_path)
    teacher = Teacher(tmp_path, dtype=torch.float32, device="cpu")
    assert teacher.layers == (2, 4, 5)
    with Feed(numbered(lengths_of(12, longest=30)), teacher=teacher, **PACKED | {"packing": packing}) as feed:
        for batch in feed:
            assert batch["hidden_states"].shape == (4, 32, 96) and batch[STATES[1]].shape == (4, 32, 32)
            assert_right(batch, transformers_states(model, [2, 4, 5, 8]), atol=1e-5, rtol=1e-5)
            assert (batch.lost_tokens, batch.fatal) == (0, False)
        assert feed.stats()["tokens"] == sum(lengths_of(12, longest=30))


def test_the_embedded_engine_runs_each_row_once_and_its_states_depend_on_no_rank_or_cache(pretrained, tmp_path):
    model, passes = AutoModelForCausalLM.from_pretrained(pretrained), []

    def first_step(**options):
        teacher = Teacher(model, dtype="float32", prefetch_bytes=1, cache=options.pop("cache", False))
        with Feed(numbered(lengths_of(30, longest=12)), teacher=teacher, **PACKED | options) as feed:
            return feed[0]

    whole = first_step(cache=tmp_path)
    with model.model.norm.register_forward_hook(lambda module, given, output: passes.append(output.shape[1])):
        halves = [first_step(rank=rank, world_size=2) for rank in range(2)]
    assert sorted(passes) == sorted(whole.token_mask.sum(1).tolist())  # rows run in any order
    assert len(whole.places()) > 2 * len(passes)
    assert rows_of(halves) == rows_of([whole])
    for path in sorted(tmp_path.rglob("*.safetensors"))[::2]:
        path.unlink()
    assert rows_of([first_step(cache=tmp_path)]) == rows_of([whole])


def test_a_wide_row_gives_each_span_its_own_states(pretrained):
    model = AutoModelForCausalLM.from_pretrained(pretrained)
    records = [{"input_ids": [(7 * at + length) % 300 for at in range(length)]} for length in (2100, 900, 5, 1500, 300)]
    with Feed(records, teacher=Teacher(model, dtype="float32"), seq_len=5000, batch_size=1, packing="whole") as feed:
        assert_right(feed[0], transformers_states(model, [0, 1, 2]), atol=1e-5, rtol=1e-5)


def test_a_long_span_does_not_change_its_neighbours_rotary_frequencies():
    factors = {"short_factor": [1.0] * 8, "long_factor": [9.0] * 8, "original_max_position_embeddings": 16}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 4.0, **factors}
    config = AutoConfig.for_model(
        "llama", **SMALL, **WIDE, rope_parameters=rope, max_position_embeddings=64, initializer_range=0.2
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    with Feed(numbered([20, 12, 16, 16]), teacher=Teacher(model, dtype="float32"), **PACKED) as feed:
        assert_right(feed[0], transformers_states(model, [2, 4, 5, 8]), atol=1e-3, rtol=1e-4)


def test_a_teacher_that_cannot_attend_by_span_says_so_and_runs_a_span_at_a_time():
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gemma2", **SMALL, **WIDE)).eval()
    with Feed(numbered(lengths_of(12, longest=12)), teacher=Teacher(model, dtype="float32"), **PACKED) as feed:
        with pytest.warns(StepfeedWarning, match="a span at a time.*soft caps"):
            batch = feed[0]
    assert_right(batch, transformers_states(model, [2, 4, 5, 8]), atol=1e-5, rtol=1e-5)


def test_a_loaded_model_teaches_with_any_layers(pretrained):
    model = AutoModelForCausalLM.from_pretrained(pretrained)
    for layers in ([0, 2], []):
        with Feed(records_of([5, 6, 7]), teacher=Teacher(model, layers=layers, dtype="float32"), **PACKED) as feed:
            assert_right(feed[0], transformers_states(model, [*layers, 2]), atol=1e-6, rtol=1e-6)
    with Feed(records_of([5, 6, 9999]), teacher=Teacher(model), **PACKED) as feed:
        with pytest.raises(ConfigError, match=r":1 has the token id 9999.*own tokenizer"):
            feed[0]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_the_embedded_engine_runs_on_a_gpu(pretrained):
    torch.cuda.init()
    states = transformers_states(AutoModelForCausalLM.from_pretrained(pretrained), [0, 1, 2])
    with Feed(numbered([9, 20, 7]), teacher=Teacher(pretrained, dtype="float32"), **PACKED) as feed:
        batch = feed[0]
    assert batch["hidden_states"].is_pinned() and batch.to("cuda").shifted()["hidden_states"].is_cuda
    assert_right(batch, states, atol=1e-3, rtol=1e-3)


def test_spans_are_packed_with_their_states_which_alone_are_cast(served):
    options = {"seq_len": 10, "packing": "concat"}
    [batch] = served.feed(records_of([1, 2], range(3, 9)), options, dtype="bfloat16")
    assert batch["document_ids"].tolist() == [[0, 0, 1, 1, 1, 1, 1, 1, -1, -1]]
    assert batch["position_ids"][0, :8].tolist() == [0, 1, 0, 1, 2, 3, 4, 5]
    assert {key: value.dtype for key, value in batch.items()} == {
        **dict.fromkeys(("input_ids", "labels", "position_ids", "document_ids"), torch.int64),
        **dict.fromkeys(STATES, torch.bfloat16),
    }
    assert_right(batch)
    assert (batch.lost_tokens, batch.fatal, served.left()) == (0, False, [])


def test_what_does_not_fit_a_row_goes_on_in_the_next_and_is_seen_alone(served):
    first, second = served.feed(records_of(range(1, 6), range(6, 13)), {"seq_len": 11, "packing": "concat"})
    assert first["document_ids"].tolist() == [[0] * 5 + [1] * 6]
    assert all(value.shape[:2] == (1, 11) for value in first.values())
    assert sorted(served.server.prompts) == [[1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11], [12]]
    assert_right(first), assert_right(second)


@pytest.mark.parametrize("tensors", ["torch", "numpy"])
def test_shifted_moves_states_within_each_span_and_drops_its_first_position(served, tensors):
    masks = [[0, 0, 1, 1, 1], [1], [1, 1]]
    records = [
        {"input_ids": ids, "loss_mask": mask} for ids, mask in zip([[0, 1, 2, 3, 4], [7], [8, 9]], masks, strict=True)
    ]
    records[1] = {"input_ids": [7]}
    batch = served.feed(records, {"seq_len": 9, "packing": "concat", "pad_id": 99, "tensors": tensors})[0]
    before, shifted = rows_of([batch]), batch.shifted()
    assert shifted["input_ids"].tolist() == [[99, 1, 2, 3, 4, 99, 99, 9, 99]]
    assert shifted["position_ids"].tolist() == [[0, 1, 2, 3, 4, 0, 0, 1, 0]]
    assert shifted["document_ids"].tolist() == [[-1, 0, 0, 0, 0, -1, -1, 2, -1]]
    assert shifted.loss_mask.tolist() == [[0, 0, 1, 1, 1, 0, 0, 1, 0]] and shifted.loss_tokens == 4
    assert (shifted["hidden_states"][0, [1, 2, 3, 4, 7]] == batch["hidden_states"][0, [0, 1, 2, 3, 6]]).all()
    assert (shifted[STATES[1]][0, [1, 2, 3, 4, 7]] == batch[STATES[1]][0, [1, 2, 3, 4, 7]]).all()
    assert not any(shifted[key][~shifted.token_mask].any() for key in STATES)
    assert rows_of([batch]) == before
    with pytest.raises(ConfigError, match="only once"):
        shifted.shifted()


def test_any_world_size_resume_or_random_access_gives_the_same_noisy_batches(served):
    records, noise = numbered(lengths_of(60, longest=30)), {"transform": GaussianNoise(0.1)}
    whole = served.feed(records, PACKED | {"epochs": 2}, **noise)
    expected = [rows_of([batch]) for batch in whole]
    assert rows_of([whole[5]]) == expected[5]
    state = through_json(whole.state_dict(3))
    ranks = [served.feed(records, PACKED | {"epochs": 2, "rank": rank, "world_size": 3}, **noise) for rank in range(3)]
    for feed in ranks:
        feed.load_state_dict(state)
    assert [rows_of(batches)[:4] for batches in zip(*ranks, strict=True)] == expected[3:]
    with pytest.raises(StateMismatchError, match="the teacher's transform"):
        served.feed(records, PACKED | {"epochs": 2}, transform=GaussianNoise(0.2)).load_state_dict(state)


def test_a_resume_asks_for_nothing_that_came_before_it(served):
    (feed := served.feed(numbered([4] * 9))).load_state_dict(feed.state_dict(7))
    assert len(list(feed)) == 2 and sorted(ids[0] for ids in served.server.prompts) == [29, 33]


def test_a_rank_asks_only_for_its_own_spans(served):
    batches = list(served.feed(numbered(lengths_of(30, longest=30)), PACKED | {"rank": 1, "world_size": 2}))
    own = [batch["input_ids"][row][span].tolist() for batch in batches for row, span in spans_in(batch)]
    assert sorted(served.server.prompts) == sorted(own)


@pytest.mark.parametrize(("noise", "deviation", "bound"), [(UniformNoise, 3**-0.5, 1), (GaussianNoise, 1, 4.5)])
@pytest.mark.parametrize("tensors", ["torch", "numpy"])
def test_noise_has_its_scale_and_spares_targets_padding_and_validation(served, noise, deviation, bound, tensors):
    records, options = numbered([900] * 12), {"seq_len": 1000, "batch_size": 4, "tensors": tensors, "val_fraction": 0.4}
    plain, noisy = (served.feed(records, options, transform=one)[0] for one in (None, noise(0.5)))
    added = np.asarray(noisy["hidden_states"] - plain["hidden_states"])[:, :900] / 0.5
    assert abs(added.std() / deviation - 1) < 0.02 and abs(added.mean()) < 0.02 and abs(added).max() <= bound
    assert abs(np.corrcoef(added[0].ravel(), added[1].ravel())[0, 1]) < 0.05
    assert (noisy[STATES[1]] == plain[STATES[1]]).all() and not noisy["hidden_states"][:, 900:].any()
    assert_right(served.feed(records, options | {"split": "val", "tensors": "torch"}, transform=noise(0.5))[0])


def test_noise_is_a_stored_stream_that_differs_by_step_and_seed(served):
    def first_values(**options):
        feed = served.feed(records_of([1, 2]), {"epochs": 2, **options}, transform=UniformNoise(1))
        return [round(float(batch["hidden_states"][0, 0, 0]), 4) for batch in feed]

    assert first_values() + first_values(seed=1) == [-1.7582, -1.2503, -2.3371, -2.5632]


def test_a_transform_gets_one_span_at_a_time_and_its_faults_are_named(served):
    shapes, records = [], records_of([1, 2, 3], [4, 5])
    double = lambda states, rng: shapes.append(tuple(states.shape)) or states * 2  # noqa: E731
    plain, doubled = (served.feed(records, {"packing": "concat"}, transform=one)[0] for one in (None, double))
    assert torch.equal(doubled["hidden_states"], 2 * plain["hidden_states"])
    assert sorted(shapes) == [(2, 2 * HIDDEN), (3, 2 * HIDDEN)]
    for transform, message in [
        (lambda states, rng: 1 / 0, "raised ZeroDivisionError"),
        (lambda states, rng: None, "must return states of shape"),
        (lambda states, rng: states / 0, "non-finite"),
    ]:
        with pytest.raises(ConfigError, match=message):
            served.feed(records, transform=transform)[0]


@pytest.mark.parametrize(("steps", "skipped"), [(0, ()), (3, ()), (3, (1, 2))])
def test_it_fetches_as_many_steps_ahead_as_the_budget_holds(served, steps, skipped):
    budget = steps * 8 * 3 * HIDDEN * 4 + 1
    feed = served.feed(records_of(*([n, n] for n in range(20))), {"skip_steps": skipped}, prefetch_bytes=budget)
    next(iter(feed))
    wait_until(lambda: len(served.server.prompts) > steps)
    feed.close()
    assert sorted(served.server.prompts) == [[n, n] for n in range(20) if n not in skipped][: steps + 1]
    assert served.left() == [] and feed.step == 1


def test_a_bad_record_ahead_fails_at_its_own_step(served, tmp_path):
    path = write_jsonl(tmp_path / "ids.jsonl", [*numbered([4] * 60, pad=20_000), {"input_ids": "no"}])
    options, steps = {"shuffle_window": 200_000}, []
    for feed in (
        Feed(path, seq_len=8, batch_size=1, packing="none", shuffle=False, **options),
        served.feed(path, options),
    ):
        with feed, pytest.raises(DataError, match=":61"):
            list(feed)
        steps.append(feed.step)
    assert steps[0] == steps[1] > 0


@pytest.mark.filterwarnings("ignore:This process.*fork", "ignore:This DataLoader will create")
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_of_a_dataloader_fetch_each_span_once(served, context):
    feed = served.feed(numbered(lengths_of(40, longest=30)), PACKED, transform=UniformNoise())
    expected, served.server.prompts = rows_of(feed), []
    loader = DataLoader(feed.as_dataset(), batch_size=None, num_workers=2, multiprocessing_context=context)
    assert rows_of(loader) == expected and len(served.server.prompts) == 40


def test_a_state_names_a_changed_teacher_and_amend_accepts_it(served):
    records = numbered([4] * 8)
    state = through_json(served.feed(records).state_dict(2))
    other = served.feed(records, dtype="float16")
    with pytest.raises(StateMismatchError, match=r"teacher's dtype was .*float32. and is now .*float16"):
        other.load_state_dict(state)
    other.load_state_dict(state, amend=True)
    assert [batch.step for batch in other] == [2, 3, 4, 5, 6, 7]


def test_closed_or_forgotten_feeds_leave_no_threads(served):
    before = set(threading.enumerate())
    closed = served.feed(numbered([4] * 30))
    forgotten = Feed(numbered([4] * 30), teacher=served.teacher(), **PACKED)
    batches = iter(closed)
    next(batches), next(iter(forgotten)), closed.close()
    assert_right(next(batches))
    closed.close()
    del forgotten
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= before, 20)
    assert served.left() == []


def test_a_served_teacher_needs_no_torch_and_a_hung_server_does_not_block_exit(served):
    served.server.fault = lambda ids, attempt: "hang" if ids[0] else None
    program = f"""
import sys
from stepfeed import Feed
from stepfeed.teacher import Teacher
server = dict(urls={served.server.url!r}, shared_storage_path={str(served.folder)!r})
teacher = Teacher({str(served.model)!r}, layers=[1, 2], **server)
records = [dict(input_ids=[n, n]) for n in range(9)]
feed = Feed(records, seq_len=2, batch_size=1, shuffle=False, tensors="numpy", teacher=teacher)
print(next(iter(feed))["hidden_states"].dtype, "torch" in sys.modules)
"""
    assert python("-c", program, timeout=60).split() == ["bfloat16", "False"]


def test_a_recipe_has_a_teacher_section(tmp_path, pretrained):
    write_jsonl(tmp_path / "chats.jsonl", [chat(text, text) for text in texts(9, words=4)])
    data = f"data: {{sources: chats.jsonl, tokenizer: {pretrained}, seq_len: 128, batch_size: 2}}\n"
    (path := tmp_path / "recipe.yaml").write_text(
        f"{data}teacher: {{model: {pretrained}, cache: states, transform: {{uniform_noise: 0.1}}}}"
    )
    with Feed.from_recipe(path) as feed:
        assert feed.teacher.transform == UniformNoise(0.1) and "hidden_states" in feed[0]
    assert list((tmp_path / "states").rglob("*.safetensors"))
    path.write_text(f"{data}teacher: {{model: {pretrained}, layer: [1]}}")
    with pytest.raises(ConfigError, match="Did you mean 'layers'"):
        Feed.from_recipe(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [2, 1]}, "ascending order, from 0 .* to 4"),
        ({"layers": [5]}, "ascending"),
        ({"layers": [-1]}, "ascending"),
        ({"layers": 3}, "must be a list"),
        ({"dtype": "int8"}, "dtype cannot be"),
        ({"urls": ["localhost:8000"]}, "http://host:8000"),
        ({"urls": "http://host:port"}, "http://host:8000"),
        ({"api_key": "key\n"}, "line break"),
        ({"timeout": 0}, "timeout"),
        ({"cache_fp8": True}, "need its cache"),
        ({"on_missing": "skip"}, "cache or stored"),
        ({"stored": "/no/such/folder"}, "hs_<i>"),
        ({"mooncake": {"master": "x"}}, "has no key 'master'"),
        ({"mooncake": {}, "shared_storage_path": "x"}, "in one way"),
        ({"transform": 0.05}, "must be a function"),
    ],
)
def test_bad_arguments_are_named(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        Teacher(config_only(tmp_path / "model"), **options)


def test_a_model_that_cannot_teach_is_named(tmp_path, pretrained):
    with pytest.raises(ConfigError, match="does not exist"):
        Teacher(tmp_path / "nothing")
    with pytest.raises(ConfigError, match=r"must be a stepfeed\.teacher\.Teacher"):
        Feed(records_of([1, 2]), teacher="gpt2", **PACKED)
    with Feed(records_of([1, 2]), teacher=Teacher(config_only(tmp_path / "empty")), **PACKED) as feed:
        with pytest.raises(ConfigError, match="transformers cannot load"):
            feed[0]
    short = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", **SMALL, n_positions=4))
    with Feed(numbered([9]), teacher=Teacher(short), **PACKED) as feed, pytest.raises(EngineError, match="seq_len"):
        feed[0]
