"""Which Python runs a client. Their pins clash with ours and with each other's, so each may have its own."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from exportgate.core import libraries
from exportgate.core.errors import GateError
from exportgate.models.clients.base import Client

_VERSIONS = "import importlib.metadata, sys; print(*map(importlib.metadata.version, sys.argv[1:]))"


def variable(client: Client) -> str:
    return f"EXPORTGATE_{client.name.upper().replace('-', '_')}_PYTHON"


def interpreter(client: Client) -> str:
    """The one that is named, or else the one that `exportgate setup` built, or else ours."""
    built = libraries.own_python(client.name)
    named = os.environ.get(variable(client)) or client.python
    return str(Path(named).expanduser() if named else built if built.exists() else sys.executable)


def releases(client: Client) -> dict[str, str]:
    """Of the libraries that it needs. It raises if one is missing."""
    python = interpreter(client)
    if (found := _versions(python, client.requires)) is None:
        cure = f"Run `exportgate setup {client.name}`" if client.packages else "Install that"
        lack = f"{python} does not have" if shutil.which(python) else f"there is no interpreter at {python} for"
        raise GateError(
            f"The client {client.name} is missing: {lack} {' and '.join(client.requires) or 'it'}. "
            f"{cure}, or set {variable(client)} to a Python that has it."
        )
    return found


@cache
def _versions(python: str, names: tuple[str, ...]) -> dict[str, str] | None:
    if not shutil.which(python):
        return None
    result = subprocess.run([python, "-I", "-c", _VERSIONS, *names], capture_output=True, text=True, check=False)
    return None if result.returncode else dict(zip(names, result.stdout.split(), strict=True))
