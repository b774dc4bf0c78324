"""The names of the parts of a split GGUF file, such as model-00002-of-00003.gguf."""

import re

_PART = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)


def parts_of(name: str) -> list[str]:
    """Return the names of all the parts of a file, given that of any. A file that is not split is its only part."""
    match = _PART.fullmatch(name)
    if not match or not int(match["count"]):
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}" for number in numbers]


def whole_name(name: str) -> str:
    """Return the name that a file would have if it were not split."""
    match = _PART.fullmatch(name)
    return match["stem"] + match["suffix"] if match else name
