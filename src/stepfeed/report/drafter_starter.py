"""The recipe that `init --drafter` writes: from a model and prompts to a drafter that a server loads."""

import json
import math
from contextlib import closing
from pathlib import Path

from stepfeed.engines.model import Model
from stepfeed.errors import ConfigError
from stepfeed.report.starter import as_yaml, relative_to, source_entry
from stepfeed.rollouts.prompts import PromptOptions, Prompts
from stepfeed.sources.source import Source

_MOST_SEQ_LEN = 4096
_MOST_NEW_TOKENS = 1024
_MOST_VAL_RECORDS = 200
_STEPS_PER_PASS = 500  # at least, while a step can still be one row
_MOST_ROWS = 16


def drafter_recipe(
    data: str, subset: str | None, name: str, template: str | None, path: Path, family: str, server: str
) -> str:
    """Return the text of a recipe that trains a drafter for the model `name`, and is to be saved at `path`."""
    model = Model.of(name)
    entry, _ = source_entry(data, subset, path)
    source = Source(data, subset=subset, split=entry.get("split"))
    with closing(Prompts(source, PromptOptions(skips_bad_records=True))) as prompts:
        count = prompts.count()
    if count < 2:
        raise ConfigError("No recipe was written. A drafter needs many prompts, and the data has fewer than two.")
    config = json.loads(Path(model.file("config.json") or "").read_bytes())
    context = (config.get("text_config") or config).get("max_position_embeddings") or config.get("n_positions")
    seq_len = min(context or _MOST_SEQ_LEN, _MOST_SEQ_LEN)
    new_tokens = min(_MOST_NEW_TOKENS, seq_len // 2)
    rows = min(max(count * new_tokens // (2 * seq_len * _STEPS_PER_PASS), 1), _MOST_ROWS)
    teacher = as_yaml(relative_to(model.name, path) if model.revision is None else name)
    answers = as_yaml(f"runs/{path.stem}-answers.jsonl")
    if template and Path(template).exists():
        template = relative_to(template, path)
    lines = [
        "# Next: stepfeed regenerate, train and acceptance, each with this file. Paths start here.",
        "regenerate:",
        f"  sources: {as_yaml(entry if len(entry) > 1 else entry['path'])}",
        f"  output: {answers}",
        f"  max_new_tokens: {new_tokens}",
        "  temperature: 0                # best the one that you serve at",
        "  # urls: [http://host:8000]    # vLLM or SGLang is much faster than this process",
        "\ndata:",
        f"  sources: {answers}",
        f"  tokenizer: {teacher}",
        *([f"  chat_template: {as_yaml(template)}"] if template else []),
        f"  seq_len: {seq_len}",
        f"  batch_size: {rows}                 # rows per step, over all GPUs",
        "  epochs: 3",
        f"  val_fraction: {min(max(0.05, 10 / count), 0.5, _MOST_VAL_RECORDS / count):.2g}",
        "\nteacher:",
        f"  model: {teacher}",
        f"  cache: false                  # true stores {math.ceil(8 * model.hidden / 1000)} kB a token",
        "\ntrain:",
        f"  objective: {family}",
        f"  {family}: {{server: {server}}}",
        "  lr: 5e-4",
        "  schedule: cosine",
        "  warmup_steps: 30",
        "  micro_batch_size: 1           # rows per forward pass: raise it as far as memory allows",
    ]
    return "\n".join(lines) + "\n"
