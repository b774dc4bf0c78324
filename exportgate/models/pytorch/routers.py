"""Watches a model's choices of experts, and makes some of those that are all but tied the other way."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

_TOP_K = (torch.topk, torch.Tensor.topk)
_TOP_ONE = (torch.max, torch.Tensor.max)
# The share of a score that its last two bits make up in fp32. Scores this close are tied under any tolerance.
_LAST_BITS = 2.0**-22
# A tie lists at most this many other choices.
_MOST_ALTERNATIVES = 16

Experts = frozenset[int]


class Decision(NamedTuple):
    """Names one choice of experts, for one token in one layer."""

    # Which of the model's calls of a router, counted as they are made, and which row of its scores.
    call: int
    row: int


@dataclass(frozen=True)
class RouterTie:
    """A decision that could as rightly have gone another way."""

    chosen: Experts
    # What else could be chosen, each with one expert changed.
    alternatives: tuple[Experts, ...]
    # How many rows the call's scores have.
    row_count: int


class Routers(TorchFunctionMode):
    """Inside a `with` block, it records the near-ties of every top-k, and breaks some as it is told.

    It makes a `wanted` choice only if no expert left out leads by more than `tolerance` times the scores' spread.
    """

    def __init__(self, wanted: Mapping[Decision, Experts], tolerance: float) -> None:
        super().__init__()
        self._wanted = wanted
        self._tolerance = tolerance
        self._calls = 0
        self.ties: dict[Decision, RouterTie] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not _is_routing(func, args, result):
            return result
        scores = args[0]
        best_scores, best_experts = result
        chosen = self._choose(scores.flatten(0, -2), best_experts.flatten(0, -2).clone()).view_as(best_scores)
        return type(result)((scores.gather(-1, chosen), chosen))

    def _choose(self, scores: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        """Change the `chosen` experts [rows, k] where they are nearly tied and others are wanted, and return them."""
        call = self._calls
        self._calls += 1
        margins = self._margins(scores)
        worst_chosen = scores.gather(-1, chosen).amin(-1)
        best_left_out = scores.scatter(-1, chosen, -torch.inf).amax(-1)
        is_tied = (worst_chosen - best_left_out).abs() <= margins

        for row in is_tied.nonzero().flatten().tolist():
            decision = Decision(call, row)
            own = chosen[row].tolist()
            experts = frozenset(own)
            wanted = self._wanted.get(decision)
            if wanted and _is_fair(wanted, scores[row].tolist(), float(margins[row])):
                experts = wanted
            chosen[row] = torch.tensor(_in_the_places_of(own, experts))
            alternatives = _alternatives(experts, own, scores[row], margins[row])
            self.ties[decision] = RouterTie(experts, alternatives, len(scores))
        return chosen

    def _margins(self, scores: torch.Tensor) -> torch.Tensor:
        """Return how close two scores of each row must be to count as tied. Masked scores are not counted."""
        finite = scores.where(scores.isfinite(), torch.nan)
        spread = (finite - finite.nanmean(-1, keepdim=True)).square().nanmean(-1).sqrt()
        largest = finite.nan_to_num().abs().amax(-1)
        return self._tolerance * spread + _LAST_BITS * largest


def _is_routing(function: Callable[..., Any], arguments: Sequence[Any], result: Any) -> bool:
    """Return whether a call of torch's has picked some, but not all, of the scores along their last axis."""
    # Attention takes maxima too, but not of a matrix.
    is_top_one = function in _TOP_ONE and isinstance(result, tuple) and arguments[0].dim() == 2
    if function not in _TOP_K and not is_top_one:
        return False
    if not arguments or not arguments[0].is_floating_point():
        return False
    scores = arguments[0]
    _, chosen = result
    return bool(chosen.shape[:-1] == scores.shape[:-1] and chosen.shape != scores.shape and chosen.numel())


def _is_fair(chosen: Experts, scores: Sequence[float], margin: float) -> bool:
    """Return whether no expert that is left out leads a chosen one by more than the margin."""
    best_left_out = max(score for expert, score in enumerate(scores) if expert not in chosen)
    return best_left_out - min(scores[expert] for expert in chosen) <= margin


def _in_the_places_of(own: Sequence[int], experts: Experts) -> list[int]:
    """Return the experts in the order of the router's own, with each new one in the place of one that has gone."""
    newcomers = iter(experts.difference(own))
    return [expert if expert in experts else next(newcomers) for expert in own]


def _alternatives(chosen: Experts, own: list[int], scores: torch.Tensor, margin: torch.Tensor) -> tuple[Experts, ...]:
    """Return the fair choices that differ from `chosen` in one expert. `own` is what the router itself chose."""
    distance_from_cut = (scores - scores[own].min()).abs()
    near_the_cut = (distance_from_cut <= 2 * margin).nonzero().flatten().tolist()
    may_go = [expert for expert in near_the_cut if expert in chosen]
    may_come = [expert for expert in near_the_cut if expert not in chosen]
    all_scores = scores.tolist()
    found = []
    for old in may_go:
        for new in may_come:
            alternative = chosen ^ {old, new}
            if _is_fair(alternative, all_scores, float(margin)):
                found.append(alternative)
            if len(found) == _MOST_ALTERNATIVES:
                return tuple(found)
    return tuple(found)
