"""What is wrong with an artifact's graphs and weights, found without comparing answers."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from exportgate.audit.weights.reading import is_readable
from exportgate.checks.signature import signature_findings
from exportgate.checks.unmatched_weights import unmatched_findings
from exportgate.core.errors import Inconclusive, NotApplicable, NotChecked
from exportgate.core.findings import Findings
from exportgate.core.precision import BITS
from exportgate.core.quantisation_plan import QuantisationPlan
from exportgate.graphs.signature import Graph, Weight
from exportgate.make.target import Target
from exportgate.matrix.schema import Foreign
from exportgate.metrics.measure import Measure, Metric
from exportgate.models.graph.wiring import REPEATING_ROLES
from exportgate.run.artifact import stored_precision
from exportgate.run.run import CellRun

# With nothing tied, the share of the parameters that may look repeated.
_UNTIED_SPARE = 0.25
_UNLISTED = 0.02
_UNSEEN = "Its weights cannot be read from its files. Checking the export that it is made from would settle it."
_NOT_SHOWN = "which its format does not show"
_FAINT = "Its weights do not show whether the adapter is in them. An export with more bits would settle it."


class Audit:
    def __init__(self, run: CellRun) -> None:
        self._run, self._artifact, self._facts = run, run.artifact, run.model.source.facts
        self.scratch = run.run_config.store.area("drafts")

    def misplaced_files(self) -> Findings:
        home, files, problems = self._artifact.files["model"].parent, self._artifact.graph_files, []
        for file in files:
            if not file.is_relative_to(home) or ".." in file.relative_to(home).parts:
                problems.append(f"It reads {file}, which is outside its folder.")
            elif not file.is_file():
                problems.append(f"Its weight file {file.name} is missing.")
        return Findings(len(files), problems)

    def format_problems(self) -> Findings:
        graphs, files = self._artifact.graphs, self._artifact.files
        problems = [f"{files[role].name}: {problem}." for role, graph in graphs.items() for problem in graph.problems]
        if not problems:
            self._run.runner.settings()
        return Findings(len(graphs), problems)

    def signature_problems(self) -> Findings:
        return signature_findings(self._artifact, self._facts)

    def precision_problems(self) -> Findings:
        artifact, settings, problems = self._artifact, self._run.runner.settings(), []
        claimed, stored = artifact.precision.name, stored_precision(artifact.graphs, self._facts)
        plan = self._run.stored.plan if self._run.stored else None
        # Budgets may have chosen any mix.
        mixed = bool(plan and plan.searched)
        if stored and BITS[stored] != BITS[claimed] and not mixed:
            problems.append(f"It claims {claimed}, and most of its weights are stored as {stored}.")
        problems += _against_the_plan(plan, artifact.graphs.values()) if plan and stored else []
        # Experts are few tensors, and most of the bytes. Another exporter may mean to leave them as they are.
        stacks = [each for graph in artifact.graphs.values() for each in graph.weights or () if each.experts]
        wide = [stack for stack in stacks if BITS[stack.precision] > BITS[claimed]]
        held = artifact.own and not mixed and self._run.model.source.has_experts
        if held and 2 * sum(stack.count for stack in wide) > sum(stack.count for stack in stacks):
            problems.append(f"It claims {claimed}, and its experts are stored as {wide[0].precision}.")
        parts = [part for part in ("arithmetic", "cache") if part in settings]
        for part in (part for part in parts if BITS.get(settings[part], 0) < max(BITS[claimed], 16)):
            problems.append(f"It claims {claimed}, and the runtime uses {settings[part]} for its {part}.")
        if artifact.runtime.gpu and settings.get("device", "cpu") == "cpu":
            problems.append("It is a GPU target, and the runtime fell back to the CPU.")
        matrices = sum(len(graph.weights or ()) for graph in artifact.graphs.values())
        compared = matrices + len(parts) + artifact.runtime.gpu
        if stored:
            return Findings(compared, problems)
        if not self._hides_weights:
            return Findings(compared, problems, _UNSEEN)
        unseen = f"the precision of its weights, {_NOT_SHOWN}"
        if not compared:
            raise NotChecked(unseen)
        return Findings(compared, problems, not_checked=[unseen])

    @property
    def _hides_weights(self) -> bool:
        """Whether its format lists no weights, as a TensorRT engine does not."""
        return any(graph.weights is None for graph in self._artifact.graphs.values())

    def weight_measures(self) -> list[Measure]:
        counts, graphs = self._facts.parameters, self._artifact.graphs.values()
        if self._hides_weights:
            raise NotChecked(f"repeats among its weights, {_NOT_SHOWN}")
        if not any(graph.weights for graph in graphs):
            raise Inconclusive(_UNSEEN)
        # Graphs that share one weight file each leave the other's part of it unused.
        shared = len(self._artifact.graph_files) < sum(len(graph.files) for graph in graphs)
        unused = sum(graph.stray_bytes for graph in graphs) if not shared else 0
        parameters = counts.total if any(graph.whole_model for graph in graphs) else counts.needed
        weights = {role: graph.weights or () for role, graph in self._artifact.graphs.items()}
        apart = [weights.pop(role) for role in REPEATING_ROLES if role in weights]
        together = [weight for group in weights.values() for weight in group]
        spare = max(_spare_values(group, counts.matrices, parameters) for group in (together, *apart))
        # A quantised head and the embedding that it is tied to are rightly two different tensors.
        copies = 1.5 if BITS[self._artifact.precision.name] <= 8 else 0.5
        limit, twice = (
            counts.tied * copies / parameters or _UNTIED_SPARE,
            "a share of the parameters; are some there twice?",
        )
        return [
            Measure(Metric("repeated_weights"), spare / parameters, limit, twice),
            Measure(Metric("unused_bytes"), unused, 0, "in its weight files; were they appended to?"),
        ]

    def randomness(self) -> Findings:
        if not (graphs := [graph for graph in self._artifact.graphs.values() if graph.operators]):
            raise NotApplicable("this format does not show its operators")
        cure = "Export the model after calling eval()."
        problems = [
            f"{graph.files[0].name} draws random numbers in {node}. {cure}"
            for graph in graphs
            for node in graph.random_nodes
        ]
        return Findings(sum(len(graph.operators) for graph in graphs), problems)

    def matched_share(self) -> float:
        return self._run.weights.audit.share

    def wrong_weights(self) -> Findings:
        """Return the rows that differ from the checkpoint's, and what the unmatched matrices leave unproven."""
        if not is_readable(list(self._artifact.files.values())):
            raise NotChecked(f"its weights, {_NOT_SHOWN}")
        found, adapter = self._run.weights.audit, self._run.weights.adapter
        problems = [str(fault) for fault in found.faults]
        if adapter and adapter.fault:
            problems.insert(0, f"{adapter.fault[0].upper()}{adapter.fault[1:]}.")
        if problems:
            return Findings(found.rows, problems)
        if adapter and not adapter.settled and not self._artifact.own:
            return Findings(found.rows, doubt=_FAINT)
        if found.share == 1 and not found.unread:
            return Findings(found.rows)
        coverage = self._run.weights.coverage(self._run.probes)
        return unmatched_findings(coverage, found, _is_built_in(self._run.cell.target))

    def sizes(self) -> dict[str, float]:
        counts = self._facts.parameters
        before, after = min(counts.needed, counts.total) * 4 / 1e6, self._artifact.bytes / 1e6
        return {"fp32_mb": before, "size_mb": after, "size_ratio": after / before}

    def size_measure(self) -> Measure:
        return Measure(Metric("size_mb"), self.sizes()["size_mb"], self._run.budgets["size_mb"], "your budget size_mb")


def _is_built_in(target: Target | Foreign) -> bool:
    """Return whether only exportgate's own exporters had a hand in the artifact."""
    if isinstance(target, Foreign):
        return False
    return all(link.export.__module__.startswith("exportgate.exporters.") for link in target.chain)


def _against_the_plan(plan: QuantisationPlan, graphs: Iterable[Graph]) -> Iterator[str]:
    """Graphs may repeat or pad a matrix, and do not list the smallest."""
    stored = Counter[str]()
    for weight in (weight for graph in graphs for weight in graph.weights or ()):
        stored[weight.precision] += weight.count
    for name in ("int4", "int8", "fp16"):
        if stored[name] < plan.values[name] - _UNLISTED * plan.values.total() or (
            stored[name] and name not in plan.values
        ):
            yield f"Its plan has {plan.values[name]:,} weights in {name}, and its files have {stored[name]:,}."


def _spare_values(weights: Sequence[Weight], sizes: Sequence[int], parameters: int) -> int:
    """Values in matrices that have more copies than in the source.

    A table of positions has a size of its own, and splitting a matrix adds nothing to the total, so neither counts.
    """
    extra = Counter(weight.count for weight in weights) - Counter(sizes)
    repeated = sum(size * copies for size, copies in extra.items() if size in sizes)
    return max(0, min(repeated, sum(weight.count for weight in weights) - parameters))
