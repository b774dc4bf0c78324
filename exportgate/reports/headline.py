"""Whether a run passed, in one line."""

from collections import Counter
from collections.abc import Sequence

from exportgate.core.quantities import counted
from exportgate.reports.cell import CellReport, Report
from exportgate.verdict.decision import EXIT_FAILED, EXIT_OK, Result
from exportgate.verdict.outcome import Status

# By pytest's exit code. Any other is a failure.
_ENDINGS = {0: "Passed", 2: "Interrupted", 4: "Wrong matrix or option", 5: "Not proven"}
# What is said of the cells that have each result, the gravest first.
_RESULTS = {
    Result.FAILED: "failed",
    Result.ERROR: "could not be checked",
    Result.NOT_PROVEN: "left in doubt",
    Result.BUILT: "built but not run",
    Result.PASSED: "passed",
    Result.MEASURED: "only measured",
    Result.WAIVED: "waived",
    Result.SKIPPED: "left unchecked",
}


def headline(report: Report) -> str:
    """Return how a run ended, such as "Failed: 1 artifact failed, 2 passed"."""
    counts = Counter(cell.verdict.result for cell in report.cells)
    parts: list[str] = []
    for result, words in _RESULTS.items():
        if count := counts[result]:
            # Only the first count has the noun.
            subject = str(count) if parts else counted(count, _noun(report.cells))
            parts.append(f"{subject} {words}")
    line = f"{_ending(report)}: {', '.join(parts) or 'nothing was checked'}"
    waived = sum(len(cell.having(Status.KNOWN_FAILURE, Status.ACCEPTED)) for cell in report.cells)
    return f"{line}; models.toml waives {counted(waived, 'check')}" if waived else line


def _ending(report: Report) -> str:
    verdicts = [cell.verdict for cell in report.cells]
    if report.exit_code == EXIT_OK and verdicts and not any(verdict.passed for verdict in verdicts):
        return "Nothing judged"
    if report.exit_code == EXIT_FAILED and not any(verdict.failed for verdict in verdicts):
        # A test of the project's own has failed, say, or a shard is missing. The report's problems say which.
        return "Failed, but not in a check"
    return _ENDINGS.get(report.exit_code, "Failed")


def _noun(cells: Sequence[CellReport]) -> str:
    servers = sum("endpoint" in cell.about for cell in cells)
    if not servers:
        return "artifact"
    return "server" if servers == len(cells) else "target"
