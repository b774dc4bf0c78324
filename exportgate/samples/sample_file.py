"""Reads a TOML file of samples. It needs only the standard library, since it also runs in `--baseline-python`."""

import tomllib
from importlib import resources
from typing import Any, TypeVar, cast, get_args, get_origin

T = TypeVar("T")


class SampleFile:
    """The contents of data/NAME.toml."""

    def __init__(self, name: str) -> None:
        file = resources.files("exportgate.samples") / "data" / f"{name}.toml"
        self._values = tomllib.loads(file.read_text(encoding="utf-8"))

    def read(self, key: str, value_type: type[T]) -> T:
        """Return the value of a key, with its arrays as tuples. Raise TypeError if it is not of this type."""
        return cast(T, _converted(self._values[key], value_type))


def _converted(value: object, value_type: Any) -> object:
    """Return a TOML value with its lists as tuples, at any depth, and raise unless it has the given type."""
    container = get_origin(value_type)
    if container is tuple and isinstance(value, list):
        element_types = get_args(value_type)
        if element_types[-1] is Ellipsis:
            element_types = element_types[:1] * len(value)
        return tuple(_converted(element, each) for element, each in zip(value, element_types, strict=True))
    if not isinstance(value, container or value_type):
        raise TypeError(f"expected {value_type} among the samples, and got {value!r}")
    return value
