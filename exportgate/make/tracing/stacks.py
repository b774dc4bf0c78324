"""Finds a model's stacks of layers, and the few at the start of each from which all the rest can be copied."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

# A module's attributes of these types are its settings, apart from those that only give its number.
_SETTING_TYPES = (bool, int, float, str, type(None))
_LAYER_NUMBERS = ("layer_idx", "layer_number", "layer_id")


@dataclass(frozen=True)
class LayerStack:
    """A list of layers in a model, of which each feeds the next."""

    # Its path in the model, such as "model.layers".
    name: str
    # For each layer, the first one that is built as it is. Layer 0 is the template of no other, since it often does
    # work for all of them.
    templates: tuple[int, ...]

    @property
    def depth(self) -> int:
        """The number of its layers."""
        return len(self.templates)

    @property
    def traced_depth(self) -> int:
        """The number of layers at its start that have to be traced."""
        return max(self.templates) + 1


def find_stacks(model: Any) -> list[LayerStack]:
    """Return the model's lists of two or more modules, apart from those inside another such list."""
    stacks: list[LayerStack] = []
    for name, layers in model.named_modules():
        if not isinstance(layers, torch.nn.ModuleList) or len(layers) < 2:
            continue
        if any(name.startswith(f"{stack.name}.") for stack in stacks):
            continue
        parent = model.get_submodule(name.rpartition(".")[0])
        config = getattr(parent, "config", model.config)
        stacks.append(LayerStack(name, _templates(layers, config)))
    return stacks


@contextmanager
def shortened(model: Any, stacks: Sequence[LayerStack]) -> Iterator[None]:
    """Leave each stack only the layers that have to be traced, for the length of the block."""
    whole = {stack.name: model.get_submodule(stack.name) for stack in stacks}
    for stack in stacks:
        model.set_submodule(stack.name, whole[stack.name][: stack.traced_depth])
    try:
        yield
    finally:
        for name, layers in whole.items():
            model.set_submodule(name, layers)


def _templates(layers: torch.nn.ModuleList, config: Any) -> tuple[int, ...]:
    """Return, for each layer, the number of the first layer that is built alike. Layer 0 stands only for itself."""
    per_layer_fields = [
        value for value in vars(config).values() if isinstance(value, list) and len(value) == len(layers)
    ]
    descriptions = []
    for index, layer in enumerate(layers):
        configured = [field[index] for field in per_layer_fields]
        descriptions.append(_describe(layer, configured))
    later_templates = [descriptions.index(description, 1) for description in descriptions[1:]]
    return (0, *later_templates)


def _describe(layer: torch.nn.Module, configured: Sequence[Any]) -> str:
    """Return a text that is the same for two layers only if they are built alike.

    `configured` has the layer's entry in each of the config's lists, such as `layer_types`.
    """
    modules = [(name, type(module), _settings(module)) for name, module in layer.named_modules()]
    shapes = [(name, weight.shape) for name, weight in layer.state_dict().items()]
    return repr([modules, configured, shapes])


def _settings(module: torch.nn.Module) -> list[tuple[str, Any]]:
    settings = []
    for name, value in vars(module).items():
        if isinstance(value, _SETTING_TYPES) and name not in _LAYER_NUMBERS:
            settings.append((name, value))
    return settings
