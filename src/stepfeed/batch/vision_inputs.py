"""What a vision-language model needs besides the arguments for text."""

from collections.abc import Mapping
from typing import Any

import torch

from stepfeed.batch.batch import Batch
from stepfeed.errors import ConfigError


def image_inputs(batch: Batch, model: Any, pixels: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
    assert batch._images is not None
    if not takes_images(model):
        raise ConfigError(
            f"The batch has images, and {type(model).__name__} would ignore them. Load the model with "
            "AutoModelForImageTextToText, or hand batch.pixels to your own."
        )
    flags = {name: batch[name] for name in batch._images.flags}
    if "token_type_ids" in flags and getattr(inputs.get("attention_mask"), "ndim", 0) == 4:
        raise ConfigError(f'{type(model).__name__} cannot both attend within images and pack. Use packing="none".')
    found = {**cast_for(model, pixels), **flags}
    if "position_ids" in inputs and (grid := grid_model(model)) is not None:
        found["position_ids"] = _grid_positions(batch, grid, pixels)
    return found


def takes_images(model: Any) -> bool:
    return "image" in getattr(model, "input_modalities", ()) or hasattr(model.config, "vision_config")


def cast_for(model: Any, pixels: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    weight = model.get_input_embeddings().weight
    return {
        key: one.to(weight.device, weight.dtype if one.is_floating_point() else None) for key, one in pixels.items()
    }


def grid_model(model: Any) -> Any:
    """The part of a model like Qwen-VL that gives an image's tokens positions in time, height and width."""
    return next((module for module in model.modules() if hasattr(type(module), "get_rope_index")), None)


def _grid_positions(batch: Batch, model: Any, pixels: Mapping[str, Any]) -> torch.Tensor:
    """Each span's as it has them alone, after the plain ones, by which transformers keeps spans apart."""
    if "image_grid_thw" not in pixels or "mm_token_type_ids" not in batch:
        raise ConfigError(
            f'The positions of {type(model).__name__} cannot be found in packed rows. Use packing="none".'
        )
    positions: torch.Tensor = batch["position_ids"].repeat(4, 1, 1)
    grids, used = pixels["image_grid_thw"], 0
    merged = (grids.prod(1) // model.config.vision_config.spatial_merge_size**2).tolist()
    for place in batch.places():
        ids, flags = (batch[key][place.at][None] for key in ("input_ids", "mm_token_type_ids"))
        first, left = used, int(flags.sum())
        while left > 0:
            left, used = left - merged[used], used + 1
        if used > first:
            own = model.get_rope_index(ids, mm_token_type_ids=flags, image_grid_thw=grids[first:used])[0]
            positions[1:, place.row, place.start : place.stop] = own[-3:, 0]
    return positions
