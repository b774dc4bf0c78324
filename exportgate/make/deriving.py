"""For exporters that make their graphs from another target's."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from exportgate.graphs.editing import tidy, untie
from exportgate.graphs.last_position import keep_last_position
from exportgate.graphs.module_outputs import read_modules, write_modules
from exportgate.make.rewrites.saving import load, save
from exportgate.make.target import Job
from exportgate.probes.groups import calibration_probes
from exportgate.runtimes.base import Loading, Session
from exportgate.runtimes.onnxruntime import OnnxRuntime


@contextmanager
def edited(job: Job) -> Iterator[dict[str, Any]]:
    """The parent's graphs by file name, which are written to the job's folder after the block."""
    models = {file.name: load(file) for file in job.parent_graphs(".onnx").values()}
    yield models
    save(models, job.folder)
    write_modules(job.folder, read_modules(job.made_from))


def finish(job: Job) -> None:
    """The last step of a target that has the option `last_logits`."""
    if job.options["last_logits"]:
        keep_last_position(job.source.task.pipeline.find_files(job.folder, ".onnx")["model"])


def quantised(job: Job, quantise: Callable[[Path, Path, list[str]], None], first: Callable[[Any], None] = tidy) -> None:
    """Run one of ONNX Runtime's file-to-file quantisers on each graph. It also gets the names of the linear layers."""
    with tempfile.TemporaryDirectory(dir=job.folder) as scratch, edited(job) as models:
        for name in models:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            first(models[name])
            layers = untie(models[name])
            save({name: models[name]}, folder)
            quantise(folder / name, folder / "quantised.onnx", layers)
            models[name] = load(folder / "quantised.onnx")


class _Recorder(Session):
    def __init__(self, session: Session, watch: Callable[[Mapping[str, Any], Mapping[str, Any]], None]) -> None:
        self._session, self._watch = session, watch

    def run(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        outputs = self._session.run(feeds)
        self._watch(feeds, outputs)
        return outputs


def calibrate(
    job: Job, watch: Callable[[str, Any, Any], None], taps: Mapping[str, Sequence[str]] | None = None
) -> None:
    """Run the parent on typical inputs. `watch` gets each call's file name, feeds, and outputs with the taps."""
    runtime, files, loading = OnnxRuntime(), job.parent_graphs(".onnx"), Loading(job.source.task.name)
    graphs = {role: runtime.inspect(file, loading) for role, file in files.items()}
    sessions = {
        role: _Recorder(
            runtime.load(file, replace(loading, taps=tuple((taps or {}).get(file.name, ())))),
            partial(watch, file.name),
        )
        for role, file in files.items()
    }
    wiring = job.source.wire(graphs, {}, None)
    driver = job.source.graph_model(sessions, wiring)
    for probe in calibration_probes(job.source.facts, wiring.limits):
        driver.answer(probe)


@contextmanager
def private_copy(folder: Path, within: Path) -> Iterator[Path]:
    """For tools that write beside their input, or that refuse hard links."""
    with tempfile.TemporaryDirectory(dir=within) as name:
        yield shutil.copytree(folder, Path(name, "source"))
