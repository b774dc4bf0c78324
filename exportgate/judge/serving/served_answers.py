"""Holds one answer of a client against the source's, and where they differ, asks the graph which side it is on."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from exportgate.core.arrays import Array, digest_arrays
from exportgate.core.errors import Refused
from exportgate.judge.comparing import comparison
from exportgate.judge.evidence import Evidence
from exportgate.judge.matching import matches_reference
from exportgate.judge.near_ties import near_tie
from exportgate.judge.serving.differences import Culprit, Difference, GraphFault
from exportgate.judge.serving.transcripts import Served, reply_limit
from exportgate.judge.tolerances import FP32_LIMITS, Tolerances, all_hold, largest_error
from exportgate.metrics.answer import Answer
from exportgate.metrics.comparison import compare
from exportgate.metrics.measure import MAX_ERROR, MEAN_ERROR
from exportgate.metrics.token_choice import TokenChoice
from exportgate.models.base import Features, Reply
from exportgate.models.graph.encoding import recorded
from exportgate.models.pytorch.forced_replies import ILLEGIBLE, ForcedReply
from exportgate.pipelines.items import ids_of
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import PAD, TokenPlan
from exportgate.plan.answers import Answers
from exportgate.plan.probe_requests import Feed, FeedWithFeatures
from exportgate.plan.query_requests import StopIds
from exportgate.plan.setup import ArtifactSetup
from exportgate.plan.sides import ARTIFACT, REFERENCE
from exportgate.plan.source_requests import DecodeEach, ForceReply, RescoreReply
from exportgate.probes.queries import Case
from exportgate.tasks.heads.sentence_modules import OUTPUT

# What an engine's rounding may do, if the engine is right with its rounding off: pick a token that is half as
# likely as the best, or move an output by a quarter of its usual size.
_SLIGHT_GAP = math.log(2)
_SLIGHT_ERROR = 0.25
# Past this gap, odds are too long to be worth a number.
_IMPOSSIBLE_GAP = 20


@dataclass(frozen=True)
class ServedCase:
    """One input that a client has answered."""

    setup: ArtifactSetup
    answers: Answers
    case: Case
    # The client's own features of the case's images or recording, if it shows them. They have been held to the
    # source's already, so where the answers differ, the graph is fed them too.
    features: Sequence[Features]

    def judge(self, served: Served) -> tuple[int, Difference | None]:
        """Return how many values were compared, and what differs. A fault in the graph raises `GraphFault`."""
        if not isinstance(served, Reply):
            return self._judge_outputs(served)
        ids = None if served.ids is None else tuple(served.ids)
        forced = self.answers.get(ForceReply(REFERENCE, self.case.query, served.text, ids, reply_limit(self.setup)))
        return len(forced.choices), self._difference_in_choices(forced) or _difference_in_text(served, forced)

    def _judge_outputs(self, outputs: Mapping[str, Array]) -> tuple[int, Difference | None]:
        """Return what `judge` does, for a model that gives tensors and not a reply."""
        setup, item = self.setup, self.case.item
        assert item
        main = setup.source.task.pipeline.stages[0].output
        name = main if main in outputs else OUTPUT
        if name not in outputs:
            return 1, Difference(Culprit.ENGINE, f"it gives {', '.join(outputs)}, and no {main}")
        probe = Probe(self.case.label, (item,), output=OUTPUT if name == OUTPUT else "")
        expected = self.answers.get(setup.original.expected(probe))
        extras = [extra for extra in expected.extras if extra in outputs]
        try:
            served = self._as_answer(outputs, name, extras)
            found = compare(served, _with_extras(expected, extras))
        except Refused as error:
            return 1, Difference(Culprit.ENGINE, str(error))
        measures = Tolerances(setup.original, self.answers).against_reference(probe, found)
        over = [measure for measure in measures if not measure.holds]
        if not over:
            return len(found.errors), None

        require_sound_graph(setup, self.answers, [replace(probe, output=setup.artifact.traits.main)])
        if self.features:
            from_graph = compare(served, _with_extras(self._graph_answer(probe), extras))
            if all_hold(Tolerances(setup.closest[0], self.answers).against_itself(probe, from_graph)):
                return len(found.errors), None
        what = f"in {name}, {over[0]}, and the graph alone is right"
        return len(found.errors), Difference(Culprit.ENGINE, what, found.metrics()[MEAN_ERROR] <= _SLIGHT_ERROR)

    def _as_answer(self, outputs: Mapping[str, Array], name: str, extras: Sequence[str]) -> Answer:
        """Return a client's outputs for one row in the form of our own loop's answer."""
        source, item, sound = self.setup.source, self.case.item, self.case.query.sound
        assert item
        stage = source.task.pipeline.stages[0]
        length = len(ids_of(item)) or (1 if sound is None else len(sound))
        feeds = {stage.inputs[0]: np.array([ids_of(item)]), "attention_mask": np.ones((1, length))}
        return recorded(stage, source.facts, name, {each: outputs[each][None] for each in (name, *extras)}, feeds)

    def _difference_in_choices(self, forced: ForcedReply) -> Difference | None:
        """A token is wrong if it is no near-tie for the source, and none for the artifact's own graph either."""
        unlike_source = [
            step for step, choice in enumerate(forced.choices) if not near_tie(choice, FP32_LIMITS[MAX_ERROR]).holds
        ]
        if not unlike_source:
            return None
        probe = self._probe_of(forced)
        require_sound_graph(self.setup, self.answers, [probe])
        by_graph = self._choices_by_graph(probe, forced)
        # Where activations are rounded, two runs of one graph differ as its rows do from themselves.
        pairing = self.setup.closest[0]
        no_difference = comparison(self.answers, pairing.actual(probe), pairing.actual(probe))
        error_limit = largest_error(Tolerances(pairing, self.answers).against_itself(probe, no_difference))
        wrong = [step for step in unlike_source if not near_tie(by_graph[step], error_limit).holds]
        if not wrong:
            return None
        gross = [step for step in wrong if by_graph[step].gap > _SLIGHT_GAP]
        first = (gross or wrong)[0]
        stopped_there = forced.ended_unseen and first == len(by_graph) - 1
        return self._described(by_graph[: first + 1], stopped_there, slight=not gross)

    def _probe_of(self, forced: ForcedReply) -> Probe:
        """Return the steps that the reply took, as a probe of our own."""
        item = self.case.item
        if item and self.setup.source.task.pipeline.has_vision:
            prompt = Probe(self.case.label, plan=TokenPlan.of(item.opening))
        else:
            prompt = Probe(self.case.label, (item,) if item else (), TokenPlan.of(forced.opening))
        return prompt.continued([choice.token for choice in forced.choices[:-1]])

    def _choices_by_graph(self, probe: Probe, forced: ForcedReply) -> list[TokenChoice]:
        """Return how the artifact's graph, in our own loop, scores each token of the client's reply."""
        assert probe.plan
        with_all_logits = replace(probe, plan=replace(probe.plan, keep=probe.plan.width))
        logits = self._graph_answer(with_all_logits).logits[-len(forced.choices) :]
        limit = reply_limit(self.setup)
        return self.answers.get(RescoreReply(REFERENCE, self.case.query, forced, limit, logits, digest_arrays(logits)))

    def _described(self, choices: Sequence[TokenChoice], stopped_there: bool, slight: bool) -> Difference:
        """Return the difference at the last of a reply's first choices."""
        wrong = choices[-1]
        tokens = (*(choice.token for choice in choices), wrong.best)
        *before, said, best = self.answers.get(DecodeEach(REFERENCE, tokens))
        where = f"after {''.join(before)!r}"
        if stopped_there:
            ends = self.answers.get(StopIds(REFERENCE))
            what = f"it stops {where}, where the source goes on with {best!r} (id {wrong.best}) and ends at ids {ends}"
            return Difference(Culprit.STOP_TOKENS, what, slight)
        odds = f"{math.exp(wrong.gap):,.3g} times less likely" if wrong.gap < _IMPOSSIBLE_GAP else "all but impossible"
        what = f"{where} it says {said!r}, which the graph finds {odds} beside {best!r}"
        return Difference(Culprit.ENGINE, what, slight)

    def _graph_answer(self, probe: Probe) -> Answer:
        """Return the graph's answer in our own loop, from the client's features if it shows them."""
        if not self.features:
            return self.answers.get(Feed(ARTIFACT, probe))
        item, vision = self.case.item, self.setup.source.facts.vision
        assert item
        items = [item]
        if vision:
            items = [vision.image(token).item for token in dict.fromkeys(item.opening) if token < PAD]
        features = dict(zip(items, self.features, strict=True))
        digest = digest_arrays(*(each.values for each in self.features))
        return self.answers.get(FeedWithFeatures(ARTIFACT, probe, features, digest))


def require_sound_graph(setup: ArtifactSetup, answers: Answers, probes: Iterable[Probe]) -> None:
    """Raise `GraphFault` if the artifact answers one of these probes wrongly in our own loop."""
    transformed = [replace(probe, transforms=setup.artifact.traits.transforms) for probe in probes]
    found = matches_reference(setup, answers, transformed)
    if found.problems:
        problem = f"The fault is in the graph, with no client around it. {found.problems[0]}"
        raise GraphFault(Evidence(problems=[problem], mismatch=found.mismatch))


def _difference_in_text(reply: Reply, forced: ForcedReply) -> Difference | None:
    """Return a difference if the client goes on past an end token, or spells its tokens unlike the source."""
    if forced.overran:
        what = f"it goes on after the source's end token, id {forced.choices[-1].token}"
        return Difference(Culprit.STOP_TOKENS, what)
    if reply.ids is None:
        return None
    # Some libraries give up at bytes that are no character, so only the text before those is compared.
    wanted, illegible, _ = forced.text.partition(ILLEGIBLE)
    text = reply.text.strip()
    if illegible:
        text = text[: len(wanted.strip())]
    if text != wanted.strip():
        return Difference(Culprit.TOKENIZER, f"it spells its tokens {reply.text!r}, and the source {forced.text!r}")
    return None


def _with_extras(answer: Answer, names: Sequence[str]) -> Answer:
    return replace(answer, extras={name: values for name, values in answer.extras.items() if name in names})
