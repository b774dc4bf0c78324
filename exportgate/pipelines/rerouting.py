"""Looks for the way of breaking its routers' near-ties under which the reference answers as an artifact did.

A choice shows most at its own position. So the positions that are off each try their own ties, all in one pass, and
keep what brings them nearer. Whatever is found is an answer that the reference could rightly give, so a poor search
hides no fault.
"""

import copy
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from exportgate.core.arrays import Array
from exportgate.parity.answer import Answer
from exportgate.parity.comparison import compare, scale
from exportgate.parity.routers import Routers, Swap
from exportgate.pipelines.driver import Driver
from exportgate.pipelines.probe import Probe

_MOST_ROUNDS, _MOST_MOVES = 100, 24
# The share of its distance that a position may have left, for a move to count as a gain.
_NEARER = 0.9
# Scores that are further apart than this share of their spread are no near-tie, whatever the rounding.
_WIDEST = 0.25
Swaps = frozenset[Swap]


@dataclass(frozen=True)
class _Trial:
    swaps: Swaps
    answer: Answer
    # At each position: its error, a steadier measure of that, and its ties.
    errors: Array
    distances: Array
    ties: Mapping[int, list[Swap]]

    def moves(self, position: int) -> list[Swaps]:
        """Sets of swaps to make or to undo, the smallest first."""
        ties = self.ties.get(position, [])
        sets = (frozenset(each) for size in range(len(ties)) for each in itertools.combinations(ties, size + 1))
        return list(itertools.islice(sets, max(_MOST_MOVES, len(ties))))


def reroute(reference: Driver, probe: Probe, wanted: Answer, usual: float, limit: float) -> Answer:
    """Positions with more than the `usual` error try their ties. Scores, like outputs, may be off by the `limit`."""
    attempt = partial(_attempt, reference, probe, wanted, min(limit, _WIDEST))
    best, (rows, columns) = attempt(frozenset()), wanted.where.T
    # How many moves each position has tried since it last changed, or one before it did.
    idle, turns = np.zeros(len(rows), int), np.zeros(len(rows), int)
    for _ in range(_MOST_ROUNDS):
        options = {p: moves for p in best.ties if best.errors[p] > usual and (moves := best.moves(p))}
        # In a causal model, nothing that comes later can mend the first wrong position.
        end = columns[best.errors > limit].min(initial=columns.max()) if not probe.items else columns.max()
        if not any(idle[p] < len(moves) and columns[p] <= end for p, moves in options.items()):
            break
        tried = {p: moves[turns[p] % len(moves)] for p, moves in options.items() if idle[p] < len(moves)}
        trial = attempt(best.swaps.symmetric_difference(itertools.chain(*tried.values())))
        idle[list(tried)] += 1
        turns[list(tried)] += 1
        gains = [p for p in tried if trial.distances[p] < _NEARER * best.distances[p]]
        if gains:
            kept = best.swaps.symmetric_difference(itertools.chain(*(tried[p] for p in gains)))
            best = trial if kept == trial.swaps else attempt(kept)
        for position in gains:
            idle[(rows == rows[position]) & (columns >= columns[position])] = turns[position] = 0
    return best.answer


def _attempt(reference: Driver, probe: Probe, wanted: Answer, tolerance: float, swaps: Swaps) -> _Trial:
    routers, ties = Routers(swaps, tolerance), dict[int, list[Swap]]()

    def watched(run: Callable[[Any], Any], feeds: Mapping[str, Array]) -> Any:
        routers.ties.clear()
        with routers:
            outputs = run(feeds)
        for swap, count in routers.ties.items():
            if (position := _position(feeds, swap.row, count, wanted.where)) is not None:
                ties.setdefault(position, []).append(swap)
        return outputs

    sessions: dict[str, Any] = {role: copy.copy(session) for role, session in reference.sessions.items()}
    for session in sessions.values():
        session.run = partial(watched, session.run)
    answer = replace(reference, sessions=sessions).replay(probe)
    # A swap that an earlier one has put out of reach was not made, and is forgotten.
    made = swaps.intersection(itertools.chain(*ties.values()))
    errors = compare(wanted.sketch_only(), answer.sketch_only()).errors
    return _Trial(made, answer, errors, scale(wanted.sketch - answer.sketch), ties)


def _position(feeds: Mapping[str, Array], index: int, count: int, where: Array) -> int | None:
    """Which of an answer's positions is nearest to the token of one of `count` rows of scores. None for padding."""
    ids = feeds.get("input_ids")
    batch, length = (len(next(iter(feeds.values()))), 1) if ids is None else ids.shape
    row, column = divmod(index * batch * length // count, length)
    if (mask := feeds.get("attention_mask")) is not None and not mask[row, column := column + mask.shape[1] - length]:
        return None
    own = np.flatnonzero(where[:, 0] == row)
    return int(own[np.abs(where[own, 1] - column).argmin()]) if own.size else None
