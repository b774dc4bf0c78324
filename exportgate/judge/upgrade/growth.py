"""Whether an artifact has grown since the baseline: in size, or in what it loses against its own source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from exportgate.core.precision import PRECISIONS
from exportgate.judge.evidence import Evidence
from exportgate.judge.larger_samples import score_on
from exportgate.judge.quality import judge_sample
from exportgate.judge.upgrade import snapshot
from exportgate.metrics.measure import Measure, Metric
from exportgate.pipelines.probe import Probe
from exportgate.plan.answers import Answers
from exportgate.plan.provenance import is_same_source
from exportgate.plan.setup import ArtifactSetup
from exportgate.reports.baseline_answers import BUILTIN, OWN

# Where there is no budget on the value itself: by what share of the baseline's a size, and a loss, may grow.
SIZE_GROWTH = 0.05
LOSS_GROWTH = 1.0
# After a retrain, a loss within this share of its default budget passes, whatever it was before.
_NEGLIGIBLE_SHARE = 0.25
_SIZE = Metric("size_mb", budget="size_mb")
_INPUTS = {BUILTIN: "the built-in inputs", OWN: "your inputs"}
_CURE = "Save the baseline again from the export as it was, with today's inputs, and then make the change."


def no_worse(setup: ArtifactSetup, answers: Answers) -> Evidence:
    """Each value is within its limit. A budget on the value itself takes the place of the default growth."""
    growth = _Growth(setup, answers)
    measures = growth.size_measures()
    groups = snapshot.scored_groups(setup)
    if OWN in setup.baseline["scores"] and OWN not in groups:
        growth.cannot_compare("its loss on your inputs", "the model no longer has any")
    for group, probes in groups.items():
        measures += growth.budget_measures(probes)
        measures += growth.loss_measures(group, probes)
    growth.evidence.details["against_baseline"] = growth.rows
    growth.evidence.merge(Evidence.of_measures(*measures))
    return growth.evidence


@dataclass
class _Growth:
    """Gathers a cell's sizes and losses with the limits that its baseline sets."""

    setup: ArtifactSetup
    answers: Answers
    # What could not be compared, and why.
    evidence: Evidence = field(default_factory=Evidence)
    # For the report: each value then and now.
    rows: list[dict[str, object]] = field(default_factory=list)

    def size_measures(self) -> list[Measure]:
        """Return its size against its own budget, against the baseline's size, or both."""
        budgets = self.setup.budgets
        now = self.setup.artifact.bytes / 1e6
        measures = []
        if "size_mb" in budgets:
            measures.append(Measure(_SIZE, now, budgets["size_mb"], "your budget size_mb"))
        if "bytes" not in self.setup.baseline["artifact"]:
            self.cannot_compare("its size", "the baseline has none that holds for these files")
            return measures
        before = self.setup.baseline["artifact"]["bytes"] / 1e6
        self.rows.append({"metric": "size_mb", "baseline": before, "now": now})
        if "max_size_growth" in budgets or "size_mb" not in budgets:
            growth = budgets.get("max_size_growth", SIZE_GROWTH)
            basis = f"it was {before:.3g}, and max_size_growth is {growth:g}"
            measures.append(Measure(_SIZE, now, (1 + growth) * before, basis))
        return measures

    def budget_measures(self, probes: Sequence[Probe]) -> list[Measure]:
        """Return the user's own budgets on quality, judged as the `quality` suite judges them."""
        budgets = self.setup.budgets
        if not any(metric.budget in budgets for metric in self.setup.source.task.head.metrics):
            return []
        sample = judge_sample(self.setup, self.answers, probes)
        own = [measure for measure in sample.measures if measure.metric.budget in budgets]
        for measure in own:
            if not measure.settled:
                self.evidence.doubts.append(f"On {sample.score.inputs} inputs, {measure}.")
        return [measure for measure in own if measure.settled]

    def loss_measures(self, group: str, probes: Sequence[Probe]) -> list[Measure]:
        """Return its losses on a group of inputs, each with a limit that is grown from the baseline's."""
        metrics = snapshot.scored_metrics(self.setup)
        stored = self.setup.baseline["scores"].get(group)
        same_probes, share_kept = self._scored_before(stored, probes, group) if stored else ([], 0)
        if not stored or not same_probes:
            if any(self._has_growth_limit(metric) for metric in metrics):
                self.cannot_compare(f"its loss on {_INPUTS[group]}", "the baseline's score is mostly on other ones")
            return []
        if added := len(probes) - len(same_probes):
            self.evidence.not_checked.append(f"the growth in loss on {added} of your inputs, which the baseline lacks")

        score = score_on(self.setup, self.answers, same_probes)
        growth = self.setup.budgets.get("max_loss_growth", LOSS_GROWTH)
        where = " on your inputs" if group == OWN else ""
        measures = []
        for metric in metrics:
            if metric not in score.values or metric.name not in stored["values"]:
                continue
            before, now = stored["values"][metric.name], score.values[metric]
            self.rows.append({"metric": metric.name + where, "baseline": before, "now": now})
            if self._has_growth_limit(metric):
                basis = f"it was {before:.3g}{where}, and max_loss_growth is {growth:g}"
                limit = _grown(metric, before, growth, score.count, share_kept)
                limit = max(limit, self._negligible(metric), key=metric.loss)
                measures.append(Measure(metric, now, limit, basis))
        return measures

    def cannot_compare(self, what: str, why: str) -> None:
        """Record that a growth is unknown. That is a doubt if the export has changed, and otherwise only listed."""
        if self._is_same_export():
            self.evidence.compared += 1
            self.evidence.not_checked.append(f"the growth of {what}, since {why}. The export has not changed")
        else:
            self.evidence.doubts.append(f"The growth of {what} is unknown, since {why}. {_CURE}")

    def _scored_before(
        self, stored: Mapping[str, Any], probes: Sequence[Probe], group: str
    ) -> tuple[Sequence[Probe], float]:
        """Return today's probes for the inputs that a stored score is of, and the share of those that remain.

        There are none if most of them have gone.
        """
        ids = set(stored.get("inputs", "").split())
        remaining = [probe for probe in probes if not ids.isdisjoint(snapshot.input_ids(probe))]
        if ids and len(remaining) >= len(ids):
            return remaining, 1
        # A new tokenizer gives the same file's inputs other ids, and the built-in inputs have none.
        same_file = group == BUILTIN or snapshot.has_same_inputs(self.setup)
        same_count = len(ids) in (0, len(probes))
        if same_file and same_count and stored["kind"] == snapshot.kind_of(probes):
            return probes, 1
        if remaining and 2 * len(remaining) >= len(ids):
            return remaining, len(remaining) / len(ids)
        return [], 0

    def _negligible(self, metric: Metric) -> float:
        """Return the value up to which a loss is too small to have grown, by default and after a retrain.

        Rounding costs one model twice what it costs another of the same quality, or a more confident one.
        """
        is_retrained = not is_same_source(self.setup.baseline["provenance"], self.setup.provenance)
        if not is_retrained or not metric.defaults or "max_loss_growth" in self.setup.budgets:
            return metric.best
        default_budget = metric.defaults[PRECISIONS.index(self.setup.original.precision.name)]
        return metric.best + _NEGLIGIBLE_SHARE * (default_budget - metric.best)

    def _has_growth_limit(self, metric: Metric) -> bool:
        """Return whether a metric is held to the baseline's value, and not only to a budget of the user's."""
        budgets = self.setup.budgets
        # The error has no budget of its own, and follows those on quality.
        followed = [metric] if metric.budget else self.setup.source.task.head.metrics
        return "max_loss_growth" in budgets or not any(each.budget in budgets for each in followed)

    def _is_same_export(self) -> bool:
        """Return whether nothing that shapes the artifact has changed since the baseline."""
        old, now = self.setup.baseline["provenance"], self.setup.provenance
        if not is_same_source(old, now) or old.get("libraries") != now["libraries"]:
            return False
        if old.get("files") == now["files"]:
            return True
        if not self.setup.baseline.get("by_other_exporters"):
            return False
        # The exporters that made this baseline wrote other bytes for the same export, and had fewer options.
        same_options = all(now["options"].get(name) == value for name, value in old.get("options", {}).items())
        return bool(now["chain"]) and old.get("chain") == now["chain"] and same_options


def _grown(metric: Metric, before: float, growth: float, positions: int, share_kept: float) -> float:
    """Return the value of a metric whose loss has grown by a share, and by what chance explains.

    If only a share of the baseline's inputs is kept, all of its loss may have been on those.
    """
    # Among few positions, each near-tie moves a share by several per cent.
    chance = max(metric.noise or 0, 3 / positions if metric.counted else 0)
    loss = (1 + growth) * metric.loss(before) / share_kept + chance
    return metric.best - loss if metric.best else loss
