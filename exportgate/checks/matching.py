"""Holds an artifact's answers to probes against the reference's, or against its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from exportgate.checks.diagnosis import Mismatch, Wrong
from exportgate.core.errors import Refused
from exportgate.judge.evidence import Evidence
from exportgate.judge.policy import Policy, all_hold, fp32_measures, is_noise, largest_error
from exportgate.metrics.answer import Answer
from exportgate.metrics.comparison import Comparison, compare
from exportgate.metrics.measure import Measure
from exportgate.pipelines.probe import Probe
from exportgate.run.answers import Answers
from exportgate.run.runner import Runner

MORE_BITS = "The export that it was made from, or one with more bits, would show it."
Judged = tuple[Comparison, list[Measure]]
Replay = Callable[[Probe], Answer]


class Matching(ABC):
    def __init__(self, answers: Answers) -> None:
        self._answers = answers

    @property
    @abstractmethod
    def _other(self) -> str:
        """Whose values the artifact's are held against, in words."""

    @abstractmethod
    def _judged(self, probe: Probe, replay: Replay, policy: Policy[Probe]) -> Judged: ...

    def assert_all(self, probes: Sequence[Probe], evidence: Evidence) -> None:
        evidence.record(cases=len(probes))
        for probe in probes:
            try:
                found, measures = self._judged(probe, self._answers.actual, self._answers.policy)
            except Refused as error:
                raise self.mismatch(probe, Wrong(str(error))) from None
            worst = evidence.worst
            evidence.add(len(found.errors), found.metrics(), measures)
            if evidence.worst is not worst:
                curve = {"probe": probe.name, "limit": largest_error(measures), "points": found.by_position()}
                evidence.details["by_position"] = curve
            if wrong := self._wrong(found, measures):
                raise self.mismatch(probe, wrong)
            evidence.doubts += doubts(probe, measures)

    def mismatch(self, probe: Probe, wrong: Wrong) -> Mismatch:
        # A diagnosis tries a hundred probes, which is too many to draw more twins, or swap the two sides, for.
        reference, policy = self._answers.reference, self._answers.policy
        ties = policy.ties and replace(policy.ties, reroute=reference.rerouted)
        policy = replace(policy, redraws=False, reference=reference.answer, ties=ties)

        def attempt(other: Probe, runner: Runner) -> Wrong | None:
            try:
                return self._wrong(*self._judged(other, runner.replay, policy))
            except Refused as error:
                return Wrong(str(error))

        return Mismatch(probe, wrong, attempt, self._answers, isinstance(self, AgainstReference))

    def _wrong(self, found: Comparison, measures: Sequence[Measure]) -> Wrong | None:
        if not (over := [measure for measure in measures if not measure.holds]):
            return None
        if not np.isfinite(found.errors).all():
            return Wrong(f"there is NaN or infinity in {found.output}", found.first_over(1e300))
        summary = f"the values of {found.output} differ from {self._other}: {over[0]}"
        return Wrong(summary, found.first_over(largest_error(measures)))


class AgainstReference(Matching):
    @property
    def _other(self) -> str:
        return f"{self._answers.reference.name}'s"

    def _judged(self, probe: Probe, replay: Replay, policy: Policy[Probe]) -> Judged:
        expected = self._answers.reference.answer(probe)
        return policy.judge(probe, replay(probe), expected)[1:]


class AgainstItself(Matching):
    """Against each row alone, unpadded and in one step."""

    _other = "its own when fed plainly"

    def assert_all(self, probes: Sequence[Probe], evidence: Evidence) -> None:
        """Where the original differs from itself too, the artifact must differ from itself in the same way."""
        super().assert_all(probes, evidence)
        if not any(self._original_differs(probe) for probe in probes):
            return
        decoder = self._answers.source.facts.decoder
        why = "they change the original's answer too"
        if decoder and decoder.ignored:
            why = f"the original's forward takes no {' and '.join(decoder.ignored)}"
        unchecked = f"that padding and steps change no answer, since {why}"
        if unchecked not in evidence.not_checked:
            evidence.not_checked.append(unchecked)

    def _judged(self, probe: Probe, replay: Replay, policy: Policy[Probe]) -> Judged:
        rows = probe.rows_alone()
        alone = [replay(row) for row in rows]
        if not all(np.isfinite(each).all() for answer in alone for each in (answer.sketch, *answer.extras.values())):
            raise Refused("the output is not finite")
        ours, theirs = [replay(probe), *alone], self._both_ways(probe)
        found = _beyond_the_original(ours, theirs)
        if policy.ties and not all_hold(measures := policy.without_redraws.inconsistent(probe, found)):
            sides = zip([probe, *rows], ours, theirs, strict=True)
            found = _beyond_the_original(ours, [policy.ties.settle(*each, measures) for each in sides])
        return found, policy.inconsistent(probe, found)

    def _both_ways(self, probe: Probe) -> list[Answer]:
        """The reference's answer to the probe, and then to each of its rows fed plainly."""
        return [self._answers.reference.answer(each) for each in (probe, *probe.rows_alone())]

    def _original_differs(self, probe: Probe) -> bool:
        together, *rows = self._both_ways(probe)
        apart = _joined(together, rows)
        found = compare(together.sketch_only(), apart)
        if (ties := self._answers.policy.ties) and not is_noise(found):
            found = compare(ties.settle(probe, apart, together, fp32_measures(found)).sketch_only(), apart)
        return not is_noise(found)


def _joined(together: Answer, rows: Sequence[Answer]) -> Answer:
    extras = {name: np.concatenate([row.extras[name] for row in rows]) for name in together.extras}
    return replace(together.sketch_only(), sketch=np.concatenate([row.sketch for row in rows]), extras=extras)


def _beyond_the_original(ours: Sequence[Answer], theirs: Sequence[Answer]) -> Comparison:
    """Whatever difference the plan makes to the original, as across a RoPE switch, is no fault of the artifact's."""
    alone, apart = _joined(ours[0], ours[1:]), _joined(theirs[0], theirs[1:])
    if alone.sketch.shape != apart.sketch.shape:
        raise Refused(
            f"{apart.output} has shape {list(alone.sketch.shape)} for rows alone, not {list(apart.sketch.shape)}"
        )
    extras = {name: values + theirs[0].extras[name] - apart.extras[name] for name, values in alone.extras.items()}
    wanted = replace(apart, sketch=alone.sketch + theirs[0].sketch - apart.sketch, extras=extras)
    return compare(ours[0].sketch_only(), wanted)


def doubts(probe: Probe, measures: Sequence[Measure]) -> list[str]:
    why = f"On {probe.name}, its error is near that of unrelated outputs, but rounding could explain it. {MORE_BITS}"
    if not all(np.isfinite(measure.limit) for measure in measures):
        why = f"On {probe.name}, the reference overflows when it is rounded alike, so there is no limit. {MORE_BITS}"
    return [why] if any(measure.in_doubt for measure in measures) else []
