"""The assertions that suites make about answers. Each counts what it compared, and says what was expected."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from exportgate.checks.budget import Budgets
from exportgate.checks.diagnosis import Wrong
from exportgate.checks.matching import MORE_BITS, AgainstItself, AgainstReference
from exportgate.checks.stopping import stop_findings
from exportgate.core.arrays import Array
from exportgate.core.errors import Inconclusive, NotChecked, Refused
from exportgate.core.findings import Findings
from exportgate.graphs.ports import is_replaced
from exportgate.judge.evidence import Evidence
from exportgate.judge.policy import FP32_LIMITS
from exportgate.metrics.answer import Answer
from exportgate.metrics.comparison import by_layer, common_steps, compare, inner_errors, relative_errors, scale
from exportgate.metrics.measure import MAX_ERROR, Measure, Metric
from exportgate.pipelines.probe import Probe
from exportgate.probes.groups import make_probes
from exportgate.run.answers import Answers
from exportgate.run.run import CellRun

# Enough for a cache that is rounded to 8 bits each time that it is written.
_CACHE_CHANGE = 0.02


class Judge:
    def __init__(self, run: CellRun, evidence: Evidence) -> None:
        self._run, self._evidence = run, evidence

    @property
    def _answers(self) -> Answers:
        return self._run.answers

    def assert_none(self, findings: Findings) -> None:
        self._evidence.compared += findings.compared
        self._evidence.doubts += filter(None, [findings.doubt])
        self._evidence.not_checked += findings.not_checked
        if found := list(findings.problems):
            more = [f"... and {len(found) - 4} more"] if len(found) > 4 else []
            raise AssertionError("\n".join(found[:4] + more))

    def assert_within(self, *measures: Measure) -> None:
        self._evidence.add(0, {measure.metric: measure.value for measure in measures}, measures)
        self.assert_none(Findings(len(measures), [str(measure) for measure in measures if not measure.holds]))

    def record(self, **values: float) -> None:
        self._evidence.record(**values)

    def note(self, words: str | None) -> None:
        """Have the grid show a few words beside the cell."""
        if words:
            self._evidence.details["note"] = words

    def record_layers(self) -> None:
        """The error in each layer, for the report. An artifact that raises is left to the assertions."""
        with suppress(Refused):
            self._evidence.details["by_layer"] = by_layer(inner_errors(*self._answers.layers()))

    def assert_matches_reference(self, probes: Sequence[Probe], original_too: bool = False) -> None:
        """Both sides get the same tokens in the same steps, and every position is compared.

        Where there is an exact twin, that is the reference, unless the `original_too` is asked for.
        """
        for answers in dict.fromkeys([*self._run.closest, *[self._answers] * original_too]):
            AgainstReference(answers).assert_all(probes, self._evidence)

    def assert_matches_far_off(self, probes: Sequence[Probe]) -> None:
        """Gaps in position_ids prove nothing of an artifact that ignores them, so that one gets a real long input."""
        if not probes:
            longest = self._answers.probes.coverage.longest
            raise NotChecked(f"positions past {longest}, since a real input up to its limit is too costly")
        if any(self._ignores_gaps(probe) for probe in probes):
            probes = self._far_without_gaps()
        if not probes:
            raise Inconclusive("It takes position_ids and does not read them. Raise probe_length to its limit.")
        self.assert_matches_reference(probes)

    def assert_matches_itself(self, probes: Sequence[Probe]) -> None:
        """The artifact answers as it does to each row alone, unpadded and in one step."""
        for answers in self._run.closest:
            AgainstItself(answers).assert_all(probes, self._evidence)

    def assert_cache_keeps_its_past(self, probes: Sequence[Probe]) -> None:
        """The last probe goes on from the first, and its further steps only add to the cache.

        This holds at any precision, even where rounding hides it in the logits.
        """
        before, after = (self._run.runner.cache(probe) for probe in (probes[0], probes[-1]))
        # A layer that keeps only a window of a few tokens has moved its entries, and is left to the other checks.
        added = max(1, probes[-1].size - probes[0].size)
        grown = [name for name in before if len(after[name]) >= len(before[name]) + added]
        self.record(cached_tensors=len(grown))
        if not grown:
            self._explain_unseen_growth(probes[-1], after)
        for name in grown:
            change = scale(after[name][: len(before[name])] - before[name]).max() / max(scale(before[name]).max(), 1e-9)
            basis = f"in the earlier entries of {name}"
            self.assert_within(Measure(Metric("cache_change"), float(change), _CACHE_CHANGE, basis))

    def assert_padding_leaves_state(self, probes: Sequence[Probe]) -> None:
        """The others go on from the first probe with steps of padding alone, which change no recurrent state."""
        for probe in probes[1:]:
            before, after = (self._run.runner.cache(each) for each in (probes[0], probe))
            names = list(filter(is_replaced, before))
            if not names and self._hides_cache(before):
                self._evidence.not_checked.append("its recurrent state over padding, which its runtime does not show")
                return
            if not names:
                self._evidence.doubts.append(
                    "Its recurrent state was not seen. An export with it as ports would show it."
                )
            for name in names:
                change = scale(after[name] - before[name]).max() / max(scale(before[name]).max(), 1e-9)
                self.assert_within(Measure(Metric("state_change"), float(change), 1e-5, f"in {name}, over padding"))

    def assert_same(self, probe: Probe, first: Answer, second: Answer, what: str) -> None:
        """Two answers of one artifact to one probe."""
        if not np.isfinite(first.sketch).all():
            raise AssertionError(f"The output for {probe.name} is not finite ({probe.describe()}).")
        error = compare(second, first).metrics()[MAX_ERROR]
        self.assert_within(Measure(Metric("change"), error, 1e-5, f"{what}, against the first answer"))

    def assert_last_position_alike(self, probes: Sequence[Probe]) -> None:
        alone, every = self._run.runner.last_logits(probes)
        error = float(relative_errors(alone, every, scale(every)).max())
        basis = "the last position alone, against the same among all positions"
        self.assert_within(Measure(Metric("change"), error, FP32_LIMITS[MAX_ERROR], basis))

    def assert_within_budget(self, probes: Sequence[Probe]) -> None:
        Budgets(self._run, probes).assert_within(self._evidence)

    def assert_generates_alike(self, probes: Sequence[Probe]) -> None:
        """A first differing token is a fault unless the reference all but tied it with its own."""
        for probe in probes:
            ours, theirs, same = self._generate(probe)
            self._evidence.add(same, {Metric("distinct_tokens"): len(set(theirs.labels.tolist()))})
            if same == min(len(ours.labels), len(theirs.labels)):
                continue
            tie = self._tie(probe, theirs, same, token := ours.labels[same])
            self._evidence.add(1, {tie.metric: tie.value}, [tie])
            summary = f"Generated token {same + 1} is id {token}, and the reference's is {theirs.labels[same]}"
            if not tie.holds:
                forced = probe.continued(theirs.labels[:same].tolist())
                raise AgainstReference(self._run.closest[0]).mismatch(forced, Wrong(f"{summary}: {tie}"))
            if tie.in_doubt:
                self._evidence.doubts.append(
                    f"{summary}. That is no near-tie, but rounding could explain it. {MORE_BITS}"
                )

    def assert_stops_alike(self, probes: Sequence[Probe]) -> None:
        """Made to say any end token of either side, both stop. Each uses the end tokens in its own folder."""
        findings = stop_findings(self._run, probes[0])
        self.record(stops_reached=findings.compared)
        self.assert_none(findings)

    def _ignores_gaps(self, probe: Probe) -> bool:
        if not probe.sensitive:
            return False
        near = replace(probe, plan=probe.plan and replace(probe.plan, gaps=()))
        try:
            return np.array_equal(self._run.runner.replay(probe).sketch, self._run.runner.replay(near).sketch)
        except Refused:
            # The comparison with the reference reports it, with a diagnosis.
            return False

    def _far_without_gaps(self) -> list[Probe]:
        """Return the far probes of an artifact with no position_ids. There are none if they would be too costly."""
        run = self._run
        traits = replace(run.artifact.traits, takes_positions=False)
        arguments = self._answers.source.facts, run.artifact.limits, traits, run.cell.model.probe_length
        return run.launcher.run("drawing probes", make_probes, *arguments, run.run_config.seed).among(["far"])

    def _hides_cache(self, seen: Mapping[str, Array]) -> bool:
        """Return whether the runtime keeps the cache inside and shows none of it. A cache in ports is never hidden."""
        wiring = self._run.artifact.wiring.decoder
        return bool(wiring and wiring.stateful and not seen)

    def _explain_unseen_growth(self, probe: Probe, seen: Mapping[str, Array]) -> None:
        """Record why no cached tensor was seen to grow during the probe, unless the source has none that grows."""
        decoder = self._answers.source.facts.decoder
        if decoder is None or all(map(is_replaced, decoder.cache)):
            return
        windows = [size for size, kind in decoder.boundaries if kind == "window"]
        if self._hides_cache(seen):
            self._evidence.not_checked.append("its cache's earlier entries, which its runtime does not show")
        elif seen and windows and probe.plan and min(windows) <= probe.plan.width:
            self._evidence.not_checked.append(f"its cache's earlier entries, which a window of {min(windows)} moves")
        else:
            self._evidence.doubts.append(
                "Its logits agree, but no tensor of its cache was seen to grow, so the earlier entries were not "
                "compared. An export with its cache as ports, and room for 10 tokens, would settle it."
            )

    def _tie(self, probe: Probe, theirs: Answer, step: int, token: int) -> Measure:
        """After a near-tie in a router, the scores are those of the reference when it chooses as the artifact did."""
        answers = self._run.closest[0]
        tie = answers.policy.tie(probe, theirs, step, token)
        if tie.holds or not answers.policy.ties:
            return tie
        forced = probe.continued(theirs.labels[:step].tolist())
        settled, _, _ = answers.policy.judge(forced, answers.actual(forced), answers.expected(forced))
        return answers.policy.tie(probe, settled, -1, token)

    def _generate(self, probe: Probe) -> tuple[Answer, Answer, int]:
        """Both replies, and for how many tokens they agree."""
        answers = self._run.closest[0]
        theirs = answers.reference.answer(probe)
        try:
            ours = answers.actual(probe)
        except Refused as error:
            forced = probe.continued(theirs.labels[:-1].tolist())
            raise AgainstReference(answers).mismatch(forced, Wrong(str(error))) from None
        same = common_steps(ours, theirs)
        # NaN would pick token 0, by chance the right one or a near-tie.
        if not np.isfinite(ours.logits[: same + 1]).all():
            raise AssertionError(f"The logits are not finite while generating from {probe.name}.")
        return ours, theirs, same
