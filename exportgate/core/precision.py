"""The precision that an artifact claims, and the rounding that its twin applies to predict the error."""

from dataclasses import dataclass, replace
from typing import Literal

Activations = Literal["fp32", "fp16", "bf16", "int8-block", "int8-tensor"]
PRECISIONS = ("fp32", "fp16", "bf16", "int8", "int4")
BITS = {"fp32": 32, "fp16": 16, "bf16": 16, "int8": 8, "int4": 4}


@dataclass(frozen=True, order=True)
class Format:
    """How one matrix is stored."""

    bits: int
    # Inputs that share one scale. 0 is a whole row.
    group: int = 0

    @property
    def integer(self) -> bool:
        """Whether the values are integers with a scale, and not floats."""
        return self.bits <= 8

    @property
    def name(self) -> str:
        """The name of the precision, such as "fp16". Any integers of under 8 bits count as "int4"."""
        if not self.integer:
            return f"fp{self.bits}"
        return "int8" if self.bits == 8 else "int4"

    def __str__(self) -> str:
        return f"{self.name}/{self.group}" if self.group else self.name


@dataclass(frozen=True)
class Rounding:
    """How the weights of matrices, and the values between them, are rounded."""

    weights: str = "fp32"
    # Inputs that share one scale; None is a scale per output channel.
    group: int | None = None
    # "int8-block" has a scale per 32 inputs of each token; "int8-tensor" has one for the whole call.
    activations: Activations = "fp32"
    # Above 0, each weight gets a random error of the size of its rounding, even in fp32. This is the seed.
    draw: int = 0
    # The parameters that have a format of their own, by name. Its group is also that of their activations.
    plan: tuple[tuple[str, Format], ...] = ()
    # Whether GELU comes from a table of fp16 values, as in llama.cpp.
    half_gelu: bool = False


EXACT = Rounding()
_FLOAT_ROUNDINGS = {
    "fp32": EXACT,
    "fp16": Rounding(weights="fp16", activations="fp16"),
    "bf16": Rounding(weights="bf16", activations="bf16"),
}


@dataclass(frozen=True)
class Precision:
    """The precision that an artifact claims, which decides how large an error it is allowed."""

    # One of PRECISIONS.
    name: str = "fp32"
    # What makes the reference into the artifact's twin. None where the recipe is unknown: only budgets can judge then.
    twin: Rounding | None = EXACT
    # With no twin: how its graph rounds activations, where that can be told from its operators.
    activations: Activations | None = None

    @property
    def between_calls(self) -> Rounding | None:
        """The rounding that can make one artifact answer the same tokens differently when they are fed differently."""
        if self.twin is None:
            return Rounding(activations=self.activations) if self.activations else None
        if self.twin.activations == "int8-block":
            # The plan says how many inputs of each matrix share a scale.
            return Rounding(activations="int8-block", plan=self.twin.plan)
        return Rounding(activations=self.twin.activations, half_gelu=self.twin.half_gelu)

    def with_half_gelu(self) -> "Precision":
        """Return the precision in a runtime whose GELU has 16 bits. Beside integers, that makes no difference."""
        if self.twin is None or self.twin.activations.startswith("int8"):
            return self
        return replace(self, twin=replace(self.twin, half_gelu=True))

    @classmethod
    def claimed(cls, name: str) -> "Precision":
        """Return what follows from a name alone: a float format implies its rounding, and an integer one does not."""
        return cls(name, _FLOAT_ROUNDINGS.get(name))
