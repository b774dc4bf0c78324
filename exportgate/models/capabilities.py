"""What a model can be asked, and what it gives back. It is known before the model is loaded."""

from dataclasses import dataclass, field
from enum import Enum

from exportgate.core.limits import Limits


class Returns(Enum):
    """How much of its output `Model.answer` holds."""

    # Whole logits, or any other tensors.
    VALUES = "values"
    # The log-probabilities of its likeliest tokens, with `Answer.top_ids`.
    TOP_K = "top-k log-probabilities"
    # Only what it generates.
    TEXT = "text"


@dataclass(frozen=True)
class Capabilities:
    """Planning and judging ask these, and never what kind of model it is."""

    # Its padding, batches, chunked steps, reordering and longest length.
    limits: Limits = field(default_factory=Limits)
    returns: Returns = Returns.VALUES
    # The end tokens that came with it. None if it has no generation settings of its own.
    stop_ids: tuple[int, ...] | None = None
    # Whether it can be loaded so that a trace has its modules' outputs.
    shows_modules: bool = False
    # Whether its cache stays inside its runtime, which may or may not show it.
    keeps_cache_inside: bool = False
    # Whether it can be loaded with graph optimisation off.
    optimisation_is_optional: bool = False
    # Whether it has fp16 values that its runtime computes in fp32, so that their overflow would not show.
    hides_overflow: bool = False
