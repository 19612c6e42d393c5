"""`prepare`, and what an expected failure looks like."""

import gzip
import os
import shutil
import subprocess
import sys

import psutil
import pytest
from support import (
    chat,
    chunk_files,
    command,
    import_path,
    is_alive,
    python,
    run,
    text_records,
    texts,
    wait_until,
    write_jsonl,
)

from stepfeed import Feed

SLOW = """
import os, time

def keep(record):
    time.sleep(float(os.environ.get("PAUSE", 0)))
    return record
"""
RECIPE = """
data:
  sources:
    - {path: text, weight: 2, transform: "slow_filter:keep", version: 1}
    - {path: chats.jsonl.gz, weight: 1}
  tokenizer: %s
  seq_len: 256
  batch_size: 32
  val_fraction: 0.1
  max_steps: 250
"""
pytestmark = pytest.mark.filterwarnings("ignore:The mixture has used all")


@pytest.fixture
def recipe(tmp_path, tiny):
    for number in range(3):
        write_jsonl(
            tmp_path / "text" / f"{number}.jsonl", [one | {"unused": "x" * 2000} for one in text_records(400, number)]
        )
    chats = write_jsonl(tmp_path / "chats.jsonl", [chat(text, "Yes") | {"unused": "x" * 500} for text in texts(600)])
    (tmp_path / "chats.jsonl.gz").write_bytes(gzip.compress(chats.read_bytes()))
    (tmp_path / "slow_filter.py").write_text(SLOW)
    (tmp_path / "recipe.yaml").write_text(RECIPE % tiny)
    return tmp_path / "recipe.yaml"


def assert_as_on_the_fly(recipe, cache):
    other = recipe.parent / "on the fly"
    for split in ("train", "val"):
        prepared = Feed.from_recipe(recipe, split=split, prepared_only=True, cache_dir=cache)
        assert run(prepared) == run(Feed.from_recipe(recipe, split=split, cache_dir=other))
    ours, theirs = (
        {file.relative_to(folder): file.read_bytes() for file in chunk_files(folder)} for folder in (cache, other)
    )
    assert ours == theirs


def test_prepare_goes_on_after_a_kill_and_its_chunks_are_those_made_on_the_fly(recipe, cache):
    process = psutil.Popen(
        [sys.executable, "-m", "stepfeed", "prepare", recipe, "--workers", "2"], env=os.environ | {"PAUSE": "0.02"}
    )
    try:
        wait_until(lambda: len(chunk_files(cache)) >= 12)
        workers = process.children(recursive=True)
    finally:
        process.kill(), process.wait()
    wait_until(lambda: not any(is_alive(worker.pid) for worker in workers))
    before, said = len(chunk_files(cache)), command("prepare", recipe).stdout
    assert f"Encoded {len(chunk_files(cache)) - before} of these" in said
    assert "Encoded 0 of these" in command("prepare", recipe).stdout
    assert_as_on_the_fly(recipe, cache)


def test_prepare_says_so_when_a_worker_is_killed(recipe, cache):
    arguments = [sys.executable, "-m", "stepfeed", "prepare", recipe, "--workers", "2"]
    with psutil.Popen(arguments, env=os.environ | {"PAUSE": "0.02"}, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: chunk_files(cache))
        next(child for child in process.children() if "spawn_main" in " ".join(child.cmdline())).kill()
        assert process.communicate(timeout=60)[1].startswith("error: A worker was killed")


def test_prepare_names_or_counts_bad_records(tmp_path, tiny):
    path = write_jsonl(tmp_path / "a.jsonl", [*text_records(9), {"text": 5}])
    assert f"error: {path}:10: " in command("prepare", "a.jsonl", "--tokenizer", tiny, check=False, cwd=tmp_path).stderr
    said = command("prepare", path, "--tokenizer", tiny, "--set", "data.on_bad_record=skip").stdout
    assert said.startswith("9 documents") and "1 bad record" in said


def test_prepare_on_a_ray_cluster_that_loses_a_node(recipe, cache, tmp_path):
    """Ray reaches for outside hosts, so the cluster lives in a network namespace that has loopback alone."""
    isolate = ["unshare", "--net", *["--map-root-user"] * (os.geteuid() != 0)]
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*isolate, "true"]).returncode:
        pytest.skip("needs Linux network namespaces, and iproute2")
    script = 'ip link set lo up && exec "$@"'
    arguments = [
        *isolate,
        "sh",
        "-c",
        script,
        "sh",
        sys.executable,
        "-m",
        "support.ray_cluster",
        recipe,
        cache,
    ]
    (home := tmp_path / "home").mkdir()
    environment = os.environ | import_path() | {"HOME": str(home)}
    done = subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert_as_on_the_fly(recipe, cache)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train none.yaml", "cannot be read"),
        ("explain none.jsonl --step 0", "--seq-len"),
        ("explain none.jsonl", "--record"),
        ("prepare none.jsonl", "does not exist"),
        ("prepare none.jsonl --set seq_len=5", "section.key=value"),
        ("cache prune --to lots", "20GB"),
    ],
)
def test_an_expected_failure_is_one_message(tmp_path, arguments, message):
    [line] = command(*arguments.split(), check=False, cwd=tmp_path).stderr.splitlines()
    assert line.startswith("error: ") and message in line


def test_help_imports_nothing_heavy():
    assert (
        python("-c", "import sys, stepfeed.cli.main; print({'numpy', 'torch'} & set(sys.modules))").strip() == "set()"
    )
