"""Finds, in few trials, the first mix on a path that meets the budgets. The predicted costs say where to look.

The mixes are numbered from the smallest. A trial gives the fraction of its budgets that a mix uses, so a mix meets
them if that is at most 1.
"""

import math
from collections.abc import Callable, Mapping, Sequence

_MOST_TRIALS = 8
# The search ends once no untried mix is smaller than the best by more than this share of its size.
_CLOSE_IN_SIZE = 0.01
# It also ends once the best mix uses this fraction of its budgets.
_ENOUGH_USED = 0.9
# The fraction of the budgets that each guess aims at.
_AIM = 0.95
# The fraction is taken to grow as cost ** power, with a power of at least this.
_LEAST_POWER = 0.25


def first_within_budget(
    sizes: Sequence[float], costs: Sequence[float], try_mix: Callable[[int], float], failed: Mapping[int, float]
) -> int:
    """Return the number of a mix that meets the budgets, near the first that does. The last needs no trial.

    `try_mix` runs a trial. `failed` has the results of mixes that are known to fail, and the search starts after them.
    """
    used = dict(failed)
    last_failed = max(failed, default=-1)
    first_passed = len(sizes) - 1
    for _ in range(_MOST_TRIALS):
        most_to_save = sizes[first_passed] - sizes[last_failed + 1]
        if most_to_save <= _CLOSE_IN_SIZE * sizes[first_passed] or used.get(first_passed, 0) >= _ENOUGH_USED:
            break
        number = _next_guess(sizes, costs, used, last_failed, first_passed) if used else 0
        used[number] = try_mix(number)
        if used[number] <= 1:
            first_passed = number
        else:
            last_failed = number
    return first_passed


def _next_guess(
    sizes: Sequence[float], costs: Sequence[float], used: Mapping[int, float], last_failed: int, first_passed: int
) -> int:
    """Return the mix to try next, of those between the last that failed and the first that passed.

    `used` has the result of each trial so far, by the mix's number.
    """
    between = range(last_failed + 1, first_passed)
    informative = []
    for number in (last_failed, first_passed):
        if 0 < used.get(number, 0) < math.inf and 0 < costs[number] < math.inf:
            informative.append(number)
    # A score that counts mistakes may be 0, which says nothing of how much room there is.
    if not informative or used.get(first_passed) == 0:
        return _halfway_by_size(sizes, last_failed, first_passed)

    # The fraction goes by a power of the cost: 1 for KL and a cosine, and about a half for a share of mistakes.
    start = informative[0]
    end = informative[-1]
    power = 1.0
    if costs[start] > costs[end] and used[start] > used[end]:
        power = math.log(used[start] / used[end]) / math.log(costs[start] / costs[end])
    # While every trial fails, each reaches further than the last.
    reach = 1.0
    if first_passed not in used:
        reach = 2.0 ** -max(0, len(used) - 2)
    wanted_cost = costs[start] * reach * (_AIM / used[start]) ** (1 / max(power, _LEAST_POWER))
    for number in between:
        if costs[number] <= wanted_cost:
            return number
    return first_passed - 1


def _halfway_by_size(sizes: Sequence[float], low: int, high: int) -> int:
    """Return the mix between two others whose size is nearest to the geometric mean of theirs."""

    def distance(number: int) -> float:
        return abs(math.log(sizes[number] ** 2 / sizes[low] / sizes[high]))

    return min(range(low + 1, high), key=distance)
