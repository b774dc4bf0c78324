"""A model that is ready to be exported and asked: its checkpoint, and what its task has learned from it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exportgate import libraries
from exportgate.content import code_digest, file_digest, module_file, write_json
from exportgate.errors import GateError
from exportgate.matrix.schema import Model
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.resolve import resolve
from exportgate.store import Store
from exportgate.tasks import DEFAULT_TASK, TASKS, Facts, Task, load_task
from exportgate.workers.worker import Workplace

_FORMAT = 1


@dataclass(frozen=True)
class Subject:
    model: Model
    checkpoint: Checkpoint
    task_name: str
    facts: Facts
    # Everything that decides what the checkpoint computes in PyTorch.
    identity: Mapping[str, Any]
    task_code: str
    inputs_digest: str | None

    @property
    def task(self) -> Task:
        return load_task(self.task_name)


def prepare(model: Model, store: Store, place: Workplace) -> Subject:
    if model.inputs and not model.inputs.is_file():
        raise GateError(f"There is no file {model.inputs}. `inputs` is relative to the matrix file.")
    checkpoint, name = resolve(model.source, store, place), model.task or DEFAULT_TASK
    identity = {
        "checkpoint": checkpoint.digest,
        "trust_remote_code": checkpoint.trust_remote_code,
        "task": name,
        "libraries": libraries.versions(libraries.CORE),
    }
    inputs = file_digest(model.inputs) + model.inputs.suffix if model.inputs else None
    code = code_digest(module_file(TASKS[name]))

    def build(folder: Path) -> None:
        studied = place.run("reading the checkpoint", load_task(name).study, checkpoint, model.inputs)
        write_json(folder / "facts.json", {"format": _FORMAT, "facts": studied})

    stored = store.obtain({"facts": identity, "code": code, "inputs": inputs}, build, place.tell)
    facts = load_task(name).facts(json.loads((stored.path / "facts.json").read_bytes())["facts"])
    return Subject(model, checkpoint, name, facts, identity, code, inputs)
