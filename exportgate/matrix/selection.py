"""From a matrix and a command line to cells."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from exportgate.core.errors import MatrixError
from exportgate.matrix.budgets import misplaced_budget
from exportgate.matrix.derived import find_target
from exportgate.matrix.reader import locate
from exportgate.matrix.schema import Cell, Foreign, Matrix, Model
from exportgate.targets.base import Target

NOT_FOR_TASK = "not for its task"


def single_model(text: str, artifact: Path | None, base: Path, targets: Mapping[str, Target], gpu: bool) -> Matrix:
    """The matrix that `--model` stands for."""
    source = locate(text, base)
    name = source.folder.resolve().name if source.folder else text.rsplit("/", 1)[-1]
    defaults = ["onnx", *(["onnx-cuda", "tensorrt-fp16"] if gpu else [])]
    chosen: list[Target | Foreign] = [Foreign("external", artifact)] if artifact else [targets[n] for n in defaults]
    return Matrix((Model(re.sub(r"[^\w.+-]+", "-", name).lstrip(".+-") or "model", source, tuple(chosen)),), targets)


def select(matrix: Matrix, named: Sequence[str], large: bool, gpu: bool) -> list[Cell]:
    """Every cell, with those that this run leaves out marked as such."""
    foreign = {target.name for model in matrix.models for target in model.targets if isinstance(target, Foreign)}
    try:
        chosen = [None if name in foreign else find_target(name, matrix.targets) for name in named]
    except MatrixError as error:
        raise MatrixError(f"--target: {error}") from None
    cells = []
    for model in matrix.models:
        own = {target.name: target for target in model.targets}
        wanted = [target or own.get(name) for name, target in zip(named, chosen, strict=True)] or list(own.values())
        for target in {target.name: target for target in wanted if target}.values():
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


def unused_settings(matrix: Matrix, cells: Sequence[Cell], running: Collection[str]) -> Iterator[str]:
    """Of the `running` models and of the matrix. They are no error, since `--target` may yet ask for that target."""
    has = {model.name: {target.name.lower() for target in model.targets} for model in matrix.models}
    for cell in (cell for cell in cells if not cell.gone):
        has[cell.model.name].add(cell.target.name.lower())
    cure = "Add the target, name it with --target, or remove the entry."
    for model in (model for model in matrix.models if model.name in running):
        known = dict.fromkeys(failure.target for failure in model.known_failures)
        for kind, targets in (("budget", model.own_budgets), ("known failure", known)):
            if idle := ", ".join(target for target in targets if target.lower() not in has[model.name]):
                yield f"Not used: {model.name} has a {kind} for {idle}, and no such target. {cure}"
    anywhere = set().union(*has.values())
    if running and (idle := ", ".join(f"[budgets.{target}]" for target in matrix.budgets if target not in anywhere)):
        yield f"Not used: {idle}, since no model has such a target. {cure}"
