"""Puts a stand-in in the place of a function or a method, wherever a model's own modules define it."""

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


def replace_forwards(model: torch.nn.Module, stand_ins: Mapping[str, Callable[..., Any]]) -> None:
    """By the name of a class of transformers' own."""
    for kind in {type(part) for part in model.modules()}:
        if kind.__module__.startswith("transformers.models.") and kind.__name__ in stand_ins:
            kind.forward = stand_ins[kind.__name__]


def numbered(model: torch.nn.Module, *kinds: str) -> Iterator[tuple[int, Any]]:
    """Modules of these classes of transformers' own, each with the number of the layer that it is in."""
    for path, part in model.named_modules():
        if type(part).__module__.startswith("transformers.models.") and type(part).__name__ in kinds:
            yield next((int(name) for name in path.split(".") if name.isdigit()), 0), part
