"""A graph's operations in one form for every format, under ONNX's names, with no weight loaded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from exportgate.core.arrays import Array
from exportgate.graphs.signature import SizeAxis

# One axis of a tensor: its fixed size, or which of the inputs' sizes it follows, or None if that is not known.
Dimension = int | SizeAxis | None


@dataclass(frozen=True)
class Operation:
    """One node. An optional input that is left out has the empty name."""

    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # Its integer attributes.
    attributes: Mapping[str, int] = field(default_factory=dict)

    def input(self, index: int) -> str:
        """Return the name of an input, which is empty if the node has no such input."""
        return self.inputs[index] if index < len(self.inputs) else ""


@dataclass(frozen=True)
class Constant:
    """A tensor that is stored in the graph. Its values are read only if they are asked for."""

    shape: tuple[int, ...]
    # This returns None if they cannot be read.
    read: Callable[[], Array | None]


@dataclass(frozen=True)
class Dataflow:
    """A graph with its subgraphs laid out flat. Each operation comes after those that make its inputs."""

    inputs: Sequence[str]
    operations: Sequence[Operation]
    constants: Mapping[str, Constant]
    # This returns a value's axes, or None if even their number is not known.
    shape_of: Callable[[str], tuple[Dimension, ...] | None]


def usual_axis(index: int) -> SizeAxis:
    """Return which size a free axis follows where its graph does not say: tensors put the batch first."""
    return SizeAxis.BATCH if index == 0 else SizeAxis.LENGTH
