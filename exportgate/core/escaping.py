"""Users' text, made safe to show. The terminal, CI logs, Markdown and HTML all get it through here."""

import re
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from typing import Any, TypeVar, cast

T = TypeVar("T")
# Control codes other than tabs and line ends, characters that reorder or break a line unseen, and lone surrogates.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

# A CI service obeys commands that it finds in a log. Each pattern matches the place in a command's opening where a
# space disarms it. GitHub Actions' commands open with "::". A test's id has that too, but after a word or a bracket.
_AFTER_NO_WORD = r"(?<=(?<![\w\])]):)(?=:)"
# A command may follow a word as well, and takes effect if the line is wrapped there.
_GITHUB_COMMANDS = "error|warning|notice|debug|group|endgroup|echo|add-|set-|save-|stop-|remove-"
_BEFORE_KNOWN_COMMAND = rf"(?<=:)(?=:(?i:{_GITHUB_COMMANDS}))"
# Azure Pipelines and TeamCity open theirs with "##".
_AFTER_HASHES = r"(?<=##)(?=(?:vso|teamcity)?\[)"
_INSIDE_CI_COMMAND = re.compile(f"{_AFTER_NO_WORD}|{_BEFORE_KNOWN_COMMAND}|{_AFTER_HASHES}")


def escaped(value: T) -> T:
    """Return a text, or a copy of a report, with every text escaped. Escaping twice changes nothing more."""
    return map_texts(value, _escape_text)


def _escape_text(text: str) -> str:
    disarmed = _INSIDE_CI_COMMAND.sub(" ", text)
    return _INVISIBLE.sub(lambda match: ascii(match[0]).strip("'"), disarmed)


def map_texts(value: T, change: Callable[[str], str]) -> T:
    """Return a copy of nested dataclasses, mappings and lists, with every text in them changed."""
    if isinstance(value, Enum):
        # A StrEnum is a str too, and must stay a member.
        return value
    result: Any = value
    if isinstance(value, str):
        result = change(value)
    elif isinstance(value, Mapping):
        result = {map_texts(key, change): map_texts(item, change) for key, item in value.items()}
    elif isinstance(value, list):
        result = [map_texts(item, change) for item in value]
    elif isinstance(value, tuple):
        result = tuple(map_texts(item, change) for item in value)
    elif is_dataclass(value):
        changed = {field.name: map_texts(getattr(value, field.name), change) for field in fields(value)}
        result = replace(result, **changed)
    return cast(T, result)


def one_line(text: str) -> str:
    """Return a text escaped, and with its line ends written out."""
    return escaped(text).replace("\n", "\\n")
