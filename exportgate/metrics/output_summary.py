"""What a baseline keeps of the outputs of a user's own module for one row, and how far two such summaries are apart."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from exportgate.core.arrays import Array

# The most numbers that are kept of a float output, and of an output of integers.
_MOST_FLOATS = 16
_MOST_INTEGERS = 64


@dataclass(frozen=True)
class OutputSummary:
    """A few numbers that stand for one output."""

    values: tuple[float, ...]
    # The output's spread over the samples: one number, or one for each value. An output of integers has none.
    spread: tuple[float, ...] = ()

    @classmethod
    def of_floats(cls, values: Array, spread: tuple[float, ...]) -> "OutputSummary":
        """Return the values themselves or, of many, sums with fixed random signs, which move as far as they do."""
        if len(spread) != len(values) or len(values) > _MOST_FLOATS:
            spread = (float(np.sqrt(np.mean(np.square(spread)))),)
        if len(values) > _MOST_FLOATS:
            # NumPy promises that this generator's stream will never change, which a stored baseline needs.
            signs = np.random.RandomState(0).choice([-1, 1], len(values))
            sums = np.bincount(np.arange(len(values)) % _MOST_FLOATS, weights=values * signs)
            values = sums / np.sqrt(len(values) / _MOST_FLOATS)
        return cls(tuple(float(f"{value:.6g}") for value in values), tuple(float(f"{each:.3g}") for each in spread))

    @classmethod
    def of_integers(cls, values: Array) -> "OutputSummary":
        """Return the values, or some that are evenly spaced among them."""
        chosen = np.linspace(0, len(values) - 1, min(len(values), _MOST_INTEGERS)).astype(int)
        return cls(tuple(values[chosen].tolist()))

    def distance(self, new: "OutputSummary") -> float:
        """Return how far the output has moved, up to 1: as a share of its spread, or of its integers."""
        if len(new.values) != len(self.values) or bool(new.spread) != bool(self.spread):
            return 1.0
        change = np.subtract(new.values, self.values)
        if not self.spread:
            return float(np.mean(change != 0))
        return min(1.0, float(np.sqrt(np.mean(np.square(change / self.spread)))))


def dump_summaries(summaries: Mapping[str, OutputSummary]) -> str:
    """Return the summaries of some outputs as one line of JSON, with each name's values and spread."""
    return json.dumps({name: [each.values, each.spread] for name, each in summaries.items()}, separators=(",", ":"))


def summaries_drift(old: str, new: str) -> float:
    """Return how far the output that has moved most has moved. One that is gone counts as 1."""
    before, after = _loaded(old), _loaded(new)
    distances = [summary.distance(after[name]) if name in after else 1.0 for name, summary in before.items()]
    return max(distances, default=1.0)


def _loaded(line: str) -> dict[str, OutputSummary]:
    stored = json.loads(line or "{}")
    return {name: OutputSummary(tuple(values), tuple(spread)) for name, (values, spread) in stored.items()}
