"""A cell's loss in its task's own measure, its speed and its size, in words."""

import statistics

from exportgate.metrics.measure import figure
from exportgate.reports.cell import CellReport
from exportgate.timing.race import ratio
from exportgate.verdict.outcome import Outcome

_WORDS = {"mean_kl": "KL", "wer": "WER", "cer": "CER", "top1": "top-1"}


def digits(value: float) -> str:
    """Three that count, with no exponent for everyday sizes."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def score_check(cell: CellReport) -> Outcome | None:
    """Return the check that holds the cell's score: that on the user's own inputs, where there is one."""
    for name in ("test_own_inputs_within_budget", "test_within_budget"):
        outcome = cell.outcome(name)
        if outcome and _main_metric(cell, outcome):
            return outcome
    return None


def measure(cell: CellReport) -> tuple[str, float | None] | None:
    """Return the name and the value of the cell's score. A value that is not finite is None."""
    outcome = score_check(cell)
    name = outcome and _main_metric(cell, outcome)
    return (name, outcome.metrics[name]) if outcome and name else None


def word_for(name: str) -> str:
    return _WORDS.get(name, name.replace("_", " "))


def quality(cell: CellReport) -> str:
    """Against the source, such as "cosine 0.9993"."""
    if (found := measure(cell)) is None:
        return "-"
    name, value = found
    return f"{word_for(name)} {f'{value:.1%}' if name in ('wer', 'cer') and value is not None else figure(value)}"


def request_ms(cell: CellReport) -> float | None:
    """In turns with the model's other artifacts."""
    times = cell.about.get("in_turns", {}).get("ms")
    return statistics.geometric_mean(times) if times else None


def against_pytorch(cell: CellReport) -> str:
    turns = cell.about.get("in_turns", {})
    return f"{ratio(turns['pytorch_ms'], turns['ms']).ratio:.2f}x PyTorch" if turns.get("pytorch_ms") else ""


def speed(cell: CellReport) -> str:
    times, beside = cell.metrics("test_latency"), against_pytorch(cell)
    # A budget or a baseline keeps its own length, while the turns are at that of the user's inputs.
    if beside and (length := cell.about["in_turns"]["workload"]["prompt_tokens"]) != _timed_length(cell):
        beside += f" at {length} tokens"
    beside = f" ({beside})" * bool(beside)
    if "decode_ms" in times:
        return f"{digits(times['first_token_ms'])} ms + {digits(times['decode_ms'])}/token{beside}"
    return f"{digits(times['latency_ms'])} ms{beside}" if "latency_ms" in times else "-"


def _timed_length(cell: CellReport) -> int | None:
    length: int | None = cell.details("test_latency").get("workload", {}).get("prompt_tokens")
    return length


def megabytes(cell: CellReport) -> float:
    """Of its graphs and weights."""
    return float(cell.metrics("test_within_budget").get("size_mb") or cell.about["artifact"]["bytes"] / 1e6)


def size(cell: CellReport) -> str:
    scores = cell.metrics("test_within_budget")
    if cell.about.get("precision", "fp32") == "fp32" or "size_ratio" not in scores:
        return f"{megabytes(cell):,.1f} MB"
    return f"{scores['size_mb']:,.1f} MB (from {scores['fp32_mb']:,.1f}, {scores['size_ratio'] - 1:+.0%})"


def _main_metric(cell: CellReport, outcome: Outcome) -> str | None:
    """Return the first of its task's metrics that a check has measured."""
    return next((name for name in cell.about.get("measures", ()) if name in outcome.metrics), None)
