"""How far some lines of an artifact's matrix are from a checkpoint's, in units of the artifact's own rounding."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from exportgate.audit.weights.matrix import ALL, Index, Matrix
from exportgate.core.arrays import Array

# Errors are root mean squares, and plain rounding's is 1. Calibrated methods stay under this for a whole matrix.
_MOST_ERROR = 3.0
# A line is wrong at this many times the error of its matrix's other lines.
_OUTLIER = 2.5
# Up to here, a matrix was rounded to the nearest step and no more. From the second, it was calibrated.
_PLAIN, _CALIBRATED = 1.05, 1.1
# No line that was only rounded is further out than this, unless it is very short.
_STRAINED = 1.35
# In a calibrated matrix, a line is wrong only if it is off by this share of its size or has this error.
# GPTQ at 4 bits takes one row of SmolLM2 to 0.84 and 6.2.
_LOST, _MOST_CALIBRATED = 0.95, 20.0
# A factor that is nearer to 1 than this is a drift. No architecture has one to fold.
_LEAST_FOLD = 1.25
_BLOCK = 2**17
_SAMPLE = 256


@dataclass(frozen=True)
class Fold:
    """What an exporter multiplied or added into a matrix: a scale, a norm's weights, a constant row."""

    factor: float | Array = 1.0
    shift: float | Array = 0.0
    # Whether each line has a factor of its own as well, and whether that may be 0.
    per_line: bool = False
    vanishing: bool = False

    def apply(self, source: Array, stored: Array) -> Array:
        source = (source * self.factor + self.shift).astype(np.float32)
        if self.per_line:
            factors = _slopes(stored, source, 1)
            source *= (factors if self.vanishing else np.where(factors == 0, 1, factors))[:, None]
        return source


@dataclass(frozen=True, eq=False)
class Pairing:
    """Lines are rows (axis 0) or columns (axis 1). The source's `source_lines` lie at the artifact's `lines`."""

    source: Matrix
    source_axis: int
    source_lines: Array
    stored: Matrix
    axis: int
    lines: Array
    fold: Fold | None = None

    @property
    def width(self) -> int:
        return self.stored.shape[1 - self.axis]

    def blocks(self) -> Iterator[tuple[Index, Index]]:
        count = max(32, _BLOCK // self.width)
        for start in range(0, len(self.lines), count):
            yield _index(self.source_lines[start : start + count]), _index(self.lines[start : start + count])

    def sample(self, count: int) -> "Pairing":
        stride = -(-len(self.lines) // count)
        return replace(self, source_lines=self.source_lines[::stride], lines=self.lines[::stride])


@dataclass(frozen=True, eq=False)
class Comparison:
    pairing: Pairing
    # For each line, and for each position across the lines: its error, and whether that is too much.
    errors: tuple[Array, Array]
    wrong: tuple[Array, Array]
    # The size of the difference, as a share of the source's.
    distance: float

    @property
    def error(self) -> float:
        return float(np.median(self.errors[0]))

    @property
    def wrong_share(self) -> float:
        """By the direction that explains the difference with the least."""
        return min((float(wrong.mean()) for wrong in self.wrong if wrong.any()), default=0.0)


def compare(pairing: Pairing) -> Comparison:
    """Tries each innocent explanation before it calls anything wrong."""
    plain = _measure(pairing, clipped=False)
    if plain.wrong_share and pairing.stored.scale:
        plain = _measure(pairing, clipped=True)
    if (plain.wrong_share or plain.error > _PLAIN) and (fold := _find_fold(pairing)):
        folded = _measure(replace(pairing, fold=fold), clipped=bool(pairing.stored.scale))
        if (folded.wrong_share, folded.error) < (plain.wrong_share, plain.error):
            return folded
    return plain


def strayed(pairing: Pairing) -> float:
    """The share of some integers that are not the nearest to their source, though the range had room."""
    sample = pairing.sample(_SAMPLE)
    values, steps = sample.stored.read_with_steps(*((ALL, sample.lines) if sample.axis else (sample.lines, ALL)))
    values, steps = (values.T, steps.T) if sample.axis else (values, steps)
    source = sample.source.lines(sample.source_axis, sample.source_lines)
    inner = np.abs(values) < steps * 2 ** (sample.stored.bits - 2)
    return float((inner & (np.abs(values - source) > steps / 2)).sum() / max(1, inner.sum()))


def _index(numbers: Array) -> Index:
    """A slice reads much faster than a list."""
    return slice(int(numbers[0]), int(numbers[-1]) + 1) if (np.diff(numbers) == 1).all() else numbers


def _measure(pairing: Pairing, clipped: bool) -> Comparison:
    stored, axis = pairing.stored, pairing.axis
    along, across = [], np.zeros((3, pairing.width))
    for source_index, index in pairing.blocks():
        values, steps = stored.read_with_steps(*((ALL, index) if axis else (index, ALL)))
        values, steps = (values.T, steps.T) if axis else (values, steps)
        source = pairing.source.lines(pairing.source_axis, source_index)
        source = pairing.fold.apply(source, values) if pairing.fold else source
        if clipped:
            # A quantiser may give up a group's largest values for a finer step.
            beyond = (np.abs(values) >= steps * 2 ** (stored.bits - 2)) & (source / values > 1)
            source = np.where(beyond, values, source)
        values -= source
        along.append([np.einsum("ij,ij->i", part, part) for part in (values, steps, source)])
        across += [np.einsum("ij,ij->j", part, part) for part in (values, steps, source)]
    sums = np.concatenate(along, 1, dtype=np.float64), across
    errors = [np.nan_to_num(np.sqrt(12 * squares / steps), nan=np.inf, posinf=np.inf) for squares, steps, _ in sums]
    distances = [np.sqrt(squares / sources) for squares, _, sources in sums]
    distance = float(np.sqrt(across[0].sum() / across[2].sum()))
    first, second = _wrong(pairing, errors, distances)
    return Comparison(pairing, (errors[0], errors[1]), (first, second), distance)


def _wrong(pairing: Pairing, errors: list[Array], distances: list[Array]) -> list[Array]:
    if min(np.median(error) for error in errors) > _MOST_ERROR:
        return [error > _MOST_ERROR for error in errors]
    usual = [float(np.quantile(error, 0.75, method="lower")) for error in errors]
    wrong = [error > _OUTLIER * min(max(q, 1), _MOST_ERROR) for error, q in zip(errors, usual, strict=True)]
    if scale := pairing.stored.scale:
        # Output channels are the lines that have scales of their own.
        outputs = int(scale.group[0] > 1 and scale.group[1] == 1) ^ pairing.axis
        inputs = 1 - outputs
        # Calibration moves any amount of error onto the inputs that matter least, but by degrees, with no gap.
        between = (errors[inputs] > _STRAINED) & ~wrong[inputs]
        if (min(usual) > _PLAIN or 4 * between.sum() >= wrong[inputs].sum()) and wrong[outputs].mean() < 0.5:
            wrong[inputs][:] = False
        # It also strains the few channels that carry outsized activations.
        if usual[outputs] > _CALIBRATED:
            wrong[outputs] &= (distances[outputs] > _LOST) | (errors[outputs] > _MOST_CALIBRATED)
    return wrong


def _slopes(stored: Array, source: Array, axis: int) -> Array:
    products, squares = ((part * source).sum(axis, dtype=np.float64) for part in (stored, source))
    return np.asarray(np.divide(products, squares, out=np.ones_like(squares), where=squares > 0))


def _find_fold(pairing: Pairing) -> Fold | None:
    """Fits stored = line factors x source x position factors to a sample, and keeps those that are more than noise."""
    sample = pairing.sample(max(32, min(_SAMPLE, 2**21 // pairing.width)))
    stored = sample.stored.lines(sample.axis, sample.lines)
    source = sample.source.lines(sample.source_axis, sample.source_lines)
    if len(stored) > 1 and not pairing.source_axis:
        # As when a table of positions has taken in the one token type.
        shift = np.median((stored - source)[:33], 0)
        if np.abs(stored - source - shift).mean() < np.quantile(np.abs(shift), 0.25):
            return Fold(shift=shift)
    factors, lines = np.ones(pairing.width, np.float32), np.ones((len(stored), 1), np.float32)
    for _ in range(3 if sample.stored.scale else 12):
        lines = _slopes(stored, source * factors, 1).astype(np.float32)[:, None]
        # Wrong lines must not bend the fit.
        misfit = np.square(stored - lines * source * factors).sum(1) / (np.square(stored).sum(1) + 1e-30)
        kept = misfit <= 9 * np.nanmedian(misfit)
        if len(stored) > 1:
            factors = _slopes(stored[kept], (lines * source)[kept], 0).astype(np.float32)
    fitted = lines * source * factors
    by_line, by_position = (_varies(f, stored, fitted, axis) for f, axis in ((lines[:, 0], 1), (factors, 0)))
    overall = float(np.median(lines) * np.median(factors))
    if not (by_line or by_position):
        if not overall > 0 or 1 / _LEAST_FOLD < overall < _LEAST_FOLD:
            return None
        return Fold(float(_slopes(stored[kept].ravel(), source[kept].ravel(), 0)))
    low, high = np.quantile(np.abs(lines[lines != 0]), [0.1, 0.9]) if by_line else (1, 1)
    factor = factors * np.median(lines[lines != 0]) if by_position else 1.0
    return Fold(factor, per_line=by_line, vanishing=bool(high > 1.5 * low))


def _varies(factors: Array, stored: Array, fitted: Array, axis: int) -> bool:
    """Whether a fifth of the factors differ from the rest by more than the fit's own uncertainty."""
    if not (live := np.isfinite(factors) & (factors != 0)).any():
        return False
    variance = np.square((stored - fitted) * fitted).sum(axis) / np.square(np.square(fitted).sum(axis))
    departure = np.square(1 - np.median(factors[live]) / factors) / (variance + 1e-12)
    return bool(np.nanquantile(departure[live], 0.8) > 10)
