"""All that is known of a cell before any of its checks runs. Planning and judging both start from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from exportgate.core.quantisation_plan import QuantisationPlan
from exportgate.matrix.schema import Cell
from exportgate.models.artifact import Artifact
from exportgate.models.capabilities import Capabilities
from exportgate.models.http.replies import Offers
from exportgate.models.source import SourceModel
from exportgate.plan.pairing import Pairing
from exportgate.plan.provenance import Provenance
from exportgate.plan.workloads import Workloads
from exportgate.probes.groups import Probes
from exportgate.probes.judging_reader import JudgingText
from exportgate.probes.script import Script
from exportgate.probes.vocabulary import Vocabulary


@dataclass(frozen=True)
class Quantisation:
    """How one of our own targets rounded an artifact."""

    # None if every matrix has the target's one format.
    plan: QuantisationPlan | None
    # The targets that would search for a better plan, in words.
    searching_targets: str


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What it takes to judge a model's answers. None of it depends on the model being a graph, or on its files."""

    source: SourceModel
    capabilities: Capabilities
    probes: Probes
    # The artifact paired with the source itself.
    original: Pairing
    # The pairings with the tightest limits, from `closest_pairings`. This is `(original,)` if there is no exact twin,
    # or if no selected claim needs one.
    closest: tuple[Pairing, ...]
    budgets: Mapping[str, float]
    # A miniature has random weights, and so no quality to lose.
    is_miniature: bool = False
    # None for an artifact that is not rounded, or that was made elsewhere.
    quantisation: Quantisation | None = None
    # The few texts on which a very large language model is scored first. See `early_look.py`.
    early_texts: tuple[JudgingText, ...] = ()


@dataclass(frozen=True, kw_only=True)
class CellSetup:
    """What every cell has, be it an artifact or a server. It is enough to judge its speed."""

    cell: Cell
    source: SourceModel
    budgets: Mapping[str, float]
    provenance: Provenance
    workloads: Workloads
    # The serving library that budgets and history are measured in, if not our own loop.
    timed_in: str | None = None
    # Whether this run's times are also measured in yardsticks, for `exportgate history` or for a baseline.
    needs_yardsticks: bool = False

    @property
    def baseline(self) -> Mapping[str, Any]:
        """The cell's entry in the baseline. It is empty if there is none."""
        return self.cell.recorded or {}


@dataclass(frozen=True, kw_only=True)
class ArtifactSetup(Setup, CellSetup):
    """A setup that can also judge the artifact's files, and its changes since a baseline."""

    artifact: Artifact
    # The bits and groups of each matrix, if the exporter chose them.
    quantisation_plan: QuantisationPlan | None
    # Whether only our own exporters had a hand in the artifact.
    is_built_in: bool
    # The clients that would run nowhere if they did not suit this model.
    needed_clients: frozenset[str]


@dataclass(frozen=True, kw_only=True)
class EndpointSetup(CellSetup):
    """What it takes to judge a server, which is sent text and not probes."""

    script: Script
    vocabulary: Vocabulary
    offers: Offers
    # The precision that the user has stated, if any.
    precision: str | None

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens at which the source ends a reply."""
        return self.source.facts.decoder.stop_ids if self.source.facts.decoder else ()
