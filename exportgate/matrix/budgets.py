"""The budgets that a matrix can set, and the tasks that each is for."""

from collections.abc import Collection

from exportgate.matrix.schema import Cell
from exportgate.matrix.table import Table, suggest
from exportgate.parity.policy import QUALITY_BUDGETS
from exportgate.tasks import GENERATIVE, load_task

UPGRADE_BUDGETS = ("max_slowdown", "max_drift", "max_size_growth", "max_loss_growth")
_FOR_ALL = ("size_mb", "memory_mb", "min_speedup", *UPGRADE_BUDGETS)
_GENERATING, _NOT_GENERATING = ("first_token_ms", "decode_ms"), ("latency_ms",)
TIME_BUDGETS = (*_GENERATING, *_NOT_GENERATING, "memory_mb", "min_speedup")
_SHARES = ("min_top1", "min_cosine", "min_neighbours", "max_drift")


def budgets_of(task: str) -> tuple[str, ...]:
    return (*load_task(task).BUDGETS, *_FOR_ALL, *(_GENERATING if task in GENERATIVE else _NOT_GENERATING))


def misplaced_budget(cell: Cell, task: str) -> str | None:
    """A model's own budget that would never be measured. One for every model is left to those that it suits."""
    for key in cell.model.own_budgets.get(cell.target.name.lower(), ()):
        if key not in budgets_of(task):
            return f"{cell.id}: {key} is not measured for the task {task}. Use one of: {', '.join(budgets_of(task))}."
    return None


def read_budgets(parent: Table, targets: Collection[str] | None) -> dict[str, dict[str, float]]:
    """By target, its name in lower case. With no `targets`, any name is taken."""
    budgets: dict[str, dict[str, float]] = {}
    for target, table in parent.tables("budgets"):
        if targets is not None and target.lower() not in map(str.lower, targets):
            raise table.error(f"unknown target {target!r}. {suggest(target, targets)}")
        table.allow(*QUALITY_BUDGETS, *_FOR_ALL, *_GENERATING, *_NOT_GENERATING)
        for key in table.values:
            value = budgets.setdefault(target.lower(), {})[key] = table.get(key, float) or 0.0
            if not 0 <= value <= (1 if key in _SHARES else 1e9):
                raise table.error(f"{key} must be {'from 0 to 1' if key in _SHARES else '0 or more'}, not {value}.")
    return budgets
