"""Recognises a project of ours. pytest imports this in every project, so it needs only the standard library."""

import re
from pathlib import Path

MATRIX = "models.toml"
# Our options whose value is a path that must never be taken for a place to look for tests.
PATH_OPTIONS = (
    "matrix",
    "model",
    "reference",
    "adapter",
    "inputs",
    "artifact",
    "store",
    "report",
    "baseline",
    "save-baseline",
    "baseline-python",
)

# Patterns for TOML that does not parse. Our table is `exportgate` or `tool.exportgate`, with or without quotes.
_OUR_NAME = r"""(["']?tool["']?\s*\.\s*)?["']?exportgate["']?\s*"""
_OUR_HEADER = rf"(?im)^[^\w\n]*\[\s*{_OUR_NAME}([.\]]|$)"
_OUR_KEY = rf"(?im)^[ \t]*{_OUR_NAME}(\.|=\s*\{{)"
_ANY_HEADER = r"(?m)^[ \t]*\["
# A comment, a string of several lines, or a value that is a string of one line.
_COMMENT_OR_STRING = r"""(?s)#[^\n]*|("{3}|'{3}).*?\1|(?<==)[ \t]*(["'])(?!\2\2)[^\n]*"""


def find_matrix(paths: list[str], folder: Path) -> Path | None:
    """Return the models.toml that is meant for us, in a path given to pytest or else in the working folder."""
    places = [folder / path for path in paths]
    for place in [*places, folder]:
        file = place if place.name == MATRIX else place / MATRIX
        try:
            text = _read_leniently(file)
        except (OSError, ValueError):
            continue
        if "exportgate" in text.lower() and _has_our_table(text):
            return file
    return None


def _read_leniently(file: Path) -> str:
    # Without its zero bytes, UTF-16 reads as ASCII.
    data = file.read_bytes().replace(b"\0", b"")
    return re.sub(r"\r\n?", "\n", data.decode("utf-8-sig", "ignore"))


def _has_our_table(text: str) -> bool:
    """Return whether TOML has our table, even misspelt or in a broken file. The reader then says what to mend."""
    from exportgate.core.files import parsed_toml

    try:
        top = parsed_toml(text)
    except ValueError:
        return _seems_to_have_our_table(text)
    entries = list(top.items())
    for name, value in top.items():
        if name.lower() == "tool" and isinstance(value, dict):
            entries.extend(value.items())
    return any(name.lower() == "exportgate" and isinstance(value, dict | list) for name, value in entries)


def _seems_to_have_our_table(broken_toml: str) -> bool:
    text = re.sub(_COMMENT_OR_STRING, "", broken_toml)
    if re.search(_OUR_HEADER, text):
        return True
    before_any_table = re.split(_ANY_HEADER, text)[0]
    return re.search(_OUR_KEY, before_any_table) is not None
