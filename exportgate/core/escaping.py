"""Users' text, made safe to show. The terminal, CI logs, Markdown and HTML all get it through here."""

import re
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from typing import Any, TypeVar, cast

T = TypeVar("T")
# Control codes but for tabs and line ends, what reorders or breaks a line unseen, and halves of characters.
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# The middle of what opens a command to GitHub Actions, Azure Pipelines or TeamCity. A test's id has a word before its
# colons. So may a command, which takes effect if the line is wrapped there.
_ACTIONS = "error|warning|notice|debug|group|endgroup|echo|add-|set-|save-|stop-|remove-"
_COMMAND = re.compile(rf"(?<=(?<![\w\])]):)(?=:)|(?<=:)(?=:(?i:{_ACTIONS}))|(?<=##)(?=(?:vso|teamcity)?\[)")


def escaped(value: T) -> T:
    """A text, or a copy of a report with every text in it escaped. Escaping twice changes nothing more."""
    return map_texts(value, lambda text: _UNSEEN.sub(lambda match: ascii(match[0])[1:-1], _COMMAND.sub(" ", text)))


def map_texts(value: T, change: Callable[[str], str]) -> T:
    """Return a copy of nested dataclasses, mappings and lists, with every text in them changed."""
    found: Any = value
    if isinstance(value, Enum):
        return value
    if isinstance(value, str):
        found = change(value)
    elif isinstance(value, Mapping):
        found = {map_texts(key, change): map_texts(each, change) for key, each in value.items()}
    elif isinstance(value, list):
        found = [map_texts(each, change) for each in value]
    elif isinstance(value, tuple):
        found = tuple(map_texts(each, change) for each in value)
    elif is_dataclass(value):
        changed = {part.name: map_texts(getattr(value, part.name), change) for part in fields(value)}
        found = replace(found, **changed)
    return cast(T, found)


def one_line(text: str) -> str:
    return escaped(text).replace("\n", "\\n")
