"""The user's own prompts."""

import csv
import io
import json
from pathlib import Path

from exportgate.errors import GateError
from exportgate.textfiles import read_text

_FIELDS = ("text", "prompt")


def read_prompts(path: Path) -> list[str]:
    """One prompt per line, or the `text` or `prompt` field of each JSON line or CSV row."""
    reader = {".jsonl": _json_lines, ".csv": _rows}.get(path.suffix.lower())
    text = read_text(path)
    prompts = [prompt for prompt in (reader(text, path) if reader else text.split("\n")) if prompt.strip()]
    if not prompts:
        raise GateError(f"{path} holds no prompts. Write one per line, or remove `inputs`.")
    return prompts


def _json_lines(text: str, path: Path) -> list[str]:
    prompts = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            value = json.loads(line) if line.strip() else ""
        except ValueError as error:
            raise GateError(f"{path}, line {number}: this is not JSON ({error}). Write one object per line.") from None
        if isinstance(value, dict):
            value = next((item for key, item in value.items() if key.lower() in _FIELDS), None)
        if not isinstance(value, str):
            raise GateError(f'{path}, line {number}: there is no text. Write {{"text": "..."}}.')
        prompts.append(value)
    return prompts


def _rows(text: str, path: Path) -> list[str]:
    header = text.lstrip("\n").partition("\n")[0]
    rows = csv.reader(io.StringIO(text), delimiter=max(",;\t", key=header.count))
    names = [name.strip().lower() for name in next(filter(None, rows), [])]
    column = next((names.index(name) for name in _FIELDS if name in names), None)
    if column is None:
        raise GateError(f"{path}, line {rows.line_num}: no column is named text or prompt. Add a header that has one.")
    prompts = []
    for row in rows:
        if any(row[len(names) :]):
            raise GateError(
                f"{path}, line {rows.line_num}: more fields than the header. Put the text in double quotes."
            )
        prompts += row[column : column + 1]
    return prompts
