"""`Batch`: one rank's rows of one step."""

import dataclasses
import itertools
from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stepfeed.documents import IGNORE, Array, offsets_of
from stepfeed.errors import ConfigError, check_int


@dataclass(eq=False, repr=False)
class Batch(MutableMapping[str, Any]):
    """A mapping of `[rows, seq_len]` int64 arrays, which the caller owns and may change.

    `input_ids` holds the pad id on padding. `labels` are unshifted, with -100 on padding, on unsupervised tokens and
    on each span's first token. `position_ids` restart with each span. `document_ids` number a row's spans, with -1
    on padding.
    """

    _arrays: dict[str, Any]
    step: int
    epoch: int
    loss_tokens: int
    """The targets of the whole step, over all ranks."""
    loss_divisor: float
    """What to divide a summed loss by, when gradients are averaged over ranks."""
    packed: bool
    """Whether the feed may put several documents in a row. The same on every rank and at every step."""
    fields: dict[str, list[Any]] = field(default_factory=dict)
    """For each of the feed's `keep_fields`, one value per span, row by row. None where the record has none."""

    def __getitem__(self, key: str) -> Any:
        return self._arrays[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._arrays[key] = value

    def __delitem__(self, key: str) -> None:
        del self._arrays[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __copy__(self) -> "Batch":
        return dataclasses.replace(self, _arrays=dict(self._arrays))

    def __repr__(self) -> str:
        shapes = ", ".join(f"{key}={list(np.shape(value))}" for key, value in self.items())
        return f"Batch(step={self.step}, epoch={self.epoch}, loss_tokens={self.loss_tokens}, {shapes})"

    @property
    def loss_mask(self) -> Any:
        return self["labels"] != IGNORE

    @property
    def token_mask(self) -> Any:
        return self["document_ids"] >= 0

    @property
    def cu_seqlens(self) -> Any:
        """Span boundaries in the flattened rows, as int32, for variable-length attention.

        A row's padding counts as one more span, so the last entry is `rows * seq_len`.
        """
        documents = self["document_ids"]
        on_host = _on_host(documents)
        starts = np.ones(on_host.shape, np.bool_)
        starts[:, 1:] = on_host[:, 1:] != on_host[:, :-1]
        edges = np.append(np.flatnonzero(starts), starts.size).astype(np.int32)
        return edges if isinstance(documents, np.ndarray) else import_torch().from_numpy(edges).to(documents.device)

    def split(self, rows: int) -> list["Batch"]:
        """Micro-batches of up to `rows` rows. They are views, and keep the whole step's counts."""
        rows = check_int("The rows of a micro-batch", rows, 1)
        return self.cut([*range(0, len(self["input_ids"]), rows), len(self["input_ids"])])

    def cut(self, edges: Sequence[int]) -> list["Batch"]:
        """As `split`, into the rows between each edge and the next."""
        spans = offsets_of(_on_host(self["document_ids"]).max(axis=1) + 1) if self.fields else np.empty(0)
        micros = []
        for start, stop in itertools.pairwise(edges):
            arrays = {key: value[start:stop] for key, value in self.items()}
            fields = {name: values[spans[start] : spans[stop]] for name, values in self.fields.items()}
            micros.append(dataclasses.replace(self, _arrays=arrays, fields=fields))
        return micros

    def to(self, device: Any, *, non_blocking: bool = False) -> "Batch":
        """A copy with torch tensors on `device`. A copy to a GPU overlaps the work that is queued there."""
        import_torch()
        from stepfeed.batch.copies import copied

        return dataclasses.replace(self, _arrays=copied(self._arrays, device, non_blocking))

    def model_inputs(self, model: Any, *, attend_across: bool = False, labels: bool = True) -> dict[str, Any]:
        """Keyword arguments with which a transformers model keeps documents apart and divides by `loss_divisor`.

        The first call tries the model on a few tokens, and raises `ConfigError` if it cannot do either.
        `attend_across=True` lets a row's documents see each other, which any model can. `labels=False` leaves the
        loss to the caller.
        """
        import_torch()
        from stepfeed.batch.model_inputs import model_inputs

        return model_inputs(self, model, attend_across, labels)


def _on_host(array: Any) -> Array:
    return array if isinstance(array, np.ndarray) else np.asarray(array.cpu())


def import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise ConfigError('torch is not installed. Install it, or pass tensors="numpy" to the feed.') from None
    return torch
