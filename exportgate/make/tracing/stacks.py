"""A model's stacks of layers, and the few at the start of each that stand for all the rest."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

_PLAIN = (bool, int, float, str, type(None))
_NUMBERING = ("layer_idx", "layer_number", "layer_id")


@dataclass(frozen=True)
class Stack:
    # Its path in the model, such as "model.layers".
    name: str
    # For each layer, the first one after layer 0 that is built as it is. Layer 0 often does work for all the others.
    templates: tuple[int, ...]

    @property
    def traced(self) -> int:
        return max(self.templates) + 1


def find_stacks(model: Any) -> list[Stack]:
    stacks: list[Stack] = []
    for name, layers in model.named_modules():
        inner = any(name.startswith(f"{stack.name}.") for stack in stacks)
        if isinstance(layers, torch.nn.ModuleList) and len(layers) > 1 and not inner:
            config = getattr(model.get_submodule(name.rpartition(".")[0]), "config", model.config)
            lists = [value for value in vars(config).values() if isinstance(value, list) and len(value) == len(layers)]
            kinds = [_kind(layer, [values[index] for values in lists]) for index, layer in enumerate(layers)]
            stacks.append(Stack(name, (0, *(kinds.index(kind, 1) for kind in kinds[1:]))))
    return stacks


def _kind(layer: torch.nn.Module, configured: Sequence[Any]) -> str:
    settings = [
        (name, type(part), [(k, v) for k, v in vars(part).items() if isinstance(v, _PLAIN) and k not in _NUMBERING])
        for name, part in layer.named_modules()
    ]
    return repr([settings, configured, [(name, value.shape) for name, value in layer.state_dict().items()]])


@contextmanager
def shortened(model: Any, stacks: Sequence[Stack]) -> Iterator[None]:
    whole = {stack.name: model.get_submodule(stack.name) for stack in stacks}
    for stack in stacks:
        model.set_submodule(stack.name, whole[stack.name][: stack.traced])
    try:
        yield
    finally:
        for name, layers in whole.items():
            model.set_submodule(name, layers)
