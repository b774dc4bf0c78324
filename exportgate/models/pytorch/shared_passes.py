"""Answers many probes from a few passes of a causal language model.

Its logits at a position depend only on the tokens up to there: not on padding, batch mates, steps or what follows. So
one pass over a sequence answers every row that the sequence begins with, and probes are cut from few sequences.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.precision import Rounding
from exportgate.metrics.answer import Answer
from exportgate.models.graph import recording
from exportgate.models.graph.model import GraphModel
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import PAD, Row, TokenPlan, real


def can_share_passes(facts: Facts, probe: Probe, rounding: Rounding) -> bool:
    """Return whether the reference's answer to a probe can be cut from passes over longer sequences."""
    decoder, plan = facts.decoder, probe.plan
    if decoder is None or plan is None or not decoder.depends_only_on_prefix:
        return False
    # One scale for a whole call mixes the rows and the positions, and a redrawn twin's noise follows the call's shape.
    if rounding.activations == "int8-tensor" or rounding.draw:
        return False
    if probe.items or probe.output or probe.transforms or probe.vocabulary:
        return False
    if plan.images or plan.generate or plan.reorder or plan.outputs or any(plan.gaps):
        return False
    # Past a RoPE switch, the length of the whole sequence changes the angles at every position.
    switches = [length for length, kind in decoder.boundaries if "RoPE" in kind]
    return all(plan.width < length for length in switches) and all(map(_has_no_holes, plan.rows))


def longest_sequences(rows: Iterable[Row]) -> dict[Row, Row]:
    """Return, for each row, a longest row that begins with it."""
    covering: dict[Row, Row] = {}
    longest: Row = ()
    # In this order, a row comes just after those that begin with it.
    for row in sorted(set(rows), reverse=True):
        if longest[: len(row)] != row:
            longest = row
        covering[row] = longest
    return covering


@dataclass(frozen=True)
class _Pass:
    """What is kept of the logits of one sequence."""

    # Some columns at every position.
    sketch: Array
    # All the columns, at the positions where some probe keeps them.
    whole: dict[int, Array]


class SharedPasses:
    """The passes that answer some probes. All of those must be able to share passes."""

    def __init__(self, probes: Sequence[Probe]) -> None:
        plans = [probe.plan for probe in probes if probe.plan]
        self._covering = longest_sequences(real(row) for plan in plans for row in plan.rows)
        # For each sequence, the positions at which some probe keeps whole logits.
        self._wanted: dict[Row, set[int]] = {sequence: set() for sequence in self._covering.values()}
        for plan in plans:
            for row, position in _kept_tokens(plan):
                self._wanted[self._covering[row]].add(position)
        self._passes: dict[Row, _Pass] = {}

    @property
    def missing(self) -> list[Row]:
        """The sequences that have not had their pass."""
        return [sequence for sequence in self._wanted if sequence not in self._passes]

    def run(self, model: GraphModel, sequence: Row) -> None:
        """Make the pass over one sequence."""
        self._passes[sequence] = _run_pass(model, sequence, self._wanted[sequence])

    def answer(self, model: GraphModel, probe: Probe) -> Answer:
        """Return the answer to one of the probes, once every sequence has had its pass."""
        plan = probe.plan
        assert plan
        sketches = [self._pass_over(real(row)).sketch[: len(real(row))] for row in plan.rows]
        whole = [self._pass_over(row).whole[position] for row, position in _kept_tokens(plan)]
        answer = recording.at_real_positions(plan, np.concatenate(sketches), np.stack(whole))
        return replace(answer, output=model.wiring.output)

    def _pass_over(self, row: Row) -> _Pass:
        return self._passes[self._covering[row]]


def _kept_tokens(plan: TokenPlan) -> list[tuple[Row, int]]:
    """Return the places where a plan keeps whole logits, each as an unpadded row and a position in it."""
    rows = [real(row) for row in plan.rows]
    tokens = [(row, position) for row in rows for position in range(len(row))]
    return [tokens[index] for index in recording.kept_positions(plan)]


def _run_pass(model: GraphModel, sequence: Row, wanted: set[int]) -> _Pass:
    sketches = []
    whole = {}
    start = 0
    for logits in model.logits_in_pieces(sequence):
        sketches.append(recording.sketch(logits))
        for position in wanted.intersection(range(start, start + len(logits))):
            whole[position] = logits[position - start].astype(np.float32)
        start += len(logits)
    return _Pass(np.concatenate(sketches), whole)


def _has_no_holes(row: Row) -> bool:
    """Return whether a row has tokens, and no padding between them."""
    columns = [column for column, token in enumerate(row) if token != PAD]
    return bool(columns) and columns[-1] - columns[0] + 1 == len(columns)
