"""What it costs to leave the precision to a runtime that rounds by default, as OpenVINO does."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from exportgate.core.precision import BITS
from exportgate.judge.evidence import Evidence
from exportgate.matrix.schema import Cell
from exportgate.pipelines.probe import Probe
from exportgate.pipelines.token_plan import PAD, TokenPlan
from exportgate.run.clients import runtime_of
from exportgate.run.run import CellRun
from exportgate.run.runner import Runner
from exportgate.scoring.budget_measures import budget_measures
from exportgate.scoring.scores import score_answers

_TOKENS, _STEPS, _REPLIES = 64, 24, 4


def rounds_by_default(cell: Cell) -> bool:
    return bool((runtime := runtime_of(cell)) and runtime.rounds_by_default)


def assert_defaults_within_budget(run: CellRun, evidence: Evidence) -> None:
    """Against the same graph with the rounding off, so that the loss in its weights is not counted again."""
    source, exact = run.model.source, run.runner.settings()
    run.runner.close()
    with closing(
        Runner(replace(run.artifact, loading=replace(run.artifact.loading, defaults=True)), source, run.launcher)
    ) as runner:
        unlike = {name: value for name, value in runner.settings().items() if value != exact[name]}
        evidence.details["defaults"] = dict(runner.settings())
        if not unlike:
            evidence.compared += len(exact)
            return
        probes = _probes(run)
        ours = list(map(runner.replay, probes))
    score = score_answers(source, probes, ours, list(map(run.runner.replay, probes)))
    # Its defaults round to 8 bits, so they may lose what 8 bits may. Random weights have no quality to lose.
    precision = min(run.artifact.precision.name, "int8", key=BITS.__getitem__)
    metrics = [
        metric for metric in source.task.head.metrics if metric in score.values and "transcript" not in metric.name
    ]
    default = None if run.cell.model.source.miniature else precision
    measures = budget_measures(metrics, score.values, score.count, run.budgets, default)
    evidence.add(score.count * bool(measures), score.values, measures)
    evidence.unjudged = "a miniature has no default budgets"
    if over := [str(measure) for measure in measures if not measure.holds]:
        settings = ", ".join(f"{name} {value}" for name, value in unlike.items())
        raise AssertionError(
            f"The fault is in the engine's precision. With its defaults ({settings}), {'; '.join(over)}. Set "
            "KV_CACHE_PRECISION and DYNAMIC_QUANTIZATION_GROUP_SIZE under runtime_options in the model's rt_info, and "
            "INFERENCE_PRECISION_HINT when you load it."
        )


def _probes(run: CellRun) -> Sequence[Probe]:
    """A rounded cache shows only in later steps, and most of all after padding."""
    facts = run.model.source.facts
    if facts.encoder or not facts.decoder:
        return run.probes.scored[: _REPLIES if facts.decoder else None]
    text, short = facts.decoder.passage * _TOKENS, _TOKENS * 2 // 3
    rows = text[:_TOKENS], (PAD,) * (_TOKENS - short) + text[_TOKENS : _TOKENS + short]
    plan = TokenPlan.of(*rows, last_steps=[1] * _STEPS, keep=2 * _TOKENS)
    return [Probe("natural text in a padded batch", plan=plan).fit(run.artifact.limits)]
