"""The table at the end of a run, with one row for each model and target, and the lines below it."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from exportgate.core.private import private
from exportgate.metrics.measure import figure
from exportgate.reports import key_figures
from exportgate.reports.cell import CellReport
from exportgate.reports.formatting import digits, in_columns
from exportgate.reports.label_table import FEW_CLASSES, label_rows
from exportgate.reports.recommendation import recommendation
from exportgate.reports.score_text import with_interval
from exportgate.verdict.outcome import Outcome, Status
from exportgate.verdict.roles import Role

MINIATURES = "A miniature has random weights. It proves the graph, not any checkpoint."
# Checks with these statuses are counted beside "passed/judged", and not in it.
_COUNTED_APART = (Status.INCONCLUSIVE, Status.ACCEPTED, Status.NOT_CHECKED, Status.MEASURED, Status.NOT_APPLICABLE)
# How many characters are quoted of the input that drifted most, and of its answers.
_QUOTED_INPUT = 60
_QUOTED_ANSWER = 80


class GridRow(NamedTuple):
    """The text in each column of one row of the table."""

    model: str
    target: str
    verdict: str
    checks: str
    task: str
    quality: str
    speed: str
    size: str
    files: str
    notes: str


HEADER = GridRow("model", "target", "verdict", "checks", "task", "score", "speed", "size", "files", "notes")


def grid(cells: Sequence[CellReport]) -> Iterator[tuple[str, str | None]]:
    """Yield each line of the table and below it, with the status that colours it."""
    if cells:
        header, *rows = in_columns([HEADER, *map(row, cells)])
        yield header, None
        for line, cell in zip(rows, cells, strict=True):
            yield line, cell.status
    for line in _lines_below(cells):
        yield line, None


def _lines_below(cells: Sequence[CellReport]) -> Iterator[str]:
    if any(cell.is_miniature for cell in cells):
        yield MINIATURES
    for cell in cells:
        line = repeat_line(cell)
        if line:
            yield line
    for cells_of_model in by_model(cells).values():
        yield from in_columns(label_rows(cells_of_model, FEW_CLASSES))
    yield from score_lines(cells)
    yield from verdict_lines(cells)


def row(cell: CellReport) -> GridRow:
    """Return a cell's row of the table."""
    artifact = cell.about["artifact"]
    return GridRow(
        model=cell.model,
        target=cell.target,
        verdict=_verdict_column(cell),
        checks=_checks_column(cell),
        task=cell.about.get("task") or "-",
        quality=key_figures.quality(cell),
        speed=key_figures.speed(cell),
        size=key_figures.size(cell) if artifact else "-",
        files=artifact["path"] if artifact else cell.about.get("endpoint", {}).get("url", "-"),
        notes=", ".join(_notes(cell)),
    )


def _verdict_column(cell: CellReport) -> str:
    """Return the verdict with its caveats, such as "failed (test_prompt, 2 more)" or "passed (partial)"."""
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
    """Return how many checks passed of those that could, such as "30/31 (2 measured)"."""
    judged = len(cell.checks) - len(cell.having(*_COUNTED_APART))
    passed = f"{len(cell.having(Status.PASSED))}/{judged}"
    apart = [f"{len(cell.having(status))} {status}" for status in _COUNTED_APART if cell.having(status)]
    return f"{passed} ({', '.join(apart)})" if apart else passed


def _notes(cell: CellReport) -> Iterator[str]:
    if not cell.is_miniature:
        yield from _error_rates(cell.metrics(Role.SCORE))
    yield from cell.about.get("notes", [])
    # A reason that starts with "it" says what the artifact's folder lacks, such as "it comes with no tokenizer".
    for outcome in cell.having(Status.NOT_APPLICABLE):
        reason = outcome.message.removeprefix("does not apply: ")
        if outcome.suite == "artifact" and reason.startswith("it"):
            yield reason
    for outcome in cell.having(Status.KNOWN_FAILURE):
        yield f"known failure: {outcome.check}"
    checks_notes = [outcome.details["note"] for outcome in cell.checks if "note" in outcome.details]
    yield from dict.fromkeys(checks_notes)


def _error_rates(metrics: Mapping[str, float]) -> Iterator[str]:
    """Yield a speech model's error rates against the true transcripts, each beside the reference's."""
    for rate in ("cer", "wer"):
        if f"transcript_{rate}" in metrics:
            artifact_rate = metrics[f"transcript_{rate}"]
            reference_rate = metrics[f"reference_{rate}"]
            yield f"{rate.upper()} {artifact_rate:.1%} (PyTorch {reference_rate:.1%})"


def by_model(cells: Sequence[CellReport]) -> dict[str, list[CellReport]]:
    """Return the cells grouped by their model's name, in order."""
    models: dict[str, list[CellReport]] = {}
    for cell in cells:
        models.setdefault(cell.model, []).append(cell)
    return models


def recommendations(cells: Sequence[CellReport]) -> Iterator[str]:
    """Yield the lines that say which artifact of each model to ship."""
    for cells_of_model in by_model(cells).values():
        yield from recommendation(cells_of_model)


def score_lines(cells: Sequence[CellReport]) -> Iterator[str]:
    """Yield the quality scores of each server, and of each real model's artifact that is not in fp32."""
    for cell in cells:
        if "endpoint" in cell.about:
            yield from _endpoint_lines(cell)
        if cell.precision == "fp32" or cell.is_miniature:
            continue
        for check in (Role.SCORE, Role.OWN_SCORE):
            yield from _lines_of_score(cell, check)


def _endpoint_lines(cell: CellReport) -> Iterator[str]:
    """Yield a server's scores, the evidence that they rest on, and how many requests it was sent."""
    for check in (Role.SERVED_SCORE, Role.SERVED_OWN_SCORE):
        yield from _lines_of_score(cell, check)
        if "evidence" in (details := cell.details(check)):
            yield f"  Evidence: {details['evidence']}. Its error looks like {details['looks_like']}."
    endpoint = cell.about["endpoint"]
    if "requests" in endpoint:
        yield f"{cell.id} was sent {endpoint['requests']} requests. The limit is {endpoint['most_requests']}."


def _lines_of_score(cell: CellReport, check: str) -> Iterator[str]:
    score = {**cell.details(check), "metrics": cell.metrics(check)}
    # kind_kl is left out, since the next line gives the KL of each kind of text.
    names = [name for name in score.get("intervals", ()) if name != "kind_kl"]
    if names:
        values = ", ".join(f"{name} {with_interval(score, name)}" for name in names)
        yield f"{cell.id} on {score.get('covers') or score['inputs']}: {values}"
    kinds = score.get("kinds")
    if kinds:
        values = ", ".join(f"{kind} {figure(sample['metrics']['mean_kl'])}" for kind, sample in kinds.items())
        yield f"  mean_kl by kind: {values}"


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
    for cell in cells:
        yield from _undecided_lines(cell)
    yield from _not_checked_lines(cells)
    for cell in cells:
        if cell.unlinked:
            yield f"{cell.id}: {cell.unlinked}"


def _inconclusive_lines(cells: Sequence[CellReport]) -> Iterator[str]:
    """Yield one line for each cause, which says what would settle it."""
    places_by_cause: dict[str, list[tuple[str, str]]] = {}
    for cell in cells:
        for outcome in cell.having(Status.INCONCLUSIVE):
            cause = outcome.message.removeprefix("inconclusive: ")
            places_by_cause.setdefault(cause, []).append((outcome.check, cell.id))
    for cause, places in places_by_cause.items():
        checks = dict.fromkeys(check for check, _ in places)
        cell_ids = dict.fromkeys(cell_id for _, cell_id in places)
        yield f"Inconclusive: {', '.join(checks)} in {', '.join(cell_ids)}. {cause}"
    if places_by_cause:
        yield "An inconclusive check is no pass. To accept one, name it under accept_inconclusive in models.toml."


def _undecided_lines(cell: CellReport) -> Iterator[str]:
    """Yield a cell's inconclusive checks that models.toml accepts, and its selected checks that did not run."""
    for outcome in cell.having(Status.ACCEPTED):
        yield f"Accepted, though inconclusive: {outcome.check} in {cell.id}. {outcome.reason}"
    not_run = [outcome for outcome in cell.outcomes if outcome.status is Status.NOT_RUN]
    if not_run and not cell.verdict.failed:
        yield f"Selected, and not run: {_first_and_count(not_run)} in {cell.id}."


def _first_and_count(outcomes: Sequence[Outcome]) -> str:
    first = outcomes[0].check
    return f"{first} and {len(outcomes) - 1} more" if len(outcomes) > 1 else first


def _not_checked_lines(cells: Sequence[CellReport]) -> Iterator[str]:
    cell_ids_by_part: dict[str, list[str]] = {}
    for cell in cells:
        for part in cell.verdict.not_checked:
            cell_ids_by_part.setdefault(part, []).append(cell.id)
    for part, cell_ids in cell_ids_by_part.items():
        yield f"Not checked in {', '.join(cell_ids)}: {part}"


def upgrade_lines(cells: Sequence[CellReport]) -> Iterator[str]:
    """Yield what has changed since the baseline. Quotations of inputs are marked as private."""
    for cell in cells:
        if "changes" not in cell.about:
            continue
        yield f"{cell.id} since the baseline. Changed: {', '.join(cell.about['changes']) or 'nothing'}."
        if labels := cell.details(Role.SCORE_DROP).get("labels"):
            yield f"  {labels['summary']}"
        yield from _drift_lines(cell)
        speed = cell.details(Role.SLOWDOWN).get("speed")
        if speed:
            yield f"  speed: {speed['verdict']} ({speed['how']})"
        if cell.verdict.passed and "weights" in cell.about["changes"]:
            yield "  Save the baseline again, so that later changes are compared with this model."


def _drift_lines(cell: CellReport) -> Iterator[str]:
    drift = cell.metrics(Role.DRIFT)
    details = cell.details(Role.DRIFT)
    if covers := details.get("covers_baseline"):
        yield f"  Compared on {covers}{_changes_in_words(drift)}."
    # The inputs that moved most are kept only where drift is judged.
    if drift.get("largest_drift") and "examples" in details:
        yield f"  drift {drift['drift']:.2g} on average, and {drift['largest_drift']:.2g} on the input that moved most"
    if "advice" in details:
        yield f"  {details['advice']}"
    if drift.get("order_drift"):
        yield f"  the order of passages drifted by {drift['order_drift']:.2g}"
    examples = details.get("examples", [])
    if examples:
        worst = examples[0]
        before = worst["before"][:_QUOTED_ANSWER]
        now = worst["now"][:_QUOTED_ANSWER]
        quotation = f"{worst['input'][:_QUOTED_INPUT]!r}: {before!r} -> {now!r}"
        yield f"  moved most: {private(quotation, instead=worst.get('from', 'see index.html'))}"


def _changes_in_words(drift: Mapping[str, float]) -> str:
    if "changed_answers" not in drift:
        return ""
    return f": {drift['changed_answers']:,.0f} of {drift['compared_answers']:,.0f} answers changed"


def left_out_lines(left_out: Mapping[str, str], width: int) -> Iterator[str]:
    """Yield the cells that a run left out, wrapped to `width`. `left_out` has the option or reason for each."""
    for reason in sorted(set(left_out.values())):
        cell_ids = [cell_id for cell_id, its_reason in left_out.items() if its_reason == reason]
        hint = f"add {reason}" if reason.startswith("--") else reason
        line = f"Left out ({hint}): {', '.join(cell_ids)}"
        yield from textwrap.wrap(line, width, subsequent_indent="  ", break_on_hyphens=False)


def nearest(worst: Mapping[str, Any]) -> str:
    """Return "NAME VALUE / LIMIT" for a check's `worst` detail: the metric that came nearest to its limit."""
    return f"{worst['name']} {_beside_limit(worst['value'])} / {_beside_limit(worst['limit'])}"


def _beside_limit(value: float | None) -> str:
    """Return a metric or its limit as text, with enough digits to tell the two apart."""
    if value is None:
        # A report has null for what is not finite.
        return digits(math.inf)
    if 0.99 < value < 1:
        # A share such as a cosine is told from its limit only by its last digits.
        return f"{value:.6g}"
    if abs(value) < 0.1:
        return f"{value:.2g}"
    return digits(value)
