"""Reading text files as people save them, and writing files so that each is whole or absent."""

import codecs
import json
import re
import tomllib
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from exportgate.core.errors import GateError

T = TypeVar("T")

# Code that walks a value by recursion would overflow the stack on one that is nested much more deeply.
_MAX_DEPTH = 100
_TOO_DEEP = f"it is nested more than {_MAX_DEPTH} levels deep, which is the limit"
_KEY_START = r"(?:^|[\[{,])[ \t]*"
_KEY_PART = r"""(?:[\w"'-]+[ \t]*\.[ \t]*)"""
_TOO_DEEP_KEY = re.compile(f"{_KEY_START}{_KEY_PART}{{{_MAX_DEPTH + 1}}}", re.MULTILINE)

_LFS_HEADER = b"version https://git-lfs"
_LARGEST_LFS_POINTER = 1024


def read_text(path: Path) -> str:
    """Return the text of a UTF-8 or UTF-16 file, without its byte-order mark and with plain line ends."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise GateError(f"Cannot read {path}: {error.strerror}.") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise GateError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise GateError(f"{path}, line {line}: this has NULs in it, so it is not UTF-8 text. Save the file as UTF-8.")
    refuse_pointer(path)
    return text


def refuse_pointer(file: Path) -> None:
    """Raise GateError if a file is only the pointer that Git LFS leaves in its place."""
    if not file.is_file() or file.stat().st_size >= _LARGEST_LFS_POINTER:
        return
    start = file.read_bytes()[: len(codecs.BOM_UTF8) + len(_LFS_HEADER)]
    if _LFS_HEADER in start:
        raise GateError(f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {file.parent}.")


def parsed(parser: Callable[[T], Any], text: T) -> Any:
    """Return what a JSON or TOML parser makes of a text. Raise ValueError if it is malformed, or nested too deeply."""
    try:
        value = parser(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if _is_too_deep(value):
        raise ValueError(_TOO_DEEP)
    return value


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(_MAX_DEPTH):
        next_level: list[object] = []
        for item in level:
            if isinstance(item, dict):
                next_level.extend(item.values())
            elif isinstance(item, list):
                next_level.extend(item)
        level = next_level
    return any(isinstance(item, dict | list) for item in level)


def parsed_toml(text: str) -> dict[str, Any]:
    """Return the table in a TOML text. Raise ValueError if it is malformed, or nested too deeply."""
    # tomllib's time grows with the square of the number of a dotted key's parts, so too many are refused first.
    if _TOO_DEEP_KEY.search(text):
        raise ValueError(_TOO_DEEP)
    return dict(parsed(tomllib.loads, text))


def make_ignored(folder: Path) -> None:
    """Make a folder that git ignores, as .pytest_cache is. One that holds anything may be the user's, and is left."""
    folder.mkdir(parents=True, exist_ok=True)
    if not any(folder.iterdir()):
        (folder / ".gitignore").write_text("# Written by exportgate.\n*\n", encoding="utf-8")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name to write to, which takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically."""
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="replace")


def write_json(path: Path, value: object) -> None:
    """Write an indented JSON file atomically. A number that is not finite is a ValueError."""
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")
