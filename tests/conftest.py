import gc
import os
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import CHATML, ROOT, texts

gc.set_threshold(20_000)  # by default, it runs after every 700 new objects
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "AWS_EC2_METADATA_DISABLED": "true"}
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"


def pytest_addoption(parser):
    parser.addoption("--fuzz", type=int, default=40, metavar="ROUNDS", help="for each parser in test_fuzz.py")
    servers = parser.getgroup("real servers")
    servers.addoption("--teacher", metavar="URL", help="a vLLM that extracts the layers [2, 15, 27, 30]")
    servers.addoption("--folder", help="its shared_storage_path")
    servers.addoption("--mooncake", metavar="HOST:PORT", help="or its Mooncake master")
    servers.addoption("--tolerance", type=float, default=1e-3, help="raise it unless the server runs in float32")
    servers.addoption("--drafter", metavar="URL", help="a vLLM that serves a drafter of examples/drafter")
    servers.addoption("--policy", metavar="URL", help="a vLLM or SGLang that takes new weights")
    servers.addoption("--transport", default="disk", help="for them: disk, lora or broadcast")
    servers.addoption("--temperature", type=float, default=1.0)
    servers.addoption("--admin-key")


def pytest_collection_modifyitems(items):
    """Tests that fork a lot go first, while the process is small. Quick tests go last, so that no core is idle."""
    places = {"workers": -1, "plan": -1, "report": 1, "sources": 2, "encode": 3, "batch": 3}
    items.sort(key=lambda item: places.get(item.path.parent.name, 0))


def pytest_collection_finish():
    """The libraries' millions of objects stay, so the garbage collector need not walk them again and again."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """CI has everything but a GPU and real inference servers, so any other skip there hides a test."""
    report = yield
    if report.skipped and os.environ.get("CI") and not any(map(item.get_closest_marker, ("gpu", "real"))):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    caches = tmp_path_factory.getbasetemp() / "caches"  # apart, because each `tmp_path` lists its neighbours
    caches.mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=caches))
    monkeypatch.setenv("STEPFEED_CACHE", str(folder))
    for name in ("RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the sample data sets in ../shared/data, which are not part of this repository")
    return folder


def _byte_level(folder, size, special, **named):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts(300), trainer)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named).save_pretrained(folder)
    return folder


def save_tiny_tokenizer(folder):
    return _byte_level(folder, 320, ["<|im_end|>", "<|im_start|>"], eos_token="<|im_end|>", chat_template=CHATML)


def save_tiny_model(folder, tokenizer):
    import torch
    from support.training import CONFIG
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIG, vocab_size=len(tokenizer))).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 8}')
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The `tokenizer.json` of a small byte-level tokenizer with a ChatML template."""
    return save_tiny_tokenizer(tmp_path_factory.mktemp("tiny")) / "tokenizer.json"


@pytest.fixture(scope="session")
def oracle(tiny):
    """The same, loaded by transformers."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny.parent)


@pytest.fixture(scope="session")
def bytewise(tmp_path_factory):
    """Without merges, so that a mask is exact to the character under any template."""
    from transformers import AutoTokenizer

    folder = _byte_level(tmp_path_factory.mktemp("bytewise"), 258, ["<s>", "</s>"], bos_token="<s>", eos_token="</s>")
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory, oracle):
    """The folder of a tiny model, with the tiny tokenizer."""
    return save_tiny_model(tmp_path_factory.mktemp("pretrained"), oracle)


@pytest.fixture(scope="session")
def drafted_teacher(tmp_path_factory, oracle):
    """The folder of a tiny model of four layers, in several shards."""
    from support.drafters import save_teacher

    return save_teacher(tmp_path_factory.mktemp("teacher"), oracle, "50KB")


@pytest.fixture
def served(tmp_path):
    from support.teachers import Classroom

    classroom = Classroom(tmp_path)
    yield classroom
    classroom.close()


@pytest.fixture
def arena(tmp_path, pretrained):
    from support.rollouts import Arena

    arena = Arena(tmp_path, pretrained)
    yield arena
    arena.close()


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    """The folder of a tiny model of SmolVLM's kind, with its processor set to tiles of 32 pixels and 4 tokens."""
    import torch
    from support import SMOLVLM
    from support.training import CONFIG
    from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

    folder, processor = tmp_path_factory.mktemp("vlm"), AutoProcessor.from_pretrained(SMOLVLM)
    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
    processor.image_processor = type(processor.image_processor).from_dict(processor.image_processor.to_dict() | sizes)
    processor.image_seq_len = 4
    processor.save_pretrained(folder)
    text = CONFIG | {"hidden_size": 16, "vocab_size": len(processor.tokenizer), "initializer_range": 0.2}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    parts = {"text_config": text, "vision_config": vision | {"image_size": 32, "patch_size": 8}, "pad_token_id": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model("idefics3", image_token_id=processor.image_token_id, scale_factor=2, **parts)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture
def store(tmp_path_factory, monkeypatch):
    """The URL of an empty cache in an object store that logs its requests."""
    from support import stores

    folder = tmp_path_factory.mktemp("store")
    monkeypatch.setenv(stores.LOG, str(folder / "log"))
    return f"store://{folder}/shared"
