"""How each of an artifact's matrices is stored, where they are not all alike. It is kept in the manifest."""

from collections import Counter
from dataclasses import dataclass

from exportgate.core.precision import Activations, Format, Precision, Rounding

FP16, FP32 = Format(16), Format(32)


@dataclass(frozen=True)
class Planned:
    # The source's name for the parameter, or else the graph's.
    name: str
    bits: int
    group: int
    values: int
    # "gptq", "plain" or "float".
    method: str
    # The loss that is predicted for it as it is stored, and at 4 bits. None where it was never seen to be used.
    cost: float | None
    sensitivity: float | None

    @property
    def format(self) -> Format:
        return Format(self.bits, self.group)


@dataclass(frozen=True)
class Trial:
    """One plan, written and run."""

    size_ratio: float
    # "search" or "confirmation".
    inputs: str
    metrics: dict[str, float]
    met: bool


@dataclass(frozen=True)
class QuantisationPlan:
    modules: tuple[Planned, ...]
    activations: Activations
    notes: tuple[str, ...] = ()
    # Whether budgets chose it, and what was tried on the way.
    searched: bool = False
    trials: tuple[Trial, ...] = ()

    @property
    def precision(self) -> Precision:
        """It is named after its narrowest matrix."""
        narrowest = min((module.format for module in self.modules), default=FP32)
        if narrowest == FP32:
            return Precision()
        formats = tuple((module.name, module.format) for module in self.modules)
        activations = self.activations if narrowest.integer else "fp32"
        return Precision(narrowest.name, Rounding(narrowest.name, 32, activations, plan=formats))

    @property
    def values(self) -> Counter[str]:
        """How many it has of each precision."""
        counts = Counter[str]()
        for module in self.modules:
            counts[module.format.name] += module.values
        return counts

    @property
    def mix(self) -> str:
        total = self.values.total()
        return ", ".join(f"{count / total:.0%} {name}" for name, count in self.values.most_common())
