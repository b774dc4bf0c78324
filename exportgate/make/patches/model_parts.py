"""Finds the functions and modules of a model that an export patch replaces."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

_TRANSFORMERS_MODELS = "transformers.models."


def replace_functions(model: torch.nn.Module, replacements: Mapping[str, Callable[..., Any]]) -> None:
    """Replace functions, by name, in each of transformers' files that defines a part of the model.

    transformers copies a shared function, under one name, into the file of each model that uses it.
    """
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
    for path, module in model.named_modules():
        module_class = type(module)
        if module_class.__module__.startswith(_TRANSFORMERS_MODELS) and module_class.__name__ in class_names:
            yield _layer_number(path), module


def _layer_number(path: str) -> int:
    """Return the first number in a path such as "model.layers.3.mixer", or 0 if it has none."""
    for name in path.split("."):
        if name.isdigit():
            return int(name)
    return 0
