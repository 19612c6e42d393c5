"""How a batch, and a table of facts, look in a notebook."""

import html
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from stepfeed.batch.arrays import as_numpy
from stepfeed.errors import printable

if TYPE_CHECKING:
    from stepfeed.batch.batch import Batch

_MOST_ROWS, _MOST_FACTS, _COLUMNS, _ROW = 16, 40, 640, 12
_COLOURS = ("#0000", "#8b94a3", "#b4bbc6", "#2fa772", "#6cc9a0")  # padding; then two shades each, by span


def table(title: str, facts: Mapping[str, object]) -> str:
    def cell(value: object) -> str:
        return f'<td style="text-align:left">{html.escape(printable(str(value)[:300]))}</td>'

    rows = [f"<tr>{cell(name)}{cell(value)}</tr>" for name, value in facts.items()]
    more = f"<tr>{cell(f'and {len(rows) - _MOST_FACTS} more')}</tr>" * (len(rows) > _MOST_FACTS)
    return f"<b>{html.escape(title)}</b><table>{''.join(rows[:_MOST_FACTS])}{more}</table>"


def batch_html(batch: "Batch") -> str:
    facts = {key: f"{list(np.shape(value))} {getattr(value, 'dtype', '')}" for key, value in batch.items()}
    title = f"Batch of step {batch.step}, epoch {batch.epoch}"
    if not {"document_ids", "labels"} <= facts.keys():
        return table(title, facts)
    documents, targets = as_numpy(batch["document_ids"]), as_numpy(batch.loss_mask)
    facts["spans"] = f"{len(batch.places()):,}, filling {(documents >= 0).mean():.1%}"
    facts["targets"] = f"{targets.sum():,} here, of {batch.loss_tokens:,} in the step"
    kinds = np.where(documents < 0, 0, 1 + 2 * targets + documents % 2)[:_MOST_ROWS]
    kinds = kinds[:, np.arange(_COLUMNS) * kinds.shape[1] // _COLUMNS]
    boxes = [
        f'<rect x="{start}" y="{row * _ROW}" width="{size}" height="{_ROW - 2}" fill="{_COLOURS[own[start]]}"/>'
        for row, own in enumerate(kinds)
        for starts in [np.flatnonzero(np.diff(own, prepend=-1))]
        for start, size in zip(starts, np.diff(starts, append=_COLUMNS), strict=True)
    ]
    picture = f'<svg width="{_COLUMNS}" height="{len(kinds) * _ROW}">{"".join(boxes)}</svg>'
    key = f"The first {len(kinds)} rows. Green is trained on, and the shade changes with each span."
    return f"{table(title, facts)}{picture}<p>{key}</p>"
