"""The fixtures. A test that takes one of them runs once for each cell."""

import pytest

from exportgate.judge.evidence import Evidence
from exportgate.judge.proving import Prove
from exportgate.matrix.schema import Cell
from exportgate.models.artifact import Artifact
from exportgate.plan.claims import claim_of
from exportgate.plan.setup import ArtifactSetup
from exportgate.plan.sides import ARTIFACT, REFERENCE
from exportgate.plugin.benchmarking import turned_off
from exportgate.plugin.running import CHECK, started_cell
from exportgate.plugin.state import suite_of
from exportgate.plugin.suites import checks_of
from exportgate.probes.groups import Probes
from exportgate.run.handles import ModelHandle
from exportgate.run.starting import ReadyCell


@pytest.fixture
def exportgate_cell(request: pytest.FixtureRequest) -> Cell:
    """The parameter behind the other fixtures."""
    parameter: Cell = request.param
    return parameter


@pytest.fixture
def exportgate_ready(request: pytest.FixtureRequest, exportgate_cell: Cell) -> ReadyCell:
    """The cell, exported and planned."""
    return started_cell(request.node, exportgate_cell)


@pytest.fixture
def cell(exportgate_cell: Cell) -> Cell:
    """One model and one target of the matrix. Taking only this exports nothing."""
    return exportgate_cell


@pytest.fixture
def artifact(exportgate_ready: ReadyCell) -> Artifact:
    """The cell's export on disk."""
    return _artifact_setup(exportgate_ready).artifact


@pytest.fixture
def runner(exportgate_ready: ReadyCell) -> ModelHandle:
    """The cell's export, loaded in its runtime."""
    return ModelHandle(ARTIFACT, exportgate_ready.setup.source, exportgate_ready.executor)


@pytest.fixture
def reference(exportgate_ready: ReadyCell) -> ModelHandle:
    """The cell's source in eager PyTorch and fp32."""
    return ModelHandle(REFERENCE, exportgate_ready.setup.source, exportgate_ready.executor)


def _artifact_setup(ready: ReadyCell) -> ArtifactSetup:
    """Only a claim that says so is about servers, and none of those takes an artifact or probes."""
    assert isinstance(ready.setup, ArtifactSetup)
    return ready.setup


def _probes(request: pytest.FixtureRequest, exportgate_ready: ReadyCell) -> Probes:
    """The groups of probes that the check's claim names."""
    return _artifact_setup(exportgate_ready).probes.only(claim_of(request.function).groups)


def _evidence(request: pytest.FixtureRequest) -> Evidence:
    """What the check has found so far."""
    return request.node.stash[CHECK].evidence  # type: ignore[no-any-return]


def _prove(request: pytest.FixtureRequest, exportgate_ready: ReadyCell) -> Prove:
    """Judges the cell by a function from `judge/`."""
    if suite_of(request.node) == "latency" and turned_off(request.config):
        reason = "Its budgets on time were not measured, since pytest-benchmark's options turn timing off."
        pytest.fail(f'{reason} Remove them, or leave these checks out with -m "not latency".', pytrace=False)
    return Prove(exportgate_ready.setup, exportgate_ready.executor.settle, _evidence(request))


def _present_checks(exportgate_cell: Cell) -> list[str]:
    """The names of the checks that the matrix gives the cell, selected or not."""
    return list(checks_of(exportgate_cell))


# Only our own suites see these.
FOR_SUITES = {
    "probes": pytest.fixture(_probes, name="probes"),
    "prove": pytest.fixture(_prove, name="prove"),
    "evidence": pytest.fixture(_evidence, name="evidence"),
    "present_checks": pytest.fixture(_present_checks, name="present_checks"),
}
