"""The probes on both sides of each size that an artifact's graphs treat specially."""

from dataclasses import dataclass, replace

from exportgate.graphs.signature import SizeAxis, SizeThreshold
from exportgate.pipelines.probe import Probe
from exportgate.probes.probe_maker import ProbeMaker

# A graph with more thresholds than this has only its smallest ones probed.
_MOST_THRESHOLDS = 16
# A smaller batch is fed whatever it costs. `edges` has a batch of this many rows of text anyway.
_LARGE_BATCH = 17
# The drawn shapes and `edges` have many lengths below the ladder's first rung.
_FIRST_RUNG = 64


@dataclass(frozen=True)
class ThresholdProbes:
    """Further probes for one artifact."""

    # By the name of the group that they join.
    groups: dict[str, list[Probe]]
    # The thresholds that no probe can afford, in words.
    not_reached: list[str]


def threshold_probes(maker: ProbeMaker) -> ThresholdProbes:
    """Return probes around each of the artifact's thresholds, or a ladder of lengths if its graphs cannot be read."""
    thresholds = maker.traits.size_thresholds
    if thresholds is None:
        return ThresholdProbes({"edges": _ladder(maker)}, [])
    groups: dict[str, list[Probe]] = {}
    not_reached = []
    wanted = [threshold for threshold in thresholds if _needs_probes(maker, threshold)]
    for number, threshold in enumerate(sorted(wanted, key=lambda threshold: threshold.size)):
        if number >= _MOST_THRESHOLDS or not _is_affordable(maker, threshold):
            not_reached.append(str(threshold))
            continue
        for name, probes in _around(maker, threshold).items():
            groups.setdefault(name, []).extend(probes)
    return ThresholdProbes(groups, not_reached)


def _needs_probes(maker: ProbeMaker, threshold: SizeThreshold) -> bool:
    if threshold.axis is SizeAxis.LENGTH:
        return maker.is_untried_length(threshold.size)
    return maker.limits.max_batch is None or threshold.size <= maker.limits.max_batch


def _is_affordable(maker: ProbeMaker, threshold: SizeThreshold) -> bool:
    if threshold.axis is SizeAxis.LENGTH:
        return maker.affords_length(threshold.size)
    return threshold.size < _LARGE_BATCH or maker.affords_batch(threshold.size + 1)


def _around(maker: ProbeMaker, threshold: SizeThreshold) -> dict[str, list[Probe]]:
    if threshold.axis is SizeAxis.LENGTH:
        return maker.around_length(threshold.size)
    few = maker.few_rows()
    probes = []
    for count in (threshold.size - 1, threshold.size, threshold.size + 1):
        # Every row but the first is padded, and differs from the first and from its neighbours.
        rows = [0, *(1 + row % (few.batch - 1) for row in range(count - 1))]
        probes.append(replace(few.rows(rows), name=f"a batch of {count} rows"))
    return {"edges": probes}


def _ladder(maker: ProbeMaker) -> list[Probe]:
    """Return padded batches just past each power of two, and half way between those, where buckets usually begin."""
    if not maker.takes_tokens:
        return []
    rungs = []
    power = _FIRST_RUNG
    while power < maker.reach:
        rungs += [power, power * 3 // 2]
        power *= 2
    return [maker.padded_past(rung) for rung in rungs if rung < maker.reach]
