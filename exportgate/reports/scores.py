"""A quality check's score in words, from its entry in report.json."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from exportgate.metrics.measure import figure as figure

Entry = Mapping[str, Any]
_OF_KINDS = {"mean_kl": "KL", "p99_kl": "KL, 99th percentile", "top1": "top-1", "perplexity_ratio": "perplexity ratio"}
_SHOWN = 3


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def with_interval(sample: Entry, name: str) -> str:
    if name not in sample["metrics"]:
        return "-"
    value, interval = figure(sample["metrics"][name]), sample.get("intervals", {}).get(name)
    return f"{value} ({' to '.join(map(figure, interval))})" if interval else value


def kind_rows(check: Entry) -> list[tuple[str, ...]]:
    """A header, each kind, and all of them together if their metrics are there."""
    kinds = {**check.get("kinds", {}), **({"all": check} if "metrics" in check else {})}
    rows = [
        (kind, str(each["inputs"]), f"{each['positions']:,}", *(with_interval(each, name) for name in _OF_KINDS))
        for kind, each in kinds.items()
    ]
    return [("kind", "texts", "tokens", *_OF_KINDS.values()), *rows] if "kinds" in check else []


def kind_lines(check: Entry) -> list[str]:
    return aligned(kind_rows(check))


def passage_lines(check: Entry) -> Iterator[str]:
    """In each of the worst passages, the worst position."""
    for passage in check.get("passages", ())[:_SHOWN]:
        tokens = passage["tokens"]
        at = max(range(len(tokens)), key=lambda index: tokens[index]["kl"])
        before, worst = passage["after"] + "".join(each["text"] for each in tokens[:at]), tokens[at]
        yield f"{passage['kind']}, KL {figure(passage['mean_kl'])}, and {figure(worst['kl'])} after {before[-60:]!r}"
        for side in ("reference", "artifact"):
            yield f"  {side + ':':<12}{worst[side]!r} ({worst[f'{side}_p']:.0%})"


def example_lines(check: Entry) -> Iterator[str]:
    for example in check.get("examples", ())[:_SHOWN]:
        yield from (
            f"{label + ':':<12}{text[:200]!r}" for label, text in example.items() if label not in ("image", "from")
        )
