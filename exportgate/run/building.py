"""Makes a target's artifact, and those it is made from, unless the store has them."""

import inspect
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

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


def build(
    target: Target, model: PreparedModel, store: Store, launcher: WorkerLauncher, budgets: Mapping[str, float]
) -> Stored:
    """The `budgets` are the cell's."""
    parent = build(target.parent, model, store, launcher, budgets) if target.parent else None
    quality = {metric.budget for metric in model.source.task.head.metrics}
    goal = Goal({key: budgets[key] for key in sorted(budgets) if key in quality}, not model.entry.source.miniature)
    options, launcher = target.settings, replace(launcher, fresh=target.runtime.gpu and target.environment is not None)
    recipe = {
        "source": model.identity,
        "exporter": f"{target.export.__module__}:{target.export.__qualname__}",
        "exporter_code": code_digest(Path(inspect.getfile(target.export)), Path(__file__)),
        "options": options,
        "precision": target.precision.name,
        "parent": parent and parent.key,
        "inputs": [model.inputs_digest, model.code, calibration_digest(model)] if target.calibrated else None,
        "goal": asdict(goal) if target.searches else None,
        "libraries": libraries.versions(target.requires),
        "converter": converter(target, model.source),
        "environment": target.environment and launcher.run("reading the environment", target.environment, options),
    }

    needs = [*parent.needs, f"objects/{parent.key}"] if parent else []

    def export(folder: Path) -> None:
        # A model that is streamed lies on the same disk, in fp32.
        bits = BITS[target.precision.name] + BITS["fp32"] * bool(model.source.checkpoint.spill)
        size = model.source.facts.parameters.needed * bits // 8
        cure = "Free some space, as with `exportgate gc`, or choose another --store."
        require_disk(store.root, size, f"Exporting {target.name}", cure)
        launcher.tell(f"exporting {target.name}")
        started = time.monotonic()
        general = {**recipe, "source": {**model.identity, "checkpoint": None}}
        made_from = parent.path if parent else None
        job = Job(model.source, options, folder, made_from, store, general, identity=model.identity, goal=goal)
        job = replace(job, calibration=model.entry.calibration, progress=folder.with_suffix(".progress"))
        try:
            tokenizers = converted(target, model.source, store, launcher)
            with _showing_progress(launcher, job) as showing:
                used, plans = showing.run(f"exporting {target.name}", _export, target, job, tokenizers)
        except WorkerLost:
            raise
        except GateError as error:
            raise GateError(f"Cannot export {target.name}: {error}") from None
        needs.extend(tokenizers.needs + used)
        # What only converts or rewires its parent's graphs keeps their formats.
        inherited = parent.plan if parent and target.parent and target.precision == target.parent.precision else None
        if plan := next(iter(plans), inherited):
            about.update(precision=plan.precision.name, plan=msgspec.to_builtins(plan))
        launcher.tell(f"exported {target.name} in {time.monotonic() - started:.0f} s")

    source = model.entry.source
    name = source.public_name + (f" with the adapter {source.adapter.public_name}" if source.adapter else "")
    about: dict[str, object] = {"source": name, "miniature": bool(source.miniature)}
    about |= {"commit": model.source.checkpoint.commit, "precision": target.precision.name, "needs": needs}
    return store.obtain(recipe, export, launcher.tell, about)


def calibration_digest(model: PreparedModel) -> str | None:
    if (path := model.entry.calibration) and not path.exists():
        raise GateError(f"There is no {path}. `calibration` is relative to the matrix file.")
    return digest_inputs(path) if path else None


@contextmanager
def _showing_progress(launcher: WorkerLauncher, job: Job) -> Iterator[WorkerLauncher]:
    """While it waits for the worker, it also says what the job last told."""
    file = job.progress
    assert file

    def tell(message: str) -> None:
        step = file.read_text(encoding="utf-8") if file.is_file() else ""
        launcher.tell(f"{message}: {step}" if step else message)

    try:
        yield replace(launcher, tell=tell)
    finally:
        file.unlink(missing_ok=True)


def _export(target: Target, job: Job, tokenizers: Converted) -> tuple[list[str], list[QuantisationPlan]]:
    from exportgate.sources.pretrained import copy_companions

    target.export(job)
    copy_companions(job.checkpoint, job.folder)
    equip(target, job, tokenizers)
    remove_local_paths(job.folder)
    return job.needs, job.plans
