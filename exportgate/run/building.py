"""Makes a target's artifact, and those it is made from, unless the store has them."""

import inspect
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from exportgate.core import libraries
from exportgate.core.digests import code_digest
from exportgate.core.errors import GateError, WorkerLost
from exportgate.core.precision import BITS
from exportgate.core.quantisation_plan import QuantisationPlan
from exportgate.inputs.files import digest_inputs
from exportgate.make.folders.equipping import equip
from exportgate.make.folders.local_paths import remove_local_paths
from exportgate.make.folders.openvino_tokenizers import Converted, converted, converter
from exportgate.make.target import Goal, Job, Target
from exportgate.run.prepared_model import PreparedModel
from exportgate.sources.free_space import require_disk
from exportgate.store.objects import Store, Stored
from exportgate.workers.worker import WorkerLauncher


def do_nothing() -> None:
    """Do nothing. This is the default for a callback."""


def build(
    target: Target,
    model: PreparedModel,
    store: Store,
    launcher: WorkerLauncher,
    budgets: Mapping[str, float],
    on_export: Callable[[], None] = do_nothing,
) -> Stored:
    """Return a target's artifact. The `budgets` are the cell's, and `on_export` is called before an exporter runs."""
    parent = build(target.parent, model, store, launcher, budgets, on_export) if target.parent else None
    # A target that asks a GPU about itself needs a new interpreter, since CUDA does not survive a fork.
    launcher = replace(launcher, fresh=target.runtime.gpu and target.environment is not None)
    builder = _Builder(target, model, parent, store, launcher, _goal(model, budgets))
    recipe = builder.recipe()
    about = builder.about()

    def export(folder: Path) -> None:
        builder.require_disk()
        on_export()
        about.update(builder.export(folder, recipe))

    return store.obtain(recipe, export, launcher.tell, about)


def _goal(model: PreparedModel, budgets: Mapping[str, float]) -> Goal:
    """Return the budgets on quality, which a target that searches for its precisions has to meet."""
    on_quality = {metric.budget for metric in model.source.task.head.metrics}
    quality_budgets = {key: budgets[key] for key in sorted(budgets) if key in on_quality}
    return Goal(quality_budgets, not model.entry.source.miniature)


@dataclass(frozen=True)
class _Builder:
    """One link of a target's chain, once the link before it has been built."""

    target: Target
    model: PreparedModel
    parent: Stored | None
    store: Store
    launcher: WorkerLauncher
    goal: Goal

    def recipe(self) -> dict[str, Any]:
        """Return all that decides the artifact's files. Its digest is their key in the store."""
        target, model = self.target, self.model
        environment = None
        if target.environment:
            environment = self.launcher.run("reading the environment", target.environment, target.settings)
        return {
            "source": model.identity,
            "exporter": f"{target.export.__module__}:{target.export.__qualname__}",
            "exporter_code": code_digest(Path(inspect.getfile(target.export)), Path(__file__)),
            "options": target.settings,
            "precision": target.precision.name,
            "parent": self.parent.key if self.parent else None,
            "inputs": [model.inputs_digest, model.code, calibration_digest(model)] if target.calibrated else None,
            "goal": asdict(self.goal) if target.searches else None,
            "libraries": libraries.versions(target.requires),
            "converter": converter(target, model.source),
            "environment": environment,
        }

    def about(self) -> dict[str, object]:
        """Return what the manifest says beside the recipe."""
        source = self.model.entry.source
        name = source.public_name
        if source.adapter:
            name += f" with the adapter {source.adapter.public_name}"
        return {
            "source": name,
            "miniature": bool(source.miniature),
            "commit": self.model.source.checkpoint.commit,
            "precision": self.target.precision.name,
        }

    def require_disk(self) -> None:
        """Raise unless the store's disk has room for the artifact."""
        source = self.model.source
        bits = BITS[self.target.precision.name]
        if source.is_streamed:
            # A model that is streamed lies on the same disk, in fp32.
            bits += BITS["fp32"]
        cure = "Free some space, as with `exportgate gc`, or choose another --store."
        require_disk(self.store.root, source.facts.parameters.needed * bits // 8, f"Exporting {self.target.name}", cure)

    def export(self, folder: Path, recipe: Mapping[str, Any]) -> dict[str, object]:
        """Run the exporter into a folder, and return what the manifest then says beyond `about`."""
        target, launcher, parent = self.target, self.launcher, self.parent
        launcher.tell(f"exporting {target.name}")
        started = time.monotonic()
        job = self._job(folder, recipe)
        try:
            tokenizers = converted(target, self.model.source, self.store, launcher)
            with _showing_progress(launcher, job) as showing:
                used, plans = showing.run(f"exporting {target.name}", _export, target, job, tokenizers)
        except WorkerLost:
            raise
        except GateError as error:
            raise GateError(f"Cannot export {target.name}: {error}") from None
        launcher.tell(f"exported {target.name} in {time.monotonic() - started:.0f} s")

        of_parent = [*parent.needs, f"objects/{parent.key}"] if parent else []
        about: dict[str, object] = {"needs": [*of_parent, *tokenizers.needs, *used]}
        plan = plans[0] if plans else self._inherited_plan()
        if plan:
            about.update(precision=plan.precision.name, plan=msgspec.to_builtins(plan))
        return about

    def _job(self, folder: Path, recipe: Mapping[str, Any]) -> Job:
        model = self.model
        # What does not depend on the weights, such as a traced graph, is stored under this for the whole architecture.
        without_weights = {**recipe, "source": {**model.identity, "checkpoint": None}}
        return Job(
            model.source,
            self.target.settings,
            folder,
            self.parent.path if self.parent else None,
            self.store,
            without_weights,
            identity=model.identity,
            goal=self.goal,
            calibration=model.entry.calibration,
            progress=folder.with_suffix(".progress"),
        )

    def _inherited_plan(self) -> QuantisationPlan | None:
        """Return the parent's plan if the target has the parent's precision, and so keeps its matrices' formats."""
        if self.parent and self.target.parent and self.target.precision == self.target.parent.precision:
            return self.parent.plan
        return None


def calibration_digest(model: PreparedModel) -> str | None:
    """Return a digest of the user's calibration inputs, if there are any."""
    if (path := model.entry.calibration) and not path.exists():
        raise GateError(f"There is no {path}. `calibration` is relative to the matrix file.")
    return digest_inputs(path) if path else None


@contextmanager
def _showing_progress(launcher: WorkerLauncher, job: Job) -> Iterator[WorkerLauncher]:
    """Yield a launcher that, while it waits for the worker, also says what the job last told."""
    file = job.progress
    assert file

    def heartbeat(message: str) -> None:
        step = file.read_text(encoding="utf-8") if file.is_file() else ""
        launcher.show_heartbeat(f"{message}: {step}" if step else message)

    try:
        yield replace(launcher, heartbeat=heartbeat)
    finally:
        file.unlink(missing_ok=True)


def _export(target: Target, job: Job, tokenizers: Converted) -> tuple[list[str], list[QuantisationPlan]]:
    """Export in a worker. Return the entries of the store that the exporter used, and the plans that it made."""
    from exportgate.sources.pretrained import copy_companions

    target.export(job)
    copy_companions(job.checkpoint, job.folder)
    equip(target, job, tokenizers)
    remove_local_paths(job.folder)
    return job.needs, job.plans
