"""How each of an artifact's matrices is stored, where they are not all alike. It is kept in the manifest."""

from collections import Counter
from dataclasses import dataclass

from exportgate.core.precision import Activations, Format, Precision, Rounding

FP16 = Format(16)
FP32 = Format(32)
# The group size that the twin gives to any matrix which the plan does not name.
_DEFAULT_GROUP = 32


@dataclass(frozen=True)
class Planned:
    """How one matrix is stored, and what that is predicted to cost."""

    # The source's name for the parameter, or else the graph's.
    name: str
    bits: int
    group: int
    # How many weights it has.
    values: int
    # "gptq", "imatrix", "plain" or "float".
    method: str
    # The loss that is predicted for it as it is stored. None where it was never seen to be used.
    cost: float | None
    # The same at 4 bits.
    sensitivity: float | None
    # In a GGUF file, ggml's name for its type, such as "Q4_K".
    type: str = ""

    @property
    def format(self) -> Format:
        """Its bits and its group size."""
        return Format(self.bits, self.group)


@dataclass(frozen=True)
class Trial:
    """One plan that the search wrote and ran, and how it did."""

    size_ratio: float
    # The inputs that it was scored on: "search" or "confirmation".
    inputs: str
    metrics: dict[str, float]
    # Whether it met the budgets.
    met: bool


@dataclass(frozen=True)
class QuantisationPlan:
    """The format of each of an artifact's matrices, and how those were chosen."""

    modules: tuple[Planned, ...]
    activations: Activations
    notes: tuple[str, ...] = ()
    # Whether budgets chose it, and what was tried on the way.
    searched: bool = False
    trials: tuple[Trial, ...] = ()

    @property
    def precision(self) -> Precision:
        """The artifact's precision, which is named after its narrowest matrix."""
        narrowest = min((module.format for module in self.modules), default=FP32)
        if narrowest == FP32:
            return Precision()
        formats = tuple((module.name, module.format) for module in self.modules)
        activations = self.activations if narrowest.integer else "fp32"
        twin = Rounding(narrowest.name, _DEFAULT_GROUP, activations, plan=formats)
        return Precision(narrowest.name, twin)

    @property
    def values(self) -> Counter[str]:
        """How many weights are stored in each precision."""
        counts = Counter[str]()
        for module in self.modules:
            counts[module.format.name] += module.values
        return counts

    @property
    def mix(self) -> str:
        """The share of each precision or type in words, such as "80% int4, 20% int8"."""
        counts = Counter[str]()
        for module in self.modules:
            counts[module.type or module.format.name] += module.values
        return ", ".join(f"{count / counts.total():.0%} {name}" for name, count in counts.most_common())
