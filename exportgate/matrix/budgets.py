"""The budgets that a matrix can set, and the tasks that each is for."""

from exportgate.core.errors import LeftOut, MatrixError
from exportgate.matrix.schema import Cell
from exportgate.tasks import TASKS
from exportgate.tasks.base import Task

UPGRADE_BUDGETS = ("max_slowdown", "max_drift", "max_size_growth", "max_loss_growth")
_FOR_ALL = ("size_mb", "memory_mb", "min_speedup", *UPGRADE_BUDGETS)
_GENERATING, _NOT_GENERATING = ("first_token_ms", "decode_ms"), ("latency_ms",)
TIME_BUDGETS = (*_GENERATING, *_NOT_GENERATING, "memory_mb", "min_speedup")
_QUALITY = {metric.budget: metric for task in TASKS.values() for metric in task.head.metrics if metric.budget}
BUDGET_KEYS = (*_QUALITY, *_FOR_ALL, *_GENERATING, *_NOT_GENERATING)
# Those that run from 0 to 1.
SHARES = (*(key for key, metric in _QUALITY.items() if metric.best == 1), "max_drift")


def budgets_of(task: Task) -> tuple[str, ...]:
    quality = dict.fromkeys(metric.budget for metric in task.head.metrics if metric.budget)
    return (*quality, *_FOR_ALL, *(_GENERATING if task.pipeline.decoder else _NOT_GENERATING))


def misplaced_budget(cell: Cell, task: str) -> str | None:
    """A model's own budget that would never be measured. One for every model is left to those that it suits."""
    keys = budgets_of(TASKS[task])
    for key in (key for key in cell.model.own_budgets.get(cell.target.name.lower(), ()) if key not in keys):
        return f"{cell.id}: {key} is not measured for the task {task}. Use one of: {', '.join(keys)}."
    return None


def budgets_for(cell: Cell, task: Task) -> dict[str, float]:
    """Those that are for a task. That of a checkpoint on the hub is known only now, so a misfit is refused here too."""
    if misfit := cell.misfit(task.name):
        raise MatrixError(f"{cell.id}: {misfit}") if cell.named else LeftOut(misfit)
    if problem := misplaced_budget(cell, task.name):
        raise MatrixError(problem)
    return {key: value for key, value in cell.budgets.items() if key in budgets_of(task)}
