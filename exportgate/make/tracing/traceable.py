"""One stage of a pipeline, in the form that torch.export takes: a module with an example of its inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from exportgate.core.errors import GateError
from exportgate.pipelines.calling import Function, Tensors
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.pipeline import ExportTraits, Pipeline

# The names of a port's free axes, by their numbers.
FreeAxes = Mapping[int, str]
# torch.export takes a size of 0 or 1 to be fixed, and may take two equal sizes to be one. So every size of an example
# is at least 2, and the free sizes differ from one another.
EXAMPLE_BATCH = 2


@dataclass(frozen=True)
class TraceRequest:
    """A loaded model, and what is asked of its graphs."""

    pipeline: Pipeline
    model: PreTrainedModel
    facts: Facts
    traits: ExportTraits
    # How many new tokens a decoder's example has. The example's other lengths follow from it.
    length: int


@dataclass(frozen=True)
class Traceable:
    """All that is needed to trace one graph."""

    # Its forward takes one list of tensors, and it holds the real model as `model`.
    module: torch.nn.Module
    # By the names of the graph's inputs, in their order.
    example: Tensors
    outputs: list[str]
    # For each input and output.
    axes: Mapping[str, FreeAxes]


class StageModule(torch.nn.Module):
    """A stage's function of named tensors, as a module that takes a list of tensors and returns a tuple."""

    def __init__(self, model: PreTrainedModel, input_names: list[str], function: Function) -> None:
        super().__init__()
        self.model = model
        self._input_names = input_names
        self._function = function

    def forward(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """Return the stage's outputs, in the order in which its function names them."""
        inputs = dict(zip(self._input_names, tensors, strict=True))
        return tuple(self._function(self.model, inputs).values())


def static_sizes(static_shape: Sequence[int], free_axes: Sequence[str]) -> dict[str, int]:
    """Return the sizes that the option `static_shape` gives to a model's free axes, by their names."""
    if len(static_shape) != len(free_axes):
        raise GateError(f"for this model static_shape must be [{', '.join(free_axes)}], not {list(static_shape)}.")
    return dict(zip(free_axes, static_shape, strict=True))


def make_traceable(
    model: PreTrainedModel, function: Function, example: Tensors, free_axes: Callable[[str], FreeAxes]
) -> tuple[Traceable, Tensors]:
    """Run a stage once on its example, which shows what outputs it has. Return it as a `Traceable`, and those outputs.

    `free_axes` gives the free axes of the input or output of that name.
    """
    outputs = function(model, example)
    axes = {name: free_axes(name) for name in (*example, *outputs)}
    module = StageModule(model, list(example), function).eval()
    return Traceable(module, example, list(outputs), axes), outputs
