"""A model whose `reference` is a recording. The recording says what the model's entry otherwise would."""

from dataclasses import replace
from pathlib import Path

from exportgate.core.errors import GateError, MatrixError
from exportgate.make.target import Target
from exportgate.matrix.schema import Cell, ModelEntry, Source
from exportgate.sources.recording_file import read_header
from exportgate.tasks import TASKS

# A model's keys that were settled when it was recorded, or that need its weights.
SETTLED_BY_RECORDING = (
    *("source", "miniature", "module", "revision", "adapter", "trust_remote_code", "class", "dynamic"),
    *("task", "inputs", "prompts", "probe_length", "calibration"),
)


def with_recording(model: ModelEntry, file: Path) -> ModelEntry:
    """Return a model with a recording as its source. One that cannot be read is left for its own cells to report."""
    try:
        header = read_header(file)
    except (GateError, OSError):
        return replace(model, source=Source(recording=file))
    return replace(
        model,
        source=Source(recording=file, recorded_name=header.source),
        task=header.task if header.task in TASKS else None,
        # They are inside the recording.
        inputs=file if header.inputs else None,
        probe_length=header.probe_length,
    )


def require_no_source(cell: Cell) -> None:
    """Raise MatrixError if a cell's model is a recording, and the cell needs the source itself."""
    if not cell.model.source.recording:
        return
    if isinstance(cell.target, Target):
        cure = "Name an export with --artifact or under `artifacts`, or a server with --endpoint or under `endpoints`."
        raise MatrixError(f"{cell.id}: a recording has no weights to export. {cure}")
    if "min_speedup" in cell.budgets:
        raise MatrixError(f"{cell.id}: min_speedup is against PyTorch, and a recording cannot be timed. Remove it.")
