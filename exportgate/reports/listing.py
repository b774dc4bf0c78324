"""`exportgate list`: the matrix, and what can run here."""

from collections.abc import Sequence

from exportgate.core import libraries
from exportgate.core.errors import GateError
from exportgate.core.escaping import one_line
from exportgate.matrix.schema import Cell, Foreign
from exportgate.matrix.selection import NOT_FOR_TASK
from exportgate.reports.scores import aligned
from exportgate.run.foreign import foreign_runtime
from exportgate.runtimes.cuda import driver_obstacle
from exportgate.sources.adapter_files import is_adapter
from exportgate.sources.timm_checkpoints import is_timms, timm_obstacle


def listing(cells: Sequence[Cell]) -> list[str]:
    no_gpu = driver_obstacle() if any(cell.gpu for cell in cells) else None
    rows = [(cell.model.name, cell.target.name, str(cell.model.source), _here(cell, no_gpu)) for cell in cells]
    return aligned([("model", "target", "source", "here"), *(tuple(map(one_line, row)) for row in rows)])


def _here(cell: Cell, no_gpu: str | None) -> str:
    source = cell.model.source
    folders = [each.folder for each in (source, source.adapter) if each and each.folder]
    obstacle = next((f"there is no folder {folder}" for folder in folders if not folder.is_dir()), None)
    if source.adapter or any(map(is_adapter, folders)):
        obstacle = obstacle or libraries.advice("An adapter", ["peft"], "peft")
    if (source.hub_id or "").startswith("timm/") or any(map(is_timms, folders)):
        obstacle = obstacle or timm_obstacle()
    if isinstance(cell.target, Foreign):
        try:
            foreign_runtime(cell.target)
        except GateError as error:
            obstacle = str(error)
    else:
        obstacle = obstacle or cell.target.obstacle()
    if cell.gpu and no_gpu:
        return "cannot run: no usable GPU" + (f" (needs {cell.left_out})" if cell.left_out else "")
    if obstacle:
        return f"cannot run: {obstacle}"
    if cell.left_out == NOT_FOR_TASK:
        return f"left out: {NOT_FOR_TASK}"
    return f"runs with {cell.left_out}" if cell.left_out else "runs"
