"""Figures in words, the same for the terminal and the page."""

from stepfeed.documents import Span
from stepfeed.report.charts import short
from stepfeed.report.figures import Findings, SourceFigures


def overall(findings: Findings) -> dict[str, str]:
    about, figures = "about " * findings.sampled, {}
    if findings.steps is not None:
        figures["steps"] = "about " * (not findings.steps_are_exact) + f"{findings.steps:,}"
    elif findings.mixture:
        figures["steps"] = "endless"
    if tokens := sum(
        one.tokens / one.share_read for one in findings.sources if one.split == "train" and one.share_read
    ):
        figures["tokens in a pass"] = about + short(tokens)
    if findings.fill is not None:
        figures["fill"] = f"{findings.fill:.1%}"
        figures["cache"] = f"{about}{_bytes(findings.cache_bytes)}"
    if findings.teacher_bytes:
        figures["teacher's cache"] = f"about {_bytes(findings.teacher_bytes)}"
    return figures


def of_source(source: SourceFigures) -> dict[str, str]:
    records = f"{source.records:,} in {source.files:,} file(s)"
    figures = {"records": records + (f", {source.filtered:,} of them filtered out" if source.filtered else "")}
    if source.share_read < 1:
        figures["records"] += f": about {source.share_read * 100:.3g}% of the source"
    figures["documents"] = f"{source.documents:,}" + (f", with {source.images:,} images" if source.images else "")
    figures["tokens"] = f"{source.tokens:,}" + (f", {source.supervised_share:.1%} supervised" if source.targets else "")
    if source.lengths:
        figures["lengths"] = ", ".join(f"{name} {length:,}" for name, length in source.lengths.items())
    if source.kept_tokens:
        figures["unknown tokens"] = f"{source.unknown_rate * 100:.3g}%"
        figures["packing"] = source.packing
        if source.split == "train":
            figures["passes"] = "endless" if source.passes is None else f"{source.passes:,.4g}"
    return figures


def of_episode(span: Span) -> str:
    """Empty for a span of a feed."""
    if (versions := getattr(span, "versions", None)) is None:
        return ""
    said = "group {0.group}, reward {0.reward:g}, advantage {0.advantage:+.2f}, version {1}, ended by {0.stop_reason}"
    return said.format(span, " to ".join(map(str, dict.fromkeys(versions))))


def _bytes(count: int) -> str:
    number = short(count)
    return f"{number[:-1]} {number[-1]}B" if number[-1].isalpha() else f"{number} B"
