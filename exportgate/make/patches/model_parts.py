"""Finds the functions and modules of a model that an export patch replaces."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers

from exportgate.core.errors import GateError
from exportgate.core.libraries import requirement_of

_TRANSFORMERS_MODELS = "transformers.models."


def replace_functions(model: torch.nn.Module, replacements: Mapping[str, Callable[..., Any]]) -> None:
    """Replace functions, by name, in each of transformers' files that defines a part of the model.

    transformers copies a shared function, under one name, into the file of each model that uses it.
    """
    _require_in_transformers(replacements)
    file_names = {type(module).__module__ for module in model.modules()}
    for file_name in file_names:
        if not file_name.startswith(_TRANSFORMERS_MODELS):
            continue
        file = sys.modules[file_name]
        for name, replacement in replacements.items():
            if hasattr(file, name):
                setattr(file, name, replacement)


def find_modules(model: torch.nn.Module, *class_names: str) -> list[Any]:
    """Return the model's modules that are of these classes of transformers' own."""
    return [module for _, module in find_modules_with_layers(model, *class_names)]


def find_modules_with_layers(model: torch.nn.Module, *class_names: str) -> Iterator[tuple[int, Any]]:
    """Yield each module of these classes of transformers' own, after the number of the layer that it is in."""
    _require_in_transformers(class_names)
    for path, module in model.named_modules():
        module_class = type(module)
        if module_class.__module__.startswith(_TRANSFORMERS_MODELS) and module_class.__name__ in class_names:
            yield _layer_number(path), module


def _require_in_transformers(names: Iterable[str]) -> None:
    """Raise a GateError if no model of transformers has one of these names any more.

    A patch passes over a model that lacks what it replaces. After a renaming, it would pass over every model.
    """
    for name in names:
        if not any(name.encode() in source for source in _sources_of_models()):
            raise GateError(
                f"An export patch replaces {name}, which transformers {transformers.__version__} does not have. "
                f"Install the release that exportgate asks for: {requirement_of('transformers')}"
            )


@cache
def _sources_of_models() -> list[bytes]:
    folder = Path(transformers.__file__).with_name("models")
    return [file.read_bytes() for file in folder.glob("*/modeling_*.py")]


def _layer_number(path: str) -> int:
    """Return the first number in a path such as "model.layers.3.mixer", or 0 if it has none."""
    for name in path.split("."):
        if name.isdigit():
            return int(name)
    return 0
