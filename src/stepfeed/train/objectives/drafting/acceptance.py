"""Measures a trained drafter on the prompts of its recipe's validation data."""

import itertools
import json
import pkgutil
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from stepfeed.config.recipe import Recipe
from stepfeed.errors import StepfeedWarning
from stepfeed.feed.feed import Feed
from stepfeed.feed.state import parse_state
from stepfeed.teacher.teacher import embedded_model
from stepfeed.train.manifest import FEED_STATE, current_checkpoint
from stepfeed.train.objectives.drafting import files
from stepfeed.train.objectives.drafting.base import DraftModel
from stepfeed.train.objectives.drafting.speculation import Speculated, greedy, speculate
from stepfeed.train.objectives.table import OBJECTIVES
from stepfeed.train.settings import Settings


def measure(recipe: Recipe, prompts: int, max_new_tokens: int, depths: int | None) -> dict[str, Any]:
    """Decode validation prompts with and without the drafter, and return how much of its drafts was accepted."""
    settings = Settings.of(recipe)
    teacher = recipe.teacher()
    overrides = recipe.validation()
    if teacher is None or settings.objective not in ("eagle3", "dflash"):
        raise recipe.error("this recipe trains no drafter. It needs a teacher, and train.objective: eagle3 or dflash.")
    if overrides is None or (overrides["split"] == "val" and _trained_on_all(settings.output_dir)):
        raise recipe.error("the prompts must be ones that the run did not train on. Name some in train.val_sources.")
    exported = files.read(Path(settings.output_dir, "model"))
    layers = exported.design.teacher_layers
    depths = depths or exported.design.draft_length
    model = embedded_model(teacher)
    drafter = _load(exported, model)
    end_ids = model.generation_config.eos_token_id
    stops = set(end_ids if isinstance(end_ids, list) else [end_ids])
    overrides |= {"teacher": None, "tensors": "numpy", "rank": 0, "world_size": 1, "packing": "none"}
    overrides |= {"max_steps": None, "max_tokens": None}
    by_source = defaultdict[str, list[Speculated]](list)
    identical = 0
    with Feed.from_recipe(recipe, **overrides) as feed, warnings.catch_warnings():
        warnings.simplefilter("ignore", StepfeedWarning)  # only the start of each document is used
        for source, prompt in itertools.islice(_prompts(feed), prompts):
            result = speculate(model, drafter.start_drafting(depths), layers, prompt, max_new_tokens, stops)
            by_source[source].append(result)
            if result.tokens == greedy(model, prompt, max_new_tokens, stops):
                identical += 1
    figures = _figures([*itertools.chain(*by_source.values())], depths) | {"identical_to_greedy": identical}
    return figures | {"sources": {name: _figures(results, depths) for name, results in sorted(by_source.items())}}


def _load(exported: files.Exported, teacher: Any) -> DraftModel:
    """Return the drafter, with the teacher's embedding and head as a server gives them."""
    objective = pkgutil.resolve_name(OBJECTIVES[exported.design.family].factory)
    ids = torch.from_numpy(exported.ids())
    embedding = teacher.get_input_embeddings().weight.detach()
    head = teacher.get_output_embeddings().weight.detach()[ids]
    drafter: DraftModel = objective.build(exported.design, embedding, head, ids)
    exported.load_into(drafter)
    return drafter.to(embedding.device).eval()


def _figures(results: Sequence[Speculated], depths: int) -> dict[str, Any]:
    accepted = [run for result in results for run in result.accepted]
    drafts = max(len(accepted), 1)
    return {
        "acceptance_length": 1 + sum(accepted) / drafts,
        "accepted_per_depth": [sum(run > depth for run in accepted) / drafts for depth in range(depths)],
        "prompts": len(results),
        "tokens": sum(len(result.tokens) for result in results),
        "drafts": len(accepted),
    }


def _trained_on_all(output: str) -> bool:
    checkpoint = current_checkpoint(output)
    if checkpoint is None or not (checkpoint / FEED_STATE).is_file():
        return False
    state = parse_state(json.loads((checkpoint / FEED_STATE).read_bytes()))
    return not any("val_fraction" in dict(origin.options) for origin in state.origins)


def _prompts(feed: Feed) -> Iterator[tuple[str, list[int]]]:
    """Yield each document's source, and its ids before the first target, or the first half of a plain text."""
    for batch in feed:
        for source, place in zip(batch.sources, batch.places(), strict=True):
            ids = batch["input_ids"][place.at].tolist()
            first_target = int(batch.loss_mask[place.at].argmax())
            yield source, ids[: first_target if first_target > 1 else -(-len(ids) // 2)]
