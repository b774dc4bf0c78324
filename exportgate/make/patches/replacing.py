"""Finds the functions and modules of a model that a stand-in is for."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch


def replace_functions(model: torch.nn.Module, stand_ins: Mapping[str, Callable[..., Any]]) -> None:
    """transformers copies a kernel, under one name, into the file of each model that uses it."""
    for file in {type(part).__module__ for part in model.modules()}:
        for name, stand_in in stand_ins.items():
            if file.startswith("transformers.models.") and hasattr(sys.modules[file], name):
                setattr(sys.modules[file], name, stand_in)


def numbered(model: torch.nn.Module, *kinds: str) -> Iterator[tuple[int, Any]]:
    """Modules of these classes of transformers' own, each with the number of the layer that it is in."""
    for path, part in model.named_modules():
        if type(part).__module__.startswith("transformers.models.") and type(part).__name__ in kinds:
            yield next((int(name) for name in path.split(".") if name.isdigit()), 0), part
