"""The models of a cell that can be asked. A side says how to load one, so equal sides share a loaded model."""

from dataclasses import dataclass, replace

from exportgate.core.precision import EXACT, Rounding


@dataclass(frozen=True)
class ReferenceSide:
    """The source, in eager PyTorch and fp32."""

    # Any other rounding makes it a twin, whose error predicts that of an artifact which is rounded alike.
    rounding: Rounding = EXACT
    # Whether it is the exact twin, which holds the artifact's own weights, dequantised.
    exact_weights: bool = False
    # Whether it is the base model alone, though the source has an adapter.
    without_adapter: bool = False
    # Whether a trace of it has every module's output.
    taps: bool = False


@dataclass(frozen=True)
class ArtifactSide:
    """The artifact in its runtime. With the defaults here, it is loaded as the checks usually load it."""

    # Whether the runtime may optimise the graph.
    optimised: bool = True
    # Whether products with quantised weights may round their other input, as the file asks.
    rounds_activations: bool = True
    # Whether a graph with the option `last_logits` gives the last position alone, as it does for its users.
    last_position_only: bool = False
    # Whether an fp16 value that is out of range raises an error.
    watches_range: bool = False
    # Whether the precision is left to the runtime, as most of its users leave it.
    runtime_defaults: bool = False
    # Whether a trace of it has every module's output.
    taps: bool = False
    # Whether it is loaded from a copy of its files, in another place.
    moved: bool = False
    # Which of its folder's extra layouts takes the place of the checked graphs, if one does.
    layout: int | None = None


@dataclass(frozen=True)
class ClientSide:
    """The artifact's folder in a serving library."""

    client: str
    # Whether to turn off the rounding that the library's engine does by default.
    exact: bool = False


Side = ReferenceSide | ArtifactSide | ClientSide

REFERENCE = ReferenceSide()
EXACT_TWIN = ReferenceSide(exact_weights=True)
ARTIFACT = ArtifactSide()
UNROUNDED_ARTIFACT = ArtifactSide(rounds_activations=False)


def is_asked_once(side: Side) -> bool:
    """Return whether a side serves one round only, as a redrawn twin or one with taps does, and so can leave."""
    if isinstance(side, ReferenceSide):
        return side.taps or side.without_adapter or side.rounding.draw > 0
    return isinstance(side, ArtifactSide) and side.taps


def before_rounding(side: Side) -> Side:
    """Return the reference that a twin is made from by rounding it. Any other side is returned as it is."""
    if isinstance(side, ReferenceSide) and not side.taps:
        return replace(side, rounding=EXACT)
    return side
