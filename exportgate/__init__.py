"""Export Hugging Face models, and prove that each export answers as the original does.

The names here are for writing a backend or a client of your own.

PYTEST_DONT_REWRITE: `exportgate run` imports this before pytest starts, and pytest would warn that it is too late to
rewrite its assertions.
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

# The modules that define the names above.
_MODULES = (
    "exportgate.models.base",
    "exportgate.models.clients.base",
    "exportgate.core.precision",
    "exportgate.graphs.signature",
    "exportgate.runtimes.base",
    "exportgate.make.target",
    "exportgate.matrix.registry",
)


def __getattr__(name: str) -> Any:
    """Import a public name on first use. pytest imports this package in every project, which must be quick."""
    if name in __all__:
        for module_name in _MODULES:
            module = import_module(module_name)
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'exportgate' has no attribute {name!r}")
