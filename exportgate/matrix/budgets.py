"""The budgets that a matrix can set, and the tasks that each is for."""

from exportgate.core.errors import LeftOut, MatrixError
from exportgate.make.target import Target
from exportgate.matrix.schema import Cell
from exportgate.tasks import GENERATIVE, TASKS
from exportgate.tasks.base import Task

UPGRADE_BUDGETS = ("max_slowdown", "max_drift", "max_size_growth", "max_loss_growth")
_FOR_ALL = ("size_mb", "memory_mb", "min_speedup", *UPGRADE_BUDGETS)
_GENERATING, _NOT_GENERATING = ("first_token_ms", "decode_ms"), ("latency_ms",)
TIME_BUDGETS = (*_GENERATING, *_NOT_GENERATING, "memory_mb", "min_speedup")
_HEADS = [kind.head for task in TASKS.values() for kind in (task, *task.variants)]
_QUALITY = {metric.budget: metric for head in _HEADS for metric in head.metrics if metric.budget}
BUDGET_KEYS = (*_QUALITY, *_FOR_ALL, *_GENERATING, *_NOT_GENERATING)
# Those that run from 0 to 1.
SHARES = (*(key for key, metric in _QUALITY.items() if metric.best == 1), "max_drift")


def budgets_of(task: Task) -> tuple[str, ...]:
    quality = dict.fromkeys(metric.budget for metric in task.head.metrics if metric.budget)
    return (*quality, *_FOR_ALL, *(_GENERATING if task.pipeline.decoder else _NOT_GENERATING))


def misplaced_budget(cell: Cell, task: str) -> str | None:
    """A model's own budget that would never be measured. One for every model is left to those that it suits."""
    return _misplaced(cell, TASKS[task], *TASKS[task].variants)


def _misplaced(cell: Cell, *kinds: Task) -> str | None:
    task, keys = kinds[0].name, dict.fromkeys(key for kind in kinds for key in budgets_of(kind))
    for key in (key for key in cell.model.own_budgets.get(cell.target.name.lower(), ()) if key not in keys):
        return f"{cell.id}: {key} is not measured for the task {task}. Use one of: {', '.join(keys)}."
    return None


def budgets_for(cell: Cell, task: Task) -> dict[str, float]:
    """Those that are for a task. That of a checkpoint on the hub is known only now, so a misfit is refused here too."""
    misfit, target = cell.misfit(task.name), cell.target
    if isinstance(target, Target) and target.tasks == GENERATIVE and not task.pipeline.decoder:
        misfit = misfit or f"{target.name} makes no sense for this model, which has no decoder."
    if misfit:
        raise MatrixError(f"{cell.id}: {misfit}") if cell.named else LeftOut(misfit)
    if problem := _misplaced(cell, task):
        raise MatrixError(problem)
    return {key: value for key, value in cell.budgets.items() if key in budgets_of(task)}
