"""The fixtures. A test that takes one of them runs once for each cell."""

from collections.abc import Callable
from functools import partial

import pytest

from exportgate.checks.audit import Audit
from exportgate.checks.claims import claim_of
from exportgate.checks.clients import InClients
from exportgate.checks.companions import Companions
from exportgate.checks.defaults import assert_defaults_within_budget
from exportgate.checks.drift import Drift
from exportgate.checks.extra_graphs import ExtraGraphJudge
from exportgate.checks.growth import Growth
from exportgate.checks.judge import Judge
from exportgate.checks.slowdown import SpeedComparison
from exportgate.checks.timer import Timer
from exportgate.checks.upgrade import BaselineCoverage, signature_changes
from exportgate.core.findings import Findings
from exportgate.matrix.schema import Cell
from exportgate.plugin.benchmarking import turned_off
from exportgate.plugin.running import CHECK, started_run
from exportgate.plugin.suites import checks_of
from exportgate.probes.groups import Probes
from exportgate.run.artifact import Artifact
from exportgate.run.reference import Reference
from exportgate.run.run import CellRun
from exportgate.run.runner import Runner


@pytest.fixture
def exportgate_cell(request: pytest.FixtureRequest) -> Cell:
    """The parameter behind the other fixtures."""
    parameter: Cell = request.param
    return parameter


@pytest.fixture
def exportgate_run(request: pytest.FixtureRequest, exportgate_cell: Cell) -> CellRun:
    """The cell, exported and ready."""
    return started_run(request.node, exportgate_cell)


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


def _probes(request: pytest.FixtureRequest, exportgate_run: CellRun) -> Probes:
    return exportgate_run.probes.only(claim_of(request.function).groups)


def _judge(request: pytest.FixtureRequest, exportgate_run: CellRun) -> Judge:
    return Judge(exportgate_run, request.node.stash[CHECK].evidence)


def _audit(exportgate_run: CellRun) -> Audit:
    return Audit(exportgate_run)


def _companions(exportgate_run: CellRun) -> Companions:
    return Companions(exportgate_run)


def _extra_graphs(request: pytest.FixtureRequest, exportgate_run: CellRun) -> ExtraGraphJudge:
    return ExtraGraphJudge(exportgate_run, request.node.stash[CHECK].evidence)


def _clients(request: pytest.FixtureRequest, exportgate_run: CellRun) -> InClients:
    return InClients(exportgate_run, request.node.stash[CHECK].evidence)


def _defaults(request: pytest.FixtureRequest, exportgate_run: CellRun) -> Callable[[], None]:
    return partial(assert_defaults_within_budget, exportgate_run, request.node.stash[CHECK].evidence)


def _timer(request: pytest.FixtureRequest, exportgate_run: CellRun) -> Timer:
    if turned_off(request.config):
        reason = "Its budgets on time were not measured, since pytest-benchmark's options turn timing off."
        pytest.fail(f'{reason} Remove them, or leave these checks out with -m "not latency".', pytrace=False)
    return Timer(exportgate_run, request.node.stash[CHECK].evidence)


def _coverage(request: pytest.FixtureRequest, exportgate_cell: Cell) -> BaselineCoverage:
    return BaselineCoverage(exportgate_cell, checks_of(exportgate_cell), request.node.stash[CHECK].evidence)


def _signature_changes(exportgate_run: CellRun) -> Callable[[], Findings]:
    return partial(signature_changes, exportgate_run)


def _growth(request: pytest.FixtureRequest, exportgate_run: CellRun) -> Growth:
    return Growth(exportgate_run, request.node.stash[CHECK].evidence)


def _drift(request: pytest.FixtureRequest, exportgate_run: CellRun) -> Drift:
    return Drift(exportgate_run, request.node.stash[CHECK].evidence)


def _speed(request: pytest.FixtureRequest, exportgate_run: CellRun) -> SpeedComparison:
    return SpeedComparison(exportgate_run, request.node.stash[CHECK].evidence)


# All but the first are private, so only our own suites can see them.
FOR_SUITES = {
    "runner": runner,
    **{
        make.__name__[1:]: pytest.fixture(make, name=make.__name__[1:])
        for make in (
            _probes,
            _judge,
            _audit,
            _companions,
            _extra_graphs,
            _clients,
            _defaults,
            _timer,
            _coverage,
            _signature_changes,
            _growth,
            _drift,
            _speed,
        )
    },
}
