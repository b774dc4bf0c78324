"""Tells the user's Python from that of libraries, so that a message can point to the user's own line."""

import linecache
import sys
import sysconfig
import traceback
from functools import cache
from pathlib import Path

from exportgate.core.errors import summarise

# Code in these packages is never the user's.
_LIBRARIES = ("torch", "numpy", "sympy", "onnxscript", "exportgate")


@cache
def is_users_file(file: str) -> bool:
    """Return whether a file of Python is the user's or a third party's, as opposed to PyTorch's, Python's or ours."""
    path = Path(file)
    is_pythons = path.is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in path.parts
    folders = [Path(str(sys.modules[name].__file__)).parent for name in _LIBRARIES if name in sys.modules]
    return path.is_file() and not is_pythons and not any(path.is_relative_to(folder) for folder in folders)


def describe_line(file: str, line: int) -> str:
    """Return a line of code with its place, such as "net.py, line 12 (`if x.sum() > 0:`)"."""
    return f"{Path(file).name}, line {line} (`{linecache.getline(file, line).strip()}`)"


def place_of(error: BaseException) -> str:
    """Return the last line of the user's code on the way to an error, as " at net.py, line 12 (...)", or else ""."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.lineno and is_users_file(frame.filename):
            return f" at {describe_line(frame.filename, frame.lineno)}"
    return ""


def describe_error(error: BaseException) -> str:
    """Return an error of the user's code in one line, with the place where it arose."""
    return summarise(error, 300).rstrip(".") + place_of(error)
