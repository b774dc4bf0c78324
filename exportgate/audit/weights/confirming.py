"""Runs the model to see whether a matrix that looks wrong changes any answer.

Matching by value can mislead. An exporter may fold a weight into another form, or a matrix may resemble one that it is
not. So the artifact's values are put into the loaded model, and the matrix is cleared in two cases:

- The artifact answers much more like the original than like that model, so it does not use those values there.
- The model answers as it did, though any other change of that size shows. It undoes the difference, as weight
  standardisation does.

A matrix stays accused if the inputs that are run do not depend on it.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from exportgate.audit.weights.folds import apply_fold
from exportgate.audit.weights.line_pairing import LinePairing
from exportgate.audit.weights.matrix import matrices
from exportgate.audit.weights.reading import read_artifact, torch_tensors
from exportgate.audit.weights.rounding_error import MatrixComparison
from exportgate.audit.weights.search import match_matrices
from exportgate.audit.weights.weight_audit import Cleared, stored_name
from exportgate.core.arrays import Array

# Runs the model on a few inputs, and returns how far its answers are from those that it gave at first.
MeasureChange = Callable[[], float]

# The artifact does not use the values if its own error is under this share of their effect.
_LARGEST_SHARE = 0.5
# The same for a parameter that is tied or stored several times, where a fault in one use has only part of the effect.
_LARGEST_SHARE_IF_SHARED = 0.01
# The model undoes a change whose effect is under this share of that of random noise of its size.
_UNDONE_SHARE = 0.05
# No model undoes the part of a difference that is rounding, so up to this share is allowed on top of that.
_LARGEST_SHARE_OF_ROUNDING = 0.25
# Once this many matrices have stayed accused, the rest are not tried.
_MOST_UPHELD = 4


def clear_by_running(
    model: Any, measure_change: MeasureChange, artifact_error: float, graphs: Sequence[Path], accused: Collection[str]
) -> tuple[Cleared, ...]:
    """Return those of the `accused` stored matrices that do no harm. The model is in fp32, and is left as it was.

    `artifact_error` is how far the artifact's answers are from the model's, as `measure_change` measures that.
    """
    sources = [matrix for tensor in torch_tensors(dict(model.named_parameters())) for matrix in matrices(tensor)]
    comparisons = match_matrices(sources, read_artifact(graphs).matrices)
    copies = Counter(comparison.pairing.source for comparison in comparisons)
    tied = _tied_parameters(model)

    cleared = []
    upheld = set[str]()
    for comparison in comparisons:
        pairing = comparison.pairing
        name = stored_name(pairing.stored)
        if name not in accused or not comparison.wrong_share:
            continue
        is_shared = copies[pairing.source] > 1 or pairing.source.name in tied
        largest_share = _LARGEST_SHARE_IF_SHARED if is_shared else _LARGEST_SHARE
        if len(upheld) < _MOST_UPHELD and _is_harmless(comparison, measure_change, artifact_error / largest_share):
            cleared.append(Cleared(name, pairing.source.name))
        else:
            upheld.add(name)
    # One stored matrix may hold several parameters, and is cleared only with them all.
    return tuple(each for each in cleared if each.stored not in upheld)


def _tied_parameters(model: Any) -> set[str]:
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    return {name for name, parameter in model.named_parameters() if uses[id(parameter)] > 1}


def _is_harmless(comparison: MatrixComparison, measure_change: MeasureChange, least_telling_effect: float) -> bool:
    """Return whether the stored values have an effect that the artifact does not show, or are undone by the model."""
    pairing = comparison.pairing
    difference = _difference(pairing)
    if not np.isfinite(difference).all():
        return False
    with _changed_by(pairing, difference):
        effect = measure_change()
    if least_telling_effect < effect < np.inf:
        return True

    random_signs = np.random.RandomState(0).choice([-1, 1], difference.shape)
    # The error is in multiples of the rounding's, so about its inverse is rounding. Twice that is allowed.
    of_rounding = min(_LARGEST_SHARE_OF_ROUNDING, 2 / max(comparison.error, 1)) if pairing.stored.scale else 0
    with _changed_by(pairing, difference * random_signs):
        return effect < (_UNDONE_SHARE + of_rounding) * measure_change() < np.inf


def _difference(pairing: LinePairing) -> Array:
    """Return what the source's lines would have to change by to become the stored ones, with any fold taken out."""
    source = pairing.source.lines(pairing.source_axis, pairing.source_lines)
    stored = pairing.stored.lines(pairing.stored_axis, pairing.stored_lines)
    if pairing.fold is None:
        return np.asarray(stored - source)
    folded = apply_fold(pairing.fold, source, stored)
    scaled = folded - pairing.fold.shift
    inverse_factors = np.divide(source, scaled, out=np.ones_like(source), where=scaled != 0)
    return np.asarray((stored - folded) * inverse_factors)


@contextmanager
def _changed_by(pairing: LinePairing, difference: Array) -> Iterator[None]:
    """Add to the paired lines of the model's own parameter, of which the source matrix is a view, for a block."""
    lines = pairing.source.data.T if pairing.source_axis else pairing.source.data
    original = lines[pairing.source_lines]
    lines[pairing.source_lines] = original + difference
    try:
        yield
    finally:
        lines[pairing.source_lines] = original
