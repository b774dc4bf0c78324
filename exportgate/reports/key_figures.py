"""The three figures by which a cell is shown and ranked: its quality, its speed and its size."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from exportgate.core.quantities import size_in_words
from exportgate.metrics.measure import figure
from exportgate.reports.cell import CellReport
from exportgate.reports.formatting import digits
from exportgate.reports.metric_words import word_for
from exportgate.timing.race import ratio
from exportgate.verdict.outcome import Outcome
from exportgate.verdict.roles import Role

_SHOWN_AS_PERCENT = ("wer", "cer", "own_transcript_wer", "own_transcript_cer")


@dataclass(frozen=True)
class MainScore:
    """A cell's quality against its source, in the first of its task's metrics that was measured."""

    metric: str
    # None stands for a value that is not finite.
    value: float | None
    # The check that measured it.
    outcome: Outcome


def main_score(cell: CellReport) -> MainScore | None:
    """Return a cell's score on the user's own inputs if it has one, or else that on the built-in inputs."""
    for check in (Role.OWN_SCORE, Role.SCORE, Role.SERVED_OWN_SCORE, Role.SERVED_SCORE):
        outcome = cell.outcome(check)
        if outcome is None:
            continue
        for metric in cell.about.get("measures", ()):
            if metric in outcome.metrics:
                return MainScore(metric, outcome.metrics[metric], outcome)
    return None


def headline_labels(cell: CellReport) -> Mapping[str, Any] | None:
    """Return the details of a cell's score against the user's labels, if it has one that reports lead with."""
    labels: Mapping[str, Any] | None = cell.details(Role.OWN_SCORE).get("labels")
    return labels if labels and labels["is_headline"] else None


def quality(cell: CellReport) -> str:
    """Return a cell's score in words: "accuracy 0.94 (source 0.95)" with labels, and otherwise "cosine 0.9993"."""
    labels = headline_labels(cell)
    if labels is None:
        return against_source(cell)
    metric = labels["metric"]
    of_artifact, of_source = (labels["sides"][side]["metrics"][metric] for side in ("artifact", "source"))
    return f"{word_for(metric)} {_shown(metric, of_artifact)} (source {_shown(metric, of_source)})"


def against_source(cell: CellReport) -> str:
    """Return how near a cell is to its source in words, such as "cosine 0.9993"."""
    score = main_score(cell)
    if score is None:
        return "-"
    return f"{word_for(score.metric)} {_shown(score.metric, score.value)}"


def _shown(metric: str, value: float | None) -> str:
    return f"{value:.1%}" if metric in _SHOWN_AS_PERCENT and value is not None else figure(value)


def request_ms(cell: CellReport) -> float | None:
    """Return the time of one request, if it was timed interleaved with the model's other artifacts."""
    times = cell.interleaved.get("ms")
    return statistics.geometric_mean(times) if times else None


def against_pytorch(cell: CellReport) -> str:
    """Return a cell's speed-up in words, such as "2.00x PyTorch's speed", or "" if PyTorch was not timed."""
    pytorch_times = cell.interleaved.get("pytorch_ms")
    if not pytorch_times:
        return ""
    speedup = ratio(pytorch_times, cell.interleaved["ms"]).ratio
    return f"{speedup:.2f}x PyTorch's speed"


def speed(cell: CellReport) -> str:
    """Return a cell's time in words: that of each generated token, or else that of a whole request."""
    times = cell.metrics(Role.LATENCY)
    if "decode_ms" in times:
        return f"{digits(times['decode_ms'])} ms/token"
    if "latency_ms" in times:
        return f"{digits(times['latency_ms'])} ms"
    return "-"


def megabytes(cell: CellReport) -> float:
    """Return the size of a cell's graphs and weights. If it was never opened, that is of all its files."""
    artifact = cell.about["artifact"]
    if "model_bytes" in artifact:
        return float(artifact["model_bytes"] / 1e6)
    # A cell whose verdict is reused is not opened, but has its earlier measurement.
    return float(cell.metrics(Role.SCORE).get("size_mb") or artifact["bytes"] / 1e6)


def size(cell: CellReport) -> str:
    """Return a cell's size in words."""
    return size_in_words(megabytes(cell) * 1e6)
