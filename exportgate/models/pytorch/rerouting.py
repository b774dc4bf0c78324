"""Looks for the way of breaking its routers' near-ties under which the reference answers as an artifact did.

A choice shows most at its own position. So the positions that are off each try their own ties, all in one pass, and
keep what brings them nearer. Whatever is found is an answer that the reference could rightly give, so a poor search
hides no fault.

In this file a *position* is an index among an answer's positions, and a *route* is one position's choices of experts.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from exportgate.core.arrays import Array
from exportgate.metrics.answer import Answer
from exportgate.metrics.comparison import compare, scale
from exportgate.models.graph.model import GraphModel
from exportgate.models.pytorch.routers import Decision, Experts, Routers, RouterTie
from exportgate.models.pytorch.rows_alone import RowsAlone
from exportgate.pipelines.probe import Position, Probe
from exportgate.runtimes.base import Session

# A round costs one or two passes of the reference.
_MOST_ROUNDS = 100
# How many routes one position's search may meet.
_MOST_ROUTES = 32
# The share of its distance that a position may have left, for a route to count as a gain.
_NEARER = 0.9
# Scores that are further apart than this share of their spread are no near-tie, whatever the rounding.
_WIDEST_TIE = 0.25

_Route = frozenset[tuple[Decision, Experts]]
# By position.
_Routes = Mapping[int, _Route]
# Returns the row and column of the token that a router scored, or None for padding. It takes the first argument of
# the session's call, the index of the token among the router's scores, and how many of those there are.
_Locate = Callable[[Any, int, int], Position | None]


def reroute(reference: GraphModel, probe: Probe, wanted: Answer, usual_error: float, limit: float) -> Answer:
    """Return the reference's answer with its near-ties broken in the way that comes nearest to `wanted`.

    Positions with more than the `usual_error` try their ties. Routers' scores, like outputs, may be off by the `limit`.
    """
    search = _Rerouting(reference, probe, wanted, usual_error, limit)
    for _ in range(_MOST_ROUNDS):
        routes = search.next_routes()
        if not search.could_help(routes):
            break
        search.try_routes(routes)
    return search.best.answer


@dataclass(frozen=True)
class _RoutedAnswer:
    """The reference's answer under some routes."""

    answer: Answer
    # At each position: its largest error against the wanted answer, and the root mean square of the differences.
    # The second is steadier, so routes are ranked by it.
    errors: Array
    distances: Array
    # The near-ties that it met, by position.
    ties: Mapping[int, Mapping[Decision, RouterTie]]

    @cached_property
    def routes(self) -> dict[int, _Route]:
        """How each tie went. Those that were left alone are here too, since another pass's last bits could tip them."""
        return {
            position: frozenset((decision, tie.chosen) for decision, tie in ties.items())
            for position, ties in self.ties.items()
        }

    def neighbours(self, position: int) -> list[_Route]:
        """Return the routes that differ from a position's in one expert."""
        found = []
        for decision, tie in self.ties.get(position, {}).items():
            without_it = self.routes[position] - {(decision, tie.chosen)}
            for alternative in tie.alternatives:
                found.append(without_it | {(decision, alternative)})
        return found


class _PositionSearch:
    """One position's search for a better route.

    It goes breadth first, since a change in one layer may bring a tie in the next, and help only together with that.
    """

    def __init__(self, start: _Route, neighbours: Iterable[_Route]) -> None:
        self._seen = {start}
        self.waiting: list[_Route] = []
        # Whether a position that it depends on has changed its route since this search began.
        self.outdated = False
        self.add(neighbours)

    def add(self, routes: Iterable[_Route]) -> None:
        """Queue those of the routes that are new, while there is room."""
        for route in routes:
            if route not in self._seen and len(self._seen) < _MOST_ROUTES:
                self._seen.add(route)
                self.waiting.append(route)


class _Rerouting:
    """The searches of all a probe's positions, which share each pass of the reference."""

    def __init__(self, reference: GraphModel, probe: Probe, wanted: Answer, usual_error: float, limit: float) -> None:
        self._answer_under = partial(_answer_under, reference, probe, wanted, min(limit, _WIDEST_TIE))
        self._usual_error = usual_error
        self._limit = limit
        # Without an encoder, a position depends only on those before it.
        self._is_causal = not probe.items
        self._rows, self._columns = wanted.where.T
        self._searches: dict[int, _PositionSearch] = {}
        self.best = self._answer_under({})

    def next_routes(self) -> dict[int, _Route]:
        """Return the next route to try for each position that is off, and that has one left."""
        routes = {}
        for position in self.best.ties:
            if self.best.errors[position] > self._usual_error:
                search = self._search_of(position)
                if search.waiting:
                    routes[position] = search.waiting.pop(0)
        return routes

    def could_help(self, routes: _Routes) -> bool:
        """Return whether these routes are worth a pass. In a causal model, none mends a wrong position before it."""
        last_useful = self._columns.max()
        if self._is_causal:
            wrong_columns = self._columns[self.best.errors > self._limit]
            last_useful = wrong_columns.min(initial=last_useful)
        return any(self._columns[position] <= last_useful for position in routes)

    def try_routes(self, routes: dict[int, _Route]) -> None:
        """Run the reference under the routes, and keep those that bring their own positions nearer."""
        trial = self._answer_under(self.best.routes | routes)
        for position in routes:
            self._searches[position].add(trial.neighbours(position))
        gained = [each for each in routes if trial.distances[each] < _NEARER * self.best.distances[each]]
        if not gained:
            return
        if len(gained) == len(routes):
            self.best = trial
        else:
            kept = {position: trial.routes.get(position, routes[position]) for position in gained}
            self.best = self._answer_under(self.best.routes | kept)
        self._outdate_dependents(gained)

    def _search_of(self, position: int) -> _PositionSearch:
        """Return a position's search. One that has run out begins again if what it depends on has changed."""
        search = self._searches.get(position)
        if search is None or (search.outdated and not search.waiting):
            search = _PositionSearch(self.best.routes[position], self.best.neighbours(position))
            self._searches[position] = search
        return search

    def _outdate_dependents(self, changed: Sequence[int]) -> None:
        """Mark as outdated the search of each position that depends on one whose route has changed."""
        first_changed_column: dict[int, int] = {}
        for position in changed:
            row = self._rows[position]
            column = self._columns[position]
            first_changed_column[row] = min(column, first_changed_column.get(row, column))
        for position, search in self._searches.items():
            first = first_changed_column.get(self._rows[position])
            if first is not None and (not self._is_causal or self._columns[position] >= first):
                search.outdated = True


def _answer_under(
    reference: GraphModel, probe: Probe, wanted: Answer, tolerance: float, routes: _Routes
) -> _RoutedAnswer:
    """Return the reference's answer with its near-ties broken as the routes say."""
    choices = {decision: experts for route in routes.values() for decision, experts in route}
    watcher = _TieWatcher(Routers(choices, tolerance), wanted.where)
    sessions = {role: watcher.watching(session) for role, session in reference.sessions.items()}
    answer = replace(reference, sessions=sessions).answer(probe)
    errors = compare(wanted.sketch_only(), answer.sketch_only()).errors
    return _RoutedAnswer(answer, errors, scale(wanted.sketch - answer.sketch), watcher.ties)


class _TieWatcher:
    """Runs sessions under some Routers, and files each near-tie under the position of its token."""

    def __init__(self, routers: Routers, where: Array) -> None:
        self._routers = routers
        self._where = where
        self.ties: dict[int, dict[Decision, RouterTie]] = {}

    def watching(self, session: Session) -> Any:
        """Return a copy of a session whose calls of the model are watched."""
        watched: Any = copy.copy(session)
        if isinstance(session, RowsAlone):
            watched.run_row = partial(self._call, watched.run_row, partial(_token_in_row, watched))
        else:
            watched.run = partial(self._call, watched.run, _token_in_step)
        return watched

    def _call(self, run: Callable[..., Any], locate: _Locate, first_argument: Any, *others: Any) -> Any:
        self._routers.ties.clear()
        with self._routers:
            outputs = run(first_argument, *others)
        for decision, tie in self._routers.ties.items():
            token = locate(first_argument, decision.row, tie.row_count)
            position = self._nearest_position(token) if token else None
            if position is not None:
                self.ties.setdefault(position, {})[decision] = tie
        return outputs

    def _nearest_position(self, token: Position) -> int | None:
        """Return the answer's position that is nearest to a token in its row. A classifier has only one for each."""
        row, column = token
        in_row = np.flatnonzero(self._where[:, 0] == row)
        if not in_row.size:
            return None
        return int(in_row[np.abs(self._where[in_row, 1] - column).argmin()])


def _token_in_step(feeds: Mapping[str, Array], index: int, count: int) -> Position | None:
    """Return the token that one of a router's `count` rows of scores is for, in a call on a whole batch."""
    if "input_ids" in feeds:
        batch, length = feeds["input_ids"].shape
    else:
        # An image or a recording counts as one token.
        batch = len(next(iter(feeds.values())))
        length = 1
    # A router may have several rows of scores for a token, such as an image's patches.
    token_index = index * batch * length // count
    row, column = divmod(token_index, length)
    if "attention_mask" not in feeds:
        return row, column
    # The mask covers the cache too, which comes before the step's own columns.
    mask = feeds["attention_mask"]
    column += mask.shape[1] - length
    return (row, column) if mask[row, column] else None


def _token_in_row(session: RowsAlone, row: int, index: int, count: int) -> Position:
    """Return the token that one of a router's `count` rows of scores is for, in a call on one unpadded row."""
    columns = session.columns(row)
    return row, columns[index * len(columns) // count]
