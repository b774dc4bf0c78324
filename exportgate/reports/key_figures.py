"""The three figures by which a cell is shown and ranked: its quality against the source, its speed and its size."""

import statistics
from dataclasses import dataclass

from exportgate.metrics.measure import figure
from exportgate.reports.cell import CellReport
from exportgate.reports.formatting import digits
from exportgate.timing.race import ratio
from exportgate.verdict.outcome import Outcome
from exportgate.verdict.roles import Role

_METRIC_WORDS = {"mean_kl": "KL", "wer": "WER", "cer": "CER", "top1": "top-1"}
_SHOWN_AS_PERCENT = ("wer", "cer")


@dataclass(frozen=True)
class MainScore:
    """A cell's quality, in the first of its task's metrics that was measured."""

    metric: str
    # None stands for a value that is not finite.
    value: float | None
    # The check that measured it.
    outcome: Outcome


def main_score(cell: CellReport) -> MainScore | None:
    """Return a cell's score on the user's own inputs if it has one, or else that on the built-in inputs."""
    for check in (Role.OWN_SCORE, Role.SCORE):
        outcome = cell.outcome(check)
        if outcome is None:
            continue
        for metric in cell.about.get("measures", ()):
            if metric in outcome.metrics:
                return MainScore(metric, outcome.metrics[metric], outcome)
    return None


def word_for(metric: str) -> str:
    """Return a metric's name as people write it."""
    return _METRIC_WORDS.get(metric, metric.replace("_", " "))


def quality(cell: CellReport) -> str:
    """Return a cell's main score in words, such as "cosine 0.9993"."""
    score = main_score(cell)
    if score is None:
        return "-"
    if score.metric in _SHOWN_AS_PERCENT and score.value is not None:
        return f"{word_for(score.metric)} {score.value:.1%}"
    return f"{word_for(score.metric)} {figure(score.value)}"


def request_ms(cell: CellReport) -> float | None:
    """Return the time of one request, if it was timed interleaved with the model's other artifacts."""
    times = cell.interleaved.get("ms")
    return statistics.geometric_mean(times) if times else None


def against_pytorch(cell: CellReport) -> str:
    """Return a cell's speed-up in words, such as "2.00x PyTorch", or "" if PyTorch was not timed."""
    pytorch_times = cell.interleaved.get("pytorch_ms")
    if not pytorch_times:
        return ""
    speedup = ratio(pytorch_times, cell.interleaved["ms"]).ratio
    return f"{speedup:.2f}x PyTorch"


def speed(cell: CellReport) -> str:
    """Return a cell's latency in words, with its speed-up if that is known."""
    times = cell.metrics(Role.LATENCY)
    if "decode_ms" in times:
        latency = f"{digits(times['first_token_ms'])} ms + {digits(times['decode_ms'])}/token"
    elif "latency_ms" in times:
        latency = f"{digits(times['latency_ms'])} ms"
    else:
        return "-"
    speedup = against_pytorch(cell)
    if not speedup:
        return latency
    # The latency is timed at the prompt length of a budget or a baseline, the speed-up at that of the user's inputs.
    latency_length = cell.details(Role.LATENCY).get("workload", {}).get("prompt_tokens")
    speedup_length = cell.interleaved["workload"]["prompt_tokens"]
    if speedup_length != latency_length:
        speedup += f" at {speedup_length} tokens"
    return f"{latency} ({speedup})"


def megabytes(cell: CellReport) -> float:
    """Return the size of a cell's graphs and weights, or of all its files if that was not measured."""
    measured = cell.metrics(Role.SCORE).get("size_mb")
    return float(measured or cell.about["artifact"]["bytes"] / 1e6)


def size(cell: CellReport) -> str:
    """Return a cell's size in words, with what its rounding saves against fp32."""
    metrics = cell.metrics(Role.SCORE)
    if cell.precision == "fp32" or "size_ratio" not in metrics:
        return f"{megabytes(cell):,.1f} MB"
    return f"{metrics['size_mb']:,.1f} MB (from {metrics['fp32_mb']:,.1f}, {metrics['size_ratio'] - 1:+.0%})"
