"""Which Python runs a client. Their pins clash with ours and with each other's, so each may have its own."""

import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from exportgate.core import libraries
from exportgate.core.errors import GateError
from exportgate.models.clients.base import Client

_PRINT_VERSIONS = "import importlib.metadata, sys; print(*map(importlib.metadata.version, sys.argv[1:]))"


def interpreter(client: Client) -> str:
    """Return the Python that the user has named for a client, or else the one that `setup` built, or else ours."""
    named = os.environ.get(_environment_variable(client)) or client.python
    if named:
        return str(Path(named).expanduser())
    built = libraries.own_python(client.name)
    if built.exists():
        return str(built)
    return sys.executable


def releases(client: Client) -> dict[str, str]:
    """Return the version of each distribution that a client needs. It raises a GateError if one is missing."""
    if client.program:
        return {client.program: _version_of(program_of(client))}
    python = interpreter(client)
    versions = _installed_versions(python, client.requires)
    if versions is not None:
        return versions
    lack = f"{python} does not have" if shutil.which(python) else f"there is no interpreter at {python} for"
    needed = " and ".join(client.requires) or "it"
    cure = f"Run `exportgate setup {client.name}`" if client.packages else "Install that"
    raise GateError(
        f"The client {client.name} is missing: {lack} {needed}. "
        f"{cure}, or set {_environment_variable(client)} to a Python that has it."
    )


def program_of(client: Client) -> str:
    """Return the path of a client's program: the one that the user has named, or else the one on PATH."""
    variable = _environment_variable(client).removesuffix("_PYTHON")
    wanted = os.environ.get(variable) or str(client.program)
    found = shutil.which(os.path.expanduser(wanted))  # noqa: PTH111
    if found is None:
        raise GateError(
            f"The client {client.name} is missing: there is no {wanted}. Put it on PATH, or set {variable}."
        )
    return found


@cache
def _version_of(program: str) -> str:
    result = subprocess.run([program, "--version"], capture_output=True, text=True, errors="replace", check=False)
    stated = re.search(r"version:? *(.+)", result.stdout + result.stderr)
    return stated[1].strip() if stated else "unknown"


def _environment_variable(client: Client) -> str:
    return f"EXPORTGATE_{client.name.upper().replace('-', '_')}_PYTHON"


@cache
def _installed_versions(python: str, distributions: tuple[str, ...]) -> dict[str, str] | None:
    """Return the distributions' versions in an interpreter, or None if it or any of them is missing."""
    if not shutil.which(python):
        return None
    command = [python, "-I", "-c", _PRINT_VERSIONS, *distributions]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        return None
    return dict(zip(distributions, result.stdout.split(), strict=True))
