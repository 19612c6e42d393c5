"""The wheel, with only its core dependencies, outside the checkout."""

import graphlib
import json
import subprocess
import venv
import zipfile

import grimp
from support import ROOT, feed_of, python, text_records, write_jsonl

PROGRAM = """
import importlib.util, json, sys
from stepfeed import Feed

assert not any(map(importlib.util.find_spec, ["torch", "transformers", "pyarrow"]))
feed = Feed("data.jsonl", tokenizer=sys.argv[1], seq_len=64, batch_size=4, tensors="numpy")
print(json.dumps([batch["input_ids"].tolist() for batch in feed]))
"""


def test_the_wheel_works_without_any_extra(tmp_path, tiny):
    def call(program, *arguments):
        command = [tmp_path / "env" / "bin" / program, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)

    python("-m", "build", "--outdir", tmp_path, ROOT)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"stepfeed/py.typed", "stepfeed/report/page.html"} <= set(archive.namelist())
    venv.create(tmp_path / "env")
    pinned = "--no-compile", "--constraint", ROOT / "constraints.txt"
    python("-m", "pip", "--python", tmp_path / "env", "install", *pinned, wheel)

    path = write_jsonl(tmp_path / "data.jsonl", text_records(200))
    done = call("python", "-c", PROGRAM, tiny)
    assert not done.returncode, done.stderr
    with feed_of(path, tokenizer=tiny, seq_len=64, batch_size=4, cache_dir=tmp_path / "other") as feed:
        assert json.loads(done.stdout) == [batch["input_ids"].tolist() for batch in feed]

    (tmp_path / "recipe.yaml").write_text("train: {model: any}")
    refused = call("stepfeed", "train", "recipe.yaml")
    assert refused.returncode == 1 and "`train` extra" in refused.stderr and "Traceback" not in refused.stderr


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("stepfeed", cache_dir=None)  # it also sees imports inside functions
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 200
