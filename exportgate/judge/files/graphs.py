"""What is wrong with an artifact's graphs, found without comparing answers."""

from collections import Counter
from collections.abc import Iterator, Mapping

from exportgate.core.errors import NotApplicable, NotChecked
from exportgate.core.precision import BITS
from exportgate.core.quantisation_plan import QuantisationPlan
from exportgate.judge.evidence import Evidence
from exportgate.models.artifact import Artifact, stored_precision
from exportgate.plan.answers import Answers
from exportgate.plan.probe_requests import RuntimeSettings
from exportgate.plan.setup import ArtifactSetup
from exportgate.plan.sides import ARTIFACT

WEIGHTS_UNSEEN = "Its weights cannot be read from its files. Checking the export that it is made from would settle it."
NOT_SHOWN = "which its format does not show"
_UNQUANTISED_LAYERS = (
    " No target quantises an LSTM or a GRU, and convolutions get no fewer than 8 bits. Use a target with more bits."
)
# The share of a plan's weights that may be in matrices too small for a graph to list.
_UNLISTED = 0.02


def files_in_place(setup: ArtifactSetup, answers: Answers) -> Evidence:
    """Every file that a graph reads is there, inside the graph's own folder."""
    home = setup.artifact.files["model"].parent
    files = setup.artifact.graph_files
    problems = []
    for file in files:
        if not file.is_relative_to(home) or ".." in file.relative_to(home).parts:
            problems.append(f"It reads {file}, which is outside its folder.")
        elif not file.is_file():
            problems.append(f"Its weight file {file.name} is missing.")
    return Evidence.of_problems(len(files), problems)


def is_valid(setup: ArtifactSetup, answers: Answers) -> Evidence:
    """The format's own validator accepts each graph, and the runtime loads them."""
    graphs, files = setup.artifact.graphs, setup.artifact.files
    problems = [f"{files[role].name}: {problem}." for role, graph in graphs.items() for problem in graph.problems]
    if not problems:
        # This raises if the runtime rejects it.
        answers.get(RuntimeSettings(ARTIFACT))
    return Evidence.of_problems(len(graphs), problems)


def draws_no_random_numbers(setup: ArtifactSetup, answers: Answers) -> Evidence:
    """No graph has a node that draws random numbers."""
    graphs = [graph for graph in setup.artifact.graphs.values() if graph.operators]
    if not graphs:
        raise NotApplicable("this format does not show its operators")
    problems = [
        f"{graph.files[0].name} draws random numbers in {node}. Export the model after calling eval()."
        for graph in graphs
        for node in graph.random_nodes
    ]
    return Evidence.of_problems(sum(len(graph.operators) for graph in graphs), problems)


def has_claimed_precision(setup: ArtifactSetup, answers: Answers) -> Evidence:
    """Its weights are stored, and its runtime computes, in the precision that it claims, on its own device."""
    artifact = setup.artifact
    settings = answers.get(RuntimeSettings(ARTIFACT))
    stored = stored_precision(artifact.graphs, setup.source.facts)
    problems = [*_storage_problems(setup, stored), *_runtime_problems(artifact, settings)]

    compared = len(artifact.weights) + len(_computed_parts(settings)) + artifact.runtime.gpu
    evidence = Evidence.of_problems(compared, problems)
    if artifact.runtime.stands_in_for:
        evidence.not_checked.append(f"{artifact.runtime.stands_in_for}, since its weights ran unpacked in PyTorch")
    if stored:
        return evidence
    if not setup.source.facts.parameters.matrices and not evidence.problems:
        raise NotApplicable("the source has no matrix")
    if not artifact.hides_weights:
        evidence.doubts.append(WEIGHTS_UNSEEN)
        return evidence
    unseen = f"the precision of its weights, {NOT_SHOWN}"
    if not compared:
        raise NotChecked(unseen)
    evidence.not_checked.append(unseen)
    return evidence


def _storage_problems(setup: ArtifactSetup, stored: str | None) -> Iterator[str]:
    """Yield what is wrong with how its weights are stored. `stored` is the precision of most of them, if known."""
    artifact, plan = setup.artifact, setup.quantisation_plan
    claimed = artifact.precision.name
    # Budgets, or a size, may have chosen any mix.
    may_be_mixed = plan is not None and bool(plan.searched or artifact.loading.options.get("size_mb"))
    if stored and BITS[stored] != BITS[claimed] and not may_be_mixed:
        cure = _UNQUANTISED_LAYERS if artifact.own and setup.source.facts.module else ""
        yield f"It claims {claimed}, and most of its weights are stored as {stored}.{cure}"
    if stored and plan:
        yield from _against_the_plan(artifact, plan)
    # Experts are few tensors, and most of the bytes. Another exporter may mean to leave them as they are.
    if artifact.own and setup.source.has_experts and not may_be_mixed:
        experts = [weight for weight in artifact.weights if weight.experts]
        too_wide = [weight for weight in experts if BITS[weight.precision] > BITS[claimed]]
        if 2 * sum(weight.count for weight in too_wide) > sum(weight.count for weight in experts):
            yield f"It claims {claimed}, and its experts are stored as {too_wide[0].precision}."


def _against_the_plan(artifact: Artifact, plan: QuantisationPlan) -> Iterator[str]:
    """Yield each precision in which the files have too few weights for the plan, or have some that it does not plan.

    Too many are no fault, since graphs may repeat or pad a matrix.
    """
    stored = Counter[str]()
    for weight in artifact.weights:
        stored[weight.precision] += weight.count
    for name in ("int4", "int8", "fp16"):
        too_few = stored[name] < plan.values[name] - _UNLISTED * plan.values.total()
        unplanned = stored[name] and name not in plan.values
        if too_few or unplanned:
            yield f"Its plan has {plan.values[name]:,} weights in {name}, and its files have {stored[name]:,}."


def _runtime_problems(artifact: Artifact, settings: Mapping[str, str]) -> Iterator[str]:
    """Yield where the runtime computes in too few bits, or on the wrong device."""
    claimed = artifact.precision.name
    for part in _computed_parts(settings):
        # Only weights are meant to have fewer than 16 bits.
        if BITS.get(settings[part], 0) < max(BITS[claimed], 16):
            yield f"It claims {claimed}, and the runtime uses {settings[part]} for its {part}."
    if artifact.runtime.gpu and settings.get("device", "cpu") == "cpu":
        yield "It is a GPU target, and the runtime fell back to the CPU."


def _computed_parts(settings: Mapping[str, str]) -> list[str]:
    """Return the parts whose precision the runtime states."""
    return [part for part in ("arithmetic", "cache") if part in settings]
