"""Pickling for messages between our own processes."""

import importlib.util
import io
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from types import FunctionType
from typing import Any


@dataclass(frozen=True)
class Call:
    """What a worker is sent. The object that it holds, if any, comes before the arguments."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    # Whether the worker keeps the result as the object that it holds, and sends nothing back.
    holds_result: bool = False


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # Every conftest.py is a module named `conftest`, so a worker has to find the user's backend by its file.
        if isinstance(value, type | FunctionType) and value.__module__.rpartition(".")[2] == "conftest":
            return _from_file, (value.__module__, sys.modules[value.__module__].__file__, value.__qualname__)
        return NotImplemented


def _from_file(module_name: str, file: str, name: str) -> Any:
    if getattr(sys.modules.get(module_name), "__file__", None) != file:
        spec = importlib.util.spec_from_file_location(module_name, file)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[module_name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[module_name])
    return attrgetter(name)(sys.modules[module_name])


def encode(value: object) -> memoryview:
    """Return a value pickled, in a form that `pickle.loads` reads in any of our processes."""
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getbuffer()
