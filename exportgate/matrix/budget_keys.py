"""The budgets that a matrix can set, and the tasks that each is for."""

from collections.abc import Sequence

from exportgate.core.errors import LeftOut, MatrixError
from exportgate.make.target import Target
from exportgate.matrix.schema import Cell
from exportgate.metrics.measure import Metric
from exportgate.tasks import GENERATIVE, TASKS
from exportgate.tasks.base import Task


def _quality_metrics() -> dict[str, Metric]:
    """Return the metric that each budget of quality limits, over all the tasks."""
    metrics = {}
    for task in TASKS.values():
        for variant in (task, *task.variants):
            for metric in variant.head.metrics:
                if metric.budget:
                    metrics[metric.budget] = metric
    return metrics


_QUALITY = _quality_metrics()
# The budgets that are held against a baseline.
_UPGRADE_OF_ANY_TASK = ("max_slowdown", "max_drift", "max_size_growth", "max_loss_growth")
UPGRADE_BUDGETS = (*_UPGRADE_OF_ANY_TASK, "max_changed")
# The budgets on a score against the user's labels. A task's head says which of them it has.
LABEL_BUDGETS = ("min_accuracy", "min_f1", "min_ndcg", "max_score_drop")
# The budgets that are measured only on the user's own inputs.
NEEDING_INPUTS = (*LABEL_BUDGETS, "max_changed")
_FOR_EVERY_TASK = ("size_mb", "memory_mb", "min_speedup", *_UPGRADE_OF_ANY_TASK)
_WITH_DECODER = ("first_token_ms", "decode_ms")
_WITHOUT_DECODER = ("latency_ms",)
# The budgets that the latency suite measures.
TIME_BUDGETS = (*_WITH_DECODER, *_WITHOUT_DECODER, "memory_mb", "min_speedup")
BUDGET_KEYS = (*_QUALITY, *NEEDING_INPUTS, *_FOR_EVERY_TASK, *_WITH_DECODER, *_WITHOUT_DECODER)
# The budgets that can be measured through a server's API, and the tasks that such an API has.
_FOR_ENDPOINTS = (
    *("max_kl", "min_top1", "min_cosine", "max_loss_growth"),
    *("first_token_ms", "decode_ms", "latency_ms", "max_slowdown"),
)
TASKS_OF_ENDPOINTS = ("text-generation", "feature-extraction")
# The budgets whose values run from 0 to 1.
SHARES = (*(key for key, metric in _QUALITY.items() if metric.best == 1), "max_drift", *NEEDING_INPUTS)


def budgets_of(task: Task) -> tuple[str, ...]:
    """Return the keys of the budgets that are measured for a task."""
    quality = dict.fromkeys(metric.budget for metric in task.head.metrics if metric.budget)
    times = _WITH_DECODER if task.pipeline.decoder else _WITHOUT_DECODER
    return (*quality, *task.head.label_budgets, *_FOR_EVERY_TASK, *times)


def _budgets_in(cell: Cell, task: Task) -> list[str]:
    """Return the keys of the budgets that are measured in a cell, if its model has this task."""
    return [key for key in budgets_of(task) if not cell.is_endpoint or key in _FOR_ENDPOINTS]


def require_measurable_budgets(cell: Cell, variants: Sequence[Task]) -> None:
    """Raise MatrixError if a model has a budget of its own that none of these variants of its task measures.

    A budget that is set for every model is no error here. It applies only to the models whose task measures it.
    """
    measured = dict.fromkeys(key for variant in variants for key in _budgets_in(cell, variant))
    subject = f"{'a server of ' if cell.is_endpoint else ''}the task {variants[0].name}"
    for key in cell.model.own_budgets.get(cell.target.name.lower(), {}):
        if key not in measured:
            raise MatrixError(f"{cell.id}: {key} is not measured for {subject}. Use one of: {', '.join(measured)}.")
        if key in NEEDING_INPUTS and not cell.model.inputs:
            raise MatrixError(f"{cell.id}: {key} is measured on your own inputs. Add `inputs`, or remove it.")


def budgets_for(cell: Cell, task: Task) -> dict[str, float]:
    """Return those of a cell's budgets that are measured for its task.

    The task of a checkpoint on the hub is known only once that is fetched, so what `select` could not refuse is
    refused here.
    """
    _require_suitable_target(cell, task)
    require_measurable_budgets(cell, [task])
    measured = [key for key in _budgets_in(cell, task) if cell.model.inputs or key not in NEEDING_INPUTS]
    return {key: value for key, value in cell.budgets.items() if key in measured}


def _require_suitable_target(cell: Cell, task: Task) -> None:
    """Raise MatrixError if a target that was asked for does not suit the task, or LeftOut if it was a default."""
    if cell.is_endpoint and task.name not in TASKS_OF_ENDPOINTS:
        tasks = " or ".join(TASKS_OF_ENDPOINTS)
        cure = "If it is served as one of those, set `task` or --task."
        raise MatrixError(f"{cell.id}: a server is checked for {tasks}, and this model's task is {task.name}. {cure}")
    misfit = cell.misfit(task.name)
    needs_decoder = isinstance(cell.target, Target) and cell.target.tasks == GENERATIVE
    if not misfit and needs_decoder and not task.pipeline.decoder:
        misfit = f"{cell.target.name} makes no sense for this model, which has no decoder."
    has_stages = task.pipeline.has_vision or len(task.pipeline.stages) > 1
    if not misfit and has_stages and isinstance(cell.target, Target) and cell.target.settings.get("static_shape"):
        misfit = f"{cell.target.name} has a static_shape, which is only for models that export as one graph."
    if not misfit:
        return
    if cell.named:
        raise MatrixError(f"{cell.id}: {misfit}")
    raise LeftOut(misfit)
