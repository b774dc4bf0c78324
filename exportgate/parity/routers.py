"""Watches a model's choices of experts, and makes some of those that are all but tied the other way."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

_TOP_K = (torch.topk, torch.Tensor.topk)
_TOP_ONE = (torch.max, torch.Tensor.max)
_LAST_BITS = 2.0**-22


class Swap(NamedTuple):
    # Which of the model's choices, counted as they are made, and which row of its scores.
    call: int
    row: int
    # The experts.
    dropped: int
    taken: int


class Routers(TorchFunctionMode):
    """Scores are tied if they differ by at most `tolerance` times their row's spread. No other swap is made."""

    def __init__(self, swaps: Collection[Swap], tolerance: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tolerance, self._calls = tolerance, 0
        self._swaps: dict[int, list[Swap]] = {}
        for swap in sorted(swaps):
            self._swaps.setdefault(swap.call, []).append(swap)
        # Every swap that could be made, or was, with the number of rows in its call.
        self.ties: dict[Swap, int] = {}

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
        gaps = finite.gather(-1, chosen)[:, :, None] - finite.scatter(-1, chosen, torch.nan)[:, None]
        tied = (gaps.abs() <= room[:, None, None]).nonzero().tolist()
        ties = {Swap(call, row, int(chosen[row, place]), taken): len(scores) for row, place, taken in tied}
        self.ties |= ties
        for swap in self._swaps.get(call, ()):
            if swap in ties and swap.taken not in (row := chosen[swap.row]):
                row[row == swap.dropped] = swap.taken
        return chosen
