"""The arguments that keep packed documents apart in a transformers model.

Models ignore arguments that they do not understand, and which ones do changes with every version and kernel.
So there is no list of architectures: each way is tried on a few tokens, and the first that works is used.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import torch

from stepfeed.batch.batch import Batch
from stepfeed.batch.vision_inputs import image_inputs
from stepfeed.errors import ConfigError, brief

T = TypeVar("T")
Way: TypeAlias = Callable[[Batch, Any], dict[str, Any]]

_FIRST, _SECOND, _PADDING = 7, 9, 2  # the lengths in the trial's rows
_findings: "weakref.WeakKeyDictionary[Any, dict[object, Any]]" = weakref.WeakKeyDictionary()


def model_inputs(batch: Batch, model: Any, attend_across: bool, labels: bool) -> dict[str, Any]:
    model = _unwrapped(model)
    batch = batch.to(_device(model))
    way: Way = _one_sequence
    if batch.packed and not attend_across:
        width = batch["input_ids"].shape[1]
        way = _once(model, ("way", _attention(model), _reach(model) < width), lambda: _find_way(model, width))
    inputs = {"input_ids": batch["input_ids"], "use_cache": False, **way(batch, model)}
    if pixels := batch.pixels:
        inputs |= image_inputs(batch, model, pixels, inputs)
    if labels:
        if not divides_loss(model):
            raise ConfigError(
                f"{type(model).__name__} averages its loss over each micro-batch and cannot be told the step's "
                "number of targets. Pass labels=False, sum the loss from its logits, and divide by loss_divisor."
            )
        inputs |= {"labels": batch["labels"], "num_items_in_batch": batch.loss_divisor}
    return inputs


def divides_loss(model: Any) -> bool:
    """Whether the model's loss is the sum over shifted labels, divided by `num_items_in_batch`."""

    def attempt() -> bool:
        ids = _trial(model)["input_ids"]
        with _trying(model):
            try:
                one, two = (model(input_ids=ids, labels=ids, use_cache=False, num_items_in_batch=n) for n in (1.0, 2.0))
            except TypeError:
                return False
        if one.loss is None or one.logits is None:  # a fused loss has no logits to compare with
            return one.loss is not None and bool(one.loss > 1.5 * two.loss)
        logits = one.logits[:, :-1].flatten(0, 1).float()
        expected = torch.nn.functional.cross_entropy(logits, ids[:, 1:].flatten(), reduction="sum")
        return bool(torch.isclose(2 * (one.loss - two.loss).float(), expected, rtol=0.02))

    model = _unwrapped(model)
    return _once(model, "loss", attempt)


def _one_sequence(batch: Batch, model: Any) -> dict[str, Any]:
    mask = batch.token_mask.long()
    mask[:, 0] = 1  # a row that attends to nothing gives NaN in some kernels
    return {"attention_mask": mask}


def _by_positions(batch: Batch, model: Any) -> dict[str, Any]:
    """Without an attention mask or a cache, transformers starts a sequence wherever positions restart."""
    return {"position_ids": batch["position_ids"]}


def _by_boundaries(batch: Batch, model: Any) -> dict[str, Any]:
    """For variable-length attention, and for recurrent layers that have their kernels."""
    edges = batch.cu_seqlens
    lengths = edges.diff().long()
    spans = torch.arange(len(lengths), dtype=torch.int32, device=edges.device).repeat_interleave(lengths)
    return {
        "position_ids": batch["position_ids"],
        "seq_idx": spans.view_as(batch["input_ids"]),
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), edges),
        **dict.fromkeys(("max_length_q", "max_length_k"), int(lengths.max())),
    }


def _by_mask(batch: Batch, model: Any) -> dict[str, Any]:
    documents, dtype = batch["document_ids"], model.get_input_embeddings().weight.dtype
    seen = (documents[:, :, None] == documents[:, None, :]).tril()[:, None]
    mask = torch.zeros(seen.shape, dtype=dtype, device=seen.device).masked_fill_(~seen, torch.finfo(dtype).min)
    return {"position_ids": batch["position_ids"], "attention_mask": mask}


def _find_way(model: Any, width: int) -> Way:
    ways: list[Way] = [_by_boundaries] if "flash" in _attention(model) else [_by_positions, _by_boundaries]
    if _reach(model) >= width:  # our mask would replace the model's sliding window
        ways.append(_by_mask)
    failures = []
    for way in ways:
        try:
            if _keeps_apart(model, way):
                return way
        except Exception as error:  # an argument that a model does not expect may fail anywhere inside it
            failures.append(f" ({type(error).__name__}: {brief(str(error), 200)})")
    raise ConfigError(
        f"{type(model).__name__} with {_attention(model)} attention cannot keep packed documents apart"
        f'{failures[0] if len(failures) == len(ways) else ""}. Use packing="none", or let documents attend across '
        "with attend_across=True."
    )


def _keeps_apart(model: Any, way: Way) -> bool:
    """A document's logits must not depend on the document before it, and must be those that it has alone."""
    batch, second = _trial(model), slice(_FIRST, _FIRST + _SECOND)
    ids = batch["input_ids"]
    other_first, other_start = ids.clone(), ids.clone()
    other_first[:, :_FIRST] += 1
    other_start[:, _FIRST] += 1
    with _trying(model):
        packed, after_other, changed = (
            model(input_ids=rows, use_cache=False, **way(batch, model)).logits[:, second]
            for rows in (ids, other_first, other_start)
        )
        alone = model(input_ids=ids[:, second].contiguous(), use_cache=False).logits
    precise = packed.dtype == model.get_input_embeddings().weight.dtype == torch.float32 and not packed.is_cuda
    tolerance = 1e-4 if precise else 0.1
    # Other tokens change how experts' work is batched, and so the rounding. A recurrent layer's leak can be as small.
    kinds = " ".join({type(module).__name__.lower() for module in model.modules()})
    rounds = ("moe" in kinds or "expert" in kinds) and "conv1d" not in kinds and not getattr(model, "_is_stateful", 0)
    isolated = torch.equal(packed, after_other) or (rounds and _distance(packed, after_other) < tolerance / 10)
    can_tell = not torch.equal(packed[:, 1:], changed[:, 1:])  # zeroed weights would hide a leak
    return isolated and can_tell and _distance(packed, alone) < tolerance


def _distance(one: torch.Tensor, other: torch.Tensor) -> float:
    one, other = (logits.float().nan_to_num(0, 0, 0).clamp(min=-1e4) for logits in (one, other))
    return float(((one - other).norm(dim=-1) / (one - one.mean(-1, keepdim=True)).norm(dim=-1)).median())


def _trial(model: Any) -> Batch:
    lengths = torch.tensor([_FIRST, _SECOND, _PADDING])
    vocabulary = min(model.get_input_embeddings().weight.shape[0], 1000)
    arrays = {
        "input_ids": (torch.arange(2 * int(lengths.sum())) * 37 + 11).view(2, -1) % (vocabulary - 1),
        "position_ids": torch.tensor([*range(_FIRST), *range(_SECOND), *[0] * _PADDING]).repeat(2, 1),
        "document_ids": torch.tensor([0, 1, -1]).repeat_interleave(lengths).repeat(2, 1),
    }
    return Batch(arrays, 0, 0, 0, 1.0, True).to(_device(model))


@contextmanager
def _trying(model: Any) -> Iterator[None]:
    """Without dropout or gradients, and leaving the model as it was."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def _once(model: Any, question: object, answer: Callable[[], T]) -> T:
    findings = _findings.setdefault(model, {})
    if question not in findings:
        findings[question] = answer()
    found: T = findings[question]
    return found


def _unwrapped(model: Any) -> Any:
    """A trial through DDP would be a collective, and one through `torch.compile` a compilation."""
    while True:
        if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            model = model.module
        elif "_orig_mod" in getattr(model, "_modules", ()):
            model = model._orig_mod
        elif hasattr(model, "config") and hasattr(model, "get_input_embeddings"):
            return model
        else:
            raise ConfigError(
                f"model_inputs needs a transformers model, not {type(model).__name__}. For your own model, "
                "use the batch's position_ids with document_ids or cu_seqlens."
            )


def _device(model: Any) -> torch.device:
    device: torch.device = model.get_input_embeddings().weight.device
    return device


def _attention(model: Any) -> str:
    return str(model.config.get_text_config()._attn_implementation)


def _reach(model: Any) -> float:
    config = model.config.get_text_config()
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    return min((window for window in windows if isinstance(window, int) and window > 0), default=torch.inf)
