"""From a matrix and a command line to cells."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from exportgate.core.errors import MatrixError, suggest
from exportgate.make.target import Target
from exportgate.matrix.artifact_tables import limits_from_options
from exportgate.matrix.budget_keys import require_measurable_budgets
from exportgate.matrix.derived import find_target
from exportgate.matrix.exports import Exports
from exportgate.matrix.locating import locate, locate_adapter, resolve_path
from exportgate.matrix.module_source import NEEDS_SAMPLES, dynamic_from_options, module_source
from exportgate.matrix.recorded_source import require_no_source, with_recording
from exportgate.matrix.schema import AnyTarget, Cell, Endpoint, Foreign, Matrix, ModelEntry, Source
from exportgate.tasks import TASKS, TENSORS

# Why a cell is left out, where no option would add it.
NOT_FOR_TASK = "not for its task"
# A model's keys that are also options, beside `--model`.
MODEL_KEYS = ("adapter", "task", "inputs")
_UNUSED_CURE = "Add the target, name it with --target, or remove the entry."


def single_model(text: str, base: Path, adapter: str | None, task: str | None, inputs: str | None) -> ModelEntry:
    """Return the entry that `--model` and the options beside it stand for, as yet with no targets."""
    if task and task not in TASKS:
        raise MatrixError(f"--task cannot be {task!r}. {suggest(task, TASKS)}")
    if task == TENSORS:
        raise MatrixError(f"The task {TENSORS} is for a module of your own. Give --module=FILE:FUNCTION, not --model.")
    inputs_path = resolve_path(inputs, base) if inputs else None
    if inputs_path and not inputs_path.exists():
        raise MatrixError(
            f"--inputs: there is no {inputs_path}. Name a file of texts, or a folder of images or recordings."
        )
    source = locate(text, base, adapter=locate_adapter(adapter, base) if adapter else None)
    # A path such as "." has its name only once it is resolved.
    name = Source(folder=source.folder.resolve()).public_name if source.folder else text
    last_part = name.rsplit("/", 1)[-1]
    return ModelEntry(_as_folder_name(last_part), source, targets=(), task=task, inputs=inputs_path)


def single_module(text: str, base: Path, inputs: str | None, dynamic: Sequence[str]) -> ModelEntry:
    """Return the entry that `--module`, `--inputs` and `--dynamic` stand for, as yet with no targets."""
    if not inputs:
        raise MatrixError(f"--module needs --inputs=samples.npz. {NEEDS_SAMPLES}")
    inputs_path = resolve_path(inputs, base)
    if not inputs_path.exists():
        raise MatrixError(f"--inputs: there is no {inputs_path}. Name an .npz or .safetensors file.")
    source = module_source(text, base, dynamic_from_options(dynamic))
    name = _as_folder_name(source.name.partition(":")[0])
    return ModelEntry(name, source, targets=(), task=TENSORS, inputs=inputs_path)


def single_recording(text: str, base: Path) -> ModelEntry:
    """Return the entry that `--reference` stands for, as yet with no targets. It has the name that --model gave it."""
    model = with_recording(ModelEntry("", Source(), targets=()), resolve_path(text, base))
    return replace(model, name=_as_folder_name(model.source.name.rsplit("/", 1)[-1]))


def _as_folder_name(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", text).lstrip(".+-") or "model"


def single_export(artifact: str, limits: Sequence[str], base: Path, exports: Exports) -> list[Foreign]:
    """Return the export that `--artifact` names, or each of its variants, with the limits of `--limit`."""
    entry = Foreign("external", resolve_path(artifact, base), limits=limits_from_options(limits))
    return exports.expand(entry, artifact)


def single_matrix(
    model: ModelEntry, elsewhere: Sequence[Foreign | Endpoint], targets: Mapping[str, Target], gpu: bool
) -> Matrix:
    """Return the matrix for one model. Its targets are the exports and the server `elsewhere`, or else the defaults."""
    chosen: Sequence[AnyTarget]
    if elsewhere:
        chosen = elsewhere
    elif gpu:
        chosen = [targets["onnx"], targets["onnx-cuda"], targets["tensorrt-fp16"]]
    else:
        chosen = [targets["onnx"]]
    model = replace(model, targets=tuple(chosen))
    return Matrix((model,), targets)


def select(matrix: Matrix, named: Sequence[str], large: bool, gpu: bool) -> list[Cell]:
    """Return every cell, with those that this run leaves out marked as such.

    `named` are the values of `--target`, which take the place of each model's own list. `large` and `gpu` are
    `--large` and `--gpu`.
    """
    named_targets = _find_named_targets(matrix, named)
    cells = []
    # What is wrong with the machine shows on the others within minutes, and not after a large model's hours.
    for model in sorted(matrix.models, key=lambda model: model.large):
        if named:
            targets = _targets_named_for(model, named, named_targets)
            # With several models, --target is like a default: it may not suit them all.
            is_meant_for_model = len(matrix.models) == 1
            if model.source.recording and not is_meant_for_model:
                targets = [target for target in targets if not isinstance(target, Target)]
        else:
            targets = list(model.targets)
            is_meant_for_model = model.lists_targets
        each_once = {target.name: target for target in targets}
        for target in each_once.values():
            cell = Cell(model, target, named=is_meant_for_model)
            require_no_source(cell)
            _require_fit_for_task(cell)
            left_out = _left_out(cell, wants_large=large or gpu, wants_gpu=gpu or bool(named))
            cells.append(replace(cell, left_out=left_out))
    return cells


def _find_named_targets(matrix: Matrix, names: Sequence[str]) -> dict[str, Target]:
    """Return the target for each name that is not that of some model's server, or export made elsewhere."""
    targets = {}
    for name in names:
        if any(_named_elsewhere(model, name) for model in matrix.models):
            continue
        try:
            targets[name] = find_target(name, matrix.targets)
        except MatrixError as error:
            raise MatrixError(f"--target: {error}") from None
    return targets


def _targets_named_for(model: ModelEntry, names: Sequence[str], known: Mapping[str, Target]) -> list[AnyTarget]:
    targets: list[AnyTarget] = []
    for name in names:
        if name in known:
            targets.append(known[name])
        else:
            targets += _named_elsewhere(model, name)
    return targets


def _named_elsewhere(model: ModelEntry, name: str) -> list[Foreign | Endpoint]:
    """Return the model's servers, and its exports made elsewhere, that have a name."""
    return [target for target in model.targets if not isinstance(target, Target) and target.answers_to(name)]


def _require_fit_for_task(cell: Cell) -> None:
    """Raise MatrixError if a model's task is known already, and its own targets or budgets do not suit that."""
    if not cell.model.task:
        return
    misfit = cell.misfit(cell.model.task)
    if misfit and cell.named:
        raise MatrixError(f"{cell.id}: {misfit}")
    task = TASKS[cell.model.task]
    require_measurable_budgets(cell, [task, *task.variants])


def _left_out(cell: Cell, wants_large: bool, wants_gpu: bool) -> str | None:
    """Return the cell's `left_out`: NOT_FOR_TASK, or the option that would add it, or None if it runs."""
    if cell.model.task and cell.misfit(cell.model.task):
        return NOT_FOR_TASK
    if cell.gpu and not wants_gpu:
        return "--gpu"
    if cell.model.large and not wants_large:
        return "--large"
    return None


def unused_settings(matrix: Matrix, cells: Sequence[Cell], running: Collection[str]) -> Iterator[str]:
    """Yield a line for each budget or waiver, of the matrix or of a `running` model, that names no cell.

    They are no error, since `--target` may yet ask for that target.
    """
    yield from _unknown_variant_lines(matrix)
    names_in_use = {model.name: _target_names(model, matrix) for model in matrix.models}
    for cell in cells:
        if not cell.gone:
            names_in_use[cell.model.name].add(cell.target.name.lower())
    for model in matrix.models:
        if model.name in running:
            yield from _unused_by_model(model, names_in_use[model.name])
    used_anywhere = set().union(*names_in_use.values())
    unused = [f"[budgets.{target}]" for target in matrix.budgets if target not in used_anywhere]
    if running and unused:
        yield f"Not used: {', '.join(unused)}, since no model has such a target. {_UNUSED_CURE}"


def _unknown_variant_lines(matrix: Matrix) -> Iterator[str]:
    """Yield a line for each export whose variants could not be listed.

    Its cell ends in an error, but a -k that names one of its variants deselects that cell.
    """
    for model in matrix.models:
        for target in model.targets:
            if isinstance(target, Foreign) and target.problem:
                yield f"The variants of {model.name}/{target.name} are unknown, so none is checked."


def _target_names(model: ModelEntry, matrix: Matrix) -> set[str]:
    """Return, in lower case, each name by which a setting can refer to one of a model's own targets."""
    waivers = (*model.known_failures, *model.accepted)
    named_in_settings = [*matrix.budgets, *model.own_budgets, *(waiver.target for waiver in waivers)]
    names = set()
    for target in model.targets:
        names.add(target.name)
        if isinstance(target, Foreign) and target.entry:
            names.add(target.entry)
            names.update(filter(target.answers_to, named_in_settings))
    return {name.lower() for name in names}


def _unused_by_model(model: ModelEntry, names_in_use: Collection[str]) -> Iterator[str]:
    targets_by_setting = {
        "a budget": list(model.own_budgets),
        "a known failure": [waiver.target for waiver in model.known_failures],
        "an accepted check": [waiver.target for waiver in model.accepted],
    }
    for setting, targets in targets_by_setting.items():
        unused = [target for target in dict.fromkeys(targets) if target.lower() not in names_in_use]
        if unused:
            yield f"Not used: {model.name} has {setting} for {', '.join(unused)}, and no such target. {_UNUSED_CURE}"
