"""`check`, `explain`, `report` and `--help`, as whole commands: starting Python counts."""

import os
import subprocess
import sys
import time
from pathlib import Path

from harness import GPT2, ROWS, SEQ_LEN, compare, main, once, options, repeated

_PASS = """import sys, stepfeed
sum(1 for _ in stepfeed.Feed(sys.argv[1], tokenizer={!r}, seq_len={}, batch_size={}, tensors="numpy"))"""


def _timed(*arguments):
    """With the most private memory (Linux's RssAnon)."""
    began, private = time.perf_counter(), 0
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        private = max(
            private, int(f"{Path(f'/proc/{process.pid}/status').read_text()}RssAnon: 0".split("RssAnon:")[1].split()[0])
        )
        time.sleep(0.005)
    assert not process.returncode
    return {"seconds": time.perf_counter() - began, "private MB": private >> 10}


def cold_pass(data):
    return _timed("-c", _PASS.format(GPT2, SEQ_LEN, ROWS), data)


def command(name, data, *more):
    return _timed("-m", "stepfeed", name, data, "--tokenizer", GPT2, "--seq-len", SEQ_LEN, "--batch-size", ROWS, *more)


def report(data, *more):
    return command("report", data, *more) | {"MB": os.path.getsize("report.html") / 1e6}


def helping():
    return _timed("-m", "stepfeed", "--help")


def checking(files, scratch):
    """from an empty cache"""
    for gb in (0.1, options.gb or 1):
        data = repeated(files, scratch / str(gb), gb)
        contenders = {f"a cold pass, {gb} GB": (cold_pass, data), "check": (command, "check", data)}
        compare(contenders | {"check --sample 1000": (command, "check", data, "--sample", 1000)})


def explaining(files, scratch):
    """on a cache that `check` warmed, in an endless run; only the first run of the last step counts its passes"""
    for gb in (0.1, options.gb or 1):
        data, warm = repeated(files, scratch / str(gb), gb), ("--set", f"data.cache_dir={scratch}/cache")
        once(command, "check", data, *warm)
        steps, endless = (0, int(gb * 17_000), 1_000_000), (*warm, "--set", "data.epochs=inf")
        contenders = {f"{gb} GB, step {n:,}": (command, "explain", data, *endless, "--step", n) for n in steps}
        contenders["the steps of a record"] = (command, "explain", data, *warm, "--record", "0-0.jsonl:100")
        compare(contenders | {"report": (report, data, *warm), "--help": (helping,)})


if __name__ == "__main__":
    main([checking, explaining], globals())
