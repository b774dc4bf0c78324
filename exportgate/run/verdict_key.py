"""All that a verdict on a cell rests on, as digests. They are worked out without loading a model."""

import inspect
import os
from dataclasses import asdict, replace
from functools import cache
from importlib import import_module
from pathlib import Path

from exportgate.core import hardware, libraries
from exportgate.core.digests import code_digest, file_digest, value_digest
from exportgate.make.folders.readme import README
from exportgate.make.target import Target
from exportgate.matrix.budget_keys import TIME_BUDGETS
from exportgate.matrix.schema import Cell, Foreign
from exportgate.models.clients.interpreters import releases
from exportgate.run.prepared_model import PreparedModel
from exportgate.run.steps import BuiltCell, Export
from exportgate.runtimes import cuda
from exportgate.runtimes.base import Runtime
from exportgate.sources.checkpoint import WEIGHT_SUFFIXES
from exportgate.store.objects import MANIFEST, Stored

# The libraries that take part in every verdict, whatever the runtime and the task.
_JUDGING = (*libraries.CORE, "hypothesis", "numpy", "peft", "rapidfuzz", "safetensors", "scipy", "sentencepiece")
# Our own code and sample inputs.
_OUR_SUFFIXES = (".py", ".toml", ".flac", ".cpp")


def verdict_parts(built: BuiltCell) -> dict[str, str]:
    """Return a digest of each thing that the verdict rests on, by the word that a message uses for it.

    An export that was made elsewhere must have been opened.
    """
    cell = built.context.cell
    model = built.model
    if isinstance(cell.target, Foreign):
        assert isinstance(built, Export)
        runtime = built.artifact.runtime
        files = _foreign_files(built)
    else:
        assert built.stored
        assert isinstance(cell.target, Target)
        runtime = cell.target.runtime
        files = _own_files(built.stored)

    parts = {
        "files": files,
        "target": _target(cell.target, model.source.task.name),
        "source": _source(model),
        "inputs": [model.inputs_digest, built.context.run_config.seed, cell.model.probe_length],
        "budgets": {key: value for key, value in built.budgets.items() if key not in TIME_BUDGETS},
        "checks": _checks(cell, runtime),
        "libraries": _libraries(cell, model, runtime),
        "CPU": [hardware.kind_of_cpu(), cell.gpu and cuda.device_name()],
    }
    return {name: value_digest(value) for name, value in parts.items()}


def _target(target: Target | Foreign, task: str) -> object:
    """Return what the matrix or a backend says of the files, which is what they are held to."""
    if isinstance(target, Foreign):
        # The files count by their contents, wherever they lie.
        return repr(replace(target, path=Path(), listing=None))
    settings = {**target.settings, "task": task}
    limits = [link.limits(settings) for link in target.chain if link.limits]
    runtime = (type(target.runtime).__qualname__, vars(target.runtime))
    return repr([target.precision, target.settings, limits, runtime])


def _source(model: PreparedModel) -> object:
    """Return what tells this checkpoint, loaded for this task, from any other."""
    identity = [model.identity[name] for name in ("checkpoint", "task", "trust_remote_code")]
    return [identity, model.source.checkpoint.notes]


def _checks(cell: Cell, runtime: Runtime) -> object:
    """Return digests of the code that runs the checks, the user's included, and the failures that the matrix waives."""
    classes = [type(runtime), *(client.server for client in cell.clients)]
    users_code = [code_digest(Path(inspect.getfile(each))) for each in classes if not _is_ours(each)]
    known_failures = [asdict(waiver) for waiver in cell.model.known_failures if waiver.target == cell.target.name]
    accepted = [asdict(waiver) for waiver in cell.model.accepted if waiver.target == cell.target.name]
    return [_our_code(), users_code, known_failures, accepted]


def _libraries(cell: Cell, model: PreparedModel, runtime: Runtime) -> object:
    """Return the versions of the libraries in this interpreter, and of those in each client's."""
    names = (*_JUDGING, *runtime.requires, *model.source.task.modality.libraries)
    of_clients = {client.name: releases(client) for client in cell.clients}
    return [libraries.versions(names), of_clients]


def _own_files(stored: Stored) -> object:
    """Return the digest of each file in a stored build, even of one that somebody has added to it."""
    digests = {}
    for file in stored.path.rglob("*"):
        name = file.relative_to(stored.path).as_posix()
        if file.is_file() and name not in (README, MANIFEST):
            digests[name] = stored.digests.get(name) or file_digest(file)
    return [stored.key, digests]


def _foreign_files(export: Export) -> object:
    """Return the digest of each file that a check may read, by its path: a file that moves is no longer found."""
    artifact = export.artifact
    graph = artifact.files["model"]
    files = set(artifact.graph_files)
    # A lone graph may lie beside anything, and nothing beside it is read.
    if artifact.folder:
        our_folders = [export.context.store.root, export.context.run_config.logs.parent]
        for folder in {artifact.folder, graph.parent}:
            for file in _files_beside_graphs(folder):
                if not any(file.is_relative_to(ours) for ours in our_folders):
                    files.add(file)
    digests = {os.path.relpath(file, graph.parent): file_digest(file) for file in files if file.is_file()}
    relative_folder = os.path.relpath(artifact.folder, graph.parent) if artifact.folder else None
    return [digests, graph.name, relative_folder]


def _files_beside_graphs(folder: Path) -> list[Path]:
    """Return the files beside the graphs, but for a checkpoint's own weights, which are large and never read."""
    top = [file for file in folder.glob("*") if not file.name.endswith(WEIGHT_SUFFIXES)]
    # Below it, weights are those of sentence-transformers' modules, or of an OpenVINO graph.
    below = [file for file in folder.glob("*/*") if not file.parent.name.startswith(".")]
    return [file for file in top + below if not file.name.endswith((".onnx_data", ".md", MANIFEST))]


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("exportgate.")


@cache
def _our_code() -> str:
    """Return a digest of all of exportgate. In a checkout, the suites lie outside the package's folder."""
    files: set[Path] = set()
    for package in ("exportgate", "exportgate.suites"):
        folder = Path(str(import_module(package).__file__)).parent
        files.update(file for file in folder.rglob("*") if file.suffix in _OUR_SUFFIXES)
    return value_digest(sorted(file_digest(file) for file in files))
