"""All that a verdict on a cell rests on, as digests. They are worked out without loading a model."""

import inspect
import os
from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import cache
from importlib import import_module
from pathlib import Path

from exportgate.core import hardware, libraries
from exportgate.core.digests import code_digest, file_digest, value_digest
from exportgate.make.folders.readme import README
from exportgate.make.target import Target
from exportgate.matrix.budget_keys import TIME_BUDGETS
from exportgate.matrix.schema import Foreign
from exportgate.models.clients.interpreters import releases
from exportgate.run.steps import BuiltCell, Export
from exportgate.runtimes import cuda
from exportgate.sources.checkpoint import WEIGHT_SUFFIXES
from exportgate.store.objects import MANIFEST, Stored

_JUDGING = (*libraries.CORE, "hypothesis", "numpy", "peft", "rapidfuzz", "safetensors", "scipy", "sentencepiece")


def verdict_parts(built: BuiltCell) -> dict[str, str]:
    """Return a digest of each thing that the verdict rests on, by the word that a message uses for it.

    An export that was made elsewhere must have been opened.
    """
    cell, model = built.context.cell, built.model
    target = cell.target
    if isinstance(target, Foreign):
        assert isinstance(built, Export)
        runtime, files = built.artifact.runtime, _foreign_files(built)
    else:
        assert built.stored
        runtime, files = target.runtime, _own_files(built.stored)
    own_code = [type(runtime), *(client.server for client in cell.clients)]
    parts = {
        "files": files,
        "target": _promises(target, model.source.task.name),
        "source": [
            [model.identity[name] for name in ("checkpoint", "task", "trust_remote_code")],
            model.source.checkpoint.notes,
        ],
        "inputs": [model.inputs_digest, built.context.run_config.seed, cell.model.probe_length],
        "budgets": {key: value for key, value in built.budgets.items() if key not in TIME_BUDGETS},
        "checks": [
            _our_code(),
            [code_digest(Path(inspect.getfile(each))) for each in own_code if not _is_ours(each)],
            [asdict(waiver) for waiver in cell.model.known_failures if waiver.target == target.name],
            [asdict(waiver) for waiver in cell.model.accepted if waiver.target == target.name],
        ],
        "libraries": [
            libraries.versions((*_JUDGING, *runtime.requires, *model.source.task.modality.libraries)),
            {client.name: releases(client) for client in cell.clients},
        ],
        "CPU": [hardware.kind_of_cpu(), cell.gpu and cuda.device_name()],
    }
    return {name: value_digest(value) for name, value in parts.items()}


def _promises(target: Target | Foreign, task: str) -> object:
    """Return what the matrix or a backend says of the files, which is what they are held to."""
    if isinstance(target, Foreign):
        return repr(replace(target, path=Path(), listing=None))
    limits = [link.limits({**target.settings, "task": task}) for link in target.chain if link.limits]
    runtime = type(target.runtime).__qualname__, vars(target.runtime)
    return repr([target.precision, target.settings, limits, runtime])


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
        ours = [export.context.store.root, export.context.run_config.logs.parent]
        for folder in {artifact.folder, graph.parent}:
            files.update(file for file in _companions(folder) if not any(map(file.is_relative_to, ours)))
    digests = {os.path.relpath(file, graph.parent): file_digest(file) for file in files if file.is_file()}
    return [digests, graph.name, artifact.folder and os.path.relpath(artifact.folder, graph.parent)]


def _companions(folder: Path) -> Iterable[Path]:
    """Return the files beside the graphs, but for a checkpoint's own weights, which are large and never read."""
    top = [file for file in folder.glob("*") if not file.name.endswith(WEIGHT_SUFFIXES)]
    # Below it, weights are those of sentence-transformers' modules, or of an OpenVINO graph.
    below = [file for file in folder.glob("*/*") if not file.parent.name.startswith(".")]
    return [file for file in top + below if not file.name.endswith((".onnx_data", ".md", MANIFEST))]


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("exportgate.")


@cache
def _our_code() -> str:
    folders = (Path(str(import_module(name).__file__)).parent for name in ("exportgate", "exportgate.suites"))
    files = {file for folder in folders for file in folder.rglob("*") if file.suffix in (".py", ".toml", ".flac")}
    return value_digest(sorted(map(file_digest, files)))
