"""The table at the end of a run, with one row for each model and target, and the lines below it."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from exportgate.core.private import private
from exportgate.reports import measures
from exportgate.reports.cell import CellReport
from exportgate.reports.measures import digits
from exportgate.reports.recommendation import recommendation
from exportgate.reports.scores import aligned, figure, with_interval
from exportgate.verdict.outcome import Outcome, Status

HEADER = ("model", "target", "verdict", "checks", "task", "against source", "speed", "size", "files", "notes")
MINIATURES = "A miniature has random weights. It proves the graph, not any checkpoint."
# Checks with these statuses are counted beside "passed/judged", and not in it.
_COUNTED_APART = (Status.INCONCLUSIVE, Status.ACCEPTED, Status.NOT_CHECKED, Status.MEASURED, Status.NOT_APPLICABLE)


def grid(cells: Sequence[CellReport]) -> Iterator[tuple[str, str | None]]:
    """Yield each line, with the status that colours it."""
    if cells:
        yield from zip(aligned([HEADER, *map(row, cells)]), [None, *(cell.status for cell in cells)], strict=True)
    if any(cell.about.get("miniature") for cell in cells):
        yield MINIATURES, None
    for line in (*filter(None, map(repeat_line, cells)), *score_lines(cells), *verdict_lines(cells)):
        yield line, None


def by_model(cells: Sequence[CellReport]) -> dict[str, list[CellReport]]:
    models: dict[str, list[CellReport]] = {}
    for cell in cells:
        models.setdefault(cell.model, []).append(cell)
    return models


def recommendations(cells: Sequence[CellReport]) -> Iterator[str]:
    return (line for group in by_model(cells).values() for line in recommendation(group))


def score_lines(cells: Sequence[CellReport]) -> Iterator[str]:
    """Yield what each rounded export of a real model loses."""
    for cell in cells:
        if cell.about.get("precision", "fp32") == "fp32" or cell.about.get("miniature"):
            continue
        for check in ("test_within_budget", "test_own_inputs_within_budget"):
            score = {**cell.details(check), "metrics": cell.metrics(check)}
            if names := [name for name in score.get("intervals", ()) if name != "kind_kl"]:
                found = ", ".join(f"{name} {with_interval(score, name)}" for name in names)
                yield f"{cell.id} on {score.get('covers') or score['inputs']}: {found}"
            if kinds := score.get("kinds"):
                each = (f"{kind} {figure(sample['metrics']['mean_kl'])}" for kind, sample in kinds.items())
                yield f"  mean_kl by kind: {', '.join(each)}"


def repeat_line(cell: CellReport) -> str:
    """Return a line that names the failures which are not shown, since they repeat an earlier one's cause."""
    repeats = [outcome for outcome in cell.checks if outcome.repeats]
    if not repeats:
        return ""
    causes = " and ".join(dict.fromkeys(str(outcome.repeats) for outcome in repeats))
    return f"{cell.id}: what is wrong in {causes} also fails {', '.join(outcome.check for outcome in repeats)}."


def verdict_lines(cells: Sequence[CellReport]) -> Iterator[str]:
    """Yield what was not decided, what was not checked, and each link that does not lead to this run's build."""
    yield from _inconclusive_lines(cells)
    out_of_reach: dict[str, list[str]] = {}
    for cell in cells:
        for outcome in cell.having(Status.ACCEPTED):
            yield f"Accepted, though inconclusive: {outcome.check} in {cell.id}. {outcome.reason}"
        if not cell.verdict.failed and (left := [each for each in cell.outcomes if each.status is Status.NOT_RUN]):
            yield f"Selected, and not run: {_some_checks(left)} in {cell.id}."
        for part in cell.verdict.not_checked:
            out_of_reach.setdefault(part, []).append(cell.id)
    for part, cell_ids in out_of_reach.items():
        yield f"Not checked in {', '.join(cell_ids)}: {part}"
    for cell in cells:
        if cell.unlinked:
            yield f"{cell.id}: {cell.unlinked}"


def _some_checks(outcomes: Sequence[Outcome]) -> str:
    first = outcomes[0].check
    return f"{first} and {len(outcomes) - 1} more" if len(outcomes) > 1 else first


def _inconclusive_lines(cells: Sequence[CellReport]) -> Iterator[str]:
    """Yield one line for each cause, which says what would settle it."""
    causes: dict[str, list[tuple[str, str]]] = {}
    for cell in cells:
        for outcome in cell.having(Status.INCONCLUSIVE):
            causes.setdefault(outcome.message.removeprefix("inconclusive: "), []).append((outcome.check, cell.id))
    for cause, places in causes.items():
        checks = dict.fromkeys(check for check, _ in places)
        cell_ids = dict.fromkeys(cell_id for _, cell_id in places)
        yield f"Inconclusive: {', '.join(checks)} in {', '.join(cell_ids)}. {cause}"
    if causes:
        yield "An inconclusive check is no pass. To accept one, name it under accept_inconclusive in models.toml."


def upgrade_lines(cells: Sequence[CellReport]) -> Iterator[str]:
    """Yield what has changed since the baseline. Quotations of inputs are marked as private."""
    for cell in cells:
        if "changes" not in cell.about:
            continue
        yield f"{cell.id} since the baseline. Changed: {', '.join(cell.about['changes']) or 'nothing'}."
        drift = cell.metrics("test_drift")
        if drift.get("largest_drift"):
            yield f"  drift {drift['drift']:.2g}, and {drift['largest_drift']:.2g} at most"
        if drift.get("order_drift"):
            yield f"  the order of passages drifted by {drift['order_drift']:.2g}"
        for example in cell.details("test_drift").get("examples", [])[:1]:
            quotation = f"{example['input'][:60]!r}: {example['before'][:80]!r} -> {example['now'][:80]!r}"
            yield f"  moved most: {private(quotation, instead=example.get('from', 'see index.html'))}"
        if speed := cell.details("test_no_slowdown").get("speed"):
            yield f"  speed: {speed['verdict']} ({speed['how']})"


def left_out_lines(left_out: Mapping[str, str], width: int) -> Iterator[str]:
    for option in sorted(set(left_out.values())):
        cells = ", ".join(cell for cell, needed in left_out.items() if needed == option)
        yield from textwrap.wrap(
            f"Left out ({'add ' * option.startswith('--')}{option}): {cells}",
            width,
            subsequent_indent="  ",
            break_on_hyphens=False,
        )


def row(cell: CellReport) -> tuple[str, ...]:
    artifact = cell.about["artifact"]
    return (
        cell.model,
        cell.target,
        _verdict_column(cell),
        _checks_column(cell),
        cell.about.get("task") or "-",
        measures.quality(cell),
        measures.speed(cell),
        measures.size(cell) if artifact else "-",
        artifact["path"] if artifact else "-",
        ", ".join(_notes(cell)),
    )


def _verdict_column(cell: CellReport) -> str:
    failures = cell.first_failures
    if not cell.having(Status.PASSED):
        # An error that kept every check from running belongs to none of them.
        failures = [outcome for outcome in failures if outcome.status is Status.FAILED]
    caveats = []
    if failures:
        caveats.append(failures[0].check)
    if len(failures) > 1:
        caveats.append(f"{len(failures) - 1} more")
    if not failures and not cell.complete:
        caveats.append("partial")
    if any(outcome.reused for outcome in cell.checks):
        caveats.append("reused")
    result = cell.verdict.result.value
    return f"{result} ({', '.join(caveats)})" if caveats else result


def _checks_column(cell: CellReport) -> str:
    judged = len(cell.checks) - len(cell.having(*_COUNTED_APART))
    passed = f"{len(cell.having(Status.PASSED))}/{judged}"
    apart = [f"{len(cell.having(status))} {status}" for status in _COUNTED_APART if cell.having(status)]
    return f"{passed} ({', '.join(apart)})" if apart else passed


def _notes(cell: CellReport) -> Iterator[str]:
    scores = {} if cell.about.get("miniature") else cell.metrics("test_within_budget")
    for rate in ("cer", "wer"):
        if f"transcript_{rate}" in scores:
            yield f"{rate.upper()} {scores[f'transcript_{rate}']:.1%} (PyTorch {scores[f'reference_{rate}']:.1%})"
    yield from cell.about.get("notes", [])
    # What the artifact's folder comes without, such as "it comes with no tokenizer".
    for outcome in cell.having(Status.NOT_APPLICABLE):
        reason = outcome.message.removeprefix("does not apply: ")
        if outcome.suite == "artifact" and reason.startswith("it"):
            yield reason
    for outcome in cell.having(Status.KNOWN_FAILURE):
        yield f"known failure: {outcome.check}"
    yield from dict.fromkeys(outcome.details["note"] for outcome in cell.checks if "note" in outcome.details)


def nearest(worst: Mapping[str, Any]) -> str:
    """Return the metric that came nearest to its limit, with that limit. A report has null for what is not finite."""
    value, limit = (math.inf if worst[name] is None else worst[name] for name in ("value", "limit"))
    # A share such as a cosine is told from its limit only by its last digits.
    shown = (f"{n:.6g}" if 0.99 < n < 1 else f"{n:.2g}" if abs(n) < 0.1 else digits(n) for n in (value, limit))
    return f"{worst['name']} {' / '.join(shown)}"
