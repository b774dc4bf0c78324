"""The table at the end of a run: one line for each model and target."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

from exportgate.reports.results import NOT_APPLICABLE, check_name, metrics_of

_HEADER = ("model", "target", "verdict", "checks", "nearest its limit", "size", "files", "notes")


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def grid(cells: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, str | None]]:
    """Each line, with the status that colours it."""
    if cells:
        yield from zip(aligned([_HEADER, *map(_row, cells)]), [None, *(cell["status"] for cell in cells)], strict=True)
    if any(cell.get("miniature") for cell in cells):
        yield "A miniature has random weights. It proves the graph, not any checkpoint.", None


def left_out_lines(left_out: Mapping[str, str], width: int) -> Iterator[str]:
    for option in sorted(set(left_out.values())):
        cells = ", ".join(cell for cell, needed in left_out.items() if needed == option)
        yield from textwrap.wrap(
            f"Left out ({'add ' * option.startswith('--')}{option}): {cells}",
            width,
            subsequent_indent="  ",
            break_on_hyphens=False,
        )


def _row(cell: Mapping[str, Any]) -> tuple[str, ...]:
    checks, artifact = cell["checks"], cell["artifact"]
    passed = sum(check["status"] == "passed" for check in checks)
    unfit = sum(check["message"].startswith(NOT_APPLICABLE) for check in checks)
    scores = metrics_of(cell, "test_within_budget")
    # The sizes of sound files say nothing about their answers, so they are shown only when they fail.
    telling = [check for check in checks if check["suite"] != "artifact" or check["status"] == "failed"]
    worst = max((check["worst"] for check in telling if "worst" in check), key=itemgetter("load"), default=None)
    known = [f"known failure: {check_name(check)}" for check in checks if "known_failure" in check]
    skipped = [check["message"] for check in checks if check["suite"] == "artifact" and check["status"] == "skipped"]
    absent = [message.removeprefix(NOT_APPLICABLE) for message in skipped if message.startswith(f"{NOT_APPLICABLE}it")]
    return (
        cell["model"],
        cell["target"],
        cell["status"] + ("" if cell["complete"] else " (partial)"),
        f"{passed}/{len(checks) - unfit}" + (f" ({unfit} n/a)" if unfit else ""),
        f"{worst['name']} {worst['value']:.2g} / {worst['limit']:.2g}" if worst else "-",
        f"{artifact['bytes'] / 1e6:,.1f} MB{_reduction(cell, scores)}" if artifact else "-",
        artifact["path"] if artifact else "-",
        ", ".join([*_scores(scores), *cell.get("notes", []), *absent, *known]),
    )


def _reduction(cell: Mapping[str, Any], scores: Mapping[str, float]) -> str:
    if cell.get("precision", "fp32") == "fp32" or "size_ratio" not in scores:
        return ""
    return f" (from {scores['fp32_mb']:,.1f}, {scores['size_ratio'] - 1:+.0%})"


def _scores(scores: Mapping[str, float]) -> Iterator[str]:
    for rate in ("cer", "wer"):
        if f"transcript_{rate}" in scores:
            yield f"{rate.upper()} {scores[f'transcript_{rate}']:.1%} (PyTorch {scores[f'reference_{rate}']:.1%})"
