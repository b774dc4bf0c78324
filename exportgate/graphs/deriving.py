"""For exporters that make their graph from another target's."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from exportgate.errors import GateError
from exportgate.graphs.editing import untie
from exportgate.graphs.saving import load, save
from exportgate.modules import read_modules, write_modules
from exportgate.targets import Job


def only_graph(folder: Path) -> Path:
    graphs = sorted(folder.glob("*.onnx"))
    if len(graphs) != 1:
        raise GateError(f"it is made from one graph, not {len(graphs)}. Set `from` to a target that writes one.")
    return graphs[0]


@contextmanager
def edited(job: Job) -> Iterator[Any]:
    """The parent's graph, which is written to the job's folder after the block."""
    model = load(only_graph(job.made_from))
    yield model
    save({"model.onnx": model}, job.folder)
    write_modules(job.folder, read_modules(job.made_from))


def quantised(job: Job, quantise: Callable[[Path, Path, list[str]], None]) -> None:
    """Run one of ONNX Runtime's file-to-file quantisers, which also gets the names of the linear layers."""
    model = load(only_graph(job.made_from))
    layers = untie(model)
    with tempfile.TemporaryDirectory(dir=job.folder) as name:
        scratch = Path(name)
        save({"model.onnx": model}, scratch)
        quantise(scratch / "model.onnx", scratch / "quantised.onnx", layers)
        save({"model.onnx": load(scratch / "quantised.onnx")}, job.folder)
    write_modules(job.folder, read_modules(job.made_from))


@contextmanager
def private_copy(folder: Path, within: Path) -> Iterator[Path]:
    """For tools that write beside their input, or that refuse hard links."""
    with tempfile.TemporaryDirectory(dir=within) as name:
        yield shutil.copytree(folder, Path(name, "source"))
