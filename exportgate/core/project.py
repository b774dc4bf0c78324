"""Recognises a project of ours. pytest imports this in every project, so it needs only the standard library."""

import re
from pathlib import Path

MATRIX = "models.toml"
# Our options whose value is a path that must never be taken for a place to look for tests.
PATH_OPTIONS = (
    *("matrix", "model", "adapter", "inputs", "artifact", "store", "report"),
    *("baseline", "save-baseline", "baseline-python"),
)
_OURS = r"""(["']?tool["']?\s*\.\s*)?["']?exportgate["']?\s*"""


def find_matrix(paths: list[str], folder: Path) -> Path | None:
    """The models.toml that is meant for us, in a path given to pytest or else in the working folder."""
    for path in [*(folder / path for path in paths), folder]:
        file = path if path.name == MATRIX else path / MATRIX
        try:
            # Without its zero bytes, UTF-16 reads as ASCII.
            text = file.read_bytes().replace(b"\0", b"").decode("utf-8-sig", "ignore")
        except (OSError, ValueError):
            continue
        if "exportgate" in text.lower() and _has_our_table(re.sub(r"\r\n?", "\n", text)):
            return file
    return None


def _has_our_table(text: str) -> bool:
    """Even misspelt, or in a broken file: the reader then says what to mend."""
    from exportgate.core.files import parsed_toml

    try:
        top = parsed_toml(text)
    except ValueError:
        text = re.sub(r"""(?s)#[^\n]*|("{3}|'{3}).*?\1|(?<==)[ \t]*(["'])(?!\2\2)[^\n]*""", "", text)
        before_tables = re.split(r"(?m)^[ \t]*\[", text)[0]
        header, key = rf"(?im)^[^\w\n]*\[\s*{_OURS}([.\]]|$)", rf"(?im)^[ \t]*{_OURS}(\.|=\s*\{{)"
        return bool(re.search(header, text) or re.search(key, before_tables))
    tools = [table for name, table in top.items() if name.lower() == "tool" and isinstance(table, dict)]
    entries = (entry for table in (top, *tools) for entry in table.items())
    return any(name.lower() == "exportgate" and isinstance(value, dict | list) for name, value in entries)
