"""What the tests share. Nothing here imports more of stepfeed than its public names."""

import json
import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from stepfeed import Feed
from support.forks import Forked

ROOT = Path(__file__).parents[2]
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
KEYS = ("input_ids", "labels", "position_ids", "document_ids")
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = 'the|a|of|feed|step|row|token|pack|rank|chunk|window|naïve|数据|2026|3.14|it\'s,|end.|"so"|\n'.split("|")


def feed_of(sources, **options):
    return Feed(sources, **{"seq_len": 32, "batch_size": 4, "tensors": "numpy", **options})


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
    return path


def texts(count, seed=0, words=30):
    rng = random.Random(seed)
    return [f"n{n} " + " ".join(rng.choices(WORDS, k=rng.randint(1, words))) + "." for n in range(count)]


def text_records(count, seed=0, words=30):
    return [{"text": text} for text in texts(count, seed, words)]


def numbered(lengths, first=1, pad=0):
    """Records in which no token id occurs twice. `pad` bytes of an unused field make a file span many chunks."""
    edges = (first + np.cumsum([0, *lengths])).tolist()
    return [{"input_ids": list(range(edges[n], edges[n + 1])), "unused": "x" * pad} for n in range(len(lengths))]


def lengths_of(count, seed=0, longest=40):
    rng = random.Random(seed)
    return [rng.randint(2, longest) for _ in range(count)]


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def plain(batch):
    """Comparable with `==`."""
    return batch.step, batch.epoch, batch.loss_tokens, {key: value.tolist() for key, value in batch.items()}


def run(feed):
    return [plain(batch) for batch in feed]


def real_tokens(batches):
    return [token for batch in batches for token in batch["input_ids"][batch["document_ids"] >= 0].tolist()]


def documents(sources, key="labels", **options):
    """Each document's ids and labels (or another array), in file order."""
    with feed_of(sources, **{"packing": "none", "shuffle": False, "seq_len": 4096, **options}) as feed:
        return [
            (ids[real].tolist(), other[real].tolist())
            for batch in feed
            for ids, other, real in zip(batch["input_ids"], batch[key], batch.token_mask, strict=True)
            if real.any()
        ]


def targets(document, tokenizer):
    """The text of each run of supervised tokens."""
    runs = [[]]
    for label in document[1]:
        if label != -100:
            runs[-1].append(label)
        elif runs[-1]:
            runs.append([])
    return [tokenizer.decode(ids) for ids in runs if ids]


def through_json(state):
    return json.loads(json.dumps(state))


def chunk_files(cache):
    return sorted(Path(cache).rglob("*.chunk"))


def command(*arguments, check=True, **options):
    done = subprocess.run(
        [sys.executable, "-m", "stepfeed", *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert (done.returncode == 0) == check, done.stderr
    return done


def forked_command(*arguments, code=0):
    """Both outputs of a command that needs torch."""
    said = forked_python("-m", "stepfeed", *arguments, code=code)
    assert "Traceback" not in said, said
    return said


def forked_python(*arguments, code=0, timeout=600):
    """Both outputs of a program that needs torch."""
    [said] = finish([Forked(arguments, dict(os.environ))], code, timeout)
    return said


def python(*arguments, timeout=600, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def import_path(*folders):
    """The environment variable with which a new process can import `support`, and the modules in `folders`."""
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return {"PYTHONPATH": os.pathsep.join(str(folder) for folder in (*folders, ROOT / "tests", *inherited) if folder)}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def start_ranks(count, *arguments, environment=None):
    """As torchrun does, but with each process in the test's own hands."""
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(count),
        "OMP_NUM_THREADS": "1",
    }
    return [
        Forked(
            arguments,
            os.environ
            | shared
            | {
                "TORCHELASTIC_RUN_ID": "test",
                "GROUP_RANK": "0",
                "RANK": str(rank),
                "LOCAL_RANK": str(rank),
                "LOCAL_WORLD_SIZE": str(count),
            }
            | (environment(rank) if environment else {}),
        )
        for rank in range(count)
    ]


def finish(processes, code=0, timeout=600):
    try:
        outputs = [process.communicate(timeout=timeout)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [code] * len(processes), "\n".join(outputs)
    return outputs


def is_alive(pid):
    """One question to the system, because a process can end between two."""
    try:
        return psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
