"""Helpers for an exporter that makes its graphs from those of its parent target."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from exportgate.graphs.editing import tidy, untie
from exportgate.graphs.last_position import keep_last_position
from exportgate.graphs.module_outputs import read_modules, write_modules
from exportgate.make.rewrites.saving import load, save
from exportgate.make.target import Job
from exportgate.probes.groups import calibration_probes
from exportgate.runtimes.base import Loading, Session
from exportgate.runtimes.onnxruntime import OnnxRuntime

# Takes the file to read, the file to write, and the names of the linear layers' nodes.
FileQuantiser = Callable[[Path, Path, list[str]], None]
# Takes the file name of the graph that was called, the call's inputs, and its outputs.
CallWatcher = Callable[[str, Mapping[str, Any], Mapping[str, Any]], None]


@contextmanager
def edited(job: Job) -> Iterator[dict[str, ir.Model]]:
    """Yield the parent's ONNX graphs by file name, and write them to the job's folder after the block."""
    models = {file.name: load(file) for file in job.parent_graphs(".onnx").values()}
    yield models
    save(models, job.folder)
    write_modules(job.folder, read_modules(job.made_from))


def apply_last_logits(job: Job) -> None:
    """If the option `last_logits` is set, edit the written graph to give logits for the last position only."""
    if job.options["last_logits"]:
        files = job.source.task.pipeline.find_files(job.folder, ".onnx")
        keep_last_position(files["model"])


def run_quantiser(job: Job, quantise: FileQuantiser, prepare: Callable[[ir.Model], None] = tidy) -> None:
    """Run one of ONNX Runtime's file-to-file quantisers on each of the parent's graphs, after `prepare` edits it."""
    with tempfile.TemporaryDirectory(dir=job.folder) as scratch, edited(job) as models:
        for name in models:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            prepare(models[name])
            layers = untie(models[name])
            save({name: models[name]}, folder)
            quantise(folder / name, folder / "quantised.onnx", layers)
            models[name] = load(folder / "quantised.onnx")


class _WatchedSession(Session):
    """A session that shows each of its calls to a watcher."""

    def __init__(self, session: Session, file_name: str, watch: CallWatcher) -> None:
        self._session = session
        self._file_name = file_name
        self._watch = watch

    def run(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        outputs = self._session.run(feeds)
        self._watch(self._file_name, feeds, outputs)
        return outputs


def calibrate(job: Job, watch: CallWatcher, taps: Mapping[str, Sequence[str]] | None = None) -> None:
    """Run the parent's graphs on typical inputs, and show each call to `watch`.

    The inputs are the first few of the model's own `inputs`, or else built-in ones. `job.calibration` is not read.
    `taps` names, for each file, the inner values that are to be among a call's outputs.
    """
    taps = taps or {}
    runtime = OnnxRuntime()
    loading = Loading(job.source.task.name)
    graphs = {}
    sessions = {}
    for role, file in job.parent_graphs(".onnx").items():
        graphs[role] = runtime.inspect(file, loading)
        session = runtime.load(file, replace(loading, taps=tuple(taps.get(file.name, ()))))
        sessions[role] = _WatchedSession(session, file.name, watch)
    wiring = job.source.wire(graphs, {}, None)
    driver = job.source.graph_model(sessions, wiring)
    for probe in calibration_probes(job.source.facts, wiring.limits):
        driver.answer(probe)


@contextmanager
def private_copy(folder: Path, within: Path) -> Iterator[Path]:
    """Yield a temporary copy of a folder, for tools that write beside their input or that refuse hard links."""
    with tempfile.TemporaryDirectory(dir=within) as scratch:
        yield shutil.copytree(folder, Path(scratch, "source"))
