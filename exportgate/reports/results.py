"""Gathers what pytest's test reports carry into the cells of a report. Under xdist, that is all that arrives."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from exportgate.core import libraries
from exportgate.reports.cell import TIMES, CellReport, Report, Shard
from exportgate.reports.outcome_json import outcome_from_json
from exportgate.verdict.outcome import USER_SUITE, Outcome, Status
from exportgate.verdict.roles import Role

# The libraries whose versions a report states.
_LIBRARIES = ("exportgate", *libraries.CORE, "onnx", "onnxruntime|onnxruntime-gpu", "openvino")


@dataclass
class _GatheredCell:
    """What has arrived of one cell so far."""

    model: str
    target: str
    outcomes: list[Outcome] = field(default_factory=list)
    # Its place in the matrix.
    order: float = math.inf
    # The suite of each check that it has, by name and in order; and the checks that this run selected.
    expected: Mapping[str, str] = field(default_factory=dict)
    selected: Sequence[str] = ()
    # How it ended early, if it did: "built", "left out", "wrong matrix", "error" or "failed". See plugin/running.py.
    ended: str = ""
    unlinked: str = ""
    about: dict[str, Any] = field(default_factory=lambda: {"artifact": None})
    # Its entry for a baseline, if one is being saved.
    snapshot: Mapping[str, Any] | None = None

    def update(self, state: Mapping[str, Any]) -> None:
        """Take in the cell's state, which the teardown of each of its checks sends."""
        self.order = state["order"]
        self.expected = state["expected"]
        self.selected = state["selected"]
        self.ended = state["ended"] or self.ended
        self.unlinked = state["unlinked"]
        self.snapshot = state["snapshot"] or self.snapshot
        self._update_about(state["about"])

    def _update_about(self, about: Mapping[str, Any]) -> None:
        earlier = self.about["artifact"]
        for key, value in about.items():
            # A worker that has had no need of something must not erase what another has found.
            if value or key not in self.about:
                self.about[key] = value
        # Under xdist, one worker builds an artifact and the others find it in the store.
        if earlier and not earlier["reused"]:
            self.about["artifact"] = {**self.about["artifact"], "reused": False}

    def report(self) -> CellReport:
        """Return the cell with an outcome for every check that it has, whether that was started or not."""
        places = {name: place for place, name in enumerate(self.expected)}
        outcomes = sorted(self.outcomes, key=lambda outcome: places.get(outcome.check, len(places)))
        started = {outcome.check for outcome in outcomes if outcome.suite != USER_SUITE}
        for name, suite in self.expected.items():
            if name not in started:
                # A run that is interrupted, or stopped by -x, leaves selected checks behind.
                status = Status.NOT_RUN if name in self.selected else Status.NOT_SELECTED
                outcomes.append(Outcome(name, suite, status))
        return CellReport(self.model, self.target, outcomes, self.unlinked, self.about)


@dataclass(frozen=True)
class TimedSeries:
    """One series of times, for pytest-benchmark."""

    cell: CellReport
    test_id: str
    series: Mapping[str, Any]


class CellCollector:
    """Collects the cells of a run, as their test reports arrive."""

    def __init__(self) -> None:
        self._cells: dict[str, _GatheredCell] = {}
        # For each series of times: its cell's id, its test's id, and the series.
        self._series: list[tuple[str, str, Mapping[str, Any]]] = []

    def add(self, carried: Mapping[str, Any]) -> None:
        """Take in what one test report carries. `plugin/outcomes.py` puts it there."""
        model = carried["model"]
        target = carried["target"]
        cell_id = f"{model}/{target}"
        cell = self._cells.setdefault(cell_id, _GatheredCell(model, target))
        if "outcome" in carried:
            outcome = outcome_from_json(carried["outcome"])
            cell.outcomes.append(outcome)
            self._series += [(cell_id, outcome.test_id, series) for series in carried.get("samples", ())]
        if "cell" in carried:
            cell.update(carried["cell"])
        # One check times all of a model's targets together.
        for timed_target, times in carried.get("in_turns", {}).items():
            self._cells[f"{model}/{timed_target}"].about["in_turns"] = times

    def cells(self) -> list[CellReport]:
        """Return the cells in the matrix's order, without those that were left out."""
        ordered = sorted(self._cells.values(), key=lambda cell: cell.order)
        return [cell.report() for cell in ordered if cell.ended != "left out"]

    def ended(self, how: str) -> list[str]:
        """Return the ids of the cells that ended early in this way, such as "left out"."""
        return [cell_id for cell_id, cell in self._cells.items() if cell.ended == how]

    def timed(self) -> list[TimedSeries]:
        """Return the series of times of each cell whose provenance is known."""
        cells = {cell.id: cell for cell in self.cells()}
        every = [TimedSeries(cells[cell_id], test_id, series) for cell_id, test_id, series in self._series]
        return [each for each in every if "provenance" in each.cell.about]

    def snapshots(self) -> dict[str, dict[str, Any]]:
        """Return each cell's entry for a baseline, with the names of the checks that this run left `unselected`."""
        entries = {}
        for cell in self.cells():
            snapshot = self._cells[cell.id].snapshot
            if snapshot and not cell.verdict.blocks:
                entries[cell.id] = {**snapshot, **_checks_and_times(cell)}
        return entries


def _checks_and_times(cell: CellReport) -> dict[str, Any]:
    """Return the part of a baseline's entry that comes from a cell's outcomes."""
    ours = [outcome for outcome in cell.outcomes if outcome.suite not in (USER_SUITE, "upgrade")]
    entry: dict[str, Any] = {
        "checks": [outcome.check for outcome in ours if outcome.status is Status.PASSED],
        "unselected": [outcome.check for outcome in ours if outcome.status is Status.NOT_SELECTED],
    }
    latency = cell.outcome(Role.LATENCY)
    if latency and "workload" in latency.details and latency.status is not Status.KNOWN_FAILURE:
        times = {name: float(f"{ms:.3g}") for name, ms in cell.metrics(Role.LATENCY).items() if name in TIMES}
        hardware = cell.about["provenance"]["hardware"]
        entry["times"] = {"hardware": hardware, "workload": latency.details["workload"], "ms": times}
        if yardsticks := latency.details.get("yardsticks"):
            entry["times"]["yardsticks"] = {name: float(f"{count:.3g}") for name, count in yardsticks.items()}
    return entry


def make_report(
    cells: Sequence[CellReport],
    exit_code: int,
    left_out: Mapping[str, str],
    problems: Sequence[str],
    shard: Shard | None,
) -> Report:
    """Return the report of a run that has just ended, with the time and the libraries' versions."""
    created = datetime.now(UTC).isoformat(timespec="seconds")
    return Report(created, exit_code, libraries.versions(_LIBRARIES), cells, left_out, problems, shard)
