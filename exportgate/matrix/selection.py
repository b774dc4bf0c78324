"""From a matrix and a command line to cells."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from exportgate.core.errors import MatrixError, suggest
from exportgate.make.target import Target
from exportgate.matrix.budgets import misplaced_budget
from exportgate.matrix.derived import find_target
from exportgate.matrix.exports import Exports
from exportgate.matrix.locating import locate, locate_adapter, resolve_path
from exportgate.matrix.schema import Cell, Foreign, Matrix, ModelEntry
from exportgate.tasks import TASKS

NOT_FOR_TASK = "not for its task"
# A model's keys that are also options, beside `--model`.
MODEL_KEYS = ("adapter", "task", "inputs")


def single_model(text: str, base: Path, adapter: str | None, task: str | None, inputs: str | None) -> ModelEntry:
    """The entry that `--model` stands for, as yet with no targets."""
    if task and task not in TASKS:
        raise MatrixError(f"--task cannot be {task!r}. {suggest(task, TASKS)}")
    if (own := resolve_path(inputs, base) if inputs else None) and not own.exists():
        raise MatrixError(f"--inputs: there is no {own}. Name a file of texts, or a folder of images or recordings.")
    source = locate(text, base, adapter=locate_adapter(adapter, base) if adapter else None)
    name = source.folder.resolve().name if source.folder else text.rsplit("/", 1)[-1]
    return ModelEntry(re.sub(r"[^\w.+-]+", "-", name).lstrip(".+-") or "model", source, (), task, inputs=own)


def single_matrix(
    model: ModelEntry, artifact: str | None, base: Path, targets: Mapping[str, Target], gpu: bool, exports: Exports
) -> Matrix:
    defaults = ["onnx", *(["onnx-cuda", "tensorrt-fp16"] if gpu else [])]
    foreign = exports.expand(Foreign("external", resolve_path(artifact, base)), artifact) if artifact else []
    chosen: Sequence[Target | Foreign] = foreign or [targets[name] for name in defaults]
    return Matrix((replace(model, targets=tuple(chosen)),), targets)


def select(matrix: Matrix, named: Sequence[str], large: bool, gpu: bool) -> list[Cell]:
    """Every cell, with those that this run leaves out marked as such."""
    try:
        ours = (name for name in named if not any(_exports_named(model, name) for model in matrix.models))
        chosen = {name: [find_target(name, matrix.targets)] for name in ours}
    except MatrixError as error:
        raise MatrixError(f"--target: {error}") from None
    cells = []
    for model in matrix.models:
        wanted: list[Target | Foreign] = [each for n in named for each in chosen.get(n) or _exports_named(model, n)]
        for target in {target.name: target for target in (wanted if named else model.targets)}.values():
            # --target speaks of every model at once, as the defaults do.
            cell = Cell(model, target, named=len(matrix.models) == 1 if named else model.lists_targets)
            misfit = model.task and cell.misfit(model.task)
            if problem := (cell.named and misfit and f"{cell.id}: {misfit}") or (
                model.task and misplaced_budget(cell, model.task)
            ):
                raise MatrixError(problem)
            if misfit:
                cell = replace(cell, left_out=NOT_FOR_TASK)
            elif cell.gpu and not gpu and not named:
                cell = replace(cell, left_out="--gpu")
            elif model.large and not (large or gpu):
                cell = replace(cell, left_out="--large")
            cells.append(cell)
    return cells


def _exports_named(model: ModelEntry, name: str) -> list[Foreign]:
    return [target for target in model.targets if isinstance(target, Foreign) and target.answers_to(name)]


def unused_settings(matrix: Matrix, cells: Sequence[Cell], running: Collection[str]) -> Iterator[str]:
    """Of the `running` models and of the matrix. They are no error, since `--target` may yet ask for that target."""
    has = {model.name: {target.name.lower() for target in model.targets} for model in matrix.models}
    for cell in (cell for cell in cells if not cell.gone):
        has[cell.model.name].add(cell.target.name.lower())
    for model in matrix.models:
        given = (
            *matrix.budgets,
            *model.own_budgets,
            *(each.target for each in (*model.known_failures, *model.accepted)),
        )
        for each in (target for target in model.targets if isinstance(target, Foreign) and target.entry):
            has[model.name] |= {name.lower() for name in (str(each.entry), *filter(each.answers_to, given))}
            if each.problem:
                # -k may have named a variant, and so have left out the cell that is the error.
                yield f"The variants of {model.name}/{each.name} are unknown, so none is checked."
    cure = "Add the target, name it with --target, or remove the entry."
    for model in (model for model in matrix.models if model.name in running):
        known = dict.fromkeys(failure.target for failure in model.known_failures)
        accepted = dict.fromkeys(waiver.target for waiver in model.accepted)
        for kind, targets in (
            ("a budget", model.own_budgets),
            ("a known failure", known),
            ("an accepted check", accepted),
        ):
            if idle := ", ".join(target for target in targets if target.lower() not in has[model.name]):
                yield f"Not used: {model.name} has {kind} for {idle}, and no such target. {cure}"
    anywhere = set().union(*has.values())
    if running and (idle := ", ".join(f"[budgets.{target}]" for target in matrix.budgets if target not in anywhere)):
        yield f"Not used: {idle}, since no model has such a target. {cure}"
