"""Reads `module` and `dynamic`, from a model's table or from the command line."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from exportgate.core.errors import MatrixError
from exportgate.inputs.arrays import HOW_TO_SAVE
from exportgate.matrix.locating import resolve_path
from exportgate.matrix.schema import Source
from exportgate.sources.checkpoint import UserModule

NEEDS_SAMPLES = f"A module has no built-in inputs. {HOW_TO_SAVE}"


def module_source(text: str, base: Path, dynamic: Mapping[str, object]) -> Source:
    """Return the source for "net:load", "package.net:load" or "folder/net.py:load". It is sought from `base`."""
    where, _, function = text.strip().rpartition(":")
    home = base
    if where.endswith(".py"):
        file = resolve_path(where, base)
        home, where = file.parent, file.stem
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", where) or not function.isidentifier():
        raise MatrixError(f'write module as "file:function", such as "net:load" for load() in net.py, not {text!r}.')
    return Source(module=UserModule(f"{where}:{function}", home.absolute(), _free_axes(dynamic)))


def dynamic_from_options(options: Sequence[str]) -> dict[str, list[int]]:
    """Return the table `dynamic` that the values of `--dynamic` stand for."""
    dynamic: dict[str, list[int]] = {}
    for text in options:
        name, _, axes = text.rpartition("=")
        if not name or not re.fullmatch(r"\d+(,\d+)*", axes, re.ASCII):
            raise MatrixError(f"Write --dynamic=NAME=AXES, such as --dynamic=image=2,3, not {text!r}.")
        dynamic.setdefault(name, []).extend(map(int, axes.split(",")))
    return dynamic


def _free_axes(dynamic: Mapping[str, object], prefix: str = "") -> tuple[tuple[str, int], ...]:
    """Return each free axis beside the batch, as the name of its input and its number."""
    found: list[tuple[str, int]] = []
    for name, axes in dynamic.items():
        if isinstance(axes, Mapping):
            # TOML reads a name with a dot, such as batch.events, as a table.
            found += _free_axes(axes, f"{prefix}{name}.")
        elif isinstance(axes, list) and all(type(axis) is int and axis >= 0 for axis in axes):
            # The batch is always free.
            found += [(prefix + name, axis) for axis in sorted(set(axes)) if axis > 0]
        else:
            raise MatrixError(f"dynamic must list the numbers of {name}'s free axes, as in {{ {name} = [1] }}.")
    return tuple(found)
