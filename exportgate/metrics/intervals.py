"""Confidence intervals by the bootstrap. Whole inputs are resampled, since the tokens of one text go wrong together."""

import math
from collections.abc import Callable, Hashable, Sequence
from statistics import NormalDist

import numpy as np

from exportgate.core.arrays import Array

Interval = tuple[float, float]
# Takes [resamplings, inputs], which is how often each input is drawn, and returns a value for each resampling.
Statistic = Callable[[Array], Array]

CONFIDENCE = 0.95
# The spread among fewer inputs than this says too little.
FEWEST_INPUTS = 5
_RESAMPLINGS = 2000
_NORMAL_QUANTILE = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
# A resampled percentile is looked for only among the largest values: this many times those above it, or the minimum.
_TAIL_MARGIN = 5
_SHORTEST_TAIL = 100


def ratio(tally: Array) -> Statistic:
    """Return the statistic that is a sum over a sum. `tally` has a numerator and a denominator for each input."""
    numerators = tally[:, 0]
    denominators = tally[:, 1]

    def statistic(counts: Array) -> Array:
        return np.asarray((counts @ numerators) / (counts @ denominators))

    return statistic


def wilson(hits: float, count: float) -> Interval:
    """Return Wilson's interval for a share. Resampling would give 20 of 20 no width at all."""
    z_squared = _NORMAL_QUANTILE**2
    centre = (hits + z_squared / 2) / (count + z_squared)
    half_width = _NORMAL_QUANTILE * math.sqrt(hits * (count - hits) / count + z_squared / 4) / (count + z_squared)
    return max(0.0, centre - half_width), min(1.0, centre + half_width)


def percentile(values: Sequence[Array], share: float) -> Statistic:
    """Return the statistic that is the least value which `share` of all the inputs' positions do not exceed.

    `values` has an array for each input, with a value for each of its positions.
    """
    sizes = np.array([len(each) for each in values])
    all_values = np.concatenate(values)
    tail_length = max(int(_TAIL_MARGIN * (1 - share) * len(all_values)), _SHORTEST_TAIL)
    largest_first = np.argsort(-all_values)[:tail_length]
    tail = all_values[largest_first]
    input_of_tail = np.repeat(np.arange(len(values)), sizes)[largest_first]

    def statistic(counts: Array) -> Array:
        # The small addition keeps a whole number that rounding has left just short of itself.
        allowed_above = (1 - share) * (counts @ sizes)[:, None] + 1e-9
        drawn_so_far = np.cumsum(counts[:, input_of_tail].astype(np.int32), axis=1, dtype=np.int32)
        ranks = (drawn_so_far <= allowed_above).sum(axis=1)
        return np.asarray(tail[np.minimum(ranks, len(tail) - 1)])

    return statistic


class Bootstrap:
    """A fixed set of resamplings of some inputs, from which any statistic gets an interval.

    It is stratified by `kinds`, such as prose and code: each kind keeps its number of inputs. It is clustered by
    `units`: the inputs of one unit, such as a query's passages, are drawn together. Both have an entry for each input.
    """

    def __init__(self, kinds: Sequence[Hashable], units: Sequence[Hashable]) -> None:
        self._kinds = list(kinds)
        self._units = list(units)
        self._counts = np.zeros((_RESAMPLINGS, len(kinds)), np.float32)
        generator = np.random.default_rng(0)
        for kind in dict.fromkeys(kinds):
            inputs = [index for index, each in enumerate(kinds) if each == kind]
            self._counts[:, inputs] = _resample([units[index] for index in inputs], generator)

    def value(self, statistic: Statistic, kind: Hashable = None) -> float:
        """Return the statistic on the inputs as they are: all of them, or those of one kind."""
        each_once = self._mask(kind).astype(np.float64)
        with np.errstate(all="ignore"):
            return float(statistic(each_once[None])[0])

    def interval(self, statistic: Statistic, kind: Hashable = None) -> Interval | None:
        """Return the statistic's interval over all the inputs, or over those of one kind.

        There is none if they are too few, or if the value is not finite.
        """
        mask = self._mask(kind)
        value = self.value(statistic, kind)
        units = {(self._kinds[index], self._units[index]) for index in np.flatnonzero(mask)}
        kinds = {unit_kind for unit_kind, _ in units}
        degrees_of_freedom = len(units) - len(kinds)
        if degrees_of_freedom < FEWEST_INPUTS - 1 or not math.isfinite(value):
            return None
        with np.errstate(all="ignore"):
            resampled = statistic(self._counts * mask)
        ends = np.quantile(resampled[np.isfinite(resampled)], [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
        # Plain percentiles are too narrow for few inputs. These are as wide as Student's interval for a mean.
        widening = _student_quantile(degrees_of_freedom) / _NORMAL_QUANTILE * math.sqrt(len(units) / degrees_of_freedom)
        low, high = value + (ends - value) * widening
        return min(float(low), value), max(float(high), value)

    def _mask(self, kind: Hashable) -> Array:
        return np.array([kind is None or kind == each for each in self._kinds])


def _resample(units: Sequence[Hashable], generator: np.random.Generator) -> Array:
    """Return how often each input is drawn in each resampling, given the unit that each belongs to."""
    numbers = {unit: number for number, unit in enumerate(dict.fromkeys(units))}
    equal_probabilities = np.full(len(numbers), 1 / len(numbers))
    unit_counts = generator.multinomial(len(numbers), equal_probabilities, _RESAMPLINGS)
    return unit_counts[:, [numbers[unit] for unit in units]]


def _student_quantile(degrees_of_freedom: int) -> float:
    """Return Student's t for CONFIDENCE by Fisher's expansion.

    scipy.special has it exactly, but takes longer to import than a miniature's whole score.
    """
    z = _NORMAL_QUANTILE
    first_term = (z**3 + z) / (4 * degrees_of_freedom)
    second_term = (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees_of_freedom**2)
    return z + first_term + second_term
