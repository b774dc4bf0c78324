"""Reads the `[targets.NAME]` tables, each of which derives a target from another by giving it options."""

import math
from collections.abc import Mapping
from typing import Any

from exportgate.core.errors import MatrixError, suggest
from exportgate.make.target import Option, Target
from exportgate.matrix.table import Table

_POSITIVE_OPTIONS = ("calibration_tokens", "size_mb")


def find_target(name: str, targets: Mapping[str, Target]) -> Target:
    """Return a target by its name, in any letter case. Raise MatrixError if there is none."""
    if name in targets:
        return targets[name]
    for known_name, target in targets.items():
        if known_name.lower() == name.lower():
            return target
    raise MatrixError(f"unknown target {name!r}. {suggest(name, targets)}")


def derive_targets(tables: Mapping[str, Table], known: Mapping[str, Target]) -> dict[str, Target]:
    """Return the known targets, with one more for each table."""
    resolver = _TargetResolver(tables, known)
    for name, table in tables.items():
        if name in known:
            raise table.error(f'{name!r} is taken. Choose another name, and write base = "{name}".')
        resolver.resolve(name, table, waiting=())
    return resolver.targets


class _TargetResolver:
    """Derives each target when it is first named, so that a table may name one that comes later in the file."""

    def __init__(self, tables: Mapping[str, Table], known: Mapping[str, Target]) -> None:
        self._tables = tables
        self.targets = dict(known)

    def resolve(self, name: str, named_in: Table, waiting: tuple[str, ...]) -> Target:
        """Return the target that a table names. `waiting` has those that cannot be derived until this one is."""
        if name in waiting:
            raise named_in.error(f"targets are made from each other in a circle: {' -> '.join((*waiting, name))}.")
        if name in self._tables and name not in self.targets:
            self.targets[name] = self._derive(name, (*waiting, name))
        try:
            return find_target(name, self.targets)
        except MatrixError as error:
            raise named_in.error(str(error)) from None

    def _derive(self, name: str, waiting: tuple[str, ...]) -> Target:
        table = self._tables[name]
        base = self.resolve(table.text("base"), table, waiting)
        parent_name = table.get("from", str)
        if parent_name:
            parent = self.resolve(parent_name, table, waiting)
            _require_possible_parent(base, parent, table)
            base = base.made_from(parent)
        # An option may belong to any of the targets that this one is made from.
        options: dict[str, Option] = {}
        for target in reversed(base.chain):
            options.update(target.options)
        table.allow("base", "from", *options)
        given = {key: _read_option(table, key, option) for key, option in options.items() if key in table.values}
        return base.with_options(name, **given)


def _require_possible_parent(base: Target, parent: Target, table: Table) -> None:
    """Raise MatrixError unless `base` can be made from the files of `parent`, which the table's `from` names."""
    if base.parent is None:
        raise table.error(f"{base.name} is made from the checkpoint, so it takes no `from`.")
    suffix = base.chain[-1].runtime.suffix
    if parent.runtime.suffix != suffix:
        raise table.error(f"`from` must name a target that writes {suffix} files.")


def _read_option(table: Table, key: str, option: Option) -> Any:
    value: Any = table.get(key, option.kind, option.choices)
    if option.kind is list and not _is_shape(value):
        raise table.error(f"{key} must be the batch size and then each other free size, such as [1, 32].")
    if key in _POSITIVE_OPTIONS and not 0 < value < math.inf:
        raise table.error(f"{key} must be more than 0, not {value}.")
    return value


def _is_shape(sizes: list[object]) -> bool:
    # isinstance would take true and false for numbers.
    return bool(sizes) and all(type(size) is int and size > 0 for size in sizes)
