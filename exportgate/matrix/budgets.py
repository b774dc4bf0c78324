"""The budgets that a matrix can set, and the tasks that each is for."""

from exportgate.matrix.schema import Cell
from exportgate.parity.policy import QUALITY_BUDGETS
from exportgate.tasks import GENERATIVE, load_task

UPGRADE_BUDGETS = ("max_slowdown", "max_drift", "max_size_growth", "max_loss_growth")
_FOR_ALL = ("size_mb", "memory_mb", "min_speedup", *UPGRADE_BUDGETS)
_GENERATING, _NOT_GENERATING = ("first_token_ms", "decode_ms"), ("latency_ms",)
TIME_BUDGETS = (*_GENERATING, *_NOT_GENERATING, "memory_mb", "min_speedup")
BUDGET_KEYS = (*QUALITY_BUDGETS, *_FOR_ALL, *_GENERATING, *_NOT_GENERATING)
# Those that run from 0 to 1.
SHARES = ("min_top1", "min_cosine", "min_neighbours", "max_drift")


def budgets_of(task: str) -> tuple[str, ...]:
    return (*load_task(task).BUDGETS, *_FOR_ALL, *(_GENERATING if task in GENERATIVE else _NOT_GENERATING))


def misplaced_budget(cell: Cell, task: str) -> str | None:
    """A model's own budget that would never be measured. One for every model is left to those that it suits."""
    for key in cell.model.own_budgets.get(cell.target.name.lower(), ()):
        if key not in budgets_of(task):
            return f"{cell.id}: {key} is not measured for the task {task}. Use one of: {', '.join(budgets_of(task))}."
    return None
