"""The assertions that suites make about answers. Each records what it measured, and says what was expected."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from exportgate.assertions.diagnosis import Attempt, Mismatch, Wrong
from exportgate.cells.run import CellRun
from exportgate.cells.runner import Runner
from exportgate.cells.scoring import scored
from exportgate.core.errors import Refused
from exportgate.parity.answer import Answer
from exportgate.parity.evidence import Evidence, Measure
from exportgate.parity.metrics import Comparison, by_layer, common_steps, compare, inner_errors, scale
from exportgate.parity.policy import Policy
from exportgate.tasks import Probe

Judged = tuple[Comparison, list[Measure]]
Replay = Callable[[Probe], Answer]
Judging = Callable[[Probe, Replay, Policy], Judged]
# Enough for a cache that is rounded to 8 bits each time that it is written.
_CACHE_CHANGE = 0.02


class Judge:
    def __init__(self, run: CellRun, evidence: Evidence) -> None:
        self._run, self._evidence = run, evidence

    def assert_none(self, problems: Iterable[str], among: int = 1) -> None:
        """`among` is how many things were looked at."""
        self._evidence.add(among, {})
        if found := list(problems):
            more = [f"... and {len(found) - 4} more"] if len(found) > 4 else []
            raise AssertionError("\n".join(found[:4] + more))

    def assert_within(self, *measures: Measure) -> None:
        self._evidence.add(0, {measure.name: measure.value for measure in measures}, measures)
        self.assert_none((str(measure) for measure in measures if not measure.holds), len(measures))

    def record(self, **metrics: float) -> None:
        self._evidence.add(0, metrics)

    def record_layers(self) -> None:
        """The error in each layer, for the report. An artifact that raises is left to the assertions."""
        run, probe = self._run, self._run.probes.smallest
        with suppress(Refused):
            if run.tapped:
                run.unload()
            ours = run.runner.trace(probe) if run.tapped else run.runner.cache(probe)
            self._evidence.details["by_layer"] = by_layer(inner_errors(ours, run.reference.layers(probe, run.tapped)))

    def assert_matches_reference(self, probes: Sequence[Probe]) -> None:
        """Both sides get the same tokens in the same steps, and every position is compared."""
        self._assert_all(probes, self._against_reference)

    def assert_matches_itself(self, probes: Sequence[Probe]) -> None:
        """The artifact answers as it does to each row alone, unpadded and in one step."""
        self._assert_all(probes, self._against_itself)

    def assert_cache_keeps_its_past(self, probes: Sequence[Probe]) -> None:
        """The last probe goes on from the first, and its further steps only add to the cache.

        This holds at any precision, even where rounding hides it in the logits.
        """
        before, after = (self._run.runner.cache(probe) for probe in (probes[0], probes[-1]))
        # A layer that keeps only a window of a few tokens has moved its entries, and is left to the other checks.
        grown = [name for name in before if len(after[name]) > len(before[name])]
        self.record(cached_tensors=len(grown))
        for name in grown:
            change = scale(after[name][: len(before[name])] - before[name]).max() / max(scale(before[name]).max(), 1e-9)
            self.assert_within(
                Measure("cache_change", float(change), _CACHE_CHANGE, f"in the earlier entries of {name}")
            )

    def assert_same(self, probe: Probe, first: Answer, second: Answer, what: str) -> None:
        """Two answers of one artifact to one probe."""
        if not np.isfinite(first.sketch).all():
            raise AssertionError(f"The output for {probe.name} is not finite ({probe.describe()}).")
        error = compare(second, first).metrics()["max_error"]
        self.assert_within(Measure("change", error, 1e-5, f"{what}, against the first answer"))

    def assert_within_budget(self, probes: Sequence[Probe]) -> None:
        score = scored(self._run, probes)
        metrics = score.metrics
        measures = self._run.policy.lossy(metrics, score.count, self._run.subject.task.BUDGETS)
        self._evidence.add(score.count, metrics, measures)
        self._evidence.details |= {"examples": list(score.examples)} if score.examples else {}
        if over := [str(measure) for measure in measures if not measure.holds]:
            texts = [{k: v for k, v in example.items() if k != "image"} for example in score.examples[:3]]
            lines = [f"  {label + ':':<12}{text[:200]!r}" for example in texts for label, text in example.items()]
            raise AssertionError("\n".join([f"{self._kind_of_loss(metrics)}: {'; '.join(over)}.", *lines]))

    def assert_generates_alike(self, probes: Sequence[Probe]) -> None:
        """A first differing token is a fault unless the reference all but tied it with its own."""
        for probe in probes:
            ours, theirs, same = self._generate(probe)
            self._evidence.add(same, {"distinct_tokens": len(set(theirs.labels.tolist()))})
            if same == min(len(ours.labels), len(theirs.labels)):
                continue
            scores, token, expected = theirs.logits[same], ours.labels[same], theirs.labels[same]
            gap = (scores[expected] - scores[token]) / max(scale(scores), 1e-3) if token < len(scores) else np.inf
            # Each of the two scores may be off by the limit.
            limit = 2 * _largest_error(self._run.policy.broken(probe, compare(theirs, theirs)))
            tie = Measure("tie_gap", float(gap), limit, "a near-tie")
            self._evidence.add(1, {tie.name: tie.value}, [tie])
            if not tie.holds:
                forced = probe.continued(theirs.labels[:same].tolist())
                summary = f"Generated token {same + 1} is id {token}, and the reference's is {expected}: {tie}"
                raise Mismatch(forced, Wrong(summary), self._attempt(self._against_reference))

    def assert_stops_alike(self, probes: Sequence[Probe]) -> None:
        """Where the two say the same, they end in the same place. Each uses the end tokens in its own folder."""
        stops = 0
        for probe in probes:
            ours, theirs, same = self._generate(probe)
            stopped = [len(answer.labels) == same and len(answer.tokens) > same for answer in (ours, theirs)]
            stops += stopped[1]
            self._evidence.add(max(same, 1), {"stops_reached": stops})
            if stopped[0] != stopped[1]:
                ends, goes_on = ("artifact", "reference") if stopped[0] else ("reference", "artifact")
                raise AssertionError(
                    f"On {probe.name}, the {ends} stops at token {same} (id {ours.labels[same - 1]}) "
                    f"and the {goes_on} does not. Compare eos_token_id in the two generation configs."
                )

    def _generate(self, probe: Probe) -> tuple[Answer, Answer, int]:
        """Both replies, and for how many tokens they agree."""
        theirs = self._run.reference.answer(probe)
        try:
            ours = self._run.replay(probe)
        except Refused as error:
            forced = probe.continued(theirs.labels[:-1].tolist())
            raise Mismatch(forced, Wrong(str(error)), self._attempt(self._against_reference)) from None
        same = common_steps(ours, theirs)
        # NaN would pick token 0, by chance the right one.
        if not np.isfinite(ours.logits[:same]).all():
            raise AssertionError(f"The logits are not finite while generating from {probe.name}.")
        return ours, theirs, same

    def _kind_of_loss(self, metrics: Mapping[str, float]) -> str:
        policy = self._run.policy
        if policy.precision.twin is None:
            return "Over budget (with no known recipe, broken cannot be told from lossy)"
        if policy.unexplained() or not np.isfinite(metrics["max_error"]):
            return f"Broken ({policy.precision.name} does not explain the error)"
        if rate := next((rate for rate in ("cer", "wer") if metrics.get(rate) == 0), None):
            return f"Over budget, as the original is (the two read alike, so the {rate.upper()} is the model's own)"
        return f"Lossy, not broken ({policy.precision.name} explains the error; widen the budget or use more bits)"

    def _against_reference(self, probe: Probe, replay: Replay, policy: Policy) -> Judged:
        expected = self._run.reference.answer(probe)
        found = compare(replay(probe), expected)
        return found, policy.broken(probe, found)

    def _against_itself(self, probe: Probe, replay: Replay, policy: Policy) -> Judged:
        reference = self._run.reference
        alone = np.concatenate([replay(row).sketch for row in probe.plain()])
        if not np.isfinite(alone).all():
            raise Refused("the output is not finite")
        # Whatever difference the plan makes to the original, as across a RoPE switch, it may make here too.
        expected = reference.answer(probe)
        effect = expected.sketch - np.concatenate([reference.answer(row).sketch for row in probe.plain()])
        found = compare(replay(probe).sketch_only(), replace(expected.sketch_only(), sketch=alone + effect))
        return found, policy.inconsistent(probe, found)

    def _assert_all(self, probes: Sequence[Probe], judged: Judging) -> None:
        attempt = self._attempt(judged, self._evidence)
        self.record(cases=len(probes))
        for probe in probes:
            if wrong := attempt(probe, self._run.runner):
                raise Mismatch(probe, wrong, self._attempt(judged))

    def _attempt(self, judged: Judging, evidence: Evidence | None = None) -> Attempt:
        subject = "its own when fed plainly" if judged == self._against_itself else "the reference's"
        # Shrinking tries a hundred probes, which is too many to draw more twins for.
        policy = self._run.policy if evidence else replace(self._run.policy, redrawn=None)

        def attempt(probe: Probe, runner: Runner) -> Wrong | None:
            try:
                found, measures = judged(probe, self._run.replay if evidence else runner.replay, policy)
            except Refused as error:
                return Wrong(str(error))
            if evidence:
                worst = evidence.worst
                evidence.add(len(found.errors), found.metrics(), measures)
                if evidence.worst is not worst:
                    curve = {"probe": probe.name, "limit": _largest_error(measures), "points": found.by_position()}
                    evidence.details["by_position"] = curve
            if not (over := [measure for measure in measures if not measure.holds]):
                return None
            limit = _largest_error(measures)
            if not np.isfinite(found.errors).all():
                return Wrong(f"there is NaN or infinity in {found.output}", found.first_over(1e300))
            return Wrong(f"the values of {found.output} differ from {subject}: {over[0]}", found.first_over(limit))

        return attempt


def _largest_error(measures: Iterable[Measure]) -> float:
    return next(measure.limit for measure in measures if measure.name == "max_error")
