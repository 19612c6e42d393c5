"""The first recipe that `init` writes, chosen from a sample of the data and from the model's config."""

import json
import math
import os
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from stepfeed.config.recipe import Recipe
from stepfeed.encode.images.finding import has_image_parts
from stepfeed.encode.options import EncodingOptions
from stepfeed.encode.recogniser import ShapeRecogniser
from stepfeed.encode.selection import is_undesirable
from stepfeed.engines.model import Model
from stepfeed.errors import BadRecord, ConfigError, brief, printable
from stepfeed.report.check import check_recipe
from stepfeed.report.figures import Findings
from stepfeed.report.inspected import InspectedRecipe
from stepfeed.report.scan import ScanOptions
from stepfeed.rollouts.prompts import PromptOptions, Prompts
from stepfeed.sources.listing import SourceFiles
from stepfeed.sources.records import Record
from stepfeed.sources.remote import shown
from stepfeed.sources.source import Source, files_of
from stepfeed.sources.splits import training_split, validation_split

_FIRST_RECORDS = 64  # from which fields and images are guessed
_SAMPLE_RECORDS = 20_000
_TEXT_SEQ_LEN = 2048
_MAX_SEQ_LEN = 8192
_MAX_STEP_TOKENS = 1 << 17
_MIN_STEPS = 50
_MAX_VAL_DOCUMENTS = 500
_MIN_LORA_SIZE = 28 * 1536  # layers times width: about a billion parameters


def starter_recipe(
    data: str, subset: str | None, name: str, template: str | None, path: Path, progress: Callable[[float], None]
) -> str:
    """Return the text of a recipe that fine-tunes the model `name` on `data`, and is to be saved at `path`."""
    model = Model.of(name)
    entry, files = source_entry(data, subset, path)
    split = entry.get("split")
    has_captions = any(file.image for file in files)
    records = [] if has_captions else _first_records(Source(data, split=split, subset=subset))
    config = json.loads(Path(model.file("config.json") or "").read_bytes())
    context = (config.get("text_config") or config).get("max_position_embeddings") or config.get("n_positions")
    max_seq_len = min(context or _MAX_SEQ_LEN, _MAX_SEQ_LEN)
    has_images = has_captions or any(map(_has_images, records))
    encoder_key = "processor" if has_images and "vision_config" in config else "tokenizer"
    name = relative_to(model.name, path) if model.revision is None else name
    objective = _preference_objective(records)
    fields = None if objective else _guess_fields(records)
    entry |= {"fields": fields} if fields else {}
    source = entry if len(entry) > 1 else entry["path"]
    val_split = validation_split([other for other in files.splits if other != split]) if split else None
    if template and os.path.exists(template):
        template = relative_to(template, path)
    section = {"sources": source, encoder_key: name, "seq_len": max_seq_len, "batch_size": 1, "on_bad_record": "skip"}
    section["preferences"] = objective is not None

    def check_with(template: str | None) -> Findings:
        recipe = Recipe.from_sections(path.absolute(), {"data": section | {"chat_template": template}}, ())
        return check_recipe(InspectedRecipe(recipe), ScanOptions(_SAMPLE_RECORDS, 1, progress))

    findings = check_with(template)
    if template is None and not findings.ok and _has_chatml(model):  # the model's own template may be at fault
        with_chatml = check_with("chatml")
        if with_chatml.ok:
            template = "chatml"
            findings = with_chatml
    if not findings.ok:
        raise ConfigError(f"No recipe was written. {findings.advice[0].text}")
    [figures] = findings.sources
    tokens = figures.tokens / figures.share_read
    documents = figures.documents / figures.share_read
    if figures.packing == "concat":
        seq_len = min(_next_power_of_two(tokens / _MIN_STEPS, 64), _TEXT_SEQ_LEN, max_seq_len)
        reason = "documents run on across rows"
    else:
        lengths = figures.lengths
        seq_len = min(_next_power_of_two(lengths["max" if figures.images or objective else "p99"], 64), max_seq_len)
        reason = f"99% of the documents have up to {lengths['p99']:,} tokens, and the longest {lengths['max']:,}"
    batch_size = max(min(_next_power_of_two(tokens / seq_len / _MIN_STEPS, 1) // 2, _MAX_STEP_TOKENS // seq_len), 1)
    lora = model.layers * model.hidden >= _MIN_LORA_SIZE

    lines = ["# Next: stepfeed check, then stepfeed train, each with this file. Paths start here.", "data:"]

    def add(key: str, value: object, comment: str = "") -> None:
        line = f"  {key}: {value}"
        lines.append(f"{line:30}  # {comment}" if comment else line)

    add("sources", as_yaml(source), "" if fields is None else "the fields are a guess")
    add(encoder_key, as_yaml(name), "it brings the tokenizer" if encoder_key == "processor" else "")
    if template:
        add("chat_template", as_yaml(template), "in place of the model's own")
    if objective:
        add("preferences", "true", "a row holds both sides of a pair")
    add("seq_len", seq_len, reason)
    add("batch_size", batch_size, "rows per step, over all GPUs")
    add("epochs", 1)
    if documents >= 200 and not val_split:
        add("val_fraction", f"{min(0.05, _MAX_VAL_DOCUMENTS / documents):.2g}", "held out for validation")
    if figures.bad.examples:
        add("on_bad_record", "skip", f"{figures.bad.count:,} seen, the first at {figures.bad.examples[0].place}")
    lines.append("\ntrain:")
    if objective:
        add("objective", objective, "or reward, for a reward model" if objective == "dpo" else "")
    add("model", as_yaml(name))
    if val_split:
        add("val_sources", as_yaml(entry | {"split": val_split}))
    add("lora", as_yaml(lora), "true trains a small adapter, in far less memory")
    with_lora, without = ("1e-5", "1e-6") if objective else ("1e-4", "2e-5")
    add("lr", with_lora if lora else without, f"about {with_lora} with lora, and {without} without")
    add("schedule", "cosine")
    add("warmup_steps", min(math.ceil(tokens / seq_len / batch_size / 20), 200))
    add("micro_batch_size", 1, "rows per forward pass: raise it as far as memory allows")
    return "\n".join(lines) + "\n"


def source_entry(data: str, subset: str | None, path: Path) -> tuple[dict[str, Any], SourceFiles]:
    """Return the data's entry in a recipe at `path`, with its split for training, and the files of all its splits."""
    files = _all_files(data, subset)
    entry = {"path": relative_to(data, path), "subset": subset, "split": _choose_split(data, files.splits)}
    return {key: value for key, value in entry.items() if value is not None}, files


def _has_chatml(model: Model) -> bool:
    return b'"<|im_start|>"' in Path(model.file("tokenizer.json") or os.devnull).read_bytes()


def _all_files(data: str, subset: str | None) -> SourceFiles:
    """List the files of all splits. A fault of the data shows later, when the chosen source is read."""
    with warnings.catch_warnings(action="ignore"), suppress(ConfigError):
        return files_of(Source(data, split="all", subset=subset), reads_images=True)
    return SourceFiles()


def _choose_split(data: str, splits: list[str]) -> str | None:
    if len(splits) < 2:
        return None
    split = training_split(splits)
    if split is None:
        raise ConfigError(
            f"{printable(shown(data))} has the splits {brief(splits, 200)}, and none is for training. "
            "Name the files of one with a glob."
        )
    return split


def _has_images(record: Record) -> bool:
    names_images = any(
        key in ("image", "images") or key.endswith(("file_name", "file_names")) for key in record if record[key]
    )
    return names_images or has_image_parts(record.get("messages"))


def _first_records(source: Source) -> list[Record]:
    with closing(Prompts(source, PromptOptions(skips_bad_records=True, shuffle_window=1 << 20))) as prompts:
        prompts.pipeline.streams.skipped.is_quiet = True
        records = []
        for prompt in map(prompts.at, range(_FIRST_RECORDS)):
            if not prompt:
                break
            records.append(prompt.record)
        return records


def _preference_objective(records: list[Record]) -> str | None:
    """Return "dpo" for pairs, "kto" for answers of which some have a false label, and otherwise None."""
    recogniser = ShapeRecogniser(EncodingOptions(preferences=True), sees_images=True)
    for record in records:
        with suppress(BadRecord):
            match, fields = recogniser.recognise(record)
            if isinstance(fields.get("rejected"), str | list | dict):
                return "dpo"
            label = fields.get("label", True)
            # Beside other fields than TRL's, a label of 0 may be a class.
            if "completion" in fields and label in (0, "0"):
                return "kto"
            if is_undesirable(label, dict(match.keys).get("label", ""), Counter()):
                return "kto"
    return None


def _guess_fields(records: list[Record]) -> dict[str, str] | None:
    """Return a source's `fields`, or None if a record has a known shape. The longest field is taken for the text."""
    recogniser = ShapeRecogniser(EncodingOptions(), sees_images=True)
    sizes = Counter[str]()
    for record in records:
        try:
            recogniser.recognise(record)
            return None
        except BadRecord:
            if {"prompt", "chosen"} <= record.keys():
                return {"prompt": "prompt", "completion": "chosen"}
            sizes.update({key: len(value) for key, value in record.items() if isinstance(value, str)})
    return {"text": sizes.most_common(1)[0][0]} if sizes else None


def relative_to(location: str, recipe: Path) -> str:
    """Return a relative path as seen from the recipe's folder. URLs and absolute paths stay absolute."""
    if "://" in location:
        return location
    location = os.path.expanduser(location)
    return location if os.path.isabs(location) else os.path.relpath(location, recipe.absolute().parent)


def _next_power_of_two(number: float, minimum: int) -> int:
    return max(1 << math.ceil(math.log2(max(number, 1))), minimum)


def as_yaml(value: object) -> str:
    """Return the value as JSON, which is valid YAML and keeps a name with a colon or a line break in one piece."""
    text = json.dumps(value, ensure_ascii=False)
    return text if text == printable(text) else json.dumps(value)
