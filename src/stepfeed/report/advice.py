"""Turns a check's figures into what to do."""

from collections.abc import Iterator

from stepfeed.report.figures import Advice, Findings, SourceFigures

_MANY_PASSES, _FEW_STEPS = 4, 10
_MANY_DUPLICATES, _MANY_UNKNOWN, _LOW_FILL, _LOW_SUPERVISED = 0.01, 0.001, 0.9, 0.05


def advise(findings: Findings, of_prompts: bool) -> Iterator[Advice]:
    for source in findings.sources:
        for text in _of_prompts(source) if of_prompts else _of_documents(source, findings):
            yield Advice("warning", f"{source.label}: {text}")
        for text in _of_repeats(source):
            yield Advice("warning", f"{source.label}: {text}")
        if source.split == "train" and source.passes is not None and source.passes < 1:
            yield Advice("note", f"{source.label}: the run sees {source.passes:.1%} of it.")
    is_whole = bool(findings.mixture) and all((source.passes or 1) >= 1 for source in findings.sources)
    if is_whole and findings.steps is not None and 0 < findings.steps < _FEW_STEPS:
        yield Advice(
            "note", f"The run is only {findings.steps} step(s). For more, make steps smaller or the run longer."
        )
    elif findings.fill is not None and findings.fill < _LOW_FILL:
        unpacked = any(source.packing == "none" for source in findings.sources)
        remedy = "Set packing to whole, or set pad_to_multiple_of" if unpacked else "Try another seq_len or batch_size"
        yield Advice("warning", f"{1 - findings.fill:.0%} of all positions are padding. {remedy}.")
    if findings.sampled:
        yield Advice(
            "note", "Counts are of a sample, which misses most duplicates and rare faults. Totals are estimates."
        )


def _of_documents(source: SourceFigures, findings: Findings) -> Iterator[str]:
    if source.bad.count and findings.ok:
        yield f"{source.bad.count:,} bad record(s) are left out. Mend them, unless you can do without."
    if cut := source.truncated.count + source.dropped.count:
        yield (
            f"{cut:,} of {source.documents:,} documents are truncated or dropped, which loses "
            f"{100 * source.lost_targets / max(source.targets + source.lost_targets, 1):.3g}% of the targets. "
            f"Raise seq_len from {findings.seq_len:,}: "
            f"99% fit in {source.lengths['p99']:,}, and all in {source.lengths['max']:,}."
            if source.lengths["max"] > findings.seq_len
            else f"{cut:,} document(s) have no target, and are dropped. Check their masks."
        )
    if source.special_text.count:
        yield (
            f"{source.special_text.count:,} record(s) spell out a special token, and the model will see the real "
            "token. If it is only quoted there, set escape_special_tokens."
        )
    if source.unknown_rate > _MANY_UNKNOWN:
        yield f"{source.unknown_rate:.2%} of the tokens are unknown ones. Check that the tokenizer suits the text."
    if source.kept_tokens and not source.images and source.supervised_share < _LOW_SUPERVISED:
        yield f"only {source.supervised_share:.1%} of the tokens are trained on. See the masks with `stepfeed explain`."
    if source.passes and source.passes > _MANY_PASSES:
        yield f"the run repeats it {source.passes:,.1f} times. If that is not meant, lower its weight or the steps."
    if source.share_read == 1 and not source.documents:
        yield "no document is left of it. Check its records, its transform and val_fraction."


def _of_prompts(source: SourceFigures) -> Iterator[str]:
    if rejected := source.bad.count + source.dropped.count:
        yield f"{rejected:,} prompt(s) are bad or fill seq_len, and give no episode. Mend them, or raise seq_len."
    if source.truncated.count:
        yield f"{source.truncated.count:,} prompt(s) leave less room than max_new_tokens. Raise seq_len."


def _of_repeats(source: SourceFigures) -> Iterator[str]:
    if source.duplicates.count > _MANY_DUPLICATES * source.documents:
        share = source.duplicates.count / source.documents
        yield f"{share:.1%} of its documents are exact copies of others. Remove them, unless that is meant."
    if source.overlap.count:
        yield (
            f"{source.overlap.count:,} of {source.documents:,} documents are in the training data too, which "
            "flatters the validation figures. Remove them from one side."
        )
