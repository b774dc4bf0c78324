"""Reads a list or an object that is written in one cell of a table: in JSON, or as pandas and datasets write it."""

import ast
import json
import re
from contextlib import suppress

_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
# NumPy prints `array(['a', 'b'], dtype=object)` inside an object, and `['a' 'b']` alone. Python would join those two.
_NUMPY_SYNTAX = re.compile(
    r"""(?P<value>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d[\d.]*(?:e[-+]?\d+)?|True|False)"""
    r"""(?P<gap>\s+(?=['"\dTF-]))?"""
    r"|array(?=\()|,\s*dtype=[^)]*"
)


def parsed_cell(cell: str) -> object:
    """Return the list or the object that a cell spells, or else its text as it is."""
    text = cell.strip()
    if not text.startswith(("[", "{")):
        return cell
    with suppress(*_UNREADABLE):
        return json.loads(text)
    with suppress(*_UNREADABLE):
        return ast.literal_eval(_NUMPY_SYNTAX.sub(_as_python, text))
    return cell


def _as_python(match: re.Match[str]) -> str:
    """Return a value with the comma that NumPy leaves out after it. Its `array` and `dtype` are dropped."""
    if match["gap"]:
        return f"{match['value']}, "
    return match["value"] or ""
