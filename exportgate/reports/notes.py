"""The lines below the table of results: scores, limits, and what was not checked. Each thing is said once.

A line that starts with spaces belongs to the one before it.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from exportgate.core.quantities import counted
from exportgate.reports.cell import CellReport, Report
from exportgate.reports.grid import by_model
from exportgate.reports.metric_words import word_for
from exportgate.reports.score_text import with_interval
from exportgate.verdict.outcome import Status
from exportgate.verdict.roles import Role

# What is said of the checks that have each status, in order.
_STATUSES = {
    Status.PASSED: "passed",
    Status.FAILED: "failed",
    Status.ERROR: "could not run",
    Status.INCONCLUSIVE: "inconclusive",
    Status.ACCEPTED: "inconclusive and accepted",
    Status.KNOWN_FAILURE: "known to fail",
    Status.NOT_CHECKED: "out of reach",
    Status.MEASURED: "only measured",
    Status.NOT_APPLICABLE: "not applicable",
    Status.NO_DEVICE: "not run (no GPU)",
    Status.NOT_RUN: "not run",
}
# These scores are of the worst tokens or the worst kind of text. index.html has them.
_DETAILED_METRICS = ("p99_kl", "kind_kl")


def notes(report: Report) -> Iterator[str]:
    """Yield what a reader should know beside the verdicts."""
    cells = report.cells
    if any(cell.checks for cell in cells):
        yield f"{tally(cells)}."
    if any(cell.is_partial for cell in cells):
        yield '"Partial" means that only some of its checks were selected.'
    miniatures = dict.fromkeys(cell.model for cell in cells if cell.is_miniature)
    if miniatures:
        yield f"A miniature has random weights, so it proves the graph, not any checkpoint: {', '.join(miniatures)}."
    yield from _remark_lines(cells)
    yield from _waiver_lines(cells)
    yield from _not_checked_lines(cells)
    for cell in cells:
        if cell.unlinked:
            yield f"{cell.id}: {cell.unlinked}"
    if report.shard:
        yield f"This is shard {report.shard.index} of {report.shard.count}."
    yield from left_out_lines(report.left_out)


def tally(cells: Sequence[CellReport]) -> str:
    """Return how all the checks that pytest started have ended, such as "36 checks: 24 passed, 12 not applicable"."""
    statuses = [outcome.status for cell in cells for outcome in cell.checks]
    return f"{counted(len(statuses), 'check')}: {statuses_in_words(statuses)}"


def statuses_in_words(statuses: Sequence[Status]) -> str:
    """Return how many checks have each status, such as "8 passed, 1 not applicable"."""
    counts = Counter(statuses)
    return ", ".join(f"{counts[status]} {words}" for status, words in _STATUSES.items() if counts[status])


def _remarks_on(cell: CellReport) -> list[str]:
    """Return the short remarks on one cell: its task, its limits, the user's budgets, and the like."""
    remarks = []
    if task := cell.about.get("task"):
        remarks.append(f"task {task}")
    if not cell.is_miniature:
        remarks += _error_rates(cell.metrics(Role.SCORE))
    remarks += [note for note in cell.about.get("notes", []) if note != "miniature"]
    # That a folder has no tokenizer, say, is worth knowing. judge/files/companions.py words those reasons.
    for outcome in cell.having(Status.NOT_APPLICABLE):
        reason = outcome.message.removeprefix("does not apply: ")
        if outcome.suite == "artifact" and reason.startswith("it comes with no"):
            remarks.append(reason)
    remarks += [outcome.details["note"] for outcome in cell.checks if "note" in outcome.details]
    return list(dict.fromkeys(remarks))


def _remark_lines(cells: Sequence[CellReport]) -> Iterator[str]:
    for having_them, remarks in _grouped(cells, _remarks_on):
        yield f"{_names(having_them, cells)}: {'; '.join(remarks)}."


def _grouped(
    cells: Sequence[CellReport], texts_of: Callable[[CellReport], Sequence[str]]
) -> list[tuple[list[CellReport], list[str]]]:
    """Return each of the cells' texts once, in groups that the very same cells have, each after those cells."""
    cells_by_text: dict[str, list[CellReport]] = {}
    for cell in cells:
        for text in texts_of(cell):
            cells_by_text.setdefault(text, []).append(cell)
    groups: dict[tuple[str, ...], tuple[list[CellReport], list[str]]] = {}
    for text, having_it in cells_by_text.items():
        _, texts = groups.setdefault(tuple(cell.id for cell in having_it), (having_it, []))
        texts.append(text)
    return list(groups.values())


def _names(some: Sequence[CellReport], cells: Sequence[CellReport]) -> str:
    """Return the names of some of a run's cells. A model's name stands for all its targets, if it has several."""
    all_by_model = by_model(cells)
    names = []
    for model, of_model in by_model(some).items():
        if len(of_model) == len(all_by_model[model]) > 1:
            names.append(model)
        else:
            names += [cell.id for cell in of_model]
    return ", ".join(names)


def _error_rates(metrics: Mapping[str, float]) -> Iterator[str]:
    """Yield a speech model's error rates against the true transcripts, each beside the reference's."""
    for rate in ("cer", "wer"):
        if f"transcript_{rate}" in metrics:
            artifact_rate = metrics[f"transcript_{rate}"]
            reference_rate = metrics[f"reference_{rate}"]
            yield f"{rate.upper()} {artifact_rate:.1%} (PyTorch {reference_rate:.1%})"


def _waiver_lines(cells: Sequence[CellReport]) -> Iterator[str]:
    """Yield the checks that models.toml waives, each with the reason that it gives."""
    for cell in cells:
        for outcome in cell.having(Status.KNOWN_FAILURE):
            yield f"Known failure: {outcome.check} in {cell.id}. {outcome.reason}"
        for outcome in cell.having(Status.ACCEPTED):
            yield f"Accepted, though inconclusive: {outcome.check} in {cell.id}. {outcome.reason}"


def _not_checked_lines(cells: Sequence[CellReport]) -> Iterator[str]:
    for lacking_them, parts in _grouped(cells, lambda cell: cell.verdict.not_checked):
        yield f"Not checked in {', '.join(cell.id for cell in lacking_them)}: {'; '.join(parts)}"


def left_out_lines(left_out: Mapping[str, str]) -> Iterator[str]:
    """Yield the cells that a run left out. `left_out` has the option or reason for each."""
    for reason in sorted(set(left_out.values())):
        cell_ids = [cell_id for cell_id, its_reason in left_out.items() if its_reason == reason]
        hint = f"add {reason}" if reason.startswith("--") else reason
        yield f"Left out ({hint}): {', '.join(cell_ids)}"


def score_lines(cells: Sequence[CellReport]) -> Iterator[str]:
    """Yield how near to its source each server is, and each real model's artifact that is not in fp32."""
    for model, of_model in by_model(cells).items():
        lines_by_inputs: dict[str, list[str]] = {}
        for cell in of_model:
            for check in _scoring_checks(cell):
                if line := _scores_in_words(cell, check):
                    details = cell.details(check)
                    lines_by_inputs.setdefault(details.get("covers") or details["inputs"], []).append(line)
        for inputs, lines in lines_by_inputs.items():
            yield f"{model} against its source, on {inputs}, with 95% intervals:"
            yield from lines
        for cell in of_model:
            yield from _server_lines(cell)


def _scoring_checks(cell: CellReport) -> tuple[str, ...]:
    if "endpoint" in cell.about:
        return Role.SERVED_SCORE, Role.SERVED_OWN_SCORE
    if cell.precision == "fp32" or cell.is_miniature:
        return ()
    return Role.SCORE, Role.OWN_SCORE


def _scores_in_words(cell: CellReport, check: str) -> str:
    score = {**cell.details(check), "metrics": cell.metrics(check)}
    names = [name for name in score.get("intervals", ()) if name not in _DETAILED_METRICS]
    values = ", ".join(f"{word_for(name)} {with_interval(score, name)}" for name in names)
    return f"  {cell.target}: {values}" if values else ""


def _server_lines(cell: CellReport) -> Iterator[str]:
    """Yield the evidence that a server's scores rest on, and how many requests it was sent."""
    details = cell.details(Role.SERVED_SCORE) or cell.details(Role.SERVED_OWN_SCORE)
    if "evidence" in details:
        yield f"{cell.id} was judged by {details['evidence']}. Its error looks like {details['looks_like']}."
    endpoint = cell.about.get("endpoint", {})
    if "requests" in endpoint:
        yield f"{cell.id} was sent {endpoint['requests']} requests. The limit is {endpoint['most_requests']}."
