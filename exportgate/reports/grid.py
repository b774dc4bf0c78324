"""The table of results, with one row for each model and target. The terminal, summary.md and index.html share it."""

from collections.abc import Sequence
from typing import NamedTuple

from exportgate.reports import key_figures
from exportgate.reports.cell import CellReport


class GridRow(NamedTuple):
    """The text in each column of one row of the table."""

    model: str
    target: str
    verdict: str
    score: str
    speed: str
    size: str


HEADER = GridRow(*GridRow._fields)


def row(cell: CellReport) -> GridRow:
    """Return a cell's row of the table."""
    return GridRow(
        model=cell.model,
        target=cell.target,
        verdict=_verdict_column(cell),
        score=key_figures.quality(cell),
        speed=key_figures.speed(cell),
        size=key_figures.size(cell) if cell.about["artifact"] else "-",
    )


def _verdict_column(cell: CellReport) -> str:
    """Return the verdict with its caveats, such as "passed (partial)"."""
    caveats = []
    if cell.is_partial:
        caveats.append("partial")
    if any(outcome.reused for outcome in cell.checks):
        caveats.append("reused")
    result = cell.verdict.result.value
    return f"{result} ({', '.join(caveats)})" if caveats else result


def by_model(cells: Sequence[CellReport]) -> dict[str, list[CellReport]]:
    """Return the cells grouped by their model's name, in order."""
    models: dict[str, list[CellReport]] = {}
    for cell in cells:
        models.setdefault(cell.model, []).append(cell)
    return models
