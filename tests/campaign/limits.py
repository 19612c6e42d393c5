"""Tries each stated limit, on both sides of it, in a process that has a cap on memory and on time."""

import gzip
import io
import json
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

MB, MOST_MEMORY, MOST_SECONDS = 1 << 20, 4 << 30, 240
PROGRAM = """
import resource, sys
from stepfeed import Feed, StepfeedError
from stepfeed.images import MultiScalePatcher
images = {"processor": MultiScalePatcher(image_token=1, tokens_per_image=1)} if "image" in sys.argv[1] else {}
options = {"seq_len": 4096, "batch_size": 64, "tensors": "numpy", "cache_dir": "cache", "workers": 2}
try:
    with Feed(sys.argv[1], tokenizer=sys.argv[2] or None, **options, **images) as feed:
        print("taken" * bool(sum(batch.loss_tokens for batch in feed)), end="")
except StepfeedError as error:
    print("refused" * (error.file is not None), end="")
print(f", {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MB", end="")
"""


def _repeated(path, head, megabytes, tail, piece=b"so a word 2026. "):
    with gzip.open(path, "wb", 1) if path.suffix == ".gz" else path.open("wb") as file:
        file.writelines([head, *[piece * (MB // len(piece))] * megabytes, tail])


def _nested(path, depth):
    path.write_text('{"input_ids": [1, 2], "more": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}\n")


def _image(path, side):
    from PIL import Image

    Image.new("RGBA", (side, side)).save(path.with_suffix(".png"), compress_level=1)
    path.write_text(json.dumps({"input_ids": [2, 1, 2], "images": [path.with_suffix(".png").name]}))


def _tar(path, megabytes):
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        (info := tarfile.TarInfo("a.txt")).size = megabytes * MB
        archive.addfile(info, io.BytesIO(bytes(info.size)))


CASES = {
    "a text of 255 MB": ("a.jsonl", "taken", _repeated, b'{"text": "', 255, b'"}'),
    "255 MB of token ids": ("ids.jsonl", "taken", _repeated, b'{"input_ids": [', 255, b"1]}", b"1234567,"),
    "a line of 257 MB": ("a.jsonl", "refused", _repeated, b'{"text": "', 257, b'"}'),
    "a line of 5 GB, compressed": ("a.jsonl.gz", "refused", _repeated, b'{"text": "', 5000, b'"}'),
    "an object of 5 GB in an array": ("a.json.gz", "refused", _repeated, b'[{"text": "', 5000, b'"}]'),
    "a cell of 5 GB": ("a.csv.gz", "refused", _repeated, b'text\n"', 5000, b'"\n'),
    "a text file of 5 GB": ("a.txt.gz", "refused", _repeated, b"", 5000, b""),
    "a tar member of 257 MB": ("a.tar.gz", "refused", _tar, 257),
    "100 levels": ("ids.jsonl", "taken", _nested, 100),
    "a million levels": ("ids.jsonl", "refused", _nested, 1_000_000),
    "the id 2^31 - 1": ("ids.jsonl", "taken", Path.write_text, '{"input_ids": [1, 2147483647]}'),
    "the id 2^31": ("ids.jsonl", "refused", Path.write_text, '{"input_ids": [1, 2147483648]}'),
    "79.9 million pixels": ("image.jsonl", "taken", _image, 8940),
    "81 million pixels": ("image.jsonl", "refused", _image, 9000),
}


def main():
    failures = 0
    for name, (file, expected, write, *arguments) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder, file), *arguments)
            command = ["timeout", str(MOST_SECONDS), sys.executable, "-W", "ignore", "-c", PROGRAM, file]
            began, done = (
                time.monotonic(),
                subprocess.run(
                    [*command, "openai-community/gpt2" * file.startswith("a.")],
                    cwd=folder,
                    capture_output=True,
                    text=True,
                    preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY, MOST_MEMORY)),
                ),
            )
        failures += (failed := not done.stdout.startswith(expected))
        said = f"  FAILED with {done.returncode}: {done.stderr[-300:]}" * failed
        print(f"{name:32} {done.stdout}, {time.monotonic() - began:.0f} s{said}", flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
