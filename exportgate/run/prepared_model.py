"""A model that is ready to be exported and asked: its checkpoint, its facts, and the keys to what is made from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from exportgate.core import libraries
from exportgate.core.digests import code_digest, value_digest
from exportgate.core.errors import GateError, MatrixError
from exportgate.core.limits import Limits
from exportgate.inputs.files import digest_inputs
from exportgate.matrix.schema import ModelEntry
from exportgate.models.module.source import ModuleSource
from exportgate.models.source import SourceModel
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.facts_json import from_json
from exportgate.pipelines.pipeline import ExportTraits
from exportgate.probes.groups import Probes
from exportgate.run.checkpoints import VetDownload, resolve, stored_folders
from exportgate.run.module_checkpoint import resolve_module
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.free_space import placed
from exportgate.sources.timm_checkpoints import is_timms, timm_obstacle
from exportgate.store.objects import Store
from exportgate.tasks import TASKS
from exportgate.tasks.base import Behaviour, Task
from exportgate.tasks.modalities.sentences import Sentences
from exportgate.tasks.unsupported import explaining
from exportgate.workers.worker import WorkerLauncher

T = TypeVar("T")
_FORMAT = 1


@dataclass(frozen=True)
class Recording:
    """A file that `exportgate record` wrote, and the folder in the store that it is unpacked in."""

    file: Path
    folder: Path


@dataclass(frozen=True)
class PreparedModel:
    """What all of a model's cells share."""

    entry: ModelEntry
    source: SourceModel
    # Everything that decides what the checkpoint computes in PyTorch.
    identity: Mapping[str, object]
    # A digest of our code that loads and asks it.
    code: str
    # A digest of the user's own inputs, if there are any.
    inputs_digest: str | None
    # The entries of the store that it was made from.
    needs: tuple[str, ...]
    # Set if the source's answers come from there, and the source is never loaded.
    recording: Recording | None = None
    # What one of its cells has worked out, and the next can use. Behaviours are by aspect and the files' digest.
    probes: dict[tuple[Limits, ExportTraits], Probes] = field(default_factory=dict)
    behaviours: dict[tuple[str, str], Behaviour | None] = field(default_factory=dict)


def prepare(entry: ModelEntry, store: Store, launcher: WorkerLauncher, vet: VetDownload | None = None) -> PreparedModel:
    """Fetch a model's checkpoint, and find its task and its facts, unless the store has those."""
    inputs_digest = digest_inputs(entry.inputs) if entry.inputs else None
    if entry.source.module and entry.inputs:
        checkpoint = resolve_module(entry.source.module, entry.inputs, store, launcher)
    else:
        checkpoint = resolve(entry.source, entry.task, store, launcher, vet)
    if entry.prompts:
        inputs_digest = value_digest([inputs_digest, entry.prompts])
        checkpoint = replace(checkpoint, prompts=tuple(entry.prompts.items()))
    needed_libraries = list(libraries.CORE)
    if is_timms(checkpoint.folder):
        if obstacle := timm_obstacle():
            raise GateError(obstacle)
        needed_libraries.append("timm")
    checkpoint = placed(checkpoint, store.area("drafts"))
    needs = stored_folders(checkpoint, store)
    code = code_digest(Path(__file__))
    identity: dict[str, object] = {
        "checkpoint": checkpoint.digest,
        "trust_remote_code": checkpoint.trust_remote_code,
        "libraries": libraries.versions(needed_libraries),
    }

    infer = partial(launcher.run, "reading the config", _infer, checkpoint, entry.inputs)
    recipe = {**identity, "code": code, "inputs": inputs_digest}
    with explaining(checkpoint.folder, None):
        task = TASKS[entry.task or remembered(store, "task", str, recipe, infer, needs)]

    if entry.prompts and not isinstance(task.modality, Sentences):
        raise MatrixError(f"{entry.name}: prompts are for an embedder, and its task is {task.name}. Remove them.")

    identity["task"] = task.name
    code = value_digest([code, libraries.versions(task.modality.libraries)])
    study = partial(launcher.run, "reading the checkpoint", _study, task, checkpoint, entry.inputs)
    recipe = {**identity, "code": code, "inputs": inputs_digest}
    with explaining(checkpoint.folder, task.name):
        facts = remembered(store, "facts", Facts, recipe, study, needs)
    source_type = ModuleSource if facts.module else SourceModel
    source = source_type(task, checkpoint, facts, entry.inputs)
    return PreparedModel(entry, source, identity, code, inputs_digest, tuple(needs))


def remembered(
    store: Store, name: str, kind: type[T], recipe: Mapping[str, object], work: Callable[[], T], needs: list[str]
) -> T:
    """Return what `work` gives, which the store keeps under the recipe. Its entry there is added to `needs`."""

    def build(folder: Path) -> None:
        (folder / f"{name}.json").write_bytes(msgspec.json.encode({"format": _FORMAT, name: work()}))

    found = store.obtain({name: recipe}, build, lambda message: None)
    needs.append(f"objects/{found.key}")
    contents = msgspec.json.decode((found.path / f"{name}.json").read_bytes())
    return from_json(contents[name], kind)


def _infer(checkpoint: Checkpoint, inputs: Path | None) -> str:
    from exportgate.tasks.inference import infer_task

    return infer_task(checkpoint, inputs)


def _study(task: Task, checkpoint: Checkpoint, inputs: Path | None) -> Facts:
    from exportgate.models.pytorch.study import study

    return study(task, checkpoint, inputs)
