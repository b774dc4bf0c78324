"""The fixtures. A test that takes one of them runs once for each cell."""

import pytest

from exportgate.gate.artifact import Artifact
from exportgate.gate.audit import Audit
from exportgate.gate.judge import Judge
from exportgate.gate.reference import Reference
from exportgate.gate.run import CellRun
from exportgate.gate.runner import Runner
from exportgate.gate.slowdown import Race
from exportgate.gate.timer import Timer
from exportgate.gate.upgrade import RollCall, Upgrade
from exportgate.matrix.schema import Cell
from exportgate.plugin.benchmarking import turned_off
from exportgate.plugin.outcomes import EVIDENCE, started_run
from exportgate.tasks import Probes


@pytest.fixture
def exportgate_cell(request: pytest.FixtureRequest) -> Cell:
    """The parameter behind the other fixtures."""
    parameter: Cell = request.param
    return parameter


@pytest.fixture
def exportgate_run(request: pytest.FixtureRequest, exportgate_cell: Cell) -> CellRun:
    """The cell, exported and ready."""
    return started_run(request.config, exportgate_cell)


@pytest.fixture
def cell(exportgate_cell: Cell) -> Cell:
    """One model and one target of the matrix. Taking only this exports nothing."""
    return exportgate_cell


@pytest.fixture
def artifact(exportgate_run: CellRun) -> Artifact:
    """The cell's export on disk."""
    return exportgate_run.artifact


@pytest.fixture
def runner(exportgate_run: CellRun) -> Runner:
    """The cell's export, loaded in its runtime."""
    return exportgate_run.runner


@pytest.fixture
def reference(exportgate_run: CellRun) -> Reference:
    """The cell's source in eager PyTorch and fp32."""
    return exportgate_run.reference


def _probes(exportgate_run: CellRun) -> Probes:
    return exportgate_run.probes


def _judge(request: pytest.FixtureRequest, exportgate_run: CellRun) -> Judge:
    return Judge(exportgate_run, request.node.stash[EVIDENCE])


def _audit(exportgate_run: CellRun) -> Audit:
    return Audit(exportgate_run)


def _timer(request: pytest.FixtureRequest, exportgate_run: CellRun) -> Timer:
    if turned_off(request.config):
        reason = "Its budgets on time were not measured, since pytest-benchmark's options turn timing off."
        pytest.fail(f'{reason} Remove them, or leave these checks out with -m "not latency".', pytrace=False)
    return Timer(exportgate_run, request.node.stash[EVIDENCE])


def _roll_call(request: pytest.FixtureRequest, exportgate_cell: Cell) -> RollCall:
    return RollCall(exportgate_cell, request.node.stash[EVIDENCE])


def _upgrade(request: pytest.FixtureRequest, exportgate_run: CellRun) -> Upgrade:
    return Upgrade(exportgate_run, request.node.stash[EVIDENCE])


def _race(request: pytest.FixtureRequest, exportgate_run: CellRun) -> Race:
    return Race(exportgate_run, request.node.stash[EVIDENCE])


# All but the first are private, so only our own suites can see them.
FOR_SUITES = {
    "runner": runner,
    **{
        make.__name__[1:]: pytest.fixture(make, name=make.__name__[1:])
        for make in (_probes, _judge, _audit, _timer, _roll_call, _upgrade, _race)
    },
}
