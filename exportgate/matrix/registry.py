"""The targets that there are: built in, installed, and the user's own."""

import inspect
import pkgutil
from collections.abc import Iterable
from importlib import import_module, metadata

from exportgate.core.errors import MatrixError
from exportgate.make.target import Target


def _builtin_targets() -> dict[str, Target]:
    """Return the `TARGETS` of each public module in exporters/, by name."""
    package = import_module("exportgate.exporters")
    module_names = sorted(module.name for module in pkgutil.iter_modules(package.__path__))
    targets = {}
    for module_name in module_names:
        if module_name.startswith("_"):
            continue
        for target in import_module(f"{package.__name__}.{module_name}").TARGETS:
            targets[target.name] = target
    return targets


def builtin_target(name: str) -> Target:
    """Return a built-in target, for a backend of your own to be made from, or to borrow a runtime from."""
    return _builtin_targets()[name]


def known_targets(own: Iterable[Target] = ()) -> dict[str, Target]:
    """Return the built-in targets, then those of installed packages, then the user's `own`, by name."""
    builtin = _builtin_targets().values()
    installed = [entry.load() for entry in metadata.entry_points(group="exportgate.targets")]
    targets: dict[str, Target] = {}
    for target in [*builtin, *installed, *own]:
        _require_usable_target(target)
        if target.name in targets and targets[target.name] is not target:
            raise MatrixError(f"Two backends register the target {target.name!r}. Rename yours.")
        targets[target.name] = target
    return targets


def _require_usable_target(target: object) -> None:
    if not isinstance(target, Target):
        raise MatrixError(f"A registered backend must be an exportgate Target, not {target!r}.")
    # A worker finds the function by its name, which "<lambda>" and "<locals>" are not.
    if not inspect.isfunction(target.export) or "<" in target.export.__qualname__:
        raise MatrixError(f"{target.name}'s export must be a function defined at the top of a module.")
