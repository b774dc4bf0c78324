"""Looks for the smallest probe that fails. hypothesis would shrink only the probes that it has drawn."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace

from exportgate.judge.matching import WrongAnswer
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import PAD
from exportgate.probes.probe_maker import ProbeMaker

_MOST_ATTEMPTS = 120
# A fault that shows at this length or less is not about a range of lengths.
_SHORTEST_RANGE = 3


@dataclass(frozen=True)
class Shrunk:
    """The simplest failing probe that was found, with what is wrong with its answer."""

    probe: Probe
    wrong: WrongAnswer
    # Whether every simpler probe passes. If not, the search ran out of attempts.
    is_smallest: bool


def shrink(
    probe: Probe, wrong: WrongAnswer, attempt: Callable[[Probe], WrongAnswer | None], pads_only_left: bool
) -> Shrunk:
    """Return the simplest probe that fails, by taking the first simpler one that fails and starting again from that.

    `attempt` returns what is wrong with the answer to a probe, or None if it passes.
    """
    tried = {probe}
    while len(tried) <= _MOST_ATTEMPTS:
        for simpler in probe.simpler(wrong.first, pads_only_left):
            if simpler in tried:
                continue
            tried.add(simpler)
            if also_wrong := attempt(simpler):
                probe, wrong = simpler, also_wrong
                break
        else:
            return Shrunk(probe, wrong, is_smallest=True)
    return Shrunk(probe, wrong, is_smallest=False)


def last_wrong_length(
    probe: Probe, maker: ProbeMaker, longest: int | None, attempt: Callable[[Probe], WrongAnswer | None]
) -> int | None:
    """Return the length at which a fault ends again, for one plain row that is wrong while the longest is right."""
    plan = probe.plan
    is_plain_text = not probe.items and plan is not None and len(plan.steps) == 1 and not plan.images
    if plan and not (is_plain_text and PAD not in plan.rows[0] and not any(plan.gaps)):
        return None
    wrong = plan.width if plan else probe.longest
    if not longest or probe.batch > 1 or probe.padded or not _SHORTEST_RANGE < wrong < longest:
        return None

    def is_right(length: int) -> bool:
        longer = replace(maker.batch(probe.name, length), output=probe.output, transforms=probe.transforms)
        return attempt(longer) is None

    if not is_right(longest):
        return None
    return bisect.bisect_left(range(longest), True, lo=wrong + 1, key=is_right) - 1
