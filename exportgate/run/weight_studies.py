"""What it takes a loaded checkpoint to say about an artifact's weights. These run in a worker."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from exportgate.audit.weights.weight_audit import Cleared, WeightCoverage
from exportgate.core.arrays import Array
from exportgate.metrics.answer import Answer
from exportgate.metrics.comparison import worst_error
from exportgate.models.graph.vision_stages import Memory
from exportgate.models.source import SourceModel
from exportgate.pipelines.probe import Probe
from exportgate.plan.readings import TryAccusedWeights


def account_for_weights(source: SourceModel, probes: Sequence[Probe], graphs: Sequence[Path]) -> WeightCoverage:
    """Return which of the matrices that the source reads for the probes are in the graphs."""
    from exportgate.audit.weights.coverage import weight_coverage

    reference = source.reference()

    def run_probes() -> list[Array]:
        # The loop remembers the features of each image that it has seen.
        loop = replace(reference.loop, memory=Memory())
        answers = [loop.answer(probe) for probe in probes]
        return [output for answer in answers for output in (answer.sketch, *answer.extras.values())]

    return weight_coverage(reference.model, run_probes, graphs)


def try_accused_weights(source: SourceModel, request: TryAccusedWeights, graphs: Sequence[Path]) -> tuple[Cleared, ...]:
    """Return the accused matrices that do no harm."""
    from exportgate.audit.weights.confirming import clear_by_running

    reference = source.reference()

    def answers() -> list[Answer]:
        # The loop remembers the features of each image that it has seen.
        loop = replace(reference.loop, memory=Memory())
        return [loop.answer(probe) for probe in request.probes]

    original = answers()
    return clear_by_running(
        reference.model, lambda: worst_error(answers(), original), request.artifact_error, graphs, request.accused
    )
