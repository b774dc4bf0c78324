"""Holds each expert of a mixture-of-experts layer against the source expert of the same number.

Matching by value alone would accept experts that are all there in the wrong order.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from exportgate.audit.weights.line_pairing import LinePairing
from exportgate.audit.weights.matrix import WeightMatrix
from exportgate.audit.weights.rounding_error import MatrixComparison, compare_lines

_EXPERT_NUMBER = re.compile(r"(?<=experts[._])(?:expert_)?(\d+)(?=\.)")
# What each stored matrix was found to hold.
Matches = dict[WeightMatrix, list[MatrixComparison]]


@dataclass(frozen=True)
class ExpertId:
    """Which expert a source matrix belongs to, whether the checkpoint has one tensor for each or one for all."""

    # The name that it shares with its siblings: the same matrix of the layer's other experts.
    family: str
    # None for a matrix that is not an expert's.
    number: int | None


def expert_of(source: WeightMatrix) -> ExpertId:
    """Return a source matrix's family, and its number within that."""
    if source.layer is None:
        match = _EXPERT_NUMBER.search(source.name)
        if match:
            return ExpertId(_EXPERT_NUMBER.sub("*", source.name), int(match[1]))
    return ExpertId(source.name, source.layer)


def align_experts(sources: Sequence[WeightMatrix], matches: Matches) -> Matches:
    """Return the matches, with each matrix of a stack of experts compared with the sources of its own number."""
    source_of = {expert_of(source): source for source in sources}
    family_sizes = Counter(expert.family for expert in source_of if expert.number is not None)
    aligned = dict(matches)
    for stack in _stacks(matches):
        pairings = [comparison.pairing for stored in stack for comparison in matches[stored]]
        layouts = _layout_of_each_family(pairings, len(stack), family_sizes)
        if not layouts:
            continue
        for number, stored in enumerate(stack):
            aligned[stored] = []
            for family, layout in layouts.items():
                source = source_of.get(ExpertId(family, number))
                if source is not None and source.shape == layout.source.shape:
                    aligned[stored].append(_compare_expert(source, stored, layout, matches[stored]))
    return aligned


def _stacks(stored_matrices: Iterable[WeightMatrix]) -> list[list[WeightMatrix]]:
    """Return the matrices of each stack, which a reader lists one after another."""
    stacks: list[list[WeightMatrix]] = []
    for stored in stored_matrices:
        if stored.layer == 0:
            stacks.append([])
        if stored.layer is not None:
            stacks[-1].append(stored)
    return stacks


def _layout_of_each_family(
    pairings: Sequence[LinePairing], stack_height: int, family_sizes: Mapping[str, int]
) -> dict[str, LinePairing]:
    """Return, for each family that a stack holds, a pairing that shows where in a stored matrix its lines lie."""
    votes = Counter(expert_of(pairing.source).family for pairing in pairings)
    most_votes = max(votes.values(), default=0)
    layouts = {}
    for pairing in pairings:
        expert = expert_of(pairing.source)
        # A misplaced expert from another layer votes for its own family, which gets too few votes to count.
        holds_family = family_sizes.get(expert.family) == stack_height and votes[expert.family] >= most_votes / 2
        # If the only two experts are swapped, neither is in its place.
        is_in_place = expert.number == pairing.stored.layer or stack_height == 2
        if holds_family and is_in_place:
            layouts[expert.family] = pairing
    return layouts


def _compare_expert(
    source: WeightMatrix, stored: WeightMatrix, layout: LinePairing, known: Sequence[MatrixComparison]
) -> MatrixComparison:
    """Return the comparison that the search made of these two, or else a new one in the layout of their siblings."""
    for comparison in known:
        if comparison.pairing.source is source:
            return comparison
    return compare_lines(replace(layout, source=source, stored=stored, fold=None))
