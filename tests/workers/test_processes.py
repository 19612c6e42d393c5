"""Worker processes give the batches of a single thread, whatever happens to them."""

import contextlib
import functools
import gzip
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import chat, chunk_files, feed_of, is_alive, run, texts, wait_until, write_jsonl

from stepfeed import DataError, Source, StepfeedWarning
from stepfeed.workers.threads import cores

pytestmark = pytest.mark.skipif(sys.platform != "linux" or cores() < 2, reason="needs Linux and two cores")
RECORDS = [chat(text, text[::-1]) | {"n": n, "unused": "x" * 3000} for n, text in enumerate(texts(400, words=6))]


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "chats.jsonl", RECORDS)


@pytest.fixture
def feed(tiny, path):
    """Its first chunks are slow, so that processes start. `in_worker` sees each record that one of them encodes."""
    parent = os.getpid()

    def make(in_worker=lambda record: None, data=path, **options):
        began = functools.cache(time.monotonic)

        def transform(record):
            if os.getpid() != parent:
                in_worker(record)
            elif threading.current_thread() is not threading.main_thread():
                time.sleep(max(began() + 0.3 - time.monotonic(), 0))
            return record | {"pid": os.getpid()}

        source = Source(data, transform=transform, version="1")
        return feed_of(source, **{"tokenizer": tiny, "seq_len": 256, "workers": 3, "keep_fields": ["pid"]} | options)

    return make


@pytest.fixture
def expected(feed, tmp_path):
    return run(feed(workers=0, cache_dir=tmp_path / "other"))


def workers_of(feed):
    return {pid for batch in feed for pid in batch.fields["pid"]} - {os.getpid()}


def saved_as(kind, folder):
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.feather
    import pyarrow.parquet

    path, table = folder / f"data.{kind}", pa.Table.from_pylist(RECORDS)
    if kind == "jsonl":
        write_jsonl(path, RECORDS)
    elif kind == "jsonl.gz":
        path.write_bytes(gzip.compress("\n".join(map(json.dumps, RECORDS)).encode()))
    elif kind == "json":
        path.write_text(json.dumps(RECORDS))
    elif kind == "csv":
        pa.csv.write_csv(pa.table({"text": texts(400, words=6), "unused": table["unused"]}), path)
    elif kind == "parquet":
        pa.parquet.write_table(table, path, use_dictionary=False)
    elif kind == "arrow":
        pa.feather.write_feather(table, path, compression="uncompressed")
    else:
        return RECORDS
    return path


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "json", "csv", "parquet", "arrow", "list"])
def test_processes_encode_the_same_batches_into_the_cache_and_end_with_the_feed(feed, tmp_path, cache, kind):
    data = saved_as(kind, tmp_path)
    with feed(data=data) as own:
        assert run(own) == run(feed(data=data, workers=0, cache_dir=tmp_path / "other"))
        workers = workers_of(own)
        assert own.stats()["encoded_chunks"] == len(chunk_files(cache)) == len(chunk_files(tmp_path / "other"))
    assert 1 <= len(workers) <= 3 and not any(map(psutil.pid_exists, workers))


def test_little_work_starts_no_process(path):
    source = Source(path, transform=lambda record: {"input_ids": [1, 2], "pid": os.getpid()}, version="1")
    assert not workers_of(feed_of(source, workers=3, keep_fields=["pid"], shuffle_window=1, max_steps=1))


SCRIPT = """
import os, sys, time
import rules
from stepfeed import Feed, Source

print("started", end=" ")
rules.BLOCKED.add(399)
slow = lambda record: time.sleep(0.005) or rules.keep(record | {"pid": os.getpid()})
options = {"tokenizer": sys.argv[2], "seq_len": 256, "batch_size": 4, "tensors": "numpy", "workers": 2}
feed = Feed(Source(sys.argv[1], transform=slow, version="1"), keep_fields=["pid"], **options)
pids = {pid for batch in feed for pid in batch.fields["pid"]} - {os.getpid()}
print(feed.stats()["filtered"], *pids, flush=True)
os.kill(os.getpid(), 9) if sys.argv[3] == "killed" else None
"""


@pytest.mark.parametrize("end", ["without close", "killed"])
def test_a_script_without_a_guard_keeps_its_lambda_and_its_state_and_leaves_no_process(tmp_path, path, tiny, end):
    (tmp_path / "rules.py").write_text(
        "BLOCKED = set()\nkeep = lambda record: None if record['n'] in BLOCKED else record"
    )
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, tmp_path / "script.py", path, tiny, end], capture_output=True, timeout=120)
    started, filtered, *workers = done.stdout.split()
    assert (started, filtered, len(workers), done.stderr) == (b"started", b"1", 2, b"")
    wait_until(lambda: not any(is_alive(int(pid)) for pid in workers), 10)


def test_a_transforms_error_and_warning_reach_the_caller(feed, path, tiny):
    with pytest.warns(UserWarning, match="from a worker"):
        run(feed(lambda record: warnings.warn("from a worker", stacklevel=1)))
    failing = Source(
        path, transform=lambda record: time.sleep(0.003) or (1 / (399 - record["n"]) and record), version="2"
    )
    with pytest.raises(DataError, match=r"chats.jsonl:400: the transform raised ZeroDivisionError") as raised:
        run(feed_of(failing, tokenizer=tiny, seq_len=256, workers=3))
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("fault", ["died", "hung", "raised"])
def test_work_that_fails_only_in_processes_goes_on_in_threads(feed, expected, monkeypatch, fault):
    monkeypatch.setattr("stepfeed.workers.forked._STUCK_SECONDS", 1)
    with (held := threading.Lock()):
        in_worker = {
            "died": lambda record: os.kill(os.getpid(), signal.SIGKILL),
            "hung": lambda record: held.acquire(),
            "raised": lambda record: 1 / (record["n"] < 40),
        }[fault]
        with pytest.warns(StepfeedWarning, match=f"keep failing.*{fault}"), feed(in_worker) as own:
            assert run(own) == expected
            assert not workers_of(own) or fault == "raised"  # which spares the records that are rehearsed


@pytest.mark.parametrize("resource", ["file", "connection", "gpu"])
def test_a_transform_that_drops_what_it_cannot_look_up_loses_nothing(path, tiny, tmp_path, resource):
    (tmp_path / "numbers").write_bytes(b"".join(b"%03d" % number for number in range(400)))
    parent, turn, (ours, theirs) = os.getpid(), threading.Lock(), socket.socketpair()

    def look_up(key):
        if resource == "file":
            return file.seek(3 * key), time.sleep(0.001), file.read(3)
        if resource == "connection" and key > 100:  # past the records that a process rehearses
            return ours.send(b"%03d" % key), theirs.recv(3)
        assert resource != "gpu" or os.getpid() == parent
        return [b"%03d" % key]

    def transform(record):
        time.sleep(0.003)
        with turn, contextlib.suppress(Exception):
            return record | {"pid": os.getpid()} if int(look_up(record["n"])[-1]) == record["n"] else None

    source = Source(path, transform=transform, version="1")
    with (
        ours,
        theirs,
        (tmp_path / "numbers").open("rb", buffering=0) as file,
        warnings.catch_warnings(record=True) as said,
    ):
        warnings.simplefilter("always")
        with feed_of(source, tokenizer=tiny, seq_len=256, workers=3, keep_fields=["pid"]) as own:
            workers = workers_of(own)
            assert own.stats()["filtered"] == 0
    assert any("keep failing" in str(one.message) for one in said) == (resource != "file")
    assert workers or resource != "file"


def test_a_process_that_has_ended_for_lack_of_work_is_replaced(feed, monkeypatch):
    monkeypatch.setattr("stepfeed.workers.forked._IDLE_SECONDS", 0.5)
    with feed(shuffle_window=200_000, prefetch=0, seq_len=512) as own:
        batches, first = iter(own), set()
        while not first:
            first = workers_of([next(batches)])
        wait_until(lambda: not any(map(is_alive, first)), 20)
        assert workers_of(batches) - first


def test_a_cache_that_is_deleted_under_a_process_costs_nothing(feed, expected, cache):
    def delete_drafts(record):
        for draft in cache.rglob("*.part"):
            draft.unlink(missing_ok=True)

    assert run(feed(delete_drafts)) == expected


def test_closing_does_not_wait_for_a_busy_process(feed, tmp_path):
    own = feed(lambda record: (tmp_path / f"{os.getpid()}.busy").touch() or time.sleep(600))
    waiting = ThreadPoolExecutor(1).submit(own.__getitem__, 0)
    wait_until(lambda: any(tmp_path.glob("*.busy")), 20)
    own.close()
    assert not any(psutil.pid_exists(int(mark.stem)) for mark in tmp_path.glob("*.busy"))
    assert "was closed" in str(waiting.exception(20))
