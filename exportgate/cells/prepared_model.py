"""A model that is ready to be exported and asked: its checkpoint, and what its task has learned from it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from exportgate.cells.checkpoints import resolve
from exportgate.core import libraries
from exportgate.core.digests import code_digest, module_file, value_digest
from exportgate.core.files import write_json
from exportgate.matrix.schema import Model
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.free_space import require_memory
from exportgate.store.objects import Store
from exportgate.tasks import TASKS, Facts, Task, load_task
from exportgate.tasks.user_files import digest_inputs
from exportgate.workers.worker import WorkerLauncher

_FORMAT = 1


@dataclass(frozen=True)
class PreparedModel:
    model: Model
    checkpoint: Checkpoint
    task_name: str
    facts: Facts
    # Everything that decides what the checkpoint computes in PyTorch.
    identity: Mapping[str, Any]
    task_code: str
    inputs_digest: str | None
    # The entries of the store that it was made from.
    needs: tuple[str, ...]
    # What one of its cells has worked out, and the next can use.
    known: dict[Any, Any] = field(default_factory=dict)

    @property
    def task(self) -> Task:
        return load_task(self.task_name)


def prepare(model: Model, store: Store, launcher: WorkerLauncher) -> PreparedModel:
    inputs = digest_inputs(model.inputs) if model.inputs else None
    checkpoint = resolve(model.source, model.task, store, launcher)
    require_memory(checkpoint)
    used = [checkpoint.folder] if model.source.miniature else []
    if (name := model.task) is None:
        used.append(_inferred_task(checkpoint, store, launcher))
        name = str(json.loads((used[-1] / "task.json").read_bytes())["task"])
    identity = {
        "checkpoint": checkpoint.digest,
        "trust_remote_code": checkpoint.trust_remote_code,
        "task": name,
        "libraries": libraries.versions(libraries.CORE),
    }
    code = value_digest([code_digest(module_file(TASKS[name])), libraries.versions(load_task(name).LIBRARIES)])

    def build(folder: Path) -> None:
        studied = launcher.run("reading the checkpoint", load_task(name).study, checkpoint, model.inputs)
        write_json(folder / "facts.json", {"format": _FORMAT, "facts": studied})

    stored = store.obtain({"facts": identity, "code": code, "inputs": inputs}, build, launcher.tell)
    facts = load_task(name).facts(
        json.loads((stored.path / "facts.json").read_bytes())["facts"], checkpoint, model.inputs
    )
    needs = tuple(f"objects/{folder.name}" for folder in (*used, stored.path))
    return PreparedModel(model, checkpoint, name, facts, identity, code, inputs, needs)


def _inferred_task(checkpoint: Checkpoint, store: Store, launcher: WorkerLauncher) -> Path:
    def build(folder: Path) -> None:
        write_json(
            folder / "task.json", {"format": _FORMAT, "task": launcher.run("reading the config", _infer, checkpoint)}
        )

    code, versions = code_digest(module_file("exportgate.tasks.inference")), libraries.versions(libraries.CORE)
    recipe = {"task": checkpoint.digest, "trusted": checkpoint.trust_remote_code, "code": code, "libraries": versions}
    return store.obtain(recipe, build, launcher.tell).path


def _infer(checkpoint: Checkpoint) -> str:
    from exportgate.tasks.inference import infer_task

    return infer_task(checkpoint)
