"""Both sides' answers to a cell's probes, and the order that keeps only one side in memory."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

from exportgate.core.arrays import Array
from exportgate.core.precision import EXACT, Precision, Rounding
from exportgate.judge.policy import FP32_LIMITS, Policy
from exportgate.judge.ties import Ties
from exportgate.metrics.answer import Answer
from exportgate.metrics.comparison import compare, require_responsive
from exportgate.metrics.measure import MEAN_KL
from exportgate.metrics.odds import Losses
from exportgate.models.source import SourceModel
from exportgate.pipelines.probe import Probe
from exportgate.probes.groups import Probes
from exportgate.run.reference import Reference
from exportgate.run.runner import Runner
from exportgate.scoring.scores import Scored, score_answers

# Above this many parameters, the reference and the artifact are never in memory together.
LARGE_MODEL = 300_000_000
_MOST_TIED = 20


@dataclass(frozen=True)
class Questions:
    """Groups of probes, by what the artifact's answers to them are held against. That decides who else is asked."""

    # The reference's, within what a twin explains; its own to each row alone; and those for which no twin is needed.
    against_reference: frozenset[str] = frozenset()
    against_itself: frozenset[str] = frozenset()
    scored: frozenset[str] = frozenset()
    # Whether the error in each layer is recorded.
    layers: bool = False

    def __or__(self, other: "Questions") -> "Questions":
        return Questions(**{name: value | getattr(other, name) for name, value in vars(self).items()})

    @property
    def groups(self) -> frozenset[str]:
        return self.against_reference | self.against_itself | self.scored


class Answers:
    def __init__(
        self,
        source: SourceModel,
        probes: Probes,
        reference: Reference,
        runner: Runner,
        precision: Precision,
        unload: Callable[[], None],
    ) -> None:
        """`unload` takes every side of the cell out of memory."""
        self.source, self.probes, self.reference, self.runner = source, probes, reference, runner
        self.precision, self.unload = precision, unload
        self._kept: dict[Probe, Answer] = {}
        self._scores: dict[tuple[Probe, ...], Scored] = {}
        self._losses: dict[Probe, Losses] = {}

    def prepare(self, questions: Questions) -> None:
        """Have the reference and its twins store all that will be asked of them, before the artifact is loaded."""
        probes, precision = self.probes, self.precision
        matched, paired = (
            probes.among(sorted(questions.against_reference)),
            probes.among(sorted(questions.against_itself)),
        )
        plain, natural = [row for probe in paired for row in probe.rows_alone()], probes.natural
        try:
            if questions.layers:
                self.reference.layers(probes.smallest, self.tapped)
            self.reference.prepare([*natural, *matched, *paired, *plain, *probes.among(sorted(questions.scored))])
            require_responsive(self.reference.answer(natural[0]))
            if precision.twin and precision.twin != EXACT:
                self.reference.prepare([natural[0], *(probe.forced() for probe in matched)], precision.twin)
            if paired and precision.between_calls:
                self.reference.prepare([natural[0], *paired], precision.between_calls)
        finally:
            self.reference.close()

    @cached_property
    def policy(self) -> Policy[Probe]:
        ties = Ties[Probe](self._rerouted, not self._large) if self.source.is_moe else None
        return Policy(self.precision, self.probes.natural, self.expected, self.actual, ties=ties)

    @property
    def _large(self) -> bool:
        return self.source.facts.parameters.needed > LARGE_MODEL

    def _rerouted(self, probe: Probe, wanted: Answer, usual: float, limit: float) -> Answer:
        if not self._large:
            return self.reference.rerouted(probe, wanted, usual, limit)
        self.unload()
        with closing(self.reference):
            return self.reference.rerouted(probe, wanted, usual, limit)

    @property
    def tapped(self) -> bool:
        """Whether its layers are seen through taps on its modules, for want of a cache that shows them."""
        return not self.probes.among(["decode"]) and self.runner.can_tap

    def actual(self, probe: Probe) -> Answer:
        """The artifact's. Those that several checks look at are worked out once."""
        if probe not in self._asked_again:
            return self.runner.replay(probe)
        if probe not in self._kept:
            self._kept[probe] = self.runner.replay(probe)
        return self._kept[probe]

    def expected(self, probe: Probe, rounding: Rounding = EXACT) -> Answer:
        return self.all_expected([probe], rounding)[0]

    def all_expected(self, probes: Sequence[Probe], rounding: Rounding = EXACT) -> list[Answer]:
        """The reference's. If it has to be loaded for them, the artifact leaves memory first."""
        if self.reference.lacks(probes, rounding):
            self.unload()
            self.reference.prepare(probes, rounding)
        return [self.reference.answer(probe, rounding) for probe in probes]

    def layers(self) -> tuple[dict[str, Array], dict[str, Array]]:
        """Each layer's values on the smallest probe: the artifact's, and the reference's."""
        if self.tapped:
            self.unload()
        ours = (self.runner.trace if self.tapped else self.runner.cache)(self.probes.smallest)
        return ours, self.reference.layers(self.probes.smallest, self.tapped)

    def scored(self, probes: Sequence[Probe]) -> Scored:
        """All the probes count as one text, or as one set of inputs."""
        if tuple(probes) not in self._scores:
            theirs, ours = self.all_expected(probes), list(map(self.actual, probes))
            theirs = [self._untied(*each) for each in zip(probes, ours, theirs, strict=True)]
            self._scores[tuple(probes)] = score_answers(self.source, probes, ours, theirs)
        return self._scores[tuple(probes)]

    def losses(self, probes: Sequence[Probe]) -> list[Losses]:
        """At each kept position of some texts. The reference's whole logits are not stored for these."""
        new = [probe for probe in probes if probe not in self._losses]
        if self.reference.lacks_odds(new):
            self.unload()
            self.reference.prepare_odds(new)
        self._losses |= {probe: self.runner.losses(probe, self.reference.odds(probe)) for probe in new}
        tied = [probe for probe in new if self._unties and self._losses[probe].kl.mean() > FP32_LIMITS[MEAN_KL]]
        # More than a few are no accident, and their whole logits are large.
        for probe, theirs in zip(tied := tied[:_MOST_TIED], self.all_expected(tied), strict=True):
            theirs = self._untied(probe, ours := self.actual(probe), theirs)
            self._losses[probe] = Losses.exact(ours, theirs, compare(ours, theirs))
        return [self._losses[probe] for probe in probes]

    @property
    def _unties(self) -> bool:
        """In a lossy artifact, a token that goes to another expert is part of the loss."""
        return bool(self.policy.ties) and self.precision.twin == EXACT

    def _untied(self, probe: Probe, actual: Answer, expected: Answer) -> Answer:
        return self.policy.judge(probe, actual, expected)[0] if self._unties and not len(expected.tokens) else expected

    @cached_property
    def _asked_again(self) -> set[Probe]:
        return {self.probes.natural[0], *self.probes.among(["prompts", "stepwise", "batched", "long"])}
