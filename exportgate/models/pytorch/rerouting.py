"""Looks for the way of breaking its routers' near-ties under which the reference answers as an artifact did.

A choice shows most at its own position. So the positions that are off each try their own ties, all in one pass, and
keep what brings them nearer. Whatever is found is an answer that the reference could rightly give, so a poor search
hides no fault.
"""

import copy
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from exportgate.core.arrays import Array
from exportgate.metrics.answer import Answer
from exportgate.metrics.comparison import compare, scale
from exportgate.models.graph.model import GraphModel
from exportgate.models.pytorch.routers import Experts, Place, Routers, Tie
from exportgate.models.pytorch.rows_alone import RowsAlone
from exportgate.pipelines.probe import Position, Probe

_MOST_ROUNDS, _MOST_MOVES = 100, 32
# The share of its distance that a position may have left, for a move to count as a gain.
_NEARER = 0.9
# Scores that are further apart than this share of their spread are no near-tie, whatever the rounding.
_WIDEST = 0.25
# One position's choices.
Route = frozenset[tuple[Place, Experts]]


@dataclass(frozen=True)
class _Trial:
    answer: Answer
    # At each position: its error, a steadier measure of that, and its ties.
    errors: Array
    distances: Array
    ties: Mapping[int, Mapping[Place, Tie]]

    @cached_property
    def routes(self) -> dict[int, Route]:
        """Choices that were left alone are here too, since the last bits of another pass could tip them."""
        return {p: frozenset((place, tie.chosen) for place, tie in ties.items()) for p, ties in self.ties.items()}

    def moves(self, position: int) -> list[Route]:
        route, ties = self.routes.get(position, frozenset()), self.ties.get(position, {})
        return [route ^ {(place, tie.chosen), (place, other)} for place, tie in ties.items() for other in tie.others]


@dataclass
class _Search:
    """One position's, breadth first. A change in one layer may bring a tie in the next, and help only with that."""

    seen: set[Route]
    waiting: list[Route] = field(default_factory=list)
    # Whether a position before it has changed since it began.
    outdated: bool = False

    def add(self, moves: Iterable[Route]) -> Self:
        for move in moves:
            if move not in self.seen and len(self.seen) < _MOST_MOVES:
                self.seen.add(move)
                self.waiting.append(move)
        return self


def reroute(reference: GraphModel, probe: Probe, wanted: Answer, usual: float, limit: float) -> Answer:
    """Positions with more than the `usual` error try their ties. Scores, like outputs, may be off by the `limit`."""
    attempt = partial(_attempt, reference, probe, wanted, min(limit, _WIDEST))
    best, (rows, columns), searches = attempt({}), wanted.where.T, dict[int, _Search]()
    for _ in range(_MOST_ROUNDS):
        off = [position for position in best.ties if best.errors[position] > usual]
        for p in off:
            if p not in searches or (searches[p].outdated and not searches[p].waiting):
                searches[p] = _Search({best.routes[p]}).add(best.moves(p))
        tried = {p: searches[p].waiting.pop(0) for p in off if searches[p].waiting}
        # In a causal model, nothing that comes later can mend the first wrong position.
        end = columns.max() if probe.items else columns[best.errors > limit].min(initial=columns.max())
        if not any(columns[p] <= end for p in tried):
            break
        trial = attempt(best.routes | tried)
        for p in tried:
            searches[p].add(trial.moves(p))
        if gains := [p for p in tried if trial.distances[p] < _NEARER * best.distances[p]]:
            kept = {p: trial.routes.get(p, tried[p]) for p in gains}
            best = trial if len(gains) == len(tried) else attempt(best.routes | kept)
            first = {row: min(columns[p] for p in gains if rows[p] == row) for row in set(rows[gains])}
            for p, search in searches.items():
                search.outdated |= bool(rows[p] in first and (probe.items or columns[p] >= first[rows[p]]))
    return best.answer


def _attempt(model: GraphModel, probe: Probe, wanted: Answer, tolerance: float, routes: Mapping[int, Route]) -> _Trial:
    routers, ties = Routers(dict(itertools.chain(*routes.values())), tolerance), dict[int, dict[Place, Tie]]()

    def watched(run: Callable[..., Any], locate: Callable[..., Position | None], first: Any, *more: Any) -> Any:
        routers.ties.clear()
        with routers:
            outputs = run(first, *more)
        for place, tie in routers.ties.items():
            if (token := locate(first, place[1], tie.rows)) and (position := _nearest(token, wanted.where)) is not None:
                ties.setdefault(position, {})[place] = tie
        return outputs

    sessions: dict[str, Any] = {role: copy.copy(session) for role, session in model.sessions.items()}
    for session in sessions.values():
        if isinstance(session, RowsAlone):
            session.alone = partial(watched, session.alone, partial(_in_row, session))  # type: ignore[method-assign]
        else:
            session.run = partial(watched, session.run, _in_step)
    answer = replace(model, sessions=sessions).answer(probe)
    errors = compare(wanted.sketch_only(), answer.sketch_only()).errors
    return _Trial(answer, errors, scale(wanted.sketch - answer.sketch), ties)


def _in_step(feeds: Mapping[str, Array], index: int, count: int) -> Position | None:
    """The token of one of `count` rows of scores. None for padding."""
    ids = feeds.get("input_ids")
    batch, length = (len(next(iter(feeds.values()))), 1) if ids is None else ids.shape
    row, column = divmod(index * batch * length // count, length)
    if (mask := feeds.get("attention_mask")) is not None and not mask[row, column := column + mask.shape[1] - length]:
        return None
    return row, column


def _in_row(session: RowsAlone, row: int, index: int, count: int) -> Position:
    columns = session.columns(row)
    return row, columns[index * len(columns) // count]


def _nearest(token: Position, where: Array) -> int | None:
    """Which of an answer's positions."""
    own = np.flatnonzero(where[:, 0] == token[0])
    return int(own[np.abs(where[own, 1] - token[1]).argmin()]) if own.size else None
