"""Confidence intervals by the bootstrap. Whole inputs are resampled, since the tokens of one text go wrong together."""

import math
from collections.abc import Callable, Hashable, Sequence
from statistics import NormalDist

import numpy as np

from exportgate.core.arrays import Array

Interval = tuple[float, float]
# From how often each input is drawn, with a row for each resampling, to a value for each row.
Statistic = Callable[[Array], Array]
CONFIDENCE = 0.95
_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
# The spread among fewer inputs than this says too little.
FEWEST_INPUTS = 5
_RESAMPLINGS = 2000


def ratio(tally: Array) -> Statistic:
    """A tally has two numbers for each input. The value is the sum of the first over the sum of the second."""
    return lambda counts: (counts @ tally[:, 0]) / (counts @ tally[:, 1])


def percentile(values: Sequence[Array], share: float) -> Statistic:
    """Over all the inputs' positions: the least value that this share of them do not exceed."""
    sizes, joined = np.array([len(each) for each in values]), np.concatenate(values)
    # No resampling reaches below the largest few.
    order = np.argsort(-joined)[: max(int(5 * (1 - share) * len(joined)), 100)]
    owners = np.repeat(np.arange(len(values)), sizes)[order]

    def statistic(counts: Array) -> Array:
        above = (
            np.cumsum(counts[:, owners].astype(np.int32), axis=1, dtype=np.int32)
            <= (1 - share) * (counts @ sizes)[:, None] + 1e-9
        ).sum(1)
        return np.asarray(joined[order][np.minimum(above, len(order) - 1)])

    return statistic


class Bootstrap:
    """Each kind keeps its number of inputs. Inputs of one unit, such as a query's passages, are drawn together."""

    def __init__(self, kinds: Sequence[Hashable], units: Sequence[Hashable]) -> None:
        chance, self._kinds, self._units = np.random.default_rng(0), list(kinds), list(units)
        self._counts = np.zeros((_RESAMPLINGS, len(kinds)), np.float32)
        for kind in dict.fromkeys(kinds):
            rows, numbers = [row for row, each in enumerate(kinds) if each == kind], dict[Hashable, int]()
            columns = [numbers.setdefault(units[row], len(numbers)) for row in rows]
            drawn = chance.multinomial(len(numbers), np.full(len(numbers), 1 / len(numbers)), _RESAMPLINGS)
            self._counts[:, rows] = drawn[:, columns]

    def value(self, statistic: Statistic, kind: Hashable = None) -> float:
        with np.errstate(all="ignore"):
            return float(statistic(self._among(kind)[None] * 1.0)[0])

    def interval(self, statistic: Statistic, kind: Hashable = None) -> Interval | None:
        """Of all the inputs, or of one kind. None if they are too few, or the value is not finite."""
        among, value = self._among(kind), self.value(statistic, kind)
        units = {(self._kinds[row], self._units[row]) for row in np.flatnonzero(among)}
        freedom = len(units) - len({kind for kind, _ in units})
        if freedom < FEWEST_INPUTS - 1 or not math.isfinite(value):
            return None
        with np.errstate(all="ignore"):
            values = statistic(self._counts * among)
        ends = np.quantile(values[np.isfinite(values)], [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
        # Plain percentiles are too narrow for few inputs. These are as wide as Student's interval for a mean.
        low, high = value + (ends - value) * _student(freedom) / _Z * math.sqrt(len(units) / freedom)
        return min(float(low), value), max(float(high), value)

    def _among(self, kind: Hashable) -> Array:
        return np.array([kind in (None, each) for each in self._kinds])


def _student(freedom: int) -> float:
    """By Fisher's expansion, since importing scipy.special takes longer than a miniature's whole score."""
    return _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)
