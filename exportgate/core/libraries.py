"""Which libraries are installed, found out without importing them.

A requirement here is the name of a distribution, or `a|b` where either of two will do.
"""

import shlex
import sys
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from packaging.requirements import Requirement

# The libraries on which the reference's answers depend.
CORE = ("torch", "transformers", "tokenizers")
# This one is no distribution. `exportgate setup` compiles it, and leaves its release in a file of this name.
LLAMA_CPP = "llama.cpp"
RELEASE_FILE = "release"


@cache
def version(requirement: str) -> str | None:
    """Return the installed version of a requirement, or None if it is absent."""
    if requirement == LLAMA_CPP:
        file = own_folder(LLAMA_CPP) / RELEASE_FILE
        return file.read_text(encoding="utf-8") if file.is_file() else None
    for name in requirement.split("|"):
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return None


def versions(requirements: Iterable[str]) -> dict[str, str | None]:
    """Return the installed version of each requirement, under its first name."""
    return {requirement.split("|")[0]: version(requirement) for requirement in requirements}


def advice(who: str, requirements: Iterable[str], extra: str | None) -> str | None:
    """Return a sentence that says what `who` lacks and how to install it, or None if nothing is absent.

    `extra` is the extra of exportgate that brings the requirements, if one does.
    """
    absent = [name for name, installed in versions(requirements).items() if installed is None]
    if not absent:
        return None
    if LLAMA_CPP in absent:
        return f"{who} needs {LLAMA_CPP}. Run `exportgate setup {LLAMA_CPP}`, which compiles it in a few minutes."
    command = pip_install(extra) if extra else shlex.join(["pip", "install", *absent])
    return f"{who} needs {', '.join(absent)}. Run: {command}"


def pip_install(extra: str) -> str:
    """Return the command that installs the libraries of one of our extras.

    It names them, and not the extra: exportgate is not on PyPI, where that name could fetch a stranger's package.
    """
    base = {each.name for each in _requirements(extra="")}
    wanted = [f"{each.name}{each.specifier}" for each in _requirements(extra) if each.name not in base]
    return shlex.join(["pip", "install", *wanted])


def requirement_of(name: str) -> str:
    """Return the releases of a library that exportgate needs, as pip takes them."""
    return next(f"{name}{each.specifier}" for each in _requirements(extra="") if each.name == name)


def _requirements(extra: str) -> list["Requirement"]:
    """Return what exportgate needs on this machine with an extra."""
    # A serving library's interpreter imports this file, and may not have that.
    from packaging.requirements import Requirement

    stated = [Requirement(text) for text in metadata.requires("exportgate") or ()]
    return [each for each in stated if each.marker is None or each.marker.evaluate({"extra": extra})]


def own_folder(name: str) -> Path:
    """Return the folder that `exportgate setup` makes for a client or for llama.cpp.

    It lies inside our own environment, so that it is deleted with it.
    """
    return Path(sys.prefix, name)


def own_python(name: str) -> Path:
    """Return the interpreter of the environment that `exportgate setup` makes for a client."""
    return own_folder(name) / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def optimum_python() -> Path:
    """Return the interpreter of optimum's own environment."""
    return own_python("optimum")
