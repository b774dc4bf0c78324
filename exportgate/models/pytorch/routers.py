"""Watches a model's choices of experts, and makes some of those that are all but tied the other way."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

_TOP_K = (torch.topk, torch.Tensor.topk)
_TOP_ONE = (torch.max, torch.Tensor.max)
_LAST_BITS = 2.0**-22
_MOST_OTHERS = 16
# Which of the model's choices, counted as they are made, and which row of its scores.
Place = tuple[int, int]
Experts = frozenset[int]


class Tie(NamedTuple):
    chosen: Experts
    # What could as rightly be chosen, each with one expert changed.
    others: list[Experts]
    # How many rows the scores have.
    rows: int


class Routers(TorchFunctionMode):
    """It makes a `wanted` choice only if no expert left out is ahead by over `tolerance` times the scores' spread."""

    def __init__(self, wanted: Mapping[Place, Experts], tolerance: float) -> None:
        super().__init__()
        self._wanted, self._tolerance, self._calls = wanted, tolerance, 0
        self.ties: dict[Place, Tie] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        # Attention takes maxima too, but not of a matrix.
        chooses = func in _TOP_K or (func in _TOP_ONE and isinstance(result, tuple) and args[0].dim() == 2)
        if not chooses or not args or not args[0].is_floating_point():
            return result
        scores, (values, chosen) = args[0], result
        if chosen.shape[:-1] != scores.shape[:-1] or chosen.shape == scores.shape or not chosen.numel():
            return result
        chosen = self._choose(scores.flatten(0, -2), chosen.flatten(0, -2).clone()).view_as(values)
        return type(result)((scores.gather(-1, chosen), chosen))

    def _choose(self, scores: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        call, self._calls = self._calls, self._calls + 1
        finite = scores.where(scores.isfinite(), torch.nan)
        spread = (finite - finite.nanmean(-1, keepdim=True)).square().nanmean(-1).sqrt()
        room = self._tolerance * spread + _LAST_BITS * finite.nan_to_num().abs().amax(-1)
        lead = scores.gather(-1, chosen).amin(-1) - scores.scatter(-1, chosen, -torch.inf).amax(-1)
        for row in (lead.abs() <= room).nonzero().flatten().tolist():
            own, fair = chosen[row].tolist(), partial(_is_fair, scores[row].tolist(), float(room[row]))
            made = wanted if (wanted := self._wanted.get((call, row))) and fair(wanted) else frozenset(own)
            taken = iter(made.difference(own))
            chosen[row] = torch.tensor([expert if expert in made else next(taken) for expert in own])
            near = ((scores[row] - scores[row, own].min()).abs() <= 2 * room[row]).nonzero().flatten().tolist()
            others = (made ^ {old, new} for old in near if old in made for new in near if new not in made)
            self.ties[call, row] = Tie(made, list(islice(filter(fair, others), _MOST_OTHERS)), len(scores))
        return chosen


def _is_fair(scores: Sequence[float], room: float, chosen: Experts) -> bool:
    best_other = max(score for expert, score in enumerate(scores) if expert not in chosen)
    return best_other - min(scores[expert] for expert in chosen) <= room
