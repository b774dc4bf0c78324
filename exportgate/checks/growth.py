"""Whether an artifact has grown since the baseline: in size, or in what it loses against its own source."""

from collections.abc import Mapping, Sequence
from typing import Any

from exportgate.checks.budget import Budgets
from exportgate.judge.evidence import Evidence
from exportgate.metrics.measure import Measure, Metric
from exportgate.pipelines.probe import Probe
from exportgate.reports import snapshot
from exportgate.reports.baseline import is_same_source
from exportgate.run.run import CellRun

# Where there is no budget on the value itself: by what share of the baseline's a size, and a loss, may grow.
SIZE_GROWTH, LOSS_GROWTH = 0.05, 1.0
_SIZE = Metric("size_mb", budget="size_mb")
_INPUTS = {snapshot.BUILTIN: "the built-in inputs", snapshot.OWN: "your inputs"}
_CURE = "Save the baseline again from the export as it was, with today's inputs, and then make the change."


class Growth:
    def __init__(self, run: CellRun, evidence: Evidence) -> None:
        self._run, self._evidence = run, evidence
        self._old: Mapping[str, Any] = run.cell.recorded or {}
        # For the report: each value then and now.
        self._rows: list[dict[str, object]] = []

    def measures(self) -> list[Measure]:
        """Return each value with its limit. A budget on the value itself takes the place of the default growth."""
        measures = self._size_measures()
        groups = snapshot.scored_groups(self._run)
        if snapshot.OWN in self._old["scores"] and snapshot.OWN not in groups:
            self._cannot_compare("its loss on your inputs", "the model no longer has any")
        for group, probes in groups.items():
            measures += self._budget_measures(probes)
            measures += self._loss_measures(group, probes)
        self._evidence.details["against_baseline"] = self._rows
        return measures

    def _size_measures(self) -> list[Measure]:
        budgets, measures = self._run.budgets, []
        now = self._run.artifact.bytes / 1e6
        if "size_mb" in budgets:
            measures.append(Measure(_SIZE, now, budgets["size_mb"], "your budget size_mb"))
        if "bytes" not in self._old["artifact"]:
            self._cannot_compare("its size", "the baseline has none that holds for these files")
            return measures
        before = self._old["artifact"]["bytes"] / 1e6
        self._rows.append({"metric": "size_mb", "baseline": before, "now": now})
        if "max_size_growth" in budgets or "size_mb" not in budgets:
            growth = budgets.get("max_size_growth", SIZE_GROWTH)
            basis = f"it was {before:.3g}, and max_size_growth is {growth:g}"
            measures.append(Measure(_SIZE, now, (1 + growth) * before, basis))
        return measures

    def _budget_measures(self, probes: Sequence[Probe]) -> list[Measure]:
        """Return the user's own budgets on quality, judged as the `quality` suite judges them."""
        budgets = self._run.budgets
        if not any(metric.budget in budgets for metric in self._run.model.source.task.head.metrics):
            return []
        sample = Budgets(self._run, probes).judge()
        own = [measure for measure in sample.measures if measure.metric.budget in budgets]
        for measure in own:
            if not measure.settled:
                self._evidence.doubts.append(f"On {sample.score.inputs} inputs, {measure}.")
        return [measure for measure in own if measure.settled]

    def _loss_measures(self, group: str, probes: Sequence[Probe]) -> list[Measure]:
        stored = self._old["scores"].get(group)
        same_probes = self._scored_before(stored, probes, group) if stored else []
        if not stored or not same_probes:
            if any(map(self._has_growth_limit, snapshot.scored_metrics(self._run))):
                self._cannot_compare(f"its loss on {_INPUTS[group]}", "the baseline has no score on the same ones")
            return []
        if added := len(probes) - len(same_probes):
            self._evidence.not_checked.append(f"the growth in loss on {added} of your inputs, which the baseline lacks")
        score = self._run.answers.scored(same_probes)
        growth = self._run.budgets.get("max_loss_growth", LOSS_GROWTH)
        where = " on your inputs" if group == snapshot.OWN else ""
        measures = []
        for metric in snapshot.scored_metrics(self._run):
            if metric not in score.values or metric.name not in stored["values"]:
                continue
            before, now = stored["values"][metric.name], score.values[metric]
            self._rows.append({"metric": metric.name + where, "baseline": before, "now": now})
            if self._has_growth_limit(metric):
                # Among few positions, each near-tie moves a share by several per cent.
                chance = max(metric.noise or 0, 3 / score.count if metric.counted else 0)
                loss = (1 + growth) * metric.loss(before) + chance
                limit = metric.best - loss if metric.best else loss
                basis = f"it was {before:.3g}{where}, and max_loss_growth is {growth:g}"
                measures.append(Measure(metric, now, limit, basis))
        return measures

    def _scored_before(self, stored: Mapping[str, Any], probes: Sequence[Probe], group: str) -> Sequence[Probe]:
        """Return today's probes for exactly the inputs that a stored score is of. There are none if any has gone."""
        ids = stored.get("inputs", "").split()
        known = snapshot.find_inputs(ids, probes)
        if ids and len(known) == len(ids):
            return list(known.values())
        # A new tokenizer gives the same file's inputs other ids, and the built-in inputs have none.
        same_file = group == snapshot.BUILTIN or self._old["provenance"].get("inputs") == self._run.provenance["inputs"]
        same_count = len(ids) in (0, len(probes))
        return probes if same_file and same_count and stored["kind"] == snapshot.kind_of(probes) else []

    def _has_growth_limit(self, metric: Metric) -> bool:
        budgets = self._run.budgets
        # The error has no budget of its own, and follows those on quality.
        followed = [metric] if metric.budget else self._run.model.source.task.head.metrics
        return "max_loss_growth" in budgets or not any(each.budget in budgets for each in followed)

    def _cannot_compare(self, what: str, why: str) -> None:
        """It is a doubt if anything that shapes the artifact has changed. Otherwise the grid only lists it."""
        if self._is_same_export():
            self._evidence.compared += 1
            self._evidence.not_checked.append(f"the growth of {what}, since {why}. The export has not changed")
        else:
            self._evidence.doubts.append(f"The growth of {what} is unknown, since {why}. {_CURE}")

    def _is_same_export(self) -> bool:
        old, now = self._old["provenance"], self._run.provenance
        if not is_same_source(old, now) or old.get("libraries") != now["libraries"]:
            return False
        if old.get("files") == now["files"]:
            return True
        if not self._old.get("by_other_exporters"):
            return False
        # Those wrote other bytes for the same export, and had fewer options.
        same_options = all(now["options"].get(name) == value for name, value in old.get("options", {}).items())
        return bool(now["chain"]) and old.get("chain") == now["chain"] and same_options
