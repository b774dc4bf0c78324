"""An artifact's weights: whether they are the checkpoint's, whether any is there twice, and how large they are."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from exportgate.audit.weights.adapter_share import AdapterShares
from exportgate.audit.weights.reading import is_readable
from exportgate.audit.weights.weight_audit import Cleared, Unmatched, WeightAudit, WeightCoverage, WeightFault
from exportgate.core.errors import CannotLoad, Inconclusive, NotApplicable, NotChecked, Refused
from exportgate.core.precision import BITS
from exportgate.graphs.signature import Weight
from exportgate.judge.evidence import Evidence
from exportgate.judge.files.graphs import NOT_SHOWN, WEIGHTS_UNSEEN
from exportgate.metrics.comparison import worst_error
from exportgate.metrics.measure import Measure, Metric
from exportgate.models.artifact import Artifact
from exportgate.models.graph.wiring import REPEATING_ROLES
from exportgate.pipelines.probe import Probe
from exportgate.plan.answers import Answers
from exportgate.plan.readings import AccountForWeights, AuditWeights, FindAdapter, TryAccusedWeights
from exportgate.plan.setup import ArtifactSetup
from exportgate.probes.groups import Probes
from exportgate.probes.makers import probe_maker

# With nothing tied, the share of the parameters that may look repeated.
_UNTIED_SPARE = 0.25
# How many of each matrix's wrong rows are fed as token ids.
_MOST_ROWS_FED = 16
_FAINT_ADAPTER = "Its weights do not show whether the adapter is in them. An export with more bits would settle it."


def weights_match(setup: ArtifactSetup, answers: Answers) -> Evidence:
    """Each row is the checkpoint's, or a fair rounding of it, and the matrices that the task needs are there."""
    if not is_readable(list(setup.artifact.files.values())):
        raise NotChecked(f"its weights, {NOT_SHOWN}")
    audit = answers.get(AuditWeights())
    if setup.artifact.keeps_tensor_names:
        return _of_audit_by_name(audit)
    if setup.source.facts.module and not (audit.matrices or audit.unmatched or audit.unread):
        raise NotApplicable("the module has no matrix that is large enough to be recognised by its values")
    adapter = answers.get(FindAdapter())
    # A matrix with the adapter's factors beside it is rightly the base's.
    faults = [fault for fault in audit.faults if not (adapter and fault.tensor in adapter.branches)]
    cleared = _cleared_by_running(setup, answers, faults)
    cleared_names = {each.stored for each in cleared}
    problems = [str(fault) for fault in faults if fault.stored not in cleared_names]
    if adapter and adapter.fault and not _is_elsewhere(adapter, faults, cleared_names):
        problems.insert(0, f"{adapter.fault[0].upper()}{adapter.fault[1:]}.")

    if problems:
        evidence = Evidence.of_problems(audit.rows, problems)
    elif adapter and not adapter.settled and not setup.artifact.own:
        evidence = Evidence(audit.rows, doubts=[_FAINT_ADAPTER])
    elif audit.share == 1 and not audit.unread:
        evidence = Evidence(audit.rows)
    else:
        coverage = answers.get(AccountForWeights(_reaching_every_part(setup.probes)))
        explained = [each.parameter for each in cleared] + list(adapter.branches if adapter else ())
        unmatched = tuple(matrix for matrix in coverage.unmatched if matrix.name not in explained)
        coverage = replace(coverage, unmatched=unmatched)
        if setup.artifact.runtime.is_gguf:
            evidence = _of_converted_weights(coverage, audit)
        else:
            evidence = of_unmatched_weights(coverage, audit, setup.is_built_in)
    evidence.not_checked += audit.not_checked
    if adapter and adapter.branches and adapter.is_rounded:
        evidence.not_checked.append("the scale of the adapter's branches, which rounding may hide")
    if adapter and not adapter.changed and not setup.artifact.own:
        evidence.not_checked.append("that the adapter is in its weights, since no matrix that it changes was found")
    evidence.record(matched_share=audit.share)
    return evidence


def _of_audit_by_name(audit: WeightAudit) -> Evidence:
    """Return the evidence on a folder of quantised safetensors."""
    evidence = Evidence.of_problems(audit.rows, map(str, audit.faults))
    evidence.record(matched_share=audit.share)
    if audit.unmatched:
        lacking = f"{len(audit.unmatched)} of the source's matrices, such as {audit.unmatched[0]}"
        if audit.share < 0.5:
            cure = "Give the checkpoint that it was quantised from, saved by the same release of transformers."
            evidence.doubts.append(f"It has no tensor with the name of {lacking}, so most were not compared. {cure}")
        else:
            evidence.not_checked.append(f"{lacking}, for which it has no tensor of the same name")
    if audit.smoothed:
        evidence.not_checked.append(
            f"that the factors which smoothing has put into {audit.smoothed} matrices and the norms cancel. A wrong "
            "scale or norm in those layers would look like smoothing, and only its score would show it"
        )
    return evidence


def _cleared_by_running(setup: ArtifactSetup, answers: Answers, faults: Sequence[WeightFault]) -> tuple[Cleared, ...]:
    """Return the accused matrices that do no harm on inputs which depend on them."""
    accused = tuple(fault.stored for fault in faults if fault.stored)
    if not accused:
        return ()
    probes = (*_reaching_every_part(setup.probes), *_feeding_wrong_rows(setup, faults))
    pairing = setup.original
    try:
        ours = answers.get_all(map(pairing.actual, probes))
        error = worst_error(ours, answers.get_all(map(pairing.expected_in_own_pass, probes)))
    except (Refused, CannotLoad):
        # An artifact that gives no answer clears nothing.
        return ()
    return answers.get(TryAccusedWeights(accused, probes, error))


def _feeding_wrong_rows(setup: ArtifactSetup, faults: Sequence[WeightFault]) -> list[Probe]:
    """Return probes whose token ids are the numbers of the wrong rows, which may be those of an embedding."""
    rows = sorted({row for fault in faults for row in fault.rows[:_MOST_ROWS_FED]})
    facts, limits = setup.source.facts, setup.capabilities.limits
    maker = replace(probe_maker(facts, limits), reach=setup.probes.coverage.longest or 0, traits=setup.artifact.traits)
    return [maker.for_artifact(probe) for probe in maker.with_ids(rows)]


def _is_elsewhere(adapter: AdapterShares, faults: Sequence[WeightFault], cleared: Collection[str]) -> bool:
    """Return whether each matrix that lacks the adapter has been cleared, so that the graph adds it in another way."""
    cleared_tensors = {fault.tensor for fault in faults if fault.stored in cleared}
    lacking = {name for name, share in adapter.by_matrix.items() if share.is_missing or share.is_misscaled}
    return bool(lacking) and lacking <= cleared_tensors


def _of_converted_weights(coverage: WeightCoverage, audit: WeightAudit) -> Evidence:
    """Return the same as `of_unmatched_weights`, for llama.cpp's converter. That reshapes matrices, and merges none."""
    absent = [matrix.name for matrix in coverage.unmatched if matrix.is_absent and not matrix.foldable]
    if not absent:
        evidence = of_unmatched_weights(coverage, audit, is_built_in=False)
        if evidence.not_checked and not any(matrix.is_absent for matrix in coverage.unmatched):
            # The converter cuts the rows that stand for no token, and those for RoBERTa's first two positions.
            names = " and ".join(matrix.name for matrix in coverage.unmatched[:2])
            share = f"{100 * _share(coverage.unmatched, coverage):.2g}% of all the weights"
            evidence.not_checked = [f"some rows of {names} that were not found in the file ({share})"]
        return evidence
    others = f" and {len(absent) - 1} more of its matrices" if len(absent) > 1 else ""
    problem = f"The file lacks {absent[0]}{others}, which the source needs for its answers."
    if "pooler" in absent[0]:
        problem += " llama.cpp's converter drops a pooler, so converting again will not help."
    return Evidence(audit.rows, [problem])


def of_unmatched_weights(coverage: WeightCoverage, audit: WeightAudit, is_built_in: bool) -> Evidence:
    """Return what it means that some of the matrices which a task needs were not found in an artifact.

    A built-in exporter may fold only constants. Another may fold or rotate any matrices, but not most of them.
    """
    unmatched = coverage.unmatched
    # Where the checkpoint's own files cannot be read, the loaded model's matrices were compared in their place.
    compared = audit.rows or coverage.matrices - len(unmatched)
    if not unmatched:
        return Evidence(compared)
    unexplained = [matrix for matrix in unmatched if not matrix.foldable]
    if is_built_in and unexplained:
        doubt = f"It lacks {_described(unexplained, coverage)}, or holds them in a form that was not recognised."
        return Evidence(compared, doubts=[f"{doubt} A built-in target should do neither, so please report it."])
    described = _described(unmatched, coverage)
    if 2 * len(unmatched) > coverage.matrices or _share(unmatched, coverage) > 0.5:
        why = "Some of its tensors cannot be read" if audit.unread else "They may be folded, rotated or wrong"
        cure = "Checking the export that it is made from would settle it."
        return Evidence(compared, doubts=[f"Most of its weights were not matched: {described}. {why}. {cure}"])
    why = "which were not matched" if unexplained else "which are folded into constants"
    return Evidence(compared, not_checked=[f"{described}, {why}"])


def weights_stored_once(setup: ArtifactSetup, answers: Answers) -> Evidence:
    """Tied weights are not there twice, and the weight files hold nothing else."""
    artifact, counts = setup.artifact, setup.source.facts.parameters
    if not counts.matrices:
        raise NotApplicable("the source has no matrix")
    if artifact.hides_weights:
        raise NotChecked(f"repeats among its weights, {NOT_SHOWN}")
    if not artifact.weights:
        raise Inconclusive(WEIGHTS_UNSEEN)
    parameters = counts.total if artifact.is_whole_model else counts.needed
    repeated = max(_repeated_values(group, counts.matrices, parameters) for group in _groups_of_weights(artifact))
    # A quantised head and the embedding that it is tied to are rightly two different tensors. A GGUF file has both
    # wherever the checkpoint's files do.
    copies_of_tied = 1.5 if BITS[artifact.precision.name] <= 8 or artifact.runtime.is_gguf else 0.5
    limit = counts.tied * copies_of_tied / parameters if counts.tied else _UNTIED_SPARE
    basis = "a share of the parameters; are some there twice?"
    return Evidence.of_measures(
        Measure(Metric("repeated_weights"), repeated / parameters, limit, basis),
        Measure(Metric("unused_bytes"), _unused_bytes(artifact), 0, "in its weight files; were they appended to?"),
    )


def sizes(setup: ArtifactSetup, answers: Answers) -> Evidence:
    """Return its size beside that of the source in fp32, for the report. It is not judged."""
    counts = setup.source.facts.parameters
    fp32_mb = min(counts.needed, counts.total) * 4 / 1e6
    size_mb = setup.artifact.bytes / 1e6
    if not fp32_mb:
        return Evidence(recorded={"size_mb": size_mb})
    return Evidence(recorded={"fp32_mb": fp32_mb, "size_mb": size_mb, "size_ratio": size_mb / fp32_mb})


def size_within_budget(setup: ArtifactSetup, answers: Answers) -> Evidence:
    """Its graphs and weights are no larger than the budget size_mb."""
    size_mb = setup.artifact.bytes / 1e6
    return Evidence.of_measures(Measure(Metric("size_mb"), size_mb, setup.budgets["size_mb"], "your budget size_mb"))


def _reaching_every_part(probes: Probes) -> tuple[Probe, ...]:
    """Return a small probe, those with an image, and one for each other output that the artifact has."""
    with_images = [probe for probe in probes.among(["text"]) if probe.plan and probe.plan.images]
    by_output: dict[str, Probe] = {}
    for probe in probes.among(["outputs"]):
        by_output.setdefault(probe.output, probe)
    return probes.smallest, *with_images, *by_output.values()


def _share(unmatched: Sequence[Unmatched], coverage: WeightCoverage) -> float:
    return sum(matrix.values for matrix in unmatched) / coverage.values


def _described(unmatched: Sequence[Unmatched], coverage: WeightCoverage) -> str:
    largest = max(unmatched, key=lambda matrix: matrix.values)
    share = f"{100 * _share(unmatched, coverage):.3g}%"
    return f"{len(unmatched)} of {coverage.matrices} weight matrices ({share} of the values, such as {largest.name})"


def _groups_of_weights(artifact: Artifact) -> list[list[Weight]]:
    """Return the weights in groups that should hold no matrix twice. Some graphs repeat another's by design."""
    together: list[Weight] = []
    apart = []
    for role, graph in artifact.graphs.items():
        if role in REPEATING_ROLES:
            apart.append(list(graph.weights or ()))
        else:
            together += graph.weights or ()
    return [together, *apart]


def _repeated_values(weights: Sequence[Weight], source_sizes: Sequence[int], parameters: int) -> int:
    """Return how many values are in matrices that have more copies than in the source.

    A table of positions has a size of its own, and splitting a matrix adds nothing to the total, so neither counts.
    """
    extra_copies = Counter(weight.count for weight in weights) - Counter(source_sizes)
    repeated = sum(size * copies for size, copies in extra_copies.items() if size in source_sizes)
    beyond_the_source = sum(weight.count for weight in weights) - parameters
    return max(0, min(repeated, beyond_the_source))


def _unused_bytes(artifact: Artifact) -> int:
    """Return how many bytes of its weight files no graph reads."""
    graphs = artifact.graphs.values()
    # Graphs that share one weight file each leave the other's part of it unused.
    if len(artifact.graph_files) < sum(len(graph.files) for graph in graphs):
        return 0
    return sum(graph.stray_bytes for graph in graphs)
