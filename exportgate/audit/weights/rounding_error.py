"""Measures how far stored lines are from their source, in units of the artifact's own rounding.

An *error* here is a root mean square, divided by the one that rounding to the nearest step gives. So plain rounding has
the error 1 in any format. A *calibrated* matrix is one that a method such as GPTQ has moved further than rounding to
the nearest step would. A line is *wrong* if its error is more than either explains.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from exportgate.audit.weights.folds import apply_fold, find_fold
from exportgate.audit.weights.line_pairing import LinePairing
from exportgate.audit.weights.scale_grid import Selection
from exportgate.core.arrays import Array

# Up to this error, a matrix was rounded to the nearest step and no more.
PLAIN_ROUNDING_ERROR = 1.05
# Above this error, a matrix's output channels are taken to be calibrated.
CALIBRATED_ERROR = 1.1
# Calibrated methods stay under this error for a whole matrix.
_LARGEST_MATRIX_ERROR = 3.0
# A line is wrong at this many times the error of its matrix's other lines.
_OUTLIER_RATIO = 2.5
# No line that was only rounded has more error than this, unless it is very short.
_LARGEST_ROUNDED_LINE_ERROR = 1.35
# In a calibrated matrix, a line is wrong only if it is off by this share of its size, or has this error.
# GPTQ at 4 bits takes one row of SmolLM2 to 0.84 and 6.2.
_LARGEST_CALIBRATED_DISTANCE = 0.95
_LARGEST_CALIBRATED_LINE_ERROR = 20.0
# A *strained* line has more error than rounding gives, and too little to be wrong. With one such line for every this
# many wrong ones, the errors rise by degrees, as calibration's do. A fault leaves a gap between right and wrong.
_WRONG_LINES_PER_STRAINED = 4
# With more than this share of its lines wrong, a matrix is wrong as a whole.
WHOLLY_WRONG_SHARE = 0.75
# An error that is spread evenly over one step has a mean square of the step's square divided by this.
ROUNDING_VARIANCE_DIVISOR = 12
_MISROUNDING_SAMPLE_LINES = 256


@dataclass(frozen=True, eq=False)
class LineErrors:
    """The error of each line of a pairing, or of each position across its lines, and whether that is too much."""

    errors: Array
    wrong: Array

    @classmethod
    def none(cls, count: int) -> "LineErrors":
        """Return the errors of lines that are equal to their source."""
        return cls(np.zeros(count), np.zeros(count, bool))

    @property
    def wrong_share(self) -> float:
        """The share of them that are wrong."""
        return float(self.wrong.mean())


@dataclass(frozen=True, eq=False)
class MatrixComparison:
    """How the stored lines of a pairing differ from the source's, after every value of both was read."""

    pairing: LinePairing
    by_line: LineErrors
    by_position: LineErrors
    # The size of the whole difference, as a share of the source's size.
    distance: float

    @property
    def error(self) -> float:
        """The median error of its lines."""
        return float(np.median(self.by_line.errors))

    @cached_property
    def wrong_share(self) -> float:
        """The share of its lines or of its positions that are wrong, whichever explains the difference with less.

        One wrong row may spoil every column too, and is still one wrong row. It is 0 if nothing is wrong.
        """
        shares = (self.by_line.wrong_share, self.by_position.wrong_share)
        return min((share for share in shares if share), default=0.0)


@dataclass(frozen=True)
class _SquareSums:
    """Sums of squares, with one entry for each line or with one for each position."""

    differences: Array
    steps: Array
    sources: Array

    def errors(self) -> Array:
        """Return each entry's error, which is infinite if its values are not all finite."""
        errors = np.sqrt(ROUNDING_VARIANCE_DIVISOR * self.differences / self.steps)
        return np.where(np.isnan(errors), np.inf, errors)

    def distances(self) -> Array:
        """Return the size of each entry's difference, as a share of its source's size."""
        return np.asarray(np.sqrt(self.differences / self.sources))


def compare_lines(pairing: LinePairing) -> MatrixComparison:
    """Compare every paired value. Before it calls anything wrong, it tries clipping and a fold as explanations."""
    is_quantised = bool(pairing.stored.scale)
    plain = measure_errors(pairing)
    if plain.wrong_share and is_quantised:
        plain = measure_errors(pairing, excuse_clipping=True)
    if not plain.wrong_share and plain.error <= PLAIN_ROUNDING_ERROR:
        return plain
    fold = find_fold(pairing)
    if fold is None:
        return plain
    folded = measure_errors(replace(pairing, fold=fold), excuse_clipping=is_quantised)
    if (folded.wrong_share, folded.error) < (plain.wrong_share, plain.error):
        return folded
    return plain


def measure_errors(pairing: LinePairing, excuse_clipping: bool = False) -> MatrixComparison:
    """Compare every paired value as the pairing stands, and say which lines and positions are wrong."""
    line_sums = []
    position_sums = np.zeros((3, pairing.line_length))
    for source_lines, stored_lines in pairing.blocks():
        block_by_line, block_by_position = _sum_block(pairing, source_lines, stored_lines, excuse_clipping)
        line_sums.append(block_by_line)
        position_sums += block_by_position
    by_line = _SquareSums(*np.concatenate(line_sums, axis=1, dtype=np.float64))
    by_position = _SquareSums(*position_sums)
    distance = float(np.sqrt(by_position.differences.sum() / by_position.sources.sum()))
    line_errors, position_errors = _mark_wrong(pairing, by_line, by_position)
    return MatrixComparison(pairing, line_errors, position_errors, distance)


def misrounded_share(pairing: LinePairing) -> float:
    """Return the share of a sample of integers that are not the nearest to their source, though the range had room."""
    sample = pairing.sample(_MISROUNDING_SAMPLE_LINES)
    values, steps = sample.stored.lines_with_steps(sample.stored_axis, sample.stored_lines)
    source = sample.source.lines(sample.source_axis, sample.source_lines)
    has_room = np.abs(values) < _half_of_largest_value(steps, sample.stored.bits)
    is_misrounded = has_room & (np.abs(values - source) > steps / 2)
    return float(is_misrounded.sum() / max(1, has_room.sum()))


def _half_of_largest_value(steps: Array, bits: int) -> Array:
    """Return the size from which a value may have been clipped, since a zero point can shift the range that far."""
    return np.asarray(steps * 2 ** (bits - 2))


def _sum_block(
    pairing: LinePairing, source_lines: Selection, stored_lines: Selection, excuse_clipping: bool
) -> tuple[Array, Array]:
    """Return one block's sums by line and by position, each with a row for each field of `_SquareSums`."""
    stored = pairing.stored
    axis = pairing.stored_axis
    if stored.has_one_step_per_group and not excuse_clipping:
        values = stored.lines(axis, stored_lines)
        step_sums = stored.squared_step_sums(axis, stored_lines)
    else:
        values, steps = stored.lines_with_steps(axis, stored_lines)
        step_sums = _sum_squares(steps)

    source = pairing.source.lines(pairing.source_axis, source_lines)
    if pairing.fold:
        source = apply_fold(pairing.fold, source, values)
    if excuse_clipping:
        # A quantiser may give up a group's largest values for a finer step.
        is_large = np.abs(values) >= _half_of_largest_value(steps, stored.bits)
        was_clipped = is_large & (source / values > 1)
        source = np.where(was_clipped, values, source)

    values -= source
    by_line, by_position = zip(_sum_squares(values), step_sums, _sum_squares(source), strict=True)
    return np.stack(by_line), np.stack(by_position)


def _sum_squares(lines: Array) -> tuple[Array, Array]:
    """Return the sum of the squares in each line, and the sum over the lines at each position."""
    return np.vecdot(lines, lines), np.einsum("ij,ij->j", lines, lines)


def _mark_wrong(pairing: LinePairing, by_line: _SquareSums, by_position: _SquareSums) -> tuple[LineErrors, LineErrors]:
    """Return the errors of the lines and of the positions, with those marked that no sound method explains."""
    line_errors = by_line.errors()
    position_errors = by_position.errors()
    if np.median(line_errors) > _LARGEST_MATRIX_ERROR and np.median(position_errors) > _LARGEST_MATRIX_ERROR:
        return (
            LineErrors(line_errors, line_errors > _LARGEST_MATRIX_ERROR),
            LineErrors(position_errors, position_errors > _LARGEST_MATRIX_ERROR),
        )
    lines = _mark_outliers(line_errors)
    positions = _mark_outliers(position_errors)
    if not pairing.stored.scale:
        return lines, positions

    # Output channels are the lines that have scales of their own.
    group_height, group_width = pairing.stored.scale.group
    output_axis = 1 if group_height > 1 and group_width == 1 else 0
    if pairing.stored_axis == output_axis:
        outputs = _excuse_calibrated_outputs(lines, by_line, pairing.stored.may_be_strained)
        inputs = _excuse_calibrated_inputs(positions, outputs=lines)
        return outputs, inputs
    outputs = _excuse_calibrated_outputs(positions, by_position, pairing.stored.may_be_strained)
    inputs = _excuse_calibrated_inputs(lines, outputs=positions)
    return inputs, outputs


def _usual_error(errors: Array) -> float:
    """Return the upper quartile of the errors, which a few wrong lines do not move."""
    index = (len(errors) - 1) * 3 // 4
    return float(np.partition(errors, index)[index])


def _mark_outliers(errors: Array) -> LineErrors:
    """Return the errors, with those marked as wrong that are several times the usual one, or plain rounding's."""
    usual = min(max(_usual_error(errors), 1), _LARGEST_MATRIX_ERROR)
    return LineErrors(errors, errors > _OUTLIER_RATIO * usual)


def _excuse_calibrated_inputs(inputs: LineErrors, outputs: LineErrors) -> LineErrors:
    """Mark no input channel of a calibrated matrix as wrong, unless half of its output channels are wrong too.

    Calibration moves any amount of error onto the inputs that matter least, but by degrees, with no gap.
    """
    is_calibrated = min(_usual_error(inputs.errors), _usual_error(outputs.errors)) > PLAIN_ROUNDING_ERROR
    strained = (inputs.errors > _LARGEST_ROUNDED_LINE_ERROR) & ~inputs.wrong
    has_no_gap = _WRONG_LINES_PER_STRAINED * strained.sum() >= inputs.wrong.sum()
    if (is_calibrated or has_no_gap) and outputs.wrong_share < 0.5:
        return LineErrors(inputs.errors, np.zeros_like(inputs.wrong))
    return inputs


def _excuse_calibrated_outputs(outputs: LineErrors, sums: _SquareSums, is_known_calibrated: bool) -> LineErrors:
    """Mark an output channel of a calibrated matrix as wrong only if it is lost altogether.

    Calibration strains the few channels that carry outsized activations.
    """
    if _usual_error(outputs.errors) <= CALIBRATED_ERROR and not is_known_calibrated:
        return outputs
    is_lost = (sums.distances() > _LARGEST_CALIBRATED_DISTANCE) | (outputs.errors > _LARGEST_CALIBRATED_LINE_ERROR)
    return LineErrors(outputs.errors, outputs.wrong & is_lost)
