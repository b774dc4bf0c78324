"""Reads models.toml."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import cast, get_args

from exportgate.core.errors import GateError, MatrixError, suggest
from exportgate.core.files import parsed_toml, read_text
from exportgate.core.limits import Limits, Padding
from exportgate.core.precision import PRECISIONS
from exportgate.make.target import Target
from exportgate.matrix.budgets import BUDGET_KEYS, SHARES
from exportgate.matrix.derived import derive_targets, find_target
from exportgate.matrix.exports import Exports
from exportgate.matrix.locating import locate, locate_adapter, resolve_path
from exportgate.matrix.schema import Foreign, Matrix, ModelEntry, Source, Waiver
from exportgate.matrix.table import BACKSLASHES, Table
from exportgate.matrix.workload import read_workload
from exportgate.pipelines.transforms import TRANSFORMS
from exportgate.tasks import MINIATURE_TASKS, TASKS

MOST_MODELS, MOST_PROBE_LENGTH = 10_000, 131_072
_NAME = re.compile(r"\w[\w.+-]*")
_SHARED_KEYS = ("targets", "probe_length", "timeout", "workload", "clients")
_SOURCE_KEYS = ("source", "miniature", "revision", "adapter", "trust_remote_code", "class")
_WAIVER_KEYS = ("known_failures", "accept_inconclusive")
_MODEL_KEYS = ("task", "inputs", "calibration", "large", "budgets", "artifacts", *_WAIVER_KEYS)


def read_matrix(
    file: Path, known: Mapping[str, Target], checks: Collection[str], exports: Exports | None = None
) -> Matrix:
    """`checks` are the names that a waiver may give."""
    if not file.is_file():
        raise MatrixError(
            f"There is no matrix at {file}. Name one with --matrix=FILE, or one model with --model=SOURCE."
        )
    try:
        top = Table(parsed_toml(read_text(file)), str(file))
    except GateError as error:
        raise MatrixError(str(error)) from None
    except ValueError as error:
        escape = re.search(r"hex value|Unescaped|Escaped character", str(error))
        raise MatrixError(f"{file} is not valid TOML: {error}. {BACKSLASHES if escape else 'Mend it there.'}") from None
    for name, value in top.values.items():
        if name.lower() == "tool" and isinstance(value, dict) and "exportgate" in map(str.lower, value):
            raise top.error("write [exportgate] in place of [tool.exportgate], and [models.NAME] for each model.")
    top.allow("exportgate", "models", "targets", "budgets")
    top.table("exportgate").allow(*_SHARED_KEYS)
    targets = derive_targets(dict(_named(top, "targets")), known)
    if len(top.table("models").values) > MOST_MODELS:
        raise top.error(f"there are more than {MOST_MODELS:,} models, which is the limit. Split the file.")
    shared = top, targets, checks, file.parent, exports or Exports()
    models = tuple(_model(name, table, *shared) for name, table in _named(top, "models"))
    if not models:
        raise top.error('there are no models. Add [models.NAME] with source = "a hub id or a folder".')
    budgets = read_budgets(top, {*targets, *_target_names((each for model in models for each in model.targets), top)})
    return Matrix(models, targets, budgets, _clients(top.table("exportgate")) or ())


def _named(parent: Table, key: str) -> Iterator[tuple[str, Table]]:
    seen: dict[str, str] = {}
    for name, table in parent.tables(key):
        if not _NAME.fullmatch(name) or len(name.encode()) > 200:
            raise table.error(
                "a name becomes a folder: use up to 200 letters, digits and . _ + -, and start with a letter or digit."
            )
        if seen.setdefault(name.lower(), name) != name:
            raise table.error(f"on some disks this is the same folder as {seen[name.lower()]!r}. Rename one.")
        yield name, table


def _model(
    name: str,
    table: Table,
    top: Table,
    targets: Mapping[str, Target],
    checks: Collection[str],
    base: Path,
    exports: Exports,
) -> ModelEntry:
    table.allow(*_SHARED_KEYS, *_SOURCE_KEYS, *_MODEL_KEYS)
    shared = top.table("exportgate")
    foreign = _all_foreign(table, targets, base, exports)
    lister = table if "targets" in table.values or foreign else shared
    listed = lister.texts("targets")
    if listed is None:
        listed = [] if foreign else ["onnx"]
    try:
        ours = (key for key in listed if not any(each.answers_to(key) for each in foreign))
        own = {target.name: target for target in (find_target(key, targets) for key in ours)}
    except MatrixError as error:
        raise lister.error(str(error)) from None
    if not own and not foreign:
        raise lister.error('targets is empty, so nothing would be checked. Name one, such as "onnx".')
    names = {*targets, *_target_names(foreign, table)}
    everyone, mine = (_inherited(each, foreign) for each in (read_budgets(top, None), read_budgets(table, names)))
    inputs, calibration = table.get("inputs", str), table.get("calibration", str)
    lengths = [each.count("probe_length", MOST_PROBE_LENGTH) for each in (table, shared)]
    return ModelEntry(
        name=name,
        source=_source(table, base),
        targets=(*own.values(), *foreign),
        task=table.get("task", str, TASKS) or MINIATURE_TASKS.get(table.get("miniature", str) or ""),
        inputs=resolve_path(inputs, base) if inputs else None,
        calibration=resolve_path(calibration, base) if calibration else None,
        clients=_clients(table),
        large=bool(table.get("large", bool)),
        probe_length=next(filter(None, lengths), ModelEntry.probe_length),
        timeout=table.count("timeout") or shared.count("timeout") or ModelEntry.timeout,
        budgets={key: {**everyone.get(key, {}), **mine.get(key, {})} for key in {*everyone, *mine}},
        own_budgets=mine,
        lists_targets=lister is table,
        workload=read_workload(shared, table),
        known_failures=tuple(_waivers(table.rows("known_failures"), names, checks, foreign)),
        accepted=tuple(_waivers(table.rows("accept_inconclusive"), names, checks, foreign)),
    )


def _clients(table: Table) -> tuple[str, ...] | None:
    return None if (names := table.texts("clients")) is None else tuple(names)


def _source(table: Table, base: Path) -> Source:
    if ("source" in table.values) == ("miniature" in table.values):
        raise table.error('give either source = "a hub id or a folder", or miniature = "a model type".')
    if "miniature" in table.values:
        if extra := [key for key in _SOURCE_KEYS if key in table.values and key != "miniature"]:
            raise table.error(f"a miniature takes no {extra[0]}. Remove it.")
        return Source(miniature=table.text("miniature"))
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


def _all_foreign(model: Table, targets: Mapping[str, Target], base: Path, exports: Exports) -> list[Foreign]:
    found: list[Foreign] = []
    for name, table in _named(model, "artifacts"):
        entry, text = _foreign(name, table, targets, base), table.text("path")
        try:
            variants = exports.expand(entry, text)
        except MatrixError as error:
            raise table.error(str(error)) from None
        others = {*targets, *model.table("artifacts").values, *(each.name for each in found)} - {name}
        if clash := {each.name.lower() for each in variants if each.entry} & set(map(str.lower, others)):
            raise table.error(f"its variant {min(clash)!r} has the name of another target. Rename this export.")
        found += variants
    return found


def _target_names(targets: Iterable[Target | Foreign], table: Table) -> Iterator[str]:
    """Those that a budget or a waiver in `table` may give."""
    given = [*table.table("budgets").values, *(row.text("target") for key in _WAIVER_KEYS for row in table.rows(key))]
    for target in targets:
        yield target.name
        if isinstance(target, Foreign) and target.entry:
            yield from (target.entry, *filter(target.answers_to, given))


def _inherited(budgets: Mapping[str, dict[str, float]], foreign: Sequence[Foreign]) -> dict[str, dict[str, float]]:
    """A variant has its entry's budgets, but for those that are set for it."""
    pairs = ((each.name.lower(), (each.entry or "").lower()) for each in foreign)
    return {**budgets, **{name: budgets[entry] | budgets.get(name, {}) for name, entry in pairs if entry in budgets}}


def _foreign(name: str, table: Table, targets: Mapping[str, Target], base: Path) -> Foreign:
    if name in targets:
        raise table.error(f"{name!r} is the name of a target. Give this export another name.")
    table.allow("path", "precision", "names", "limits", "transforms", "clients")
    limits = table.table("limits")
    limits.allow("padding", "max_length", "max_batch", "one_token_steps", "pairs")
    return Foreign(
        name=name,
        path=resolve_path(table.text("path"), base),
        precision=table.get("precision", str, PRECISIONS),
        clients=_clients(table),
        names=dict(_names(table.table("names"))),
        transforms={
            key: str(table.table("transforms").get(key, str, TRANSFORMS)) for key in table.table("transforms").values
        },
        limits=Limits(
            padding=cast(Padding, limits.get("padding", str, get_args(Padding)) or "any"),
            max_batch=limits.count("max_batch"),
            max_length=limits.count("max_length"),
            chunks="none" if limits.get("one_token_steps", bool) else "any",
            pairs=limits.get("pairs", bool) is not False,
        ),
    )


def _names(table: Table, prefix: str = "") -> Iterator[tuple[str, str]]:
    # TOML reads an unquoted `present.0.key` as tables inside tables.
    for key, value in table.values.items():
        if isinstance(value, dict):
            yield from _names(table.table(key), f"{prefix}{key}.")
        else:
            yield prefix + key, table.text(key)


def _waivers(
    rows: Iterable[Table], targets: Collection[str], checks: Collection[str], foreign: Sequence[Foreign]
) -> Iterator[Waiver]:
    for row in rows:
        row.allow("target", "check", "reason")
        target = next((name for name in targets if name.lower() == row.text("target").lower()), None)
        row.get("check", str, checks)
        target = target or str(row.get("target", str, targets))
        # An entry with several variants stands for each of them.
        for name in [each.name for each in foreign if each.entry == target] or [target]:
            yield Waiver(name, row.text("check"), row.text("reason"))


def read_budgets(parent: Table, targets: Collection[str] | None) -> dict[str, dict[str, float]]:
    """By target, its name in lower case. With no `targets`, any name is taken."""
    budgets: dict[str, dict[str, float]] = {}
    for target, table in parent.tables("budgets"):
        if targets is not None and target.lower() not in map(str.lower, targets):
            raise table.error(f"unknown target {target!r}. {suggest(target, targets)}")
        table.allow(*BUDGET_KEYS)
        for key in table.values:
            value = budgets.setdefault(target.lower(), {})[key] = table.get(key, float) or 0.0
            most = 1 if key in SHARES else 10**9
            if not 0 <= value <= most:
                unit = " It is in megabytes." * (key.endswith("_mb") and value > 0)
                raise table.error(f"{key} must be from 0 to {most:,}, not {value:g}.{unit}")
    return budgets
