"""Holds one answer of a client against the source's, and where they differ, asks the graph which side it is on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from exportgate.checks.matching import AgainstReference
from exportgate.core.arrays import Array
from exportgate.core.errors import Refused
from exportgate.judge.evidence import Evidence
from exportgate.judge.policy import FP32_LIMITS, all_hold, largest_error
from exportgate.metrics.answer import Answer
from exportgate.metrics.comparison import compare
from exportgate.metrics.measure import MAX_ERROR, MEAN_ERROR
from exportgate.models.base import Features, Reply
from exportgate.models.graph.encoding import recorded
from exportgate.pipelines.items import ids_of
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import PAD, TokenPlan
from exportgate.probes.queries import Case
from exportgate.run.original import ILLEGIBLE, Original, Trail
from exportgate.run.run import CellRun
from exportgate.tasks.heads.sentence_modules import OUTPUT

TOKENIZER, TEMPLATE, STOP_TOKENS = "tokenizer", "chat template", "stop tokens"
PREPROCESSING, PRECISION, ENGINE = "preprocessing", "engine's precision", "engine"
# What an engine's rounding may do, if the engine is right with its rounding off: pick a token that is this many times
# less likely than the best, or move an output by this share of its usual size.
_SLIGHT_ODDS, _SLIGHT_ERROR = 2, 0.25


@dataclass(frozen=True)
class Difference:
    whose: str
    what: str
    # Whether it is small enough to come from an engine's rounding. That alone never excuses it.
    slight: bool = False


class ServedAnswers:
    """Each method gives how many values it compared, and what differs. A fault in the graph is raised.

    `features` are the client's own of the case's images or recording, if it shows them. They have been held to the
    source's already, so where the answers differ, the graph is fed them too.
    """

    def __init__(self, run: CellRun) -> None:
        self._run, self._clients, self._source = run, run.clients, run.model.source

    def reply(self, case: Case, reply: Reply, features: Sequence[Features]) -> tuple[int, Difference | None]:
        key = case, reply.text, reply.ids and tuple(reply.ids)
        trail = self._clients.original(Original.follow, case.query, reply, self._clients.limit, key=key)
        return len(trail.steps), self._in_tokens(case, trail, features) or self._in_text(reply, trail)

    def outputs(
        self, case: Case, outputs: Mapping[str, Array], features: Sequence[Features]
    ) -> tuple[int, Difference | None]:
        assert case.item
        stage, answers = self._source.task.pipeline.stages[0], self._run.answers
        name = stage.output if stage.output in outputs else OUTPUT
        probe = Probe(case.label, (case.item,), output=OUTPUT * (name == OUTPUT))
        expected = answers.expected(probe)
        if name not in outputs:
            return 1, Difference(ENGINE, f"it gives {', '.join(outputs)}, and no {stage.output}")
        extras = {key: value for key, value in expected.extras.items() if key in outputs}
        length = len(ids_of(case.item)) or (1 if case.query.sound is None else len(case.query.sound))
        feeds = {stage.inputs[0]: np.array([ids_of(case.item)]), "attention_mask": np.ones((1, length))}
        try:
            given = recorded(stage, self._source.facts, name, {k: outputs[k][None] for k in (name, *extras)}, feeds)
            found = compare(given, replace(expected, extras=extras))
        except Refused as error:
            return 1, Difference(ENGINE, str(error))
        if not (over := [each for each in answers.policy.broken(probe, found) if not each.holds]):
            return len(found.errors), None
        self._require_sound_graph(replace(probe, output=self._run.artifact.traits.main))
        if features:
            graph = self._graph_answer(case, probe, features)
            apart = compare(given, replace(graph, extras={k: v for k, v in graph.extras.items() if k in extras}))
            if all_hold(self._run.closest[0].policy.inconsistent(probe, apart)):
                return len(found.errors), None
        slight = found.metrics()[MEAN_ERROR] <= _SLIGHT_ERROR
        return len(found.errors), Difference(ENGINE, f"in {name}, {over[0]}, and the graph alone is right", slight)

    def _in_tokens(self, case: Case, trail: Trail, features: Sequence[Features]) -> Difference | None:
        # Each of the two scores may be off by the limit.
        odd = [n for n, step in enumerate(trail.steps) if step.gap > 2 * FP32_LIMITS[MAX_ERROR] * step.unit]
        if not odd:
            return None
        sees = self._source.task.pipeline.has_vision and case.item
        plan = TokenPlan.of(sees.opening if sees else trail.opening)
        probe = Probe(case.label, (case.item,) if case.item and not sees else (), plan)
        probe = probe.continued([step.token for step in trail.steps[:-1]])
        self._require_sound_graph(probe)
        whole = replace(probe, plan=probe.plan and replace(probe.plan, keep=probe.plan.width))
        answer = self._graph_answer(case, whole, features)
        # Where activations are rounded, two runs of one graph differ as its rows do from themselves.
        same = compare(own := self._run.closest[0].actual(probe), own)
        room = 2 * largest_error(self._run.closest[0].policy.inconsistent(probe, same))
        logits = answer.logits[-len(trail.steps) :]
        steps = self._clients.original(Original.follow_by, case.query, trail, self._clients.limit, logits)
        if not (wrong := [n for n in odd if steps[n].gap > room * steps[n].unit]):
            return None
        slight = max(steps[n].gap for n in wrong) <= math.log(_SLIGHT_ODDS)
        first = wrong[0] if slight else next(n for n in wrong if steps[n].gap > math.log(_SLIGHT_ODDS))
        step, ends = steps[first], self._clients.original(Original.stop_ids, key="stop ids")
        *before, said, best = self._clients.original(
            Original.words, [*(s.token for s in steps[: first + 1]), step.best]
        )
        where = f"after {''.join(before)!r}"
        if trail.ended_unseen and first == len(steps) - 1:
            what = f"it stops {where}, where the source goes on with {best!r} (id {step.best}) and ends at ids {ends}"
            return Difference(STOP_TOKENS, what, slight)
        odds = f"{math.exp(step.gap):,.3g} times less likely" if step.gap < 20 else "all but impossible"
        what = f"{where} it says {said!r}, which the graph finds {odds} beside {best!r}"
        return Difference(ENGINE, what, slight)

    def _graph_answer(self, case: Case, probe: Probe, features: Sequence[Features]) -> Answer:
        if not features:
            return self._run.runner.replay(probe)
        assert case.item
        items = [case.item]
        if vision := self._source.facts.vision:
            items = [vision.image(token).item for token in dict.fromkeys(case.item.opening) if token < PAD]
        return self._run.runner.replay_with(probe, dict(zip(items, features, strict=True)))

    def _in_text(self, reply: Reply, trail: Trail) -> Difference | None:
        if trail.overran:
            return Difference(STOP_TOKENS, f"it goes on after the source's end token, id {trail.steps[-1].token}")
        # Some libraries give up at bytes that are no character.
        legible, cut, _ = trail.text.partition(ILLEGIBLE)
        if reply.ids is not None and reply.text.strip()[: len(legible.strip()) if cut else None] != legible.strip():
            return Difference(TOKENIZER, f"it spells its tokens {reply.text!r}, and the source {trail.text!r}")
        return None

    def require_sound_graph_on(self, groups: Sequence[str]) -> None:
        """On groups of our own probes, which feed it as the engine did."""
        for probe in self._run.probes.among(groups):
            self._require_sound_graph(probe)

    def _require_sound_graph(self, probe: Probe) -> None:
        probe = replace(probe, transforms=self._run.artifact.traits.transforms)
        try:
            for answers in self._run.closest:
                AgainstReference(answers).assert_all([probe], Evidence())
        except AssertionError as error:
            error.args = (f"The fault is in the graph, with no client around it. {error}",)
            raise
