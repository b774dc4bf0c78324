"""Finds the first plan on a path that meets the budgets, in few trials. Their predicted costs say where to look."""

import math
from collections.abc import Callable, Sequence

_MOST_TRIALS = 8
# A plan is good enough once no other could be smaller by this share, or once it uses this much of what it may.
_CLOSE, _USED = 0.01, 0.9
_AIM = 0.95


def first_within(
    sizes: Sequence[float], costs: Sequence[float], load: Callable[[int], float], failed: dict[int, float]
) -> int:
    """The number of a plan whose `load` is at most 1, after those that have `failed`. The last needs no trial."""
    loads, low, high = dict(failed), max(failed, default=-1), len(sizes) - 1
    for _ in range(_MOST_TRIALS):
        if sizes[high] - sizes[low + 1] <= _CLOSE * sizes[high] or loads.get(high, 0) >= _USED:
            break
        number = _guess(sizes, costs, loads, low, high) if loads else 0
        loads[number] = load(number)
        low, high = (low, number) if loads[number] <= 1 else (number, high)
    return high


def _guess(sizes: Sequence[float], costs: Sequence[float], loads: dict[int, float], low: int, high: int) -> int:
    between = range(low + 1, high)
    known = [(costs[n], loads[n]) for n in (low, high) if 0 < loads.get(n, 0) < math.inf and 0 < costs[n] < math.inf]
    # A score that counts mistakes may be 0, which says nothing of how much room there is.
    if not known or loads.get(high) == 0:
        return min(between, key=lambda number: abs(math.log(sizes[number] ** 2 / sizes[low] / sizes[high])))
    # The load goes by a power of the cost: the first for KL and a cosine, and about the half for a share of mistakes.
    (cost, found), (other_cost, other) = known[0], known[-1]
    power = math.log(found / other) / math.log(cost / other_cost) if cost > other_cost and found > other else 1
    # While every trial fails, each reaches further than the last.
    reach = 2.0 ** -max(0, len(loads) - 2) if high not in loads else 1
    wanted = cost * reach * (_AIM / found) ** (1 / max(power, 0.25))
    return next((number for number in between if costs[number] <= wanted), high - 1)
