"""Reads the `[models.NAME.artifacts.NAME]` tables, each of which describes an export made elsewhere."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import cast, get_args

from exportgate.core.errors import MatrixError
from exportgate.core.files import parsed_toml
from exportgate.core.limits import Limits, Padding
from exportgate.core.precision import PRECISIONS
from exportgate.matrix.exports import Exports
from exportgate.matrix.locating import resolve_path
from exportgate.matrix.schema import Foreign
from exportgate.matrix.table import Table
from exportgate.pipelines.transforms import TRANSFORMS


def read_artifacts(model: Table, targets: Collection[str], base: Path, exports: Exports) -> list[Foreign]:
    """Return a model's exports made elsewhere, with one for each variant. None may have the name of a target."""
    artifacts: list[Foreign] = []
    taken = {*targets, *model.table("artifacts").values}
    for name, table in model.folder_tables("artifacts"):
        if name in targets:
            raise table.error(f"{name!r} is the name of a target. Give this export another name.")
        entry = _read_artifact(name, table, base)
        typed_path = table.text("path")
        try:
            variants = exports.expand(entry, typed_path)
        except MatrixError as error:
            raise table.error(str(error)) from None
        _refuse_taken_names(variants, taken - {name}, table)
        artifacts += variants
        taken.update(variant.name for variant in variants)
    return artifacts


def _refuse_taken_names(variants: Sequence[Foreign], taken: Collection[str], table: Table) -> None:
    variant_names = {variant.name.lower() for variant in variants if variant.entry}
    clashes = variant_names & {name.lower() for name in taken}
    if clashes:
        raise table.error(f"its variant {min(clashes)!r} has the name of another target. Rename this export.")


def _read_artifact(name: str, table: Table, base: Path) -> Foreign:
    table.allow("path", "precision", "names", "limits", "transforms", "clients")
    return Foreign(
        name=name,
        limits=_read_limits(table.table("limits")),
        path=resolve_path(table.text("path"), base),
        precision=table.get("precision", str, PRECISIONS),
        clients=table.texts("clients"),
        names=_read_port_names(table.table("names")),
        transforms=_read_transforms(table.table("transforms")),
    )


def limits_from_options(options: Sequence[str]) -> Limits:
    """Return the limits that the values of `--limit` declare, each written as KEY=VALUE."""
    values = {}
    for option in options:
        key, equals, text = (part.strip() for part in option.partition("="))
        if not equals or not text:
            raise MatrixError(f"--limit takes KEY=VALUE, such as padding=right, and was given {option!r}.")
        if key in values:
            raise MatrixError(f"--limit gives {key} twice. Remove one.")
        values[key] = _typed(text)
    return _read_limits(Table(values, "--limit"))


def _typed(text: str) -> object:
    """Return what a value means in TOML. A word needs no quotes on a command line."""
    try:
        return parsed_toml(f"value = {text}")["value"]
    except ValueError:
        return text


def _read_limits(table: Table) -> Limits:
    table.allow("padding", "max_length", "max_batch", "one_token_steps", "pairs")
    padding = table.get("padding", str, get_args(Padding)) or "any"
    return Limits(
        padding=cast(Padding, padding),
        max_batch=table.count("max_batch"),
        max_length=table.count("max_length"),
        chunks="none" if table.get("one_token_steps", bool) else "any",
        pairs=table.get("pairs", bool) is not False,
    )


def _read_port_names(table: Table, prefix: str = "") -> dict[str, str]:
    names = {}
    for key, value in table.values.items():
        if isinstance(value, dict):
            # TOML reads an unquoted `present.0.key` as tables inside tables.
            names.update(_read_port_names(table.table(key), f"{prefix}{key}."))
        else:
            names[prefix + key] = table.text(key)
    return names


def _read_transforms(table: Table) -> dict[str, str]:
    return {output: str(table.get(output, str, TRANSFORMS)) for output in table.values}
