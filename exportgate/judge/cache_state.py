"""What an artifact's cache keeps from step to step. This holds at any precision, even where the logits hide it."""

from collections.abc import Mapping, Sequence

from exportgate.core.arrays import Array
from exportgate.graphs.ports import is_replaced
from exportgate.judge.evidence import Evidence
from exportgate.metrics.comparison import scale
from exportgate.metrics.measure import Measure, Metric
from exportgate.pipelines.probe import Probe
from exportgate.plan.answers import Answers
from exportgate.plan.probe_requests import Trace
from exportgate.plan.setup import Setup
from exportgate.plan.sides import ARTIFACT

Cache = Mapping[str, Array]
_CACHE_CHANGE = Metric("cache_change")
_STATE_CHANGE = Metric("state_change")
# Enough for a cache that is rounded to 8 bits each time that it is written.
_CACHE_LIMIT = 0.02
_STATE_LIMIT = 1e-5


def cache_keeps_its_past(setup: Setup, answers: Answers, probes: Sequence[Probe]) -> Evidence:
    """Further steps only add to the cache. The last of the probes is the first with such steps."""
    shorter, longer = probes[0], probes[-1]
    before, after = answers.get_all([Trace(ARTIFACT, shorter), Trace(ARTIFACT, longer)])
    # A layer that keeps only a window of a few tokens has moved its entries, and is left to the other checks.
    added = max(1, longer.size - shorter.size)
    grown = [name for name in before if len(after[name]) >= len(before[name]) + added]
    evidence = Evidence() if grown else _nothing_grew(setup, longer, after)
    evidence.record(cached_tensors=len(grown))
    for name in grown:
        change = _relative_change(before[name], after[name][: len(before[name])])
        measure = Measure(_CACHE_CHANGE, change, _CACHE_LIMIT, f"in the earlier entries of {name}")
        evidence.merge(Evidence.of_measures(measure))
        if evidence.problems:
            break
    return evidence


def padding_leaves_state(setup: Setup, answers: Answers, probes: Sequence[Probe]) -> Evidence:
    """Steps of padding alone change no recurrent state. Each later probe is the first with such a step."""
    evidence = Evidence()
    if len(probes) < 2:
        return evidence
    before, *later = answers.get_all(Trace(ARTIFACT, probe) for probe in probes)
    names = [name for name in before if is_replaced(name)]
    if not names and _is_hidden(setup, before):
        return Evidence(not_checked=["its recurrent state over padding, which its runtime does not show"])
    if not names:
        return Evidence(doubts=["Its recurrent state was not seen. An export with it as ports would show it."])
    for after in later:
        for name in names:
            change = _relative_change(before[name], after[name])
            measure = Measure(_STATE_CHANGE, change, _STATE_LIMIT, f"in {name}, over padding")
            evidence.merge(Evidence.of_measures(measure))
            if evidence.problems:
                return evidence
    return evidence


def _relative_change(before: Array, after: Array) -> float:
    """Return the largest change in any row of a tensor, as a share of the size of its largest row."""
    return float(scale(after - before).max() / max(scale(before).max(), 1e-9))


def _is_hidden(setup: Setup, seen: Cache) -> bool:
    """Return whether the runtime keeps the cache inside and shows none of it. A cache in ports is never hidden."""
    return setup.capabilities.keeps_cache_inside and not seen


def _nothing_grew(setup: Setup, probe: Probe, seen: Cache) -> Evidence:
    """Return why no cached tensor was seen to grow during the probe, unless the source has none that grows."""
    decoder = setup.source.facts.decoder
    if decoder is None or all(is_replaced(name) for name in decoder.cache):
        return Evidence()
    if _is_hidden(setup, seen):
        return Evidence(not_checked=["its cache's earlier entries, which its runtime does not show"])
    windows = [size for size, kind in decoder.boundaries if kind == "window"]
    if seen and windows and probe.plan and min(windows) <= probe.plan.width:
        return Evidence(not_checked=[f"its cache's earlier entries, which a window of {min(windows)} moves"])
    doubt = (
        "Its logits agree, but no tensor of its cache was seen to grow, so the earlier entries were not "
        "compared. An export with its cache as ports, and room for 10 tokens, would settle it."
    )
    return Evidence(doubts=[doubt])
