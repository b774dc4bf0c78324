"""The `[targets.NAME]` tables: built-in targets with options."""

import math
from collections.abc import Mapping
from typing import Any

from exportgate.core.errors import MatrixError, suggest
from exportgate.make.target import Option, Target
from exportgate.matrix.table import Table


def find_target(name: str, targets: Mapping[str, Target]) -> Target:
    """A target by its name, in any letter case."""
    found = targets.get(name) or next((target for key, target in targets.items() if key.lower() == name.lower()), None)
    if found is None:
        raise MatrixError(f"unknown target {name!r}. {suggest(name, targets)}")
    return found


def derive_targets(tables: Mapping[str, Table], known: Mapping[str, Target]) -> dict[str, Target]:
    targets = dict(known)

    def resolve(name: str, user: Table, trail: tuple[str, ...]) -> Target:
        if name in trail:
            raise user.error(f"targets are made from each other in a circle: {' -> '.join((*trail, name))}.")
        if name in tables and name not in targets:
            targets[name] = derive(name, tables[name], (*trail, name))
        try:
            return find_target(name, targets)
        except MatrixError as error:
            raise user.error(str(error)) from None

    def derive(name: str, table: Table, trail: tuple[str, ...]) -> Target:
        base = resolve(table.text("base"), table, trail)
        if parent_name := table.get("from", str):
            parent = resolve(parent_name, table, trail)
            if base.parent is None:
                raise table.error(f"{base.name} is made from the checkpoint, so it takes no `from`.")
            if parent.runtime.suffix != (suffix := base.chain[-1].runtime.suffix):
                raise table.error(f"`from` must name a target that writes {suffix} files.")
            base = base.made_from(parent)
        options = {key: option for link in reversed(base.chain) for key, option in link.options.items()}
        table.allow("base", "from", *options)
        given = {key: _value(table, key, option) for key, option in options.items() if key in table.values}
        return base.with_options(name, **given)

    for name, table in tables.items():
        if name in known:
            raise table.error(f'{name!r} is taken. Choose another name, and write base = "{name}".')
        resolve(name, table, ())
    return targets


def _value(table: Table, key: str, option: Option) -> Any:
    value: Any = table.get(key, option.kind, option.choices)
    if option.kind is list and not (len(value) == 2 and all(type(size) is int and size > 0 for size in value)):
        raise table.error(f"{key} must be [batch, length], such as [1, 32].")
    if key in ("calibration_tokens", "size_mb") and not 0 < value < math.inf:
        raise table.error(f"{key} must be more than 0, not {value}.")
    return value
