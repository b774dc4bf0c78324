"""The questions of a diagnosis, in order. Each is a further round of requests, which the one before it chooses."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from exportgate.core.errors import GateError, NotRecorded, Refused
from exportgate.core.precision import EXACT
from exportgate.diagnosis.baked_in import BakedInSearch
from exportgate.diagnosis.causes import candidates, missing_inputs
from exportgate.diagnosis.layers import first_wrong_layer
from exportgate.diagnosis.pattern import Trials, pattern
from exportgate.diagnosis.shrinking import Shrunk, last_wrong_length, shrink
from exportgate.judge.comparing import comparison
from exportgate.judge.evidence import Evidence, Mismatch
from exportgate.judge.files.weights import weights_match
from exportgate.judge.matching import WrongAnswer, try_again
from exportgate.metrics.comparison import by_layer, inner_errors
from exportgate.metrics.measure import Measure
from exportgate.pipelines.probe import Probe
from exportgate.plan.answers import Answers
from exportgate.plan.probe_requests import Feed, FollowCode, Trace
from exportgate.plan.readings import CompareHeldSettings, FindAdapter
from exportgate.plan.setup import ArtifactSetup
from exportgate.plan.sides import REFERENCE, ReferenceSide
from exportgate.probes.makers import probe_maker
from exportgate.run.executor import Executor

# A label, such as "smallest", and what was found.
Line = tuple[str, str]
# A `Feed.repeat` that no check uses, so that the failing probe is really fed again and not looked up.
_FED_AGAIN = 100
_MOST_SUSPECTS = 2


def diagnose(setup: ArtifactSetup, executor: Executor, mismatch: Mismatch, evidence: Evidence) -> list[Line]:
    """Return the lines to show below a failure, and add the error in each layer to its evidence.

    A diagnosis that breaks off does not hide the failure.
    """
    lines = []
    try:
        for line in _Diagnosis(setup, executor, mismatch, evidence).lines():
            lines.append(line)
    except NotRecorded:
        lines.append(("stopped", "the rest of the diagnosis needs the source itself, and not a recording of it"))
    except (GateError, Refused) as error:
        lines.append(("stopped", f"the diagnosis could not go on: {error}"))
        executor.unload()
    return lines


@dataclass(frozen=True)
class _Diagnosis:
    """The diagnosis of one wrongly answered probe."""

    setup: ArtifactSetup
    executor: Executor
    mismatch: Mismatch
    evidence: Evidence

    def lines(self) -> Iterator[Line]:
        """Yield each finding as it is made. One that explains the failure ends the diagnosis."""
        probe = self.mismatch.probe
        wrong = self._attempt(probe, repeat=_FED_AGAIN)
        if wrong is None:
            yield "pattern", "it did not fail when fed again, so it depends on chance or on earlier calls"
            return
        # A change that only makes an artifact agree with itself explains nothing.
        if not self.mismatch.against_itself and (cause := self._missing_adapter() or self._common_mistake()):
            yield "cause", cause
            return

        if cause := self._missing_input() or self._baked_in(wrong):
            yield "cause", cause
            return
        faults, oddities = self._in_the_file()
        if faults:
            yield from (("suspect", fault) for fault in faults)
            return
        yield from (("suspect", oddity) for oddity in oddities)

        is_recorded = self.setup.source.is_recorded
        attempt = partial(self._attempt_if_recorded, broken=wrong.measure)
        shrunk = shrink(probe, wrong, attempt, self.setup.capabilities.limits.padding == "left")
        if shrunk.is_smallest and not is_recorded:
            yield "smallest", shrunk.probe.describe()
            yield "pattern", "; ".join(pattern(shrunk.probe, self.setup.source.facts, self._trials(shrunk, attempt)))
        else:
            yield "smallest", f"{shrunk.probe.describe()} (a smaller one may exist)"
        if shrunk.wrong.first is not None:
            yield "where", self._first_wrong_layer(shrunk.probe)
        yield "optimiser", self._without_optimisation(shrunk)

    def _attempt(
        self, probe: Probe, repeat: int = 0, mismatch: Mismatch | None = None, broken: Measure | None = None
    ) -> WrongAnswer | None:
        """Return what is wrong with the answer to another probe, or None if it passes.

        Its answers are then dropped, since those of a hundred attempts would not fit in memory.
        """
        judged_as = mismatch or self.mismatch
        with self.executor.interleaving(), self.executor.forgetting():
            return self.executor.settle(lambda answers: try_again(answers, judged_as, probe, repeat, broken))

    def _attempt_if_recorded(self, probe: Probe, broken: Measure | None) -> WrongAnswer | None:
        """Return the same as `_attempt`, and None for a probe that a recording has no answer to."""
        with suppress(NotRecorded):
            return self._attempt(probe, broken=broken)
        return None

    def _trials(self, shrunk: Shrunk, attempt: Callable[[Probe], WrongAnswer | None]) -> Trials:
        """Return what further probes show of the smallest one that fails, so that no hint rests on its shape alone."""
        probe = shrunk.probe
        against_rows_alone = replace(self.mismatch, against_itself=True)
        needs_batch = probe.batch > 1 and self._attempt(probe, mismatch=against_rows_alone) is not None
        if attempt(probe.reworded()) is None:
            return Trials(needs_batch, depends_on_content=True)
        facts, limits = self.setup.source.facts, self.setup.capabilities.limits
        last = last_wrong_length(probe, probe_maker(facts, limits), self.setup.probes.coverage.longest, attempt)
        return Trials(needs_batch, last_wrong_length=last)

    def _missing_input(self) -> str | None:
        """Return the input that the graph lacks, in words, if that explains the failure."""
        setup = self.setup
        against_reference = replace(self.mismatch, against_itself=False)
        for lack in missing_inputs(self.mismatch.probe, setup.artifact.wiring, setup.source.facts):
            fails = self._attempt(lack.shows_it, mismatch=against_reference) is not None
            if fails and self._attempt(lack.allows_for_it, mismatch=against_reference) is None:
                return lack.cause
        return None

    def _in_the_file(self) -> tuple[list[str], list[str]]:
        """Return what reading a GGUF file shows to be wrong with it, and the keys that are only unusual."""
        if not self.setup.artifact.runtime.is_gguf:
            return [], []
        metadata = self.executor.fetch(CompareHeldSettings("model"))
        of_weights: list[str] = []
        with suppress(NotRecorded):
            of_weights = self.executor.settle(partial(weights_match, self.setup)).problems
        # The context length changes no answer.
        of_metadata = [problem for problem in metadata.problems if ".context_length " not in problem]
        faults = [fault.removesuffix(".") for fault in (*of_metadata[:_MOST_SUSPECTS], *of_weights[:1])]
        return faults, list(metadata.notes[:_MOST_SUSPECTS])

    def _baked_in(self, wrong: WrongAnswer) -> str | None:
        """Return the branch or the size that a trace has baked into the export of a user's module, in words."""
        facts, probes = self.setup.source.facts.module, self.setup.probes
        if facts is None:
            return None
        search = BakedInSearch(
            facts,
            attempt=partial(self._attempt, mismatch=replace(self.mismatch, against_itself=False)),
            path_of=lambda probe: self.executor.fetch_once(FollowCode(REFERENCE, probe)),
        )
        failing = self.mismatch.probe
        if search.attempt(failing) is None:
            return None
        rows_alone = [row for probe in probes.natural for row in probe.rows_alone()]
        others = [*probes.among(["edges", "drawn", "degenerate"]), *rows_alone]
        return search.branch(failing, others) or search.size(failing, wrong)

    def _missing_adapter(self) -> str | None:
        """Return what is wrong with the adapter in the artifact, or None if nothing is or the source has none.

        Its weights decide. Where they cannot tell, its answers do.
        """
        shares = self.executor.fetch(FindAdapter())
        if shares is None:
            return None
        if shares.changed and shares.settled:
            return shares.fault
        if self.executor.settle(self._answers_like_the_base):
            return "the adapter is missing: it answers as the bare base does. Merge the adapter before exporting"
        return None

    def _answers_like_the_base(self, answers: Answers) -> bool:
        """Return whether the artifact is much nearer to the base model than to the base with its adapter."""
        pairing = self.mismatch.pairing
        probe = pairing.natural[0]
        actual = pairing.actual(probe)
        try:
            from_base = comparison(answers, actual, Feed(ReferenceSide(without_adapter=True), probe))
        except (GateError, Refused):
            # The base may have no such output, and the artifact may not run at all.
            return False
        try:
            from_adapted = comparison(answers, actual, pairing.expected(probe))
        except Refused:
            # Only the base has an output of the artifact's shape.
            return True
        return bool(from_base.errors.mean() < from_adapted.errors.mean() / 2)

    def _common_mistake(self) -> str | None:
        """Return the first common mistake that explains the failure, in words."""
        setup = self.setup
        for cause, changed in candidates(self.mismatch.probe, setup.artifact.wiring, setup.source.facts):
            with suppress(NotRecorded):
                if self._attempt(changed) is None and self._fits_natural_input(changed):
                    return cause
        return None

    def _fits_natural_input(self, changed: Probe) -> bool:
        """Return whether natural input bears out a cause that makes the failing probe pass.

        On one token, many a change is no change. And a function of larger values makes any near miss look smaller.
        """
        probe, natural = self.mismatch.probe, self.mismatch.pairing.natural[0]
        if changed.tampering:
            return self._attempt(replace(natural, tampering=changed.tampering)) is None
        if changed.transforms == probe.transforms:
            return True
        untransformed = replace(natural, output=probe.output, plan=natural.plan if probe.plan else None)
        return self._attempt(untransformed) is not None

    def _first_wrong_layer(self, probe: Probe) -> str:
        """Return where the two sides part on a probe, in words, and add each layer's error to the evidence."""
        pairing = self.mismatch.pairing
        reference = replace(pairing.reference, taps=True)
        exact = self.executor.fetch(Trace(reference, probe))
        errors = inner_errors(self.executor.fetch(Trace(replace(pairing.artifact, taps=True), probe)), exact)
        self.evidence.details["by_layer"] = by_layer(errors)

        twin = pairing.precision.twin
        if twin is None:
            return first_wrong_layer(errors, None)
        if twin == EXACT:
            return first_wrong_layer(errors, {})
        rounded = self.executor.fetch(Trace(replace(reference, rounding=twin), probe))
        return first_wrong_layer(errors, inner_errors(rounded, exact))

    def _without_optimisation(self, shrunk: Shrunk) -> str:
        """Return whether the probe still fails with the runtime's graph optimisation off, in words."""
        if not self.setup.capabilities.optimisation_is_optional:
            return "this runtime's graph optimisation cannot be turned off, so it was not ruled out"
        pairing = self.mismatch.pairing
        unoptimised = replace(pairing, artifact=replace(pairing.artifact, optimised=False))
        if self._attempt(
            shrunk.probe, mismatch=replace(self.mismatch, pairing=unoptimised), broken=shrunk.wrong.measure
        ):
            return "the fault stays with graph optimisation off, so it is in the file"
        return "the fault goes away with graph optimisation off"
