"""Checks a span's hidden states, wherever they came from, and converts them."""

from typing import Any

import numpy as np

from stepfeed.documents import Array
from stepfeed.engines.engine import HiddenStates, Invalid
from stepfeed.tensor_files import DTYPES

_FP8 = DTYPES["F8_E4M3"]
_SAMPLE = 64  # so many values at the end of a state show whether it is zero
_LARGEST_FP8 = np.float32(448)
_FROM_FP8 = np.arange(256, dtype=np.uint8).view(_FP8).astype(np.float32)  # faster than a cast


def check_form(states: HiddenStates, ids: Array, layer_count: int, hidden: int) -> None:
    """Raise `Invalid` unless the states have the span's token ids, and the right shape and type."""
    if not np.array_equal(states.token_ids, ids):
        raise Invalid(f"the token ids do not match the span's: {_describe_mismatch(states.token_ids, ids)}")
    values = states.values
    scales = states.scales
    expected = (len(ids), layer_count, hidden)
    if values.shape != expected:
        hint = (
            "Start the server with --no-enable-prefix-caching --no-enable-chunked-prefill"
            if values.shape[1:] == expected[1:]
            else "Check that they are from this model, with the teacher's layers and the last one"
        )
        raise Invalid(f"the states have the shape {list(values.shape)}, not {list(expected)}. {hint}")
    if values.dtype.kind == "i" or (values.dtype == _FP8) != (scales is not None):
        raise Invalid(f"the states are {values.dtype.name}, {'without' if scales is None else 'with'} scales")
    if scales is not None and scales.shape not in ((len(ids), 1, 1), (len(ids), layer_count, 1)):
        raise Invalid(f"the scales have the shape {list(scales.shape)}")
    _check_written(values, ids)


def _check_written(values: Array, ids: Array) -> None:
    """Refuse zeros where a model has none. Only a padding token, whose embedding may be zero, can begin with them."""
    is_written: Any = values[:, :, -_SAMPLE:].any(axis=2)
    if not is_written.any(axis=0).all():
        which = "the states" if not is_written.any() else "the states of a layer"
        raise Invalid(f"{which} are all zero, so they were probably never written")
    is_missing = ~is_written[:, -1] & np.logical_or.accumulate(ids != ids[0])
    if is_missing.any():
        raise Invalid(f"the states of token {is_missing.argmax()} are all zero, so they were probably never written")


def restored(states: HiddenStates, dtype: np.dtype[Any]) -> Array:
    """Return the values in `dtype`. Finiteness is checked after the cast, in which a large value can overflow."""
    with np.errstate(all="ignore"):
        values = (states.values if states.scales is None else _as_float32(states)).astype(dtype, copy=False)
    if not is_finite(values):
        hint = ", perhaps too large for float16" if dtype == np.float16 else ""
        raise Invalid(f"the states hold non-finite values{hint}")
    return values


def quantized(states: HiddenStates) -> HiddenStates:
    """Return the states in FP8, scaled by token and layer, since layers can differ in size by thousands of times."""
    with np.errstate(all="ignore"):
        values = _as_float32(states)
        scales = np.maximum(np.abs(values).max(axis=2, keepdims=True), np.float32(1e-30)) / _LARGEST_FP8
        values /= scales
        return HiddenStates(states.token_ids, values.astype(_FP8), scales)


def is_finite(values: Array) -> bool:
    """Test the bits, six times as fast as `np.isfinite`: infinities and NaNs are the largest numbers of each sign."""
    signed, unsigned = (f"{kind}{values.itemsize}" for kind in "iu")
    limits = np.array([np.inf, -np.inf], values.dtype)
    return bool(
        values.view(signed).max(initial=0) < limits.view(signed)[0]
        and values.view(unsigned).max(initial=0) < limits.view(unsigned)[1]
    )


def _as_float32(states: HiddenStates) -> Array:
    if states.values.dtype == _FP8:
        values: Array = _FROM_FP8.take(states.values.view(np.uint8), mode="wrap")
    else:
        values = states.values.astype(np.float32)
    return values if states.scales is None else np.multiply(values, states.scales, out=values)


def _describe_mismatch(actual: Array, ids: Array) -> str:
    if actual.shape != ids.shape:
        return f"there are {actual.size}, not {len(ids)}"
    position = int((actual != ids).argmax())
    return f"token {position} is {actual[position]}, not {ids[position]}"
