"""The last step before a cell's checks: make its plan, and have the reference answer its part of that."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from exportgate.core.errors import GateError, NotRecorded
from exportgate.matrix.schema import Foreign
from exportgate.metrics.answer import Answer
from exportgate.metrics.comparison import require_responsive
from exportgate.pipelines.facts import Tokens
from exportgate.pipelines.probe import Probe
from exportgate.plan import asks, early_look
from exportgate.plan.answers import Answers
from exportgate.plan.claims import Claim
from exportgate.plan.pairing import Pairing, closest_pairings, in_runtime, with_a_recording
from exportgate.plan.planning import Plan, make_plan
from exportgate.plan.setup import ArtifactSetup, EndpointSetup, Quantisation
from exportgate.probes.judging_reader import JudgingText
from exportgate.run.drawing import draw_probes
from exportgate.run.executor import Executor
from exportgate.run.steps import Export, is_built_in
from exportgate.run.timings import cell_workloads, timed_client

# The target that searches for each matrix's precision, by the suffix of its graphs.
_SEARCHING_TARGETS = {".onnx": "onnx-auto", ".xml": "openvino-auto", ".gguf": "gguf-auto"}


@dataclass(frozen=True)
class ReadyCell:
    """A cell whose checks can be judged."""

    setup: ArtifactSetup | EndpointSetup
    plan: Plan
    executor: Executor


def start_cell(export: Export, claims: Mapping[str, Claim], executor: Executor) -> ReadyCell:
    """Plan the selected claims, given by their checks' names, and store all that they ask of the reference."""
    setup = _set_up(export, executor, claims.values())
    plan = make_plan(claims, setup)

    executor.run(plan.of_the_reference)
    executor.require_answers(plan.of_the_reference)
    for pairing in (setup.original, *setup.closest):
        natural = pairing.expected(pairing.natural[0])
        if natural in plan.of_the_reference:
            require_responsive(executor.fetch(natural))
    return ReadyCell(setup, plan, executor)


def _set_up(export: Export, executor: Executor, claims: Collection[Claim]) -> ArtifactSetup:
    """Return what the cell's claims are planned from. Fitting an exact twin takes time, so it is done on request."""
    cell, run_config = export.context.cell, export.context.run_config
    source, artifact = export.model.source, export.artifact
    probes = draw_probes(export.context, export.model, artifact.limits, artifact.traits)
    precision = in_runtime(artifact.precision, artifact.runtime, source.facts)
    original = Pairing(source.facts, precision, probes.natural, source.is_moe)
    if source.is_recorded:
        original = with_a_recording(original)
        _require_natural_answers(export, executor, original)
    # Get the early texts and the drafts first: doing so later would push the exact twin out of memory.
    early_texts: tuple[JudgingText, ...] = ()
    if any(asks.EARLY_LOOK in claim.asks for claim in claims):
        early_texts = executor.settle(partial(early_look.early_texts, source, original, export.budgets))
    if source.is_streamed and any(asks.GENERATION in claim.asks for claim in claims):
        original = replace(original, drafts=_drafts(executor, original, probes.among(["prompts"])))
    closest: tuple[Pairing, ...] = (original,)
    if any(claim.needs_exact_twin for claim in claims) and not source.is_recorded:
        closest = executor.settle(partial(closest_pairings, original, artifact))
    client = timed_client(export)
    return ArtifactSetup(
        source=source,
        capabilities=artifact.capabilities(),
        probes=probes,
        original=original,
        closest=closest,
        budgets=export.budgets,
        is_miniature=bool(cell.model.source.miniature),
        quantisation=_quantisation(export),
        early_texts=early_texts,
        cell=cell,
        artifact=artifact,
        provenance=export.provenance,
        quantisation_plan=export.quantisation_plan,
        is_built_in=is_built_in(cell.target),
        workloads=cell_workloads(export),
        timed_in=client.name if client else None,
        needs_yardsticks=(run_config.for_history or run_config.saves_baseline) and not cell.gpu,
        needed_clients=frozenset(run_config.needed_clients.get(cell.model.name, ())),
    )


def _drafts(executor: Executor, pairing: Pairing, prompts: Sequence[Probe]) -> dict[Probe, Tokens]:
    """Return the artifact's reply to each prompt, where the reference can check a reply in one pass."""
    drafts = {}
    for prompt in prompts:
        if not pairing.expected(prompt.forced()).shared:
            continue
        assert pairing.facts.decoder
        # An error is left for the generation check to report.
        answer = executor.settle(partial(Answers.value_or_error, request=pairing.actual(prompt)))
        if isinstance(answer, Answer) and answer.labels.max() < pairing.facts.decoder.vocabulary:
            drafts[prompt] = tuple(answer.labels.tolist())
    return drafts


def _require_natural_answers(export: Export, executor: Executor, pairing: Pairing) -> None:
    """Raise a GateError unless the recording answers the natural input on which every limit rests."""
    try:
        for probe in pairing.natural:
            executor.fetch(pairing.expected(probe))
    except NotRecorded:
        limits = ", ".join(export.artifact.limits.notes()) or "outputs of its own"
        cure = "Check it against the source itself, with --model or `source`."
        raise GateError(f"The recording has no answers for an artifact like this one ({limits}). {cure}") from None


def _quantisation(export: Export) -> Quantisation | None:
    """Return how our own export is quantised, or None if it is in fp32 or was made elsewhere."""
    if isinstance(export.context.cell.target, Foreign) or export.artifact.precision.name == "fp32":
        return None
    any_of_them = " or ".join(_SEARCHING_TARGETS.values())
    return Quantisation(export.quantisation_plan, _SEARCHING_TARGETS.get(export.artifact.runtime.suffix, any_of_them))
