"""What a baseline keeps of a server, and whether the server has come to lose more since."""

from typing import Any

from exportgate.judge.endpoint.embeddings import FP32_COSINE, usual_vectors
from exportgate.judge.endpoint.loss import FP32_KL
from exportgate.judge.endpoint.same_model import usual_loss
from exportgate.judge.endpoint.verdicts import of_comparison
from exportgate.judge.evidence import Evidence
from exportgate.judge.upgrade.growth import LOSS_GROWTH
from exportgate.metrics.measure import MEAN_KL, Measure, Metric
from exportgate.metrics.served_loss import Estimate
from exportgate.plan.answers import Answers
from exportgate.plan.setup import EndpointSetup
from exportgate.reports.baseline_answers import BUILTIN
from exportgate.tasks.heads.embedding import COSINE

# In a baseline, this is the worse end of the loss's interval.
_AT_WORST = "{}_at_worst"


def endpoint_snapshot(setup: EndpointSetup, answers: Answers) -> dict[str, Any]:
    """Return a server's entry for a baseline. It has no files, no ports and no fingerprints."""
    metric, loss = _loss(setup, answers)
    values = {metric.name: _value(metric, loss.value), _AT_WORST.format(metric.name): _value(metric, loss.high)}
    return {
        "listed": True,
        "provenance": setup.provenance,
        "artifact": {"key": None, "path": ""},
        "signature": {"limits": []},
        "scores": {
            BUILTIN: {"kind": "single", "values": {name: float(f"{each:.7g}") for name, each in values.items()}}
        },
        "answers": [],
    }


def loses_no_more(setup: EndpointSetup, answers: Answers) -> Evidence:
    """Its loss has not grown by more than max_loss_growth past the worse end of the baseline's interval."""
    metric, loss = _loss(setup, answers)
    stored = setup.baseline["scores"].get(BUILTIN, {}).get("values", {})
    if _AT_WORST.format(metric.name) not in stored:
        return Evidence(doubts=["The baseline's cell of this name is no server of this task. Save the baseline again."])

    growth = setup.budgets.get("max_loss_growth", LOSS_GROWTH)
    noise = metric.loss(FP32_COSINE if setup.script.embeds else FP32_KL)
    allowed = (1 + growth) * metric.loss(stored[_AT_WORST.format(metric.name)]) + noise
    low, high = sorted(_value(metric, end) for end in (loss.low, loss.high))
    basis = f"it was {stored[metric.name]:.3g}, and max_loss_growth is {growth:g}"
    measure = Measure(metric, _value(metric, loss.value), _value(metric, allowed), basis, interval=(low, high))
    advice = "It serves another file, or computes otherwise. If that is meant, save the baseline again."
    return of_comparison(measure, 1, "Weights: since the baseline", advice)


def _loss(setup: EndpointSetup, answers: Answers) -> tuple[Metric, Estimate]:
    """Return the metric of the server's task, and how far it is from its best value."""
    if setup.script.embeds:
        return COSINE, usual_vectors(setup, answers).distance
    return MEAN_KL, usual_loss(setup, answers).kl


def _value(metric: Metric, loss: float) -> float:
    """Return the value of a metric that is so far from its best."""
    return metric.best - loss if metric.best else loss
