"""Export Hugging Face models, and prove that each export answers as the original does.

The names here are for writing a backend or a client of your own.
PYTEST_DONT_REWRITE: `exportgate run` has imported this already.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from exportgate.core.precision import Precision, Rounding
    from exportgate.graphs.signature import Graph, Port
    from exportgate.make.target import Job, Option, Target
    from exportgate.matrix.registry import builtin_target
    from exportgate.models.base import Features, Query, Reply
    from exportgate.models.clients.base import Client, Server, Serving
    from exportgate.runtimes.base import Loading, Runtime, Session

__all__ = [
    "Client",
    "Features",
    "Graph",
    "Job",
    "Loading",
    "Option",
    "Port",
    "Precision",
    "Query",
    "Reply",
    "Rounding",
    "Runtime",
    "Server",
    "Serving",
    "Session",
    "Target",
    "builtin_target",
]


_HOMES = (
    "models.base",
    "models.clients.base",
    "core.precision",
    "graphs.signature",
    "runtimes.base",
    "make.target",
    "matrix.registry",
)


def __getattr__(name: str) -> Any:
    # pytest imports this package in every project, so it must cost nothing until it is used.
    if name not in __all__:
        raise AttributeError(f"module 'exportgate' has no attribute {name!r}")
    modules = map(import_module, (f"exportgate.{name}" for name in _HOMES))
    return next(getattr(module, name) for module in modules if hasattr(module, name))
