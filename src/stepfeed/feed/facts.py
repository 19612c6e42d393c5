"""What a feed can say of itself without reading any data."""

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stepfeed.feed.feed import Feed


def facts_of(feed: "Feed") -> dict[str, object]:
    ends = [
        f"{most:,} {unit}" for most, unit in ((feed._epochs, "pass(es)"), (feed._max_steps, "steps")) if most < math.inf
    ]
    tokenizer, weights = feed._arguments["tokenizer"], feed._timeline.phases.at(feed.step).weights
    facts: dict[str, object] = {
        "a step": f"{feed.batch_size:,} rows of {feed.seq_len:,}, over {feed.world_size} rank(s)",
        "length": " or ".join(ends) or "endless",
        "next step": feed.step,
        "tokenizer": getattr(tokenizer, "name_or_path", tokenizer) or (feed._tokenizer and "the processor's"),
        "teacher": feed.teacher,
    }
    if (stats := feed._stats).steps:
        facts["so far"] = f"{stats.steps:,} steps, {stats.loss_tokens:,} targets, {stats.seconds_waited:.1f} s waited"
    for number, pool in enumerate(feed._numbered):
        share = f", {weights[number] / sum(weights):.1%} of the rows" if weights and number < len(weights) else ""
        for name, files in zip(pool.names, pool._files, strict=True) if pool else ():
            size = sum(file.size for file in files) / 1e6
            facts[f"source {name}"] = f"{len(files):,} file(s), {size:,.1f} MB, packing {pool and pool.packing}{share}"
    return {name: value for name, value in facts.items() if value is not None}
