"""Export Hugging Face models, and prove that each export answers as the original does.

The names here are for writing a backend of your own. PYTEST_DONT_REWRITE: `exportgate run` has imported this already.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from exportgate.precision import Precision, Rounding
    from exportgate.runtimes.base import Graph, Loading, Port, Runtime, Session
    from exportgate.targets import Job, Option, Target, builtin_target

__all__ = [
    "Graph",
    "Job",
    "Loading",
    "Option",
    "Port",
    "Precision",
    "Rounding",
    "Runtime",
    "Session",
    "Target",
    "builtin_target",
]


def __getattr__(name: str) -> Any:
    # pytest imports this package in every project, so it must cost nothing until it is used.
    if name not in __all__:
        raise AttributeError(f"module 'exportgate' has no attribute {name!r}")
    modules = map(import_module, ("exportgate.precision", "exportgate.runtimes.base", "exportgate.targets"))
    return next(getattr(module, name) for module in modules if hasattr(module, name))
