import fcntl
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
import warnings

import pytest
from support import (
    chunk_files,
    command,
    feed_of,
    finish,
    lengths_of,
    numbered,
    plain,
    run,
    start_ranks,
    text_records,
    wait_until,
    write_jsonl,
)

from stepfeed import DataError, Source, StepfeedWarning, StorageError
from stepfeed.pipeline.bad_records import Policy


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "data" / "a.jsonl", numbered(lengths_of(600), pad=2000))


def test_a_second_run_encodes_nothing_whatever_its_shape(path, cache):
    run(first := feed_of(path))
    run(second := feed_of(path, seq_len=50, batch_size=3, seed=4, packing="whole"))
    assert first.stats()["encoded_chunks"] == len(chunk_files(cache)) > 5
    assert second.stats()["encoded_chunks"] == 0


@pytest.mark.parametrize(("highest", "width"), [(65_535, 2), (65_536, 4)])
def test_a_token_takes_two_bytes_where_it_can(cache, highest, width):
    [batch] = feed_of([{"input_ids": [highest] * 50_000}], seq_len=50_000, batch_size=1)
    assert (batch["input_ids"] == highest).all()
    assert sum(file.stat().st_size for file in chunk_files(cache)) == pytest.approx(50_000 * width, rel=0.1)


@pytest.mark.parametrize("damage", ["first byte", "middle byte", "last token", "cut", "empty", "another chunk"])
def test_a_damaged_chunk_is_rebuilt(path, cache, damage):
    expected, (file, other, *_) = run(feed_of(path)), chunk_files(cache)
    whole = file.read_bytes()
    data = bytearray({"cut": whole[:-9], "empty": b"", "another chunk": other.read_bytes()}.get(damage, whole))
    middle = len(data) // 16 * 8  # a multiple of 8 is never in the padding between arrays, which nothing reads
    if (at := {"first byte": 0, "middle byte": middle, "last token": -8}.get(damage)) is not None:
        data[at] ^= 1
    file.write_bytes(data)
    with pytest.warns(StepfeedWarning, match="damaged"):
        assert run(feed_of(path)) == expected
    assert file.read_bytes() == whole


@pytest.mark.parametrize("damage", [b"", b"\0" * 50_000, None], ids=["cut", "zeroed", "copied again"])
@pytest.mark.parametrize(
    "take", [lambda _, batches: next(batches), lambda feed, _: feed[1]], ids=["iterated", "indexed"]
)
@pytest.mark.parametrize("mended", [False, True], ids=["alone", "mended by another rank"])
def test_a_chunk_that_is_written_over_while_it_is_mapped_changes_no_batch(cache, damage, take, mended):
    records = numbered([20_000])
    expected = plain(feed_of(records)[1])
    feed = feed_of(records)
    batches = iter(feed)
    next(batches), feed[0], time.sleep(0.03)
    whole = (file := chunk_files(cache)[0]).read_bytes()
    file.write_bytes(whole if damage is None else damage[: len(whole)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if mended:
            feed_of(records)[0]
        assert plain(take(feed, batches)) == expected
    assert any("written over" in str(one.message) for one in caught) == (damage is not None)


@pytest.mark.filterwarnings("ignore:A cached chunk was written over")
def test_a_chunk_that_is_written_over_between_its_check_and_its_planning(cache, monkeypatch):
    records = numbered([50, 70, 90])
    expected = run(feed_of(records))
    [file] = chunk_files(cache)
    judge, overwritten = Policy.judge, []

    def overwriting(*arguments):
        if not overwritten:
            time.sleep(0.03)
            with file.open("r+b") as stream:
                overwritten.append(stream.write(b"\xfe" * file.stat().st_size))
        return judge(*arguments)

    monkeypatch.setattr(Policy, "judge", overwriting)
    assert run(feed_of(records)) == expected and overwritten


def test_whatever_affects_a_chunk_is_in_its_key(tmp_path, tiny, bytewise):
    path = write_jsonl(tmp_path / "a.jsonl", [record | {"other": "else"} for record in text_records(50)])
    sources = [
        path,
        Source(path, fields={"text": "other"}),
        Source(path, transform=lambda r: {"text": "x"}, version="1"),
    ]
    feeds = [{"sources": source, "tokenizer": tiny} for source in sources]
    feeds += [
        {"sources": path, "tokenizer": bytewise},
        {"sources": path, "tokenizer": tiny, "eos_token": "<|im_start|>"},
    ]
    for number, options in enumerate(feeds):
        assert run(feed_of(**options)) == run(feed_of(**options, cache_dir=tmp_path / str(number)))


def test_a_rewritten_file_is_encoded_again_even_with_its_old_size_and_time(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [1, 2]}])
    run(feed_of(path))
    before = path.stat()
    write_jsonl(path, [{"input_ids": [3, 4]}])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert feed_of(path)[0]["input_ids"][0, :2].tolist() == [3, 4]


def test_a_file_that_changes_during_a_run_is_named(path):
    batches = iter(feed_of(path, shuffle_window=1, workers=0))
    next(batches)
    with path.open("a") as stream:
        stream.write('{"input_ids": [1, 2]}\n')
    with pytest.raises(DataError, match=r"a\.jsonl: the file changed during the run"):
        list(batches)


SLOW = """
import sys, time, stepfeed
def slow(record):
    time.sleep(0.004)
    return record
source = stepfeed.Source(sys.argv[1], transform=slow, version="1")
feed = stepfeed.Feed(source, seq_len=32, batch_size=4, tensors="numpy")
list(feed)
print(feed.stats()["encoded_chunks"])
"""


def slow(record):
    """Shares the chunks of its namesake above."""
    return record


def test_ranks_that_share_a_cache_encode_each_chunk_once(path, cache):
    counts = [int(output) for output in finish(start_ranks(3, "-c", SLOW, path))]
    assert sum(counts) == len(chunk_files(cache))


def test_a_killed_run_leaves_nothing_in_the_way(path, cache, tmp_path):
    process = subprocess.Popen([sys.executable, "-c", SLOW, path])
    wait_until(lambda: chunk_files(cache) and list(cache.rglob("*.part")))
    process.kill(), process.wait()
    source = Source(path, transform=slow, version="1")
    assert run(feed_of(source)) == run(feed_of(source, cache_dir=tmp_path / "clean"))
    assert not list(cache.rglob("*.part"))


def test_the_cache_may_be_deleted_during_a_run(path, cache):
    expected, found = run(feed_of(path, shuffle_window=1, epochs=2)), []
    for batch in feed_of(path, shuffle_window=1, epochs=2, workers=0):
        found.append(batch["input_ids"].tolist())
        shutil.rmtree(cache, ignore_errors=True)
    assert found == [batch[3]["input_ids"] for batch in expected]


def test_a_disk_that_takes_no_more_is_named_and_changes_no_batch(path, tmp_path, cache):
    expected = run(feed_of(path, cache_dir=tmp_path / "roomy"))
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.warns(StepfeedWarning, match="Cannot write to the cache .*File too large"):
            found = run(feed_of(path))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert found == expected
    assert not chunk_files(cache)


def test_prepared_only_fails_rather_than_encodes(path):
    with pytest.raises(StorageError, match="stepfeed prepare"):
        run(feed_of(path, prepared_only=True))
    assert run(feed_of(path)) == run(feed_of(path, prepared_only=True))


def _strangers(cache, data):
    """Other people's files, as near to ours as can be."""
    folder = chunk_files(cache)[0].parent
    files = [cache / "notes.chunk", folder / "mine.chunk", folder.parent / "notes.txt"]
    for file in files:
        file.write_text("keep")
    (folder / f"{folder.name}{'0' * 30}.chunk").symlink_to(data)
    return [*files, data]


def test_the_limit_holds_and_only_chunks_are_deleted(path, cache, tmp_path):
    expected = run(feed_of(path, shuffle_window=1, cache_dir=tmp_path / "unlimited"))
    total = sum(file.stat().st_size for file in chunk_files(tmp_path / "unlimited"))
    feed_of([{"input_ids": [1, 2]}])[0]
    strangers = _strangers(cache, path)
    assert run(feed_of(path, shuffle_window=1, cache_limit=total // 2, workers=0)) == expected
    assert total // 4 < sum(file.lstat().st_size for file in chunk_files(cache)) <= total // 2 + 300
    assert all(file.exists() for file in strangers)


def test_list_and_prune(path, cache, tmp_path):
    run(feed_of(path)), run(feed_of(write_jsonl(tmp_path / "more" / "b.jsonl", numbered([5]))))
    count = len(chunk_files(cache))
    listed = command("cache", "list").stdout.splitlines()
    assert listed[-1].startswith(f"{count} files")
    [group] = [line.split()[0] for line in listed if line.endswith(str(tmp_path / "more"))]
    command("cache", "prune", "--all", "--dry-run"), command("cache", "prune", "--older-than", 1)
    assert len(chunk_files(cache)) == count
    command("cache", "prune", "--group", group)
    assert len(chunk_files(cache)) == count - 1
    command("cache", "prune", "--to", "10kB")
    assert 0 < sum(file.stat().st_size for file in chunk_files(cache)) <= 10_000
    strangers = _strangers(cache, path)
    assert "--to SIZE" in command("cache", "prune", check=False).stderr
    command("cache", "prune", "--all")
    assert command("cache", "list").stdout.startswith("0 files")
    assert all(file.exists() for file in strangers)


def test_a_stalled_consumer_stops_the_encoding(path):
    next(iter(feed := feed_of(path, shuffle_window=1, prefetch=2)))
    wait_until(lambda: feed.stats()["encoded_chunks"] == 3), time.sleep(0.3)
    assert feed.stats()["encoded_chunks"] == 3


def test_a_peer_that_holds_a_claim_and_is_stopped_is_not_waited_for_for_ever(cache, monkeypatch):
    expected = run(feed_of(records := numbered([9])))
    monkeypatch.setattr("stepfeed.cache.claims.Patience.PROCESS_SECONDS", 0.1)
    with (file := chunk_files(cache)[0]).rename(file.with_suffix(".part")).open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert run(feed_of(records)) == expected
