"""Writes the model in transformers' format, with the tokenizer and the template that it was trained with."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.distributed.tensor import DTensor

from stepfeed.errors import StorageError, brief, printable
from stepfeed.feed.feed import Feed
from stepfeed.train.learner import Learner
from stepfeed.train.models import build_model
from stepfeed.train.settings import Settings
from stepfeed.train.world import World

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def export(learner: Learner, feed: Feed, settings: Settings, world: World) -> Path:
    """To `model` in the output folder. A LoRA is merged into the weights, and also saved alone in `adapter`."""
    model, folder = learner.objective.model, Path(settings.output_dir, "model")
    tensors = learner.tensors(optimizer=False)
    sharded, whole = any(isinstance(tensor, DTensor) for tensor in tensors.values()), {}
    for name, tensor in tensors.items() if sharded else ():
        tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        if not world.rank:
            whole[name.removeprefix("model.")] = tensor.cpu()
    with world.together():
        if not world.rank:
            draft = folder.with_name("model.part")
            try:
                shutil.rmtree(draft, ignore_errors=True)
                _write(_filled(settings, feed, whole) if sharded else model, feed, settings, draft)
                shutil.rmtree(folder, ignore_errors=True)
                draft.replace(folder)
            except Exception as error:  # safetensors and transformers raise every kind
                raise StorageError(
                    f"The model cannot be exported to {printable(str(folder))} ({brief(error, 300)}). "
                    "The checkpoint is whole: mend the cause, and run `stepfeed export`."
                ) from error
    return folder


def _filled(settings: Settings, feed: Feed, tensors: Mapping[str, torch.Tensor]) -> Any:
    model, _ = build_model(settings, feed._tokenizer)
    model.load_state_dict(tensors, strict=False)
    return model


def _write(model: Any, feed: Feed, settings: Settings, folder: Path) -> None:
    if settings.lora is not None:
        model.save_pretrained(folder.with_name("adapter"))
        model = model.merge_and_unload()
    model.save_pretrained(folder)
    for weights in (*folder.glob("*.safetensors"), *folder.with_name("adapter").glob("*.safetensors")):
        shutil.copymode(folder / "config.json", weights)  # safetensors lets only their owner read them
    _write_tokenizer(feed, folder)
    for name in _PROCESSOR_FILES if settings.model else ():
        options = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        if found := transformers.utils.cached_file(settings.model, name, **options):
            shutil.copyfile(found, folder / name)


def _write_tokenizer(feed: Feed, folder: Path) -> None:
    if feed._tokenizer is None:
        return
    given, named = Path(feed._arguments["tokenizer"]).expanduser(), feed._tokenizer.named_tokens
    pieces = [given] if given.suffix == ".model" and given.is_file() else []
    if given.is_dir() and not any(given.glob("tokenizer*.json")):
        pieces = list(given.glob("*.model"))
    # Text beside chats has the stock template too, and never uses it.
    stock = feed._tokenizer.chat_templates
    templates = next((own for pool in feed._pools for own in pool.chat_templates() if own != stock), stock)
    if pieces:
        shutil.copyfile(pieces[0], folder / "tokenizer.model")
        if "default" in templates:
            (folder / "chat_template.jinja").write_text(templates["default"], "utf-8")
        return
    if given.is_file():
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(given), **named)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            feed._arguments["tokenizer"], trust_remote_code=False, **named
        )
    if templates:
        tokenizer.chat_template = templates["default"] if list(templates) == ["default"] else templates
    tokenizer.save_pretrained(folder)
