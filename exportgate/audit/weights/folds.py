"""Fits what an exporter may have folded into a matrix: one scale, a norm's weights, or a constant row."""

from dataclasses import dataclass

import numpy as np

from exportgate.audit.weights.line_pairing import Fold, LinePairing
from exportgate.core.arrays import Array

# A single factor between this and its inverse is a fault, not a fold: no architecture scales by so nearly 1.
_LEAST_FOLDED_FACTOR = 1.25
# The fit takes a sample of lines, and fewer of them where they are long.
_MOST_SAMPLE_LINES = 256
_FEWEST_SAMPLE_LINES = 32
_MOST_SAMPLE_VALUES = 2**21
# The median over this many lines is enough to show a constant row.
_SHIFT_SAMPLE_LINES = 33
# Floats must be fitted to their last bits. Integers hide what further rounds would gain.
_ROUNDS_FOR_FLOATS = 12
_ROUNDS_FOR_INTEGERS = 3
# A line is left out of the fit if its squared residual is over this many times the median.
_OUTLIER_RESIDUAL = 9
# Factors vary if, at this quantile, their squared departure from the median is over this many times their variance.
_VARYING_QUANTILE = 0.8
_SIGNIFICANT_DEPARTURE = 10
# Where the lines' large factors are over this many times their small ones, a line of zeros is taken for a factor of 0.
_WIDE_SPREAD = 1.5


@dataclass(frozen=True)
class _FactorFit:
    """The factors with which stored = line factor x source x position factor holds best for a sample of lines."""

    line_factors: Array
    position_factors: Array
    # Which lines fit well enough to have been used.
    inliers: Array


def apply_fold(fold: Fold, source: Array, stored: Array) -> Array:
    """Return source lines as the fold says that they are stored. Each line's own factor is fitted to `stored`."""
    folded = (source * fold.factor + fold.shift).astype(np.float32)
    if fold.per_line:
        factors = _least_squares_factors(stored, folded, axis=1)
        if not fold.line_factor_may_be_zero:
            # Otherwise a line that was lost would pass as one with the factor 0.
            factors = np.where(factors == 0, 1, factors)
        folded *= factors[:, None]
    return folded


def find_fold(pairing: LinePairing) -> Fold | None:
    """Return the fold that best turns a sample of the source's lines into the stored ones, or None if there is none."""
    stored, source = _sample_lines(pairing)
    if len(stored) > 1 and pairing.source_axis == 0:
        added_row = _find_added_row(stored, source)
        if added_row is not None:
            return Fold(shift=added_row)
    rounds = _ROUNDS_FOR_INTEGERS if pairing.stored.scale else _ROUNDS_FOR_FLOATS
    return _significant_fold(_fit_factors(stored, source, rounds), stored, source)


def fit_position_factors(pairing: LinePairing, per_line: bool) -> Fold:
    """Return the fold with a factor for each position, however little those differ, and if wanted one for each line.

    Every line counts, since a position's factor may show only in one large value.
    """
    stored = pairing.stored.lines(pairing.stored_axis, pairing.stored_lines)
    source = pairing.source.lines(pairing.source_axis, pairing.source_lines)
    factors = _least_squares_factors(stored, source, axis=0)
    for _ in range(_ROUNDS_FOR_INTEGERS if per_line else 0):
        line_factors = _least_squares_factors(stored, source * factors, axis=1)
        factors = _least_squares_factors(stored, source * line_factors[:, None], axis=0)
    # A factor may be so small that its position rounds to zeros, and is never negative.
    return Fold(np.maximum(factors, 0), per_line=per_line)


def _sample_lines(pairing: LinePairing) -> tuple[Array, Array]:
    """Return some of the stored lines, and the source's that go with them."""
    count = max(_FEWEST_SAMPLE_LINES, min(_MOST_SAMPLE_LINES, _MOST_SAMPLE_VALUES // pairing.line_length))
    sample = pairing.sample(count)
    stored = sample.stored.lines(sample.stored_axis, sample.stored_lines)
    return stored, sample.source.lines(sample.source_axis, sample.source_lines)


def _find_added_row(stored: Array, source: Array) -> Array | None:
    """Return the row that was added to every row, as when a table of positions has taken in the one token type."""
    differences = stored - source
    row: Array = np.median(differences[:_SHIFT_SAMPLE_LINES], axis=0)
    unexplained = np.abs(differences - row).mean()
    lower_quartile = np.quantile(np.abs(row), 0.25)
    return row if unexplained < lower_quartile else None


def _fit_factors(stored: Array, source: Array, rounds: int) -> _FactorFit:
    """Fit the factors of the lines and those of the positions in turn, by least squares."""
    position_factors = np.ones(stored.shape[1], np.float32)
    for _ in range(rounds):
        line_factors = _least_squares_factors(stored, source * position_factors, axis=1).astype(np.float32)
        scaled_source = line_factors[:, None] * source
        # Wrong lines must not bend the fit.
        residuals = np.square(stored - scaled_source * position_factors).sum(axis=1)
        relative_residuals = residuals / (np.square(stored).sum(axis=1) + 1e-30)
        inliers = relative_residuals <= _OUTLIER_RESIDUAL * np.nanmedian(relative_residuals)
        if len(stored) > 1:
            fitted = _least_squares_factors(stored[inliers], scaled_source[inliers], axis=0)
            position_factors = fitted.astype(np.float32)
    return _FactorFit(line_factors, position_factors, inliers)


def _significant_fold(fit: _FactorFit, stored: Array, source: Array) -> Fold | None:
    """Return a fold with those of the fitted factors that are more than noise, or None if none is."""
    fitted = fit.line_factors[:, None] * source * fit.position_factors
    varies_by_line = _factors_vary(fit.line_factors, stored, fitted, axis=1)
    varies_by_position = _factors_vary(fit.position_factors, stored, fitted, axis=0)
    if not varies_by_line and not varies_by_position:
        return _single_factor_fold(fit, stored, source)

    nonzero_line_factors = fit.line_factors[fit.line_factors != 0]
    factor: float | Array = 1.0
    if varies_by_position:
        factor = fit.position_factors * np.median(nonzero_line_factors)
    if not varies_by_line:
        return Fold(factor)
    small, large = np.quantile(np.abs(nonzero_line_factors), [0.1, 0.9])
    return Fold(factor, per_line=True, line_factor_may_be_zero=bool(large > _WIDE_SPREAD * small))


def _single_factor_fold(fit: _FactorFit, stored: Array, source: Array) -> Fold | None:
    """Return the fold of one factor for the whole matrix, if that is positive and too far from 1 to be a drift."""
    overall = float(np.median(fit.line_factors) * np.median(fit.position_factors))
    is_folded = overall >= _LEAST_FOLDED_FACTOR or 0 < overall <= 1 / _LEAST_FOLDED_FACTOR
    if not is_folded:
        return None
    factor = _least_squares_factors(stored[fit.inliers].ravel(), source[fit.inliers].ravel(), axis=0)
    return Fold(float(factor))


def _factors_vary(factors: Array, stored: Array, fitted: Array, axis: int) -> bool:
    """Return whether a fifth of the factors differ from the rest by more than the fit's own uncertainty."""
    usable = np.isfinite(factors) & (factors != 0)
    if not usable.any():
        return False
    variances = np.square((stored - fitted) * fitted).sum(axis) / np.square(np.square(fitted).sum(axis))
    squared_departures = np.square(1 - np.median(factors[usable]) / factors)
    # The tiny term is for an exact fit, which has no variance.
    significance = squared_departures / (variances + 1e-12)
    return bool(np.nanquantile(significance[usable], _VARYING_QUANTILE) > _SIGNIFICANT_DEPARTURE)


def _least_squares_factors(stored: Array, source: Array, axis: int) -> Array:
    """Return the factors that best turn `source` into `stored`, summing along `axis`. For zeros, the factor is 1."""
    products = (stored * source).sum(axis, dtype=np.float64)
    squares = (source * source).sum(axis, dtype=np.float64)
    return np.asarray(np.divide(products, squares, out=np.ones_like(squares), where=squares > 0))
