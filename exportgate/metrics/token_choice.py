"""How far a generated token is from the one that some scores would have picked."""

import math
from dataclasses import dataclass

import numpy as np

from exportgate.core.arrays import Array
from exportgate.metrics.comparison import scale

# Scores that are all 0 still need a unit.
_SMALLEST_UNIT = 1e-3


@dataclass(frozen=True)
class TokenChoice:
    token: int
    # The token with the highest score.
    best: int
    # How far the token's score, and the median score, are under the highest.
    gap: float
    median_gap: float
    # The usual size of the scores, which errors are measured in.
    unit: float

    @classmethod
    def among(cls, scores: Array, token: int) -> "TokenChoice":
        """Return the choice of a token. Generation settings rule tokens out with a score of minus infinity."""
        allowed = scores[np.isfinite(scores)]
        highest = float(allowed.max())
        is_allowed = 0 <= token < len(scores) and np.isfinite(scores[token])
        return cls(
            token=int(token),
            best=int(scores.argmax()),
            gap=highest - float(scores[token]) if is_allowed else math.inf,
            median_gap=highest - float(np.median(allowed)),
            unit=max(float(scale(allowed)), _SMALLEST_UNIT),
        )
