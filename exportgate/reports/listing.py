"""`exportgate list`: the matrix, and what can run here."""

import os
from collections.abc import Sequence
from functools import cache

from exportgate.core import libraries
from exportgate.core.errors import GateError
from exportgate.matrix.schema import Cell, Endpoint, Foreign, Source
from exportgate.matrix.selection import NOT_FOR_TASK
from exportgate.run.foreign import foreign_runtime
from exportgate.runtimes.cuda import driver_obstacle
from exportgate.sources.adapter_files import is_adapter
from exportgate.sources.timm_checkpoints import is_timms, timm_obstacle
from exportgate.tasks.unsupported import cause_of


def listing(cells: Sequence[Cell]) -> list[list[str]]:
    """Return the rows of a table that says, for each cell, whether it can run on this machine."""
    # The driver is started only if some cell needs it.
    lacks_gpu = any(cell.gpu for cell in cells) and driver_obstacle() is not None
    rows = [["model", "target", "source", "here"]]
    for cell in cells:
        rows.append([cell.model.name, cell.target.name, str(cell.model.source), _availability(cell, lacks_gpu)])
    return rows


def _availability(cell: Cell, lacks_gpu: bool) -> str:
    if cell.left_out == NOT_FOR_TASK:
        return f"left out: {NOT_FOR_TASK}"
    if cell.gpu and lacks_gpu:
        return "cannot run: no usable GPU"
    obstacle = _obstacle(cell) or _miniature_obstacle(cell.model.source.miniature, cell.model.task)
    if obstacle:
        return f"cannot run: {obstacle}"
    if cell.left_out:
        return f"runs with {cell.left_out}"
    return "runs"


@cache
def _miniature_obstacle(model_type: str | None, task: str | None) -> str | None:
    """Return why a miniature cannot be made or exported, if that is known. Finding out imports transformers."""
    if model_type is None:
        return None
    from exportgate.miniatures.miniature import miniature_task

    try:
        found = miniature_task(model_type, task)
    except GateError as error:
        return str(error)
    cause = cause_of(model_type, found.name)
    return f"{model_type} is not supported. {cause}" if cause else None


def _obstacle(cell: Cell) -> str | None:
    """Return the first thing that a cell needs and this machine lacks, in words."""
    if isinstance(cell.target, Endpoint):
        variable = cell.target.api_key_env
        return (
            f"{variable} is not set"
            if variable and not os.environ.get(variable)
            else _source_obstacle(cell.model.source)
        )
    if not isinstance(cell.target, Foreign):
        return _source_obstacle(cell.model.source) or cell.target.obstacle()
    try:
        foreign_runtime(cell.target)
    except GateError as error:
        return str(error)
    return _source_obstacle(cell.model.source)


def _source_obstacle(source: Source) -> str | None:
    if source.recording and not source.recorded_name:
        return f"there is no whole recording at {source.recording}"
    folders = [each.folder for each in (source, source.adapter) if each and each.folder]
    for folder in folders:
        if not folder.is_dir():
            return f"there is no folder {folder}"
    if source.adapter or any(map(is_adapter, folders)):
        missing_peft = libraries.advice("An adapter", ["peft"], "peft")
        if missing_peft:
            return missing_peft
    if (source.hub_id or "").startswith("timm/") or any(map(is_timms, folders)):
        return timm_obstacle()
    return None
