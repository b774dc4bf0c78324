"""The steps from a cell of the matrix to its artifact on disk."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

from exportgate.core.errors import GateError, OnlyBuilt
from exportgate.core.quantisation_plan import QuantisationPlan
from exportgate.make.target import Target
from exportgate.matrix.budget_keys import budgets_for
from exportgate.matrix.schema import AnyTarget, Cell, Foreign
from exportgate.models.artifact import Artifact
from exportgate.plan.provenance import Provenance
from exportgate.run.building import build, do_nothing
from exportgate.run.foreign import foreign_runtime
from exportgate.run.opening import open_foreign, open_own
from exportgate.run.prepared_model import PreparedModel
from exportgate.run.provenance import provenance
from exportgate.run.room import require_room
from exportgate.run.run_config import RunConfig
from exportgate.store.ledger import Ledger
from exportgate.store.objects import Store, Stored
from exportgate.tasks.unsupported import explaining
from exportgate.workers.worker import WorkerLauncher

# The default time-out for each billion parameters, where that is more than the usual one.
_SECONDS_PER_BILLION = 1800


@dataclass(frozen=True)
class CellContext:
    """A cell, with the places where its work is done and recorded."""

    cell: Cell
    run_config: RunConfig
    launcher: WorkerLauncher
    ledger: Ledger

    @classmethod
    def of(cls, cell: Cell, run_config: RunConfig) -> "CellContext":
        launcher = WorkerLauncher(
            log=run_config.logs / cell.model.name / f"{cell.target.name}.log",
            timeout=cell.model.timeout,
            tell=lambda message: run_config.tell(f"{cell.id}: {message}"),
            heartbeat=lambda message: run_config.heartbeat(f"{cell.id}: {message}"),
            threads=run_config.threads,
            counting=lambda what, done, total: run_config.counting(f"{cell.id}: {what}", done, total),
        )
        return cls(cell, run_config, launcher, Ledger(run_config.store, cell.model.name, cell.target.name))

    def with_time_for(self, parameters: int) -> "CellContext":
        """Return the context with a time-out that suits a model's size, unless the matrix sets one."""
        if self.cell.model.sets_timeout:
            return self
        timeout = max(self.launcher.timeout, round(_SECONDS_PER_BILLION * parameters / 1e9))
        return replace(self, launcher=replace(self.launcher, timeout=timeout))

    @property
    def store(self) -> Store:
        return self.run_config.store

    @property
    def device_launcher(self) -> WorkerLauncher:
        """The launcher of workers that load the artifact. CUDA does not survive a fork."""
        return replace(self.launcher, fresh=self.cell.gpu)


@dataclass(frozen=True)
class BuiltCell:
    """A cell whose export has been made, or found in the store."""

    context: CellContext
    model: PreparedModel
    budgets: Mapping[str, float]
    # None for a server, and for an export that was made elsewhere.
    stored: Stored | None

    @property
    def quantisation_plan(self) -> QuantisationPlan | None:
        return self.stored.plan if self.stored else None


@dataclass(frozen=True)
class Export(BuiltCell):
    """A built cell whose artifact has been opened."""

    artifact: Artifact
    provenance: Provenance

    @property
    def files_digest(self) -> str:
        return str(self.provenance["files"])


def prepare_model(context: CellContext) -> PreparedModel:
    """Return the cell's model, fetched and studied. What the target plainly lacks is found before any download."""
    target = context.cell.target
    if isinstance(target, Foreign):
        foreign_runtime(target)
    if not isinstance(target, Target):
        return context.run_config.prepared(context.cell.model, context.launcher)
    if obstacle := target.obstacle():
        raise GateError(obstacle)
    vet = partial(require_room, target, context.store.root, is_downloaded=False)
    model = context.run_config.prepared(context.cell.model, context.launcher, vet)
    require_room(target, context.store.root, model.source.facts.parameters.needed, is_downloaded=True)
    return model


def build_cell(context: CellContext, model: PreparedModel, on_export: Callable[[], None] = do_nothing) -> BuiltCell:
    """Export the model, unless the store has the export or somebody else has made it.

    `on_export` is called before each exporter that has to run.
    """
    target, source = context.cell.target, model.source
    # This raises if the target or a budget does not suit the task, so it comes before the export.
    budgets = budgets_for(context.cell, source.task)
    if not isinstance(target, Target):
        return BuiltCell(context, model, budgets, None)
    context.ledger.require_free_link()
    # The known causes are those of our own tracing, and another exporter has others.
    is_traced_by_us = "trace_length" in target.settings
    with explaining(source.checkpoint.folder, source.task.name) if is_traced_by_us else nullcontext():
        stored = build(target, model, context.store, context.launcher, budgets, on_export)
    return BuiltCell(context, model, budgets, stored)


def open_export(built: BuiltCell) -> Export:
    """Read the artifact's graphs. For a GPU target on a machine with no GPU, this raises `OnlyBuilt`."""
    context, model = built.context, built.model
    artifact = _open_artifact(built)
    origin = provenance(context.cell, model, artifact, built.stored, context.run_config)
    return Export(context, model, built.budgets, built.stored, artifact, origin)


def _open_artifact(built: BuiltCell) -> Artifact:
    context, source = built.context, built.model.source
    target = context.cell.target
    if isinstance(target, Foreign):
        return open_foreign(target, source, context.store, context.launcher)
    assert built.stored
    assert isinstance(target, Target)
    if plan := built.quantisation_plan:
        target = replace(target, precision=plan.precision)
    if context.cell.gpu:
        obstacle = context.device_launcher.run("looking for a GPU", target.runtime.device_obstacle)
        if obstacle:
            raise OnlyBuilt(obstacle)
    artifact = open_own(target, built.stored.path, source, context.launcher)
    if context.cell.gpu:
        kernels = context.store.area("kernels") / built.stored.key
        return replace(artifact, loading=replace(artifact.loading, kernels=kernels))
    return artifact


def is_built_in(target: AnyTarget) -> bool:
    """Return whether only exportgate's own exporters had a hand in a target's artifact."""
    if not isinstance(target, Target):
        return False
    return all(link.export.__module__.startswith("exportgate.exporters.") for link in target.chain)
