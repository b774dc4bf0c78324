"""A quality check's score in words, from the details that its outcome has in report.json."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from exportgate.metrics.measure import figure
from exportgate.reports.formatting import in_columns
from exportgate.reports.metric_words import word_for

# A check's details, or those of one kind of text within them.
ScoreDetails = Mapping[str, Any]

# The columns of the table by kind of text: each metric, with its heading.
_KIND_COLUMNS = {
    "mean_kl": "KL",
    "p99_kl": "KL, 99th percentile",
    "top1": "top-1 agreement",
    "perplexity_ratio": "perplexity ratio",
}
# How many passages or examples a message has, and how many characters it quotes of each.
_SHOWN = 3
_QUOTED_CONTEXT = 60
_QUOTED_EXAMPLE = 200


def with_interval(sample: ScoreDetails, name: str) -> str:
    """Return a metric's value, followed by its confidence interval if it has one."""
    if name not in sample["metrics"]:
        return "-"
    value = figure(sample["metrics"][name])
    interval = sample.get("intervals", {}).get(name)
    if not interval:
        return value
    return f"{value} ({' to '.join(map(figure, interval))})"


def kind_rows(check: ScoreDetails, metrics: Sequence[str] = tuple(_KIND_COLUMNS)) -> list[tuple[str, ...]]:
    """Return the table by kind of text: a header, each kind, and all of them together if their metrics are there."""
    if "kinds" not in check:
        return []
    samples = dict(check["kinds"])
    if "metrics" in check:
        samples["all"] = check
    rows = [("kind", "texts", "tokens", *(_KIND_COLUMNS[name] for name in metrics))]
    for kind, sample in samples.items():
        values = [with_interval(sample, name) for name in metrics]
        rows.append((word_for(kind), str(sample["inputs"]), f"{sample['positions']:,}", *values))
    return rows


def kind_lines(check: ScoreDetails) -> list[str]:
    """Return the table by kind of text as lines for the terminal, which has room for one metric."""
    return in_columns(kind_rows(check, metrics=["mean_kl"]))


def passage_lines(check: ScoreDetails) -> Iterator[str]:
    """Yield the worst position of each of the worst passages, with each side's likeliest next token there."""
    for passage in check.get("passages", ())[:_SHOWN]:
        tokens = passage["tokens"]
        divergences = [token["kl"] for token in tokens]
        worst_index = divergences.index(max(divergences))
        worst = tokens[worst_index]
        before = passage["after"] + "".join(token["text"] for token in tokens[:worst_index])
        context = before[-_QUOTED_CONTEXT:]
        kind = word_for(passage["kind"])
        yield f"{kind}, KL {figure(passage['mean_kl'])}, and {figure(worst['kl'])} after {context!r}"
        for side in ("reference", "artifact"):
            probability = worst[f"{side}_p"]
            yield f"  {side + ':':<12}{worst[side]!r} ({probability:.0%})"


def example_lines(check: ScoreDetails) -> Iterator[str]:
    """Yield the inputs on which the two sides differ most, with each side's answer."""
    for example in check.get("examples", ())[:_SHOWN]:
        for label, text in example.items():
            if label not in ("image", "from"):
                yield f"{label + ':':<12}{text[:_QUOTED_EXAMPLE]!r}"
