"""What can be known of a graph without running it, in any format."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Port:
    """An input or output: a numpy type's name, and a size per axis, None where it is free."""

    dtype: str
    shape: tuple[int | None, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if size is None else str(size) for size in self.shape)}]"


@dataclass(frozen=True)
class Weight:
    precision: str
    count: int
    # Whether it is a stack of experts.
    experts: bool = False


@dataclass(frozen=True)
class Graph:
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    # Every file that loading it reads, the graph's own first.
    files: tuple[Path, ...]
    # Its matrices; None where the format does not show them.
    weights: tuple[Weight, ...] | None = None
    # Bytes in its weight files that nothing refers to.
    stray_bytes: int = 0
    # Whether it keeps its cache inside, between calls.
    stateful: bool = False
    # Whether its weights include parts that the task never runs, such as a vision tower.
    whole_model: bool = False
    # The least length that it takes, where its ports cannot say so.
    shortest: int = 1
    operators: frozenset[str] = frozenset()
    opset: int | None = None
    # What the format's own validator objects to.
    problems: tuple[str, ...] = ()
    # Its nodes that draw random numbers, each as its operator and name.
    random_nodes: tuple[str, ...] = ()
