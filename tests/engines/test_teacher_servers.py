"""The vLLM client, the pool and the transfers, against a stub server with faults."""

import gc
import sys
import time
import warnings
import weakref

import pytest
import safetensors.torch
import torch
from aiohttp import web
from support import free_port, numbered, wait_until
from support.stub_vllm import FakeStore, Served, captured, fake_states
from support.teachers import HIDDEN, STATES, assert_right, config_only, records_of

from stepfeed import EngineError, Feed, StepfeedWarning
from stepfeed.teacher import Teacher

ONE = records_of([1, 2, 3])
quietly = pytest.mark.filterwarnings("ignore::stepfeed.StepfeedWarning")


@pytest.fixture
def store(monkeypatch):
    store = FakeStore()
    monkeypatch.setitem(sys.modules, "mooncake.store", store)
    return store


def always(fault):
    return lambda ids, attempt: fault


@pytest.mark.parametrize("transfer", ["file", "mooncake"])
def test_captured_replies_of_real_vllm_are_understood(tmp_path, store, transfer):
    capture, bodies = captured(f"hidden_states_{transfer}"), []
    ids, reply = capture["request"]["body"]["prompt"], capture["response"]["body"]
    tensors = {"hidden_states": fake_states(ids, 5, 576).bfloat16(), "token_ids": torch.tensor(ids)}
    if transfer == "file":
        reply["kv_transfer_params"]["hidden_states_path"] = path = str(tmp_path / "cmpl.safetensors")
        safetensors.torch.save_file(tensors, path)
    else:
        store[reply["kv_transfer_params"]["handle"]] = b"".join(
            t.view(torch.uint8).numpy().tobytes() for t in tensors.values()
        )

    async def models(request):
        return web.json_response(captured("models")["response"]["body"])

    async def complete(request):
        bodies.append(await request.json())
        return web.json_response(reply)

    server = Served([web.get("/v1/models", models), web.post("/v1/completions", complete)])
    options = {"shared_storage_path": tmp_path} if transfer == "file" else {"mooncake": {}}
    model = config_only(tmp_path / "model", num_hidden_layers=30, hidden_size=576)
    teacher = Teacher(model, layers=[0, 2, 15, 27], urls=f"{server.url}/v1/", served_name="smol", **options)
    with Feed(records_of(ids), seq_len=8, batch_size=1, teacher=teacher) as feed:
        assert_right(feed[0], lambda ids: tensors["hidden_states"])
    server.close()
    assert bodies[0].pop("request_id") and bodies == [capture["request"]["body"]]
    assert not store and not list(tmp_path.glob("cmpl*"))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("nan", "non-finite"),
        ("inf", "non-finite"),
        ("-inf", "non-finite"),
        ("wrong ids", "token 2 is 4, not 3"),
        ("zero", "the states are all zero"),
        ("zero layer", "of a layer are all zero"),
        ("zero end", "of token 2 are all zero"),
        ("wrong echo", "echoed do not match"),
        ("short", "no-enable-prefix-caching"),
        ("few layers", r"shape \[3, 2, 4\], not \[3, 3, 4\]"),
        ("cut", "cut short"),
        ("no file", "never came"),
        ("not json", "malformed"),
        ("error_engine_dead", "answered 500 .*EngineCore"),
    ],
)
def test_a_faulty_round_trip_is_made_again_and_leaves_nothing_behind(served, fault, reason):
    served.server.fault = lambda ids, attempt: None if attempt else fault
    feed = served.feed(ONE, retries=1, max_failures=1)
    with pytest.warns(StepfeedWarning, match=reason):
        [batch] = feed
    assert_right(batch)
    assert (batch.lost_tokens, batch.fatal, len(served.server.prompts), served.left()) == (0, False, 2, [])
    assert feed.stats()["teacher"]["retries"] == 1


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("fault", ["nan", "inf", "-inf"])
def test_non_finite_values_are_found_in_every_type(served, dtype, fault):
    served.server.fault, served.server.dtype = always(fault), getattr(torch, dtype)
    with pytest.raises(EngineError, match="non-finite"):
        served.feed(ONE, dtype=dtype, retries=0, strict=True)[0]


def test_a_value_too_large_for_the_dtype_is_refused(served):
    served.server.states = lambda ids: torch.full((len(ids), 3, HIDDEN), 1e6)
    with pytest.raises(EngineError, match="too large for float16"):
        served.feed(ONE, dtype="float16", retries=0, strict=True)[0]


def test_a_span_may_begin_with_padding_whose_states_are_zero(served):
    served.server.states = lambda ids: fake_states(ids, 3, HIDDEN) * torch.tensor(ids).bool()[:, None, None]
    assert_right(served.feed(records_of([0, 0, 3]), retries=0, strict=True)[0], served.server.states)


def test_limits_that_a_full_row_exceeds_are_named_at_the_first_step(served, store):
    with pytest.warns(StepfeedWarning, match="takes 1023 tokens, and seq_len is 1024"):
        assert_right(served.feed(ONE, {"seq_len": 1024})[0])
    url = served.another(store=store).url
    with pytest.warns(StepfeedWarning, match="at least 192 bytes.*local_buffer_size from 190"):
        assert_right(served.feed(ONE, urls=url, mooncake={"local_buffer_size": 190})[0])


@pytest.mark.parametrize("fault", ["late", "no lock"])
def test_a_file_is_read_only_once_it_is_whole(served, fault):
    served.server.fault = always(fault)
    assert_right(served.feed(ONE, retries=0)[0])
    assert served.left() == []


@pytest.mark.parametrize("slow", ["file", "reply"])
def test_what_comes_after_the_timeout_is_still_removed(served, slow):
    served.server.fault, served.server.delay = always(slow == "file" and "late"), lambda ids: 0.6 * (slow == "reply")
    removed = []
    states, served.server.states = served.server.states, lambda ids: removed.append(ids) or states(ids)
    with pytest.warns(StepfeedWarning, match="timeout of 0.2 s"):
        assert served.feed(ONE, retries=0, timeout=0.2)[0].lost_tokens == 2
    wait_until(lambda: removed and not served.server._writers and not served.left(), 20)


def test_closing_removes_the_files_of_requests_that_never_came_back(served):
    served.server.fault = lambda ids, attempt: "hang" if ids[0] > 1 else None
    feed = served.feed(records_of([1, 2], [3, 4]))
    next(iter(feed))
    wait_until(lambda: len(served.server.bodies) == 2)
    for name in (f"cmpl-{served.server.bodies[1]['request_id']}-0-ab.safetensors.lock", "cmpl-other.safetensors"):
        (served.folder / name).touch()
    feed.close()
    assert served.left() == ["cmpl-other.safetensors"]


def test_a_batch_of_only_a_failed_span_is_empty_and_has_its_shapes(served):
    served.server.fault = always("nan")
    with pytest.warns(StepfeedWarning) as caught:
        [batch] = served.feed(ONE, {"pad_id": 9}, dtype="bfloat16", retries=1, max_failures=10)
    assert "1 span(s) of step 0 became padding" in str(caught[1].message) and ":1 without states" in str(
        caught[1].message
    )
    assert [(batch[key].shape, batch[key].dtype) for key in STATES] == [((1, 8, n), torch.bfloat16) for n in (8, 4)]
    assert batch["input_ids"].tolist() == [[9] * 8] and not batch.loss_mask.any() and not batch.token_mask.any()
    assert (batch.loss_tokens, batch.lost_tokens, batch.fatal, len(served.server.prompts)) == (2, 2, False, 2)
    assert_right(batch)


@quietly
def test_a_failed_span_becomes_padding_and_its_neighbours_stay_as_they_are(served):
    records = [{"input_ids": ids, "name": ids[0]} for ids in ([5, 6, 7], [1, 2], [8, 9, 3], [4, 4])]
    options = {"batch_size": 2, "packing": "concat", "keep_fields": ["name"]}
    served.server.fault = lambda ids, attempt: "error_token_out_of_vocab" if ids[0] in (5, 8) else None
    [batch] = feed = served.feed(records, options)
    assert batch["document_ids"].tolist() == [[-1, -1, -1, 1, 1, -1, -1, -1], [0, 0] + [-1] * 6]
    assert batch["labels"][0].tolist() == [-100] * 4 + [2] + [-100] * 3 and batch["input_ids"][0, 3:5].tolist() == [
        1,
        2,
    ]
    assert (batch.loss_tokens, batch.lost_tokens, feed.stats()["lost_tokens"]) == (6, 4, 4)
    assert [micro.fields["name"] for micro in batch.split(1)] == [[5, 1, 8], [4]]
    assert len(served.server.prompts) == 4, "a refusal cannot pass, so it is not tried again"
    assert_right(batch)


def test_consecutive_failures_trip_the_breaker_and_a_success_resets_it(served):
    served.server.fault = lambda ids, attempt: None if ids[0] in (1, 4) else "nan"
    feed = served.feed(records_of(*([n, n] for n in range(5))), retries=0, max_failures=2)
    with pytest.warns(StepfeedWarning) as caught:
        batches = list(feed)
    assert [(batch.lost_tokens, batch.fatal) for batch in batches] == [(1, 0), (0, 0), (1, 0), (1, 1), (0, 0)]
    assert "2 spans in a row" in batches[3].failure and "non-finite" in batches[3].failure
    assert any("Step 3 is fatal" in str(warning.message) for warning in caught)
    assert feed.stats()["teacher"]["failed"] == 3


@quietly
def test_once_the_breaker_trips_the_rest_of_the_step_is_not_waited_for(served):
    served.server.fault = lambda ids, attempt: "nan" if ids[0] < 2 else "hang"
    batch = served.feed(records_of(*([n, n] for n in range(9))), {"batch_size": 9}, retries=0, max_failures=2)[0]
    assert (batch.fatal, batch.lost_tokens) == (True, 9)


def test_a_dead_server_loses_the_span_or_raises_if_strict_and_the_step_can_be_asked_for_again(served):
    served.server.die()
    with pytest.warns(StepfeedWarning, match="cannot be reached"):
        batch = served.feed(ONE, retries=0)[0]
    assert (batch.lost_tokens, batch.fatal) == (2, False)
    batches = iter(served.feed(ONE, retries=0, strict=True))
    with pytest.raises(EngineError, match=r"Step 0 has a span of .*:1 without states.*cannot be reached"):
        next(batches)
    served.server.start()
    assert_right(next(batches))


@quietly
@pytest.mark.parametrize("outage", ["dead", "hang", "error_engine_dead"])
def test_work_fails_over_at_no_cost_and_a_server_that_is_back_gets_work_again(served, outage):
    sick, well = served.server, served.another()
    feed = served.feed(
        numbered([4] * 9), {"epochs": 1000}, urls=[sick.url, well.url], retries=0, timeout=1.0, prefetch_bytes=2000
    )
    batches = iter(feed)
    assert not any(next(batches).lost_tokens for _ in range(10)) and sick.prompts
    sick.die() if outage == "dead" else setattr(sick, "fault", always(outage))
    assert not any(next(batches).lost_tokens for _ in range(30))
    assert 0 < feed.stats()["teacher"]["retries"] < 15
    sick.prompts, sick.fault, greetings = [], always(None), sick.greetings
    sick.start() if outage == "dead" else None
    wait_until(lambda: assert_right(next(batches)) or sick.prompts, 30)
    assert sick.greetings > greetings


@quietly
def test_an_outage_that_ends_before_a_step_is_due_costs_it_nothing(served):
    served.server.fault = lambda ids, attempt: "error_engine_dead" if ids[0] > 1 else None
    batches = iter(served.feed(numbered([4] * 30), retries=0, max_failures=1))
    next(batches)
    wait_until(lambda: len(served.server.prompts) == 30)
    time.sleep(0.3)
    served.server.fault = always(None)
    assert [batch.lost_tokens for batch in batches] == [0] * 29


@quietly
def test_a_server_that_now_has_another_model_takes_no_work_from_the_others(served):
    changed, well = served.server, served.another()
    batches = iter(served.feed(numbered([4] * 200), urls=[changed.url, well.url], prefetch_bytes=2000))
    assert not any(next(batches).lost_tokens for _ in range(10))
    changed.fault, changed.model = always("error_unknown_model"), "another/model"
    with pytest.raises(EngineError, match="served_name"):
        for batch in batches:
            assert not batch.lost_tokens
            time.sleep(0.05)


@quietly
def test_a_batch_with_a_lost_span_is_freed_without_the_collector(served):
    served.server.fault, arrays = always("nan"), []
    gc.disable()
    try:
        for batch in served.feed(numbered([4] * 12), {"tensors": "numpy"}, retries=0):
            arrays.append(weakref.ref(batch["hidden_states"]))
        assert sum(array() is not None for array in arrays) == 1
    finally:
        gc.enable()


def test_the_least_loaded_server_gets_the_request_within_the_concurrency(served):
    slow, quick = served.server, served.another()
    slow.delay, quick.delay = (lambda ids: 0.5), (lambda ids: 0.005)
    batches = list(served.feed(numbered([4] * 60), urls=[slow.url, quick.url], concurrency=6))
    assert [batch["input_ids"][0, 0] for batch in batches] == list(range(1, 240, 4))
    assert 3 == slow.most_running <= len(slow.prompts) < len(quick.prompts) / 2 and quick.most_running <= 6


@pytest.mark.parametrize("keepalive", [True, False])
def test_connections_are_kept_or_fresh(served, keepalive):
    list(served.feed(numbered([4] * 10), concurrency=1, keepalive=keepalive))
    assert len(served.server.peers) == (1 if keepalive else 10) and served.server.greetings == 1


def test_the_api_key_comes_from_the_argument_or_the_environment(served, monkeypatch):
    served.server.api_key = "secret"
    with pytest.raises(EngineError, match=r"401.*Check api_key") as caught:
        served.feed(ONE, api_key="wrong")[0]
    assert "wrong" not in str(caught.value)
    assert_right(served.feed(ONE, api_key="secret")[0])
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    assert_right(served.feed(ONE)[0])


def test_a_server_that_is_set_up_otherwise_is_an_error_and_no_lost_span(served, store):
    server = served.server
    with pytest.raises(EngineError, match="Set the teacher's shared_storage_path"):
        served.feed(ONE, shared_storage_path=None)[0]
    with pytest.raises(EngineError, match="not through Mooncake"):
        served.feed(ONE, mooncake={})[0]
    with pytest.raises(EngineError, match=r"span has 1024 tokens.*max-model-len"):
        served.feed(numbered([1024]), {"seq_len": 1024})[0]
    with pytest.raises(EngineError, match="URL of a vLLM"):
        served.feed(ONE, urls=f"{server.url}/other")[0]
    server.fault = always("plain")
    with pytest.raises(EngineError, match=r'gives no hidden states.*"eagle_aux_hidden_state_layer_ids": \[1, 2, 4\]'):
        served.feed(ONE)[0]
    server.model, server.fault = "another/model", always(None)
    with pytest.raises(EngineError, match=r"serves \['served'\], not .*served_name"):
        served.feed(ONE)[0]
    assert_right(served.feed(ONE, served_name="served")[0])


def test_no_server_is_contacted_until_one_is_needed(served):
    list(served.feed(ONE, cache=True))
    assert_right(served.feed(ONE, cache=True, urls=f"http://127.0.0.1:{free_port()}", strict=True, retries=0)[0])
    assert served.server.greetings == 1


@pytest.mark.parametrize("way", ["outside", "dots", "linked folder", "linked file", "other kind", "sibling"])
def test_a_path_outside_the_folder_is_neither_read_nor_removed(served, tmp_path, way):
    (outside := tmp_path / "transfer-not").mkdir()
    precious = {"other kind": served.folder / "notes.txt", "outside": tmp_path / "a.safetensors"}.get(
        way, outside / "a.safetensors"
    )
    safetensors.torch.save_file(
        {"token_ids": torch.tensor([1, 2, 3]), "hidden_states": served.server.states([1, 2, 3])}, precious
    )
    (served.folder / "link").symlink_to(outside), (served.folder / "b.safetensors").symlink_to(precious)
    ways = {
        "dots": "../transfer-not/a.safetensors",
        "linked folder": "link/a.safetensors",
        "linked file": "b.safetensors",
    }
    served.server.fault = always({"hidden_states_path": str(served.folder / ways.get(way, precious))})
    with pytest.raises(EngineError, match="cannot be read" if way == "linked file" else "neither read nor removed"):
        served.feed(ONE, strict=True, retries=0)[0]
    assert precious.exists()


@pytest.mark.parametrize("version", ["0.7", "0.9"])
@pytest.mark.parametrize("fault", [None, "late", "nan", "cut", "no file", "wrong ids"])
def test_mooncake_objects_are_read_checked_and_removed(served, store, version, fault):
    server = served.another(store=store, version=version, dtype=torch.bfloat16)
    server.fault = lambda ids, attempt: None if attempt else fault
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", StepfeedWarning)
        batch = served.feed(ONE, urls=server.url, mooncake={"master_server_address": "127.0.0.1:1"}, dtype="bfloat16")[
            0
        ]
    assert_right(batch)
    assert not store and store.settings[2] == 0 and store.settings[-1] == "127.0.0.1:1"
    assert len(server.prompts) - 1 == len(caught) == (fault not in (None, "late"))


def test_two_wrong_checksums_lose_the_span_without_tripping_the_breaker(served, store):
    server = served.another(store=store, version="0.7")
    server.fault = always("cut")
    with pytest.warns(StepfeedWarning, match="checksum of token_ids is wrong"):
        batch = served.feed(ONE, urls=server.url, mooncake={}, retries=1, max_failures=10)[0]
    assert (batch.lost_tokens, batch.fatal, len(server.prompts), store) == (2, False, 2, {})


def test_a_failed_mooncake_set_up_is_made_again(served, store):
    server, store.refusals = served.another(store=store), 2
    with pytest.warns(StepfeedWarning, match="cannot be joined"):
        assert_right(served.feed(ONE, urls=server.url, mooncake={})[0])
