"""Stores a dataclass whose fields are all arrays in one .npz file."""

from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from exportgate.core.files import replacing
from exportgate.metrics.answer import FORMAT

T = TypeVar("T")


def save_arrays(path: Path, value: object) -> None:
    """Write each of a value's fields to a file, beside the format number."""
    with replacing(path) as temporary:
        np.savez(temporary, allow_pickle=False, format=FORMAT, **vars(value))


def load_arrays(path: Path, kind: type[T]) -> T:
    """Return the value of this dataclass that `save_arrays` wrote to a file."""
    dataclass_type: Any = kind
    with np.load(path) as file:
        return kind(**{each.name: file[each.name] for each in fields(dataclass_type)})
