"""Which libraries are installed, found out without importing them.

A requirement here is the name of a distribution, or `a|b` where either of two will do.
"""

import sys
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from pathlib import Path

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
    to_install = f'"exportgate[{extra}]"' if extra else " ".join(absent)
    return f"{who} needs {', '.join(absent)}. Run: pip install {to_install}"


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
