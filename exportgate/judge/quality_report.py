"""What the reports say beside a score: what it covers, where the loss is worst, and what would lose less."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from exportgate.core.errors import GateError
from exportgate.core.precision import BITS
from exportgate.core.private import private
from exportgate.metrics.intervals import CONFIDENCE
from exportgate.pipelines.items import query_of
from exportgate.pipelines.probe import Probe
from exportgate.plan.answers import Answers
from exportgate.plan.early_look import COSTLY_TO_SCORE
from exportgate.plan.readings import PredictCosts, Spell
from exportgate.plan.setup import Setup
from exportgate.reports.score_text import example_lines, kind_lines, passage_lines
from exportgate.scoring.scores import Scored, worst_passages

_COSTLIEST_MODULES = 5
_WORST_ORIGINS = 3


def details(
    setup: Setup, answers: Answers, probes: Sequence[Probe], score: Scored, has_budgets: bool
) -> dict[str, Any]:
    """Return a score's sample, intervals and worst inputs, as report.json has them."""
    found = {**_sample(score), "confidence": CONFIDENCE, "covers": _covers(setup, answers, probes, score)}
    if score.kinds:
        found["kinds"] = {
            kind: {**_sample(of_kind), "metrics": {metric.name: value for metric, value in of_kind.values.items()}}
            for kind, of_kind in score.kinds.items()
        }
    if score.passages and has_budgets:
        found["passages"] = worst_passages(score.passages, lambda rows: answers.get(Spell(tuple(rows))))
    if score.examples:
        found["examples"] = list(score.examples)
    return found


def worst_inputs(found: Mapping[str, Any], is_builtin: bool) -> str:
    """Return the lines below a failure: the score by kind of text, and the inputs that lose most."""
    by_kind = "".join(f"\n  {line}" for line in kind_lines(found))
    worst = "".join(f"\n  {line}" for line in (*passage_lines(found), *example_lines(found)))
    if is_builtin or not worst:
        return by_kind + worst
    places = [*found.get("passages", ()), *found.get("examples", ())]
    origins = "; ".join(dict.fromkeys(place["from"] for place in places[:_WORST_ORIGINS]))
    return f"{by_kind}\n  worst on: {origins}{private(worst)}"


def advice(setup: Setup, answers: Answers) -> list[str]:
    """Return what to tell someone whose recipe is over its budget: where it loses most, and what would do better."""
    quantisation = setup.quantisation
    if quantisation is None:
        return []
    lines = []
    plan = quantisation.plan
    costs = {module.name: module.cost or 0 for module in plan.modules} if plan else _predicted_costs(setup, answers)
    total = sum(costs.values())
    if 0 < total < math.inf:
        costliest = sorted(costs, key=lambda name: costs[name], reverse=True)[:_COSTLIEST_MODULES]
        listed = ", ".join(f"{name.removesuffix('.weight')} ({costs[name] / total:.0%})" for name in costliest)
        lines.append(f"These modules cost most, by their predicted shares of the loss: {listed}.")
    if plan and plan.searched:
        cure = "Give `calibration` more, and more like those that judge."
        lines.append(f"It met its budgets on the calibration inputs. {cure}")
    else:
        targets = quantisation.searching_targets
        lines.append(f"The target {targets} finds the smallest mix of precisions that meets the budgets.")
    return lines


def _predicted_costs(setup: Setup, answers: Answers) -> Mapping[str, float]:
    """Return each module's predicted loss by its name, if the weights are quantised and the model is not too large."""
    rounding = setup.original.precision.twin
    if rounding is None or BITS[rounding.weights] > 8:
        return {}
    # Predicting takes a dozen passes forwards and backwards, which would hold up a verdict that is already known.
    if setup.source.facts.parameters.needed > COSTLY_TO_SCORE:
        return {}
    try:
        return answers.get(PredictCosts(rounding))
    except GateError:
        # The verdict stands without it.
        return {}


def _sample(score: Scored) -> dict[str, Any]:
    """Return a score's size and intervals, as report.json has them."""
    intervals = {metric.name: list(interval) for metric, interval in score.intervals.items()}
    return {"inputs": score.inputs, "positions": score.count, "intervals": intervals}


def _covers(setup: Setup, answers: Answers, probes: Sequence[Probe], score: Scored) -> str:
    """Return whose inputs the score is of, and how much of them."""
    is_builtin = tuple(probes) == setup.probes.scored
    items = [item for probe in probes for item in probe.items]
    # A query with its passages counts as one.
    kind = "queries" if items and all(query_of(item) for item in items) else "inputs"
    if score.inputs == 1:
        which = "one built-in input" if is_builtin else "your one input"
    else:
        which = f"{score.inputs} built-in {kind}" if is_builtin else f"your {score.inputs} {kind}"
    extent = _amount_scored(setup, answers, probes, score, is_builtin)
    if not is_builtin:
        if count := setup.probes.coverage.inputs_cut:
            extent.append(f"{count} cut to fit")
        extent += [note for note in setup.source.facts.notes if " cut " in note]
    return f"{which} ({'; '.join(extent)})" if extent else which


def _amount_scored(
    setup: Setup, answers: Answers, probes: Sequence[Probe], score: Scored, is_builtin: bool
) -> list[str]:
    """Return how many tokens or words were scored, and how many replies were cut."""
    facts = setup.source.facts
    if setup.source.task.head.reads_on:
        whole = 0 if is_builtin else sum(len(item.opening) for item in facts.samples.own)
        return [f"{score.count:,} of their {whole:,} tokens" if score.count < whole else f"{score.count:,} tokens"]
    if not facts.decoder:
        return []
    amounts = []
    replies = answers.get_all(map(setup.original.expected, probes))
    if not is_builtin:
        amounts.append(f"replies of {sum(len(reply.text.split()) for reply in replies):,} words in all")
    if cut := sum(len(reply.tokens) == len(reply.labels) for reply in replies):
        amounts.append(f"{cut} of the replies cut at {max(len(reply.labels) for reply in replies)} tokens")
    return amounts
