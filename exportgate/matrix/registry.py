"""The targets that there are: built in, installed, and the user's own."""

import inspect
import pkgutil
from collections.abc import Iterable
from importlib import import_module, metadata

from exportgate.core.errors import MatrixError
from exportgate.make.target import Target


def _builtin_targets() -> dict[str, Target]:
    package = import_module("exportgate.exporters")
    names = sorted(module.name for module in pkgutil.iter_modules(package.__path__) if not module.name.startswith("_"))
    return {target.name: target for name in names for target in import_module(f"{package.__name__}.{name}").TARGETS}


def builtin_target(name: str) -> Target:
    """For a backend of your own to be made from, or to borrow a runtime from."""
    return _builtin_targets()[name]


def known_targets(own: Iterable[Target] = ()) -> dict[str, Target]:
    """The built-in targets, then those of installed packages, then the user's `own`."""
    found = list(_builtin_targets().values())
    found += [entry.load() for entry in metadata.entry_points(group="exportgate.targets")]
    targets: dict[str, Target] = {}
    for target in [*found, *own]:
        if not isinstance(target, Target):
            raise MatrixError(f"A registered backend must be an exportgate Target, not {target!r}.")
        if not inspect.isfunction(target.export) or "<" in target.export.__qualname__:
            raise MatrixError(f"{target.name}'s export must be a function defined at the top of a module.")
        if targets.setdefault(target.name, target) is not target:
            raise MatrixError(f"Two backends register the target {target.name!r}. Rename yours.")
    return targets
