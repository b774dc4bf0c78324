"""What it costs to leave the precision to a runtime that rounds by default, as OpenVINO and llama.cpp do."""

from collections.abc import Sequence
from dataclasses import replace

from exportgate.core.precision import BITS
from exportgate.judge.evidence import Evidence
from exportgate.judge.matching import matches_reference
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import PAD, TokenPlan
from exportgate.plan.answers import Answers
from exportgate.plan.probe_requests import Feed, RuntimeSettings
from exportgate.plan.setup import ArtifactSetup, Setup
from exportgate.plan.sides import ARTIFACT, ArtifactSide
from exportgate.scoring.budget_measures import budget_measures
from exportgate.scoring.scores import score_answers

_WITH_DEFAULTS = ArtifactSide(runtime_defaults=True)
# A language model gets two rows of `_TOKENS` tokens, of which the last `_STEPS` are fed one at a time.
_TOKENS = 64
_STEPS = 24
# A decoder after an encoder gives this many replies.
_REPLIES = 4


def defaults_within_budget(setup: ArtifactSetup, answers: Answers) -> Evidence:
    """Loaded with the runtime's defaults, it has the same settings, or loses no more than its budgets.

    It is held against the same graph with the rounding off, so that the loss in its weights is not counted again.
    """
    exact, defaults = answers.get_all([RuntimeSettings(ARTIFACT), RuntimeSettings(_WITH_DEFAULTS)])
    evidence = Evidence(details={"defaults": dict(defaults)})
    unlike = {name: value for name, value in defaults.items() if value != exact[name]}
    if not unlike:
        evidence.compared = len(exact)
        return evidence

    probes = _probes(setup)
    if setup.artifact.runtime.defaults_keep_precision:
        return _within_usual_limits(setup, answers, [*setup.probes.natural, *probes])

    ours = answers.get_all(Feed(_WITH_DEFAULTS, probe) for probe in probes)
    theirs = answers.get_all(Feed(ARTIFACT, probe) for probe in probes)
    score = score_answers(setup.source, probes, ours, theirs)
    head = setup.source.task.head
    metrics = [metric for metric in head.metrics if metric in score.values and "transcript" not in metric.name]
    # Its defaults round to 8 bits, so they may lose what 8 bits may. Random weights have no quality to lose.
    precision = min(setup.original.precision.name, "int8", key=lambda name: BITS[name])
    measures = budget_measures(
        metrics, score.values, score.count, setup.budgets, None if setup.is_miniature else precision
    )
    evidence.add(score.count if measures else 0, score.values, measures)
    evidence.unjudged = "a miniature has no default budgets"
    if over := [str(measure) for measure in measures if not measure.holds]:
        settings = ", ".join(f"{name} {value}" for name, value in unlike.items())
        cure = setup.artifact.runtime.defaults_cure
        evidence.problems.append(
            f"The fault is in the engine's precision. With its defaults ({settings}), {'; '.join(over)}. {cure}"
        )
    return evidence


def _within_usual_limits(setup: ArtifactSetup, answers: Answers, probes: Sequence[Probe]) -> Evidence:
    """Loaded with the runtime's defaults, it answers as the reference does, within the limits of every other check."""
    with_defaults = replace(setup.closest[0], artifact=_WITH_DEFAULTS)
    evidence = matches_reference(replace(setup, closest=(with_defaults,)), answers, probes)
    if evidence.problems:
        evidence.problems.append(f"That is with the runtime's defaults. {setup.artifact.runtime.defaults_cure}")
    return evidence


def _probes(setup: Setup) -> Sequence[Probe]:
    """Return probes that show a rounded cache, which tells only in later steps, and most of all after padding."""
    facts = setup.source.facts
    if facts.decoder is None:
        # A module of the user's own has no built-in inputs.
        return setup.probes.scored or setup.probes.among(["own_scored"])
    if facts.encoder:
        return setup.probes.scored[:_REPLIES]
    text = facts.decoder.passage * _TOKENS
    shorter = _TOKENS * 2 // 3
    padded_row = (PAD,) * (_TOKENS - shorter) + text[_TOKENS : _TOKENS + shorter]
    plan = TokenPlan.of(text[:_TOKENS], padded_row, last_steps=[1] * _STEPS, keep=2 * _TOKENS)
    return [Probe("natural text in a padded batch", plan=plan).fit(setup.capabilities.limits)]
