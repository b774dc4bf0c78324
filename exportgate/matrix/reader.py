"""Reads models.toml: its top level, and each [models.NAME]."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from exportgate.core.errors import GateError, MatrixError
from exportgate.core.files import parsed_toml, read_text
from exportgate.make.target import Target
from exportgate.matrix.artifact_tables import read_artifacts
from exportgate.matrix.derived import derive_targets, find_target
from exportgate.matrix.endpoint_tables import read_endpoints
from exportgate.matrix.exports import Exports
from exportgate.matrix.locating import locate, locate_adapter, resolve_path
from exportgate.matrix.module_source import NEEDS_SAMPLES, module_source
from exportgate.matrix.recorded_source import SETTLED_BY_RECORDING, with_recording
from exportgate.matrix.schema import Endpoint, Foreign, Matrix, ModelEntry, Source
from exportgate.matrix.table import BACKSLASHES, Table
from exportgate.matrix.target_settings import (
    WAIVER_KEYS,
    merge_budgets,
    nameable_targets,
    read_budgets,
    read_waivers,
    with_variants_budgets,
)
from exportgate.matrix.workload_table import read_workload
from exportgate.tasks import MINIATURE_TASKS, TASKS, TENSORS

# Anything larger is a mistake, which would otherwise show only as a run that never ends.
_MOST_MODELS = 10_000
_LONGEST_PROBE = 131_072

# The keys that [exportgate] sets for every model, and that a model may set for itself.
_SHARED_KEYS = ("targets", "probe_length", "timeout", "workload", "clients")
_SOURCE_KEYS = ("source", "miniature", "revision", "adapter", "trust_remote_code", "class", "module", "dynamic")
_MODEL_KEYS = ("task", "inputs", "calibration", "prompts", "large", "budgets", *WAIVER_KEYS)
# The tables of what a model is checked on beside our own targets.
_ELSEWHERE_KEYS = ("artifacts", "endpoints")
# What tomllib says of a backslash that starts no valid escape.
_BAD_ESCAPE = re.compile(r"hex value|Unescaped|Escaped character")


def read_matrix(
    file: Path, known: Mapping[str, Target], checks: Collection[str], exports: Exports | None = None
) -> Matrix:
    """Return the matrix in a file, or raise a MatrixError that says what to mend.

    `known` are the targets that exist without the file, and `checks` are the names that a waiver may give.
    """
    top = _parse(file)
    _refuse_tool_table(top)
    top.allow("exportgate", "models", "targets", "budgets")
    shared = top.table("exportgate")
    shared.allow(*_SHARED_KEYS)
    targets = derive_targets(dict(top.folder_tables("targets")), known)

    if len(top.table("models").values) > _MOST_MODELS:
        raise top.error(f"there are more than {_MOST_MODELS:,} models, which is the limit. Split the file.")
    reader = _ModelReader(top, targets, checks, file.parent, exports or Exports())
    models = tuple(reader.read(name, table) for name, table in top.folder_tables("models"))
    if not models:
        raise top.error('there are no models. Add [models.NAME] with source = "a hub id or a folder".')

    models_targets = [target for model in models for target in model.targets]
    budgets = read_budgets(top, {*targets, *nameable_targets(models_targets, top)})
    return Matrix(models, targets, budgets, clients=shared.texts("clients") or ())


def _parse(file: Path) -> Table:
    if not file.is_file():
        raise MatrixError(
            f"There is no matrix at {file}. Name one with --matrix=FILE, or one model with --model=SOURCE."
        )
    try:
        return Table(parsed_toml(read_text(file)), str(file))
    except GateError as error:
        raise MatrixError(str(error)) from None
    except ValueError as error:
        cure = BACKSLASHES if _BAD_ESCAPE.search(str(error)) else "Mend it there."
        raise MatrixError(f"{file} is not valid TOML: {error}. {cure}") from None


def _refuse_tool_table(top: Table) -> None:
    """Explain the mistake of writing the file as if it were pyproject.toml."""
    for name, value in top.values.items():
        if name.lower() == "tool" and isinstance(value, dict) and "exportgate" in map(str.lower, value):
            raise top.error("write [exportgate] in place of [tool.exportgate], and [models.NAME] for each model.")


@dataclass(frozen=True)
class _ModelReader:
    """Reads a model's table, with what the rest of the file says for every model."""

    top: Table
    targets: Mapping[str, Target]
    checks: Collection[str]
    # The folder from which relative paths are taken.
    base: Path
    exports: Exports

    @property
    def _shared(self) -> Table:
        return self.top.table("exportgate")

    def read(self, name: str, table: Table) -> ModelEntry:
        """Return the entry for one [models.NAME]."""
        table.allow(*_SHARED_KEYS, *_SOURCE_KEYS, *_MODEL_KEYS, *_ELSEWHERE_KEYS, "reference")
        foreign = read_artifacts(table, self.targets, self.base, self.exports)
        endpoints = read_endpoints(table, [*self.targets, *nameable_targets(foreign, table)])
        elsewhere: list[Foreign | Endpoint] = [*foreign, *endpoints]
        # A model with servers, or with exports made elsewhere, does not take the shared targets.
        lists_targets = "targets" in table.values or bool(elsewhere)
        own_targets = self._listed_targets(table if lists_targets else self._shared, elsewhere)
        nameable = {*self.targets, *nameable_targets(elsewhere, table)}
        # The shared budgets' names are checked later, when every model's exports are known.
        shared_budgets = with_variants_budgets(read_budgets(self.top, None), foreign)
        own_budgets = with_variants_budgets(read_budgets(table, nameable), foreign)
        model = ModelEntry(
            name=name,
            inputs=self._path(table, "inputs"),
            calibration=self._path(table, "calibration"),
            prompts=_read_prompts(table),
            probe_length=self._probe_length(table),
            source=_read_source(table, self.base),
            targets=(*own_targets, *elsewhere),
            task=_read_task(table),
            clients=table.texts("clients"),
            large=bool(table.get("large", bool)),
            timeout=table.count("timeout") or self._shared.count("timeout") or ModelEntry.timeout,
            sets_timeout="timeout" in table.values or "timeout" in self._shared.values,
            budgets=merge_budgets(shared_budgets, own_budgets),
            own_budgets=own_budgets,
            lists_targets=lists_targets,
            workload=read_workload(self._shared, table),
            known_failures=read_waivers(table.rows("known_failures"), nameable, self.checks, foreign),
            accepted=read_waivers(table.rows("accept_inconclusive"), nameable, self.checks, foreign),
        )
        return with_recording(model, model.source.recording) if model.source.recording else model

    def _listed_targets(self, table: Table, elsewhere: Sequence[Foreign | Endpoint]) -> list[Target]:
        """Return the targets in a table's list, each once. It may also name the model's exports and servers."""
        names = table.texts("targets")
        if names is None:
            names = () if elsewhere else ("onnx",)
        targets = {}
        for name in names:
            if any(each.answers_to(name) for each in elsewhere):
                continue
            try:
                target = find_target(name, self.targets)
            except MatrixError as error:
                raise table.error(str(error)) from None
            targets[target.name] = target
        if not targets and not elsewhere:
            raise table.error('targets is empty, so nothing would be checked. Name one, such as "onnx".')
        return list(targets.values())

    def _path(self, table: Table, key: str) -> Path | None:
        text = table.get(key, str)
        return resolve_path(text, self.base) if text else None

    def _probe_length(self, table: Table) -> int:
        own = table.count("probe_length", _LONGEST_PROBE)
        shared = self._shared.count("probe_length", _LONGEST_PROBE)
        return own or shared or ModelEntry.probe_length


def _read_task(table: Table) -> str | None:
    """Return a model's task if it is known already. Otherwise it is inferred from the checkpoint."""
    task = table.get("task", str, TASKS)
    if "module" in table.values:
        if task not in (None, TENSORS):
            raise table.error(f"the task of a module is {TENSORS}. Remove task.")
        return TENSORS
    if task == TENSORS:
        raise table.error(f'the task {TENSORS} is for a module of your own. Give module = "file:function".')
    return task or MINIATURE_TASKS.get(table.get("miniature", str) or "")


def _read_prompts(model: Table) -> dict[str, str]:
    table = model.table("prompts")
    table.allow("query", "document")
    if table.values and "inputs" not in model.values:
        raise table.error("prompts go before your own inputs. Add `inputs`, or remove them.")
    return {name: table.get(name, str) or "" for name in table.values}


def _read_source(table: Table, base: Path) -> Source:
    if "reference" in table.values:
        return _read_reference(table, base)
    if "module" in table.values:
        return _read_module(table, base)
    if "dynamic" in table.values:
        raise table.error("dynamic is for a module of your own. Remove it: a checkpoint's free axes are known.")
    is_miniature = "miniature" in table.values
    if is_miniature == ("source" in table.values):
        raise table.error(
            'give either source = "a hub id or a folder", or miniature = "a model type", or module = "file:function".'
        )
    if is_miniature:
        return _read_miniature(table)
    model_class = table.get("class", str)
    if model_class is not None and not re.fullmatch(r"[\w.]+:\w+", model_class):
        raise table.error('write class as "package.module:Name".')
    source = locate(
        table.text("source"),
        base,
        revision=table.get("revision", str),
        trust_remote_code=bool(table.get("trust_remote_code", bool)),
        model_class=model_class,
        adapter=locate_adapter(table.text("adapter"), base) if "adapter" in table.values else None,
    )
    if source.folder and source.revision:
        raise table.error(f"{source.folder} is a folder, which has no revision. Remove revision.")
    return source


def _read_reference(table: Table, base: Path) -> Source:
    for key in SETTLED_BY_RECORDING:
        if key in table.values:
            raise table.error(f"reference takes the place of the source and its settings. Remove it, or remove {key}.")
    return Source(recording=resolve_path(table.text("reference"), base))


def _read_module(table: Table, base: Path) -> Source:
    for key in _SOURCE_KEYS:
        if key not in ("module", "dynamic") and key in table.values:
            raise table.error(f"a module takes no {key}, since its function loads it. Remove one of the two.")
    if not table.get("inputs", str):
        raise table.error(f'add inputs = "samples.npz". {NEEDS_SAMPLES}')
    function, dynamic = table.text("module"), table.table("dynamic").values
    try:
        return module_source(function, base, dynamic)
    except MatrixError as error:
        raise table.error(str(error)) from None


def _read_miniature(table: Table) -> Source:
    for key in _SOURCE_KEYS:
        if key != "miniature" and key in table.values:
            raise table.error(f"a miniature takes no {key}. Remove it.")
    return Source(miniature=table.text("miniature"))
