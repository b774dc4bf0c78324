"""What the terminal shows at the end of a run.

The table and its notes come first, since they can be long. The last screen then answers four questions, in this order:
did it pass; what is wrong, and what to do; what to ship; where the files are.
"""

from collections.abc import Iterator, Sequence

from exportgate.reports import grid
from exportgate.reports.causes import Cause, causes, undecided_lines
from exportgate.reports.cell import CellReport, Report
from exportgate.reports.headline import headline
from exportgate.reports.label_table import label_rows
from exportgate.reports.notes import notes, score_lines
from exportgate.reports.recommendation import recommendations
from exportgate.reports.screen import Screen
from exportgate.reports.upgrade_text import upgrade_lines
from exportgate.verdict.decision import EXIT_NOT_PROVEN, EXIT_OK
from exportgate.verdict.outcome import USER_SUITE, Status

_COLOURS = {"passed": "green", "failed": "red", "error": "red", "built": "yellow", "skipped": "yellow"}
_COLOURS_OF_ENDINGS = {EXIT_OK: "green", EXIT_NOT_PROVEN: "yellow"}
# With more artifacts than this at their usual places, one line gives the pattern of their paths.
_MOST_PATHS = 4


def show_run(screen: Screen, report: Report, advice: Sequence[str], files: Sequence[str]) -> None:
    """Add a run's results to a screen. `advice` follows what to ship, and `files` follows the artifacts' paths."""
    if report.cells:
        _show_details(screen, report)

    screen.gap()
    screen.lines([f"{headline(report)}."], f"bold {_COLOURS_OF_ENDINGS.get(report.exit_code, 'red')}")
    screen.lines(report.problems)
    if not report.cells:
        # These notes then say why nothing was checked.
        screen.lines(notes(report))

    for cause in causes(report.cells):
        screen.gap()
        _show_cause(screen, cause)
    screen.gap()
    screen.lines(undecided_lines(report.cells))

    screen.gap()
    for line in recommendations(report.cells):
        screen.lines([line], "" if line.startswith(" ") else "bold")
    screen.lines(advice)

    screen.gap()
    screen.lines([*_artifact_paths(report.cells), *files])


def _show_details(screen: Screen, report: Report) -> None:
    cells = report.cells
    screen.table([grid.HEADER, *map(grid.row, cells)], [_COLOURS[cell.status] for cell in cells])
    for of_model in grid.by_model(cells).values():
        screen.gap()
        screen.table(label_rows(of_model, brief=True))
    screen.gap()
    screen.lines([*score_lines(cells), *upgrade_lines(cells), *notes(report)])


def _show_cause(screen: Screen, cause: Cause) -> None:
    outcome = cause.outcome
    # As in pytest's own summary, which people and their scripts know. It stays on one line if it can.
    heading = f"{outcome.status.upper()} {outcome.test_id}"
    if len(heading) > screen.width:
        heading = f"{outcome.status.upper()} {outcome.test_id.partition('::')[2]}"
    screen.lines([heading], "red")
    lines = outcome.message.split("\n")
    # pytest has shown the failure of a test of the user's own, with its traceback.
    is_shown_by_pytest = outcome.suite == USER_SUITE and outcome.status is Status.FAILED
    screen.lines(lines[:1] if is_shown_by_pytest else lines)
    if cause.others:
        screen.lines([cause.others_line])


def _artifact_paths(cells: Sequence[CellReport]) -> Iterator[str]:
    """Yield where the artifacts are that exportgate has made. A link's own path names its cell."""
    made = [cell for cell in cells if "key" in (cell.about["artifact"] or {})]
    paths = {cell.id: str(cell.about["artifact"].get("path")) for cell in made}
    links = {cell_id: path for cell_id, path in paths.items() if path.endswith(f"/{cell_id}")}
    if len(links) > _MOST_PATHS:
        cell_id, path = next(iter(links.items()))
        yield f"Artifacts: {path.removesuffix(cell_id)}MODEL/TARGET"
    else:
        yield from (f"Artifact: {path}" for path in links.values())
    for cell_id, path in paths.items():
        if cell_id not in links:
            yield f"The files of {cell_id}, to look into: {path}"
