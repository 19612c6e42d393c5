"""Runs every code block of the manual and of the guides, page by page, with tiny models in place of the Hub's.

`vllm`, `pip`, `make`, `--ray` and the benchmarks would need a server or minutes, so those lines are only parsed.

A guide is followed as its reader would follow it. A block that starts with a comment such as `# loop.py` is saved
under that name, and a `text` block must be part of what the code before it printed.
"""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
import types
from pathlib import Path
from unittest import mock

import datasets
import fsspec
import lightning
import pytest
import torch
import torch.distributed.checkpoint
import transformers
import typer.main
import yaml
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from conftest import save_tiny_model
from support import (
    GPT2,
    ROOT,
    SMOL,
    SMOLVLM,
    chat,
    finish,
    free_port,
    numbered,
    start_ranks,
    text_records,
    write_jsonl,
)
from support.commands import output
from support.images import album
from torch.distributed.device_mesh import init_device_mesh
from torchdata.stateful_dataloader import StatefulDataLoader

from stepfeed import Feed
from stepfeed.cli.main import app
from stepfeed.rollouts import Rollouts
from stepfeed.teacher import Teacher

MANUAL_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
GUIDE_PAGES = sorted(ROOT.glob("docs/guides/*.md"))
SMALLER_IN_MANUAL = {
    r"(seq_len[=:] ?)(\d{4}|512)": r"\g<1>256",
    r"(batch_size[=:] ?)(64|16)\b": r"\g<1>4",
    r"(max_steps[=:] ?)(1000?|20)\b": r"\g<1>4",
    r"epochs: 3": "epochs: 1",
    r"range\(60\)": "range(9)",
    r"hidden_size: 256, intermediate_size: 768": "hidden_size: 16, intermediate_size: 16",
    r"  group_filter: .*\n": "",
    r"(max.new.tokens:? )(192|64)": r"\g<1>4",
    r"seq_len: 288\n  max_steps: 6": "seq_len: 1000\n  max_steps: 1",
    r"max_new_tokens: 32": "max_new_tokens: 2",
    r"val_every: 3\n": "val_prompts: 2\n",
    r"(limit:? )(1400|64)": r"\g<1>12",
    r"s3://bucket": "memory://bucket",
    r"/dev/shm/states": ".",
    r'"cuda", \(4, 2\)': '"cpu", (1, 1)',
    r"Feed\(\.\.\., ": 'Feed("data/", **options, ',
    r"Rollouts\(\.\.\., play=play": "Rollouts('prompts.jsonl', **rollouts_options | {'play': play}",
    r"Rollouts\(\.\.\., ": 'Rollouts("prompts.jsonl", **rollouts_options, ',
    r"--step 41207": "--step 1",
}
SMALLER_IN_GUIDES = {
    r"max_steps: 300": "max_steps: 4",
    r"(--stop-at|before step) 150": r"\1 2",
}


def code_blocks(page):
    """The language and the text of each fenced block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.S | re.M)


MANUAL = {page.name: code_blocks(page) for page in MANUAL_PAGES if code_blocks(page)}


def replaced(text, replacements):
    for pattern, replacement in replacements.items():
        text = re.sub(pattern, replacement, text)
    return text


def commands_in(block):
    """The words of each command of a shell block. A command goes on past a backslash, and within single quotes."""
    without_comments = re.sub(r" +# .*", "", block)
    commands = re.findall(r"(?:'[^']*'|\\\n|.)+", without_comments)
    return [shlex.split(command.replace("\\\n", "")) for command in commands]


def run_command(words):
    match words:
        case ["stepfeed", name, *rest] if "--ray" in rest:
            typer.main.get_command(app).commands[name].make_context(name, rest)
        case ["stepfeed", *rest]:
            print(output(*rest))
        case ["torchrun", *_]:
            run_command(words[words.index("stepfeed") :])
        case ["python", script, *rest] if Path(script).exists():
            path = [str(Path(script).parent.absolute()), *sys.path]
            with mock.patch.object(sys, "argv", [script, *rest]), mock.patch.object(sys, "path", path):
                runpy.run_path(script, run_name="__main__")
        case ["python", script, *_]:
            compile((ROOT / script).read_text(), script, "exec")
        case ["rm", file]:
            Path(file).unlink()
        case ["make", target, *_]:
            subprocess.run(["make", "-n", target], cwd=ROOT, check=True, capture_output=True)
        case ["pip", "install", *rest]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            extras = re.findall(r"\.\[(\w+)\]", " ".join(rest))
            assert set(extras) <= set(project["optional-dependencies"])
        case ["vllm", "serve", *rest]:
            assert all(json.loads(word) for word in rest if word.startswith("{"))
        case _:
            raise AssertionError(f"no way to run {words}")


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """The working folder, with a copy of the examples."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("__pycache__"))
    yield tmp_path
    AcceleratorState._reset_state(True)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def shrink_examples(clone, replacements):
    for example in [*clone.glob("examples/**/*.yaml"), *clone.glob("examples/**/*.py")]:
        example.write_text(replaced(example.read_text(), replacements))


def is_excerpt(block):
    """A block that starts with `# from examples/…` shows lines of that file, and is not run."""
    if excerpt := re.fullmatch(r"# from (examples/\S+)\n(.*)", block, re.S):
        assert set(excerpt[2].splitlines()) <= set((ROOT / excerpt[1]).read_text().splitlines())
    return bool(excerpt)


# The manual


def write_data(folder):
    """Writes the files that the manual's code reads."""
    for name in ("data/a", "web/a", "code/a"):
        write_jsonl(folder / f"{name}.jsonl", text_records(60))
    for name in ("prompts", "test", "runs/gsm8k/train", "runs/gsm8k/test"):
        write_jsonl(folder / f"{name}.jsonl", [{"question": f"n{n}?", "answer": "a"} for n in range(12)])
    write_jsonl(folder / "prepared" / "a.jsonl", numbered([9]))
    write_jsonl(folder / "chats.jsonl", [chat(f"n{n}?", "a b") for n in range(40)])

    pictures = folder / "pictures"
    pictures.mkdir()
    chats_with_images, _ = album(pictures, 4)
    chats_with_images.rename(pictures / "chats.jsonl")

    code = json.dumps({"content": "a " * 200})
    fsspec.filesystem("memory").pipe("/bucket/code/a.jsonl", code.encode())


def given_recipe(page, pretrained):
    """The text of the `recipe.yaml` that a page takes for given, or None if the page makes its own."""
    if page in ("README.md", "looking.md", "drafters.md"):
        return None
    if page == "teacher.md":
        data = {"sources": "chats.jsonl", "tokenizer": str(pretrained), "seq_len": 256, "batch_size": 4}
        teacher = {"model": str(pretrained), "cache": True}
        train = {"objective": "eagle3", "tensorboard": False}
        return yaml.safe_dump({"data": data, "teacher": teacher, "train": train})
    return next(text for language, text in MANUAL["training.md"] if language == "yaml")


class LightningModule(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch.model_inputs(self.model)).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def given_names(page, pretrained, vlm, served):
    """The variables that a page's code takes for given."""
    policy = transformers.AutoModelForCausalLM.from_pretrained(pretrained)
    model = transformers.AutoModelForImageTextToText.from_pretrained(vlm) if page == "images.md" else policy
    options = {"tokenizer": pretrained, "seq_len": 256, "batch_size": 4}
    names = {
        "datasets": datasets,
        "torch": torch,
        "AutoTokenizer": transformers.AutoTokenizer,
        "Feed": Feed,
        "Rollouts": Rollouts,
        "Teacher": Teacher,
        "MODEL": served.model,
        "name": pretrained,
        "model": model,
        "policy": policy,
        "optimizer": torch.optim.SGD(model.parameters(), 0.01),
        "feed": Feed("data/", **options),
        "options": options,
        "rollouts_options": {
            "model": pretrained,
            "reward": lambda *_: 0,
            "groups_per_step": 1,
            "max_new_tokens": 2,
            "seq_len": 64,
            "run_dir": "run",
        },
        "device": "cpu",
        "world_size": 1,
        "folder": "saved",
        "store": types.SimpleNamespace(),
    }
    if page == "sources.md":
        options["packing"] = "whole"
    if page == "integrations.md":
        names |= {
            "lightning": lightning,
            "module": LightningModule(model),
            "init_device_mesh": init_device_mesh,
            "StatefulDataLoader": StatefulDataLoader,
            "TrainingArguments": transformers.TrainingArguments,
        }
    return names


def run_python(text, page, names):
    names["accelerator"] = Accelerator(cpu=True) if "FeedLoader" in text else None
    names["state"] = names["rollouts"].state_dict() if "rollouts" in names else None
    exec(compile(text, page, "exec"), names)


def assert_explain_prints(text, tokenizer):
    """The manual's only sample of output is a span from `explain`. Its first line names a place of no importance."""
    write_jsonl(Path("data/chats.jsonl"), [chat("What is 12 + 3?", "15")])
    options = ["--tokenizer", tokenizer, "--seq-len", 64, "--batch-size", 1, "--step", 0]
    _, _, span = text.partition("\n")
    assert span in output("explain", "data/chats.jsonl", *options)


@pytest.mark.parametrize("page", MANUAL)
@pytest.mark.filterwarnings("ignore::stepfeed.StepfeedWarning")
def test_every_code_block_runs(page, clone, pretrained, vlm, served):
    smaller = SMALLER_IN_MANUAL | {GPT2: str(pretrained), SMOL: str(pretrained), SMOLVLM: str(vlm)}
    shrink_examples(clone, smaller)
    write_data(clone)
    recipe = clone / "recipe.yaml"
    if given := given_recipe(page, pretrained):
        recipe.write_text(replaced(given, smaller))
    names = given_names(page, pretrained, vlm, served)
    if page in ("teacher.md", "integrations.md"):
        torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{free_port()}", rank=0, world_size=1)

    for language, original in MANUAL[page]:
        text = replaced(original, smaller)
        if is_excerpt(original):
            continue
        if language == "python":
            run_python(text, page, names)
        elif language == "yaml":
            recipe.write_text(text)
            output("check", recipe)
        elif language == "sh":
            for words in commands_in(text):
                run_command(words)
        else:
            assert_explain_prints(text, pretrained)

    for value in names.values():
        if isinstance(value, Feed | Rollouts):
            value.close()


# The guides


@pytest.fixture(scope="module")
def tiny_smol(tmp_path_factory):
    """A tiny model with SmolLM2's real tokenizer, so that rows and steps are the ones that the guides show."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    return save_tiny_model(tmp_path_factory.mktemp("tiny_smol"), tokenizer)


def run_guide_command(words):
    """Unlike the manual's `torchrun`, a guide's `torchrun` starts real ranks."""
    match words:
        case ["torchrun", "--nproc-per-node", count, *arguments]:
            outputs = finish(start_ranks(int(count), *arguments))
            print(outputs[0])
        case _:
            run_command(words)


def without_figures(text):
    return re.sub(r"\d[\d.,]*", "N", text)


def assert_was_printed(shown, printed):
    """`…` marks what a guide leaves out. A line with a decimal figure is a measurement, so its numbers may differ."""
    for part in re.split(r"[\n…]", shown):
        if re.search(r"\d\.\d", part):
            assert without_figures(part) in without_figures(printed)
        else:
            assert part.strip() in printed


@pytest.mark.parametrize("guide", GUIDE_PAGES, ids=lambda page: page.name)
@pytest.mark.filterwarnings("ignore::stepfeed.StepfeedWarning")
def test_a_guide_can_be_followed(guide, clone, tiny_smol, capsys):
    smaller = SMALLER_IN_GUIDES | {SMOL: str(tiny_smol)}
    shrink_examples(clone, smaller)
    for language, original in code_blocks(guide):
        text = replaced(original, smaller)
        if is_excerpt(original):
            continue
        if file_name := re.match(r"# (\S+\.(?:py|yaml))\n", text):
            Path(file_name[1]).write_text(text)
        elif language == "python":
            exec(compile(text, guide.name, "exec"), {})
        elif language == "sh":
            for words in commands_in(text):
                run_guide_command(words)
        else:
            assert language == "text", f"no way to run a block of {language}"
            printed = "".join(capsys.readouterr())
            assert_was_printed(text, printed.replace(f"{clone}/", ""))
    assert [*clone.glob("runs/*/model/model.safetensors"), *clone.glob("*.pt")], "the guide trained nothing"


def test_there_are_guides():
    assert GUIDE_PAGES


# Links


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*MANUAL_PAGES, *GUIDE_PAGES, *ROOT.glob("CONTRIBUTING.md")], ids=lambda page: page.name
)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            assert anchor in anchors_in(target), f"{file}#{anchor}"
