"""What can be known of a graph without running it, in any format."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, field
from enum import StrEnum
from pathlib import Path

from exportgate.core.digests import value_digest
from exportgate.core.limits import Limits


@dataclass(frozen=True)
class Port:
    """An input or output of a graph."""

    # The name of a numpy type.
    dtype: str
    # The size of each axis, or None where it is free.
    shape: tuple[int | None, ...]

    def __str__(self) -> str:
        sizes = ["?" if size is None else str(size) for size in self.shape]
        return f"{self.dtype}[{', '.join(sizes)}]"


@dataclass(frozen=True)
class Weight:
    """A matrix that a graph holds."""

    precision: str
    # How many values it has.
    count: int
    # Whether it is a stack of experts.
    experts: bool = False


class SizeAxis(StrEnum):
    """One of the sizes that may differ from call to call."""

    BATCH = "batch size"
    # Any other: a number of tokens, a recording's samples, or a side of an image.
    LENGTH = "length"


@dataclass(frozen=True, order=True)
class SizeThreshold:
    """A size that a graph compares with, slices by or clamps to, so that it may behave differently on each side."""

    axis: SizeAxis
    size: int

    def __str__(self) -> str:
        return f"the graph's threshold at {self.axis} {self.size}"


@dataclass(frozen=True)
class Graph:
    """What a graph's files show of it."""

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
    # Whether it is a whole PyTorch model. Its weights may then include parts that the task never runs.
    whole_model: bool = False
    # The least length that it takes, where its ports cannot say so.
    shortest: int = 1
    operators: frozenset[str] = frozenset()
    opset: int | None = None
    # What the format's own validator objects to.
    problems: tuple[str, ...] = ()
    # Its nodes that draw random numbers, each as its operator and name.
    random_nodes: tuple[str, ...] = ()
    # The sizes that it treats specially; None where the format does not show its operations.
    size_thresholds: tuple[SizeThreshold, ...] | None = None
    # What `structure_digest` gives for it; "" where the format does not show its operations.
    structure: str = ""
    # What its runtime rules out, beyond what its ports do.
    limits: Limits = field(default_factory=Limits)
    # Whether its position_ids may have gaps. If not, a row may still start at any position.
    takes_gaps: bool = True
    # The tokens at which its runtime ends a reply, if the file itself says.
    stop_ids: tuple[int, ...] | None = None
    # The name of each layer's output, where the format has fixed names for those.
    layer_outputs: tuple[str, ...] = ()


def structure_digest(operators: Iterable[str], weights: Iterable[Weight]) -> str:
    """Return a digest of how many of each operator and matrix a graph has, whatever the values in those."""
    # Equal constants are stored once, so their number does depend on their values.
    counts = Counter(operator for operator in operators if operator != "Constant")
    return value_digest([counts, sorted(astuple(weight) for weight in weights)])
