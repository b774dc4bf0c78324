"""Looks for the smallest probe that fails. hypothesis would shrink only the probes that it has drawn."""

from collections.abc import Callable
from dataclasses import dataclass

from exportgate.judge.matching import WrongAnswer
from exportgate.pipelines.probe import Probe

_MOST_ATTEMPTS = 120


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
