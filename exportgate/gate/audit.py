"""What is wrong with an artifact's files, found without comparing answers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from exportgate.errors import GateError, NotApplicable, WorkerLost
from exportgate.gate.artifact import stored_precision
from exportgate.gate.run import CellRun
from exportgate.parity.evidence import Measure
from exportgate.precision import BITS
from exportgate.runtimes.base import Weight

# With nothing tied, the share of the parameters that may look repeated.
_UNTIED_SPARE = 0.25


class Audit:
    def __init__(self, run: CellRun) -> None:
        self._run, self._artifact, self._subject = run, run.artifact, run.subject
        self.scratch = run.setting.store.area("drafts")

    def misplaced_files(self) -> Iterator[str]:
        home = self._artifact.files["model"].parent
        for file in self._artifact.graph_files:
            if not file.is_relative_to(home) or ".." in file.relative_to(home).parts:
                yield f"It reads {file}, which is outside its folder."
            elif not file.is_file():
                yield f"Its weight file {file.name} is missing."

    def format_problems(self) -> Iterator[str]:
        for role, graph in self._artifact.graphs.items():
            yield from (f"{self._artifact.files[role].name}: {problem}." for problem in graph.problems)
        self._run.runner.settings()

    def signature_problems(self) -> Iterator[str]:
        options = self._artifact.loading.options
        for problem in self._subject.task.broken_promises(self._artifact.wiring, self._subject.facts, options):
            yield f"The signature is not as promised: {problem}."
        for graph in self._artifact.graphs.values():
            if graph.opset and options.get("opset") not in (None, graph.opset):
                yield f"{graph.files[0].name} has opset {graph.opset}, and the target asks for {options['opset']}."

    def precision_problems(self) -> Iterator[str]:
        claimed, stored = self._artifact.precision.name, stored_precision(self._artifact.graphs, self._subject.facts)
        if stored and BITS[stored] != BITS[claimed]:
            yield f"It claims {claimed}, and most of its weights are stored as {stored}."
        settings = self._run.runner.settings()
        for part in ("arithmetic", "cache"):
            if BITS.get(settings.get(part, "fp32"), 0) < max(BITS[claimed], 16):
                yield f"It claims {claimed}, and the runtime uses {settings[part]} for its {part}."
        if self._artifact.runtime.gpu and settings.get("device", "cpu") == "cpu":
            yield "It is a GPU target, and the runtime fell back to the CPU."

    def weight_measures(self) -> list[Measure]:
        facts, graphs = self._subject.facts, self._artifact.graphs.values()
        if any(graph.weights is None for graph in graphs):
            raise NotApplicable("this format does not show its weights")
        # Graphs that share one weight file each leave the other's part of it unused.
        shared = len(self._artifact.graph_files) < sum(len(graph.files) for graph in graphs)
        unused = sum(graph.stray_bytes for graph in graphs) if not shared else 0
        parameters = facts.all_parameters if any(graph.whole_model for graph in graphs) else facts.parameters
        spare = max(_spare_values(graph.weights or (), facts.matrix_sizes, parameters) for graph in graphs)
        # A quantised head and the embedding that it is tied to are rightly two different tensors.
        copies = 1.5 if BITS[self._artifact.precision.name] <= 8 else 0.5
        limit = facts.tied_parameters * copies / parameters or _UNTIED_SPARE
        return [
            Measure("repeated_weights", spare / parameters, limit, "a share of the parameters; are some there twice?"),
            Measure("unused_bytes", unused, 0, "in its weight files; were they appended to?"),
        ]

    def sizes(self) -> dict[str, float]:
        before, after = self._subject.facts.parameters * 4 / 1e6, self._artifact.bytes / 1e6
        return {"fp32_mb": before, "size_mb": after, "size_ratio": after / before}

    def size_measure(self) -> Measure:
        return Measure("size_mb", self.sizes()["size_mb"], self._run.cell.budgets["size_mb"], "your budget size_mb")

    def differences(self, aspect: str) -> Iterator[str]:
        """How the `tokenizer` or `generation` settings in the artifact's folder behave unlike the source's."""
        label = aspect if aspect == "tokenizer" else f"{aspect} settings"
        expected = self._behaviour(aspect, self._subject.checkpoint.folder)
        if expected is None:
            raise NotApplicable(f"the source has no {label}")
        try:
            found = self._behaviour(aspect, self._artifact.folder) if self._artifact.folder else None
        except WorkerLost:
            raise
        except GateError as error:
            yield f"The artifact's {label} cannot be used: {error}"
            return
        if found is None and not self._artifact.own:
            raise NotApplicable(f"it comes with no {label}")
        if found is None:
            yield f"The artifact's folder lacks the source's {label}."
        for name, wanted in expected.items() if found else ():
            if (value := (found or {}).get(name)) is not ... and value != wanted:
                ours, theirs = _excerpts(value, wanted)
                yield f"{label.capitalize()}: {name} is {ours}, and the source's is {theirs}."

    def _behaviour(self, aspect: str, folder: Any) -> dict[str, Any] | None:
        trusted = self._subject.checkpoint.trust_remote_code
        return self._run.place.run(f"reading the {aspect} files", self._subject.task.behaviour, aspect, folder, trusted)


def _spare_values(weights: Sequence[Weight], sizes: Sequence[int], parameters: int) -> int:
    """Values in matrices that have more copies than in the source.

    A table of positions has a size of its own, and splitting a matrix adds nothing to the total, so neither counts.
    """
    extra = Counter(weight.count for weight in weights) - Counter(sizes)
    repeated = sum(size * copies for size, copies in extra.items() if size in sizes)
    return max(0, min(repeated, sum(weight.count for weight in weights) - parameters))


def _excerpts(ours: Any, theirs: Any) -> tuple[str, str]:
    """Two values around the place where they first differ."""
    texts = repr(ours), repr(theirs)
    start = max(0, next((i for i, pair in enumerate(zip(*texts, strict=False)) if pair[0] != pair[1]), 0) - 20)
    first, second = (
        ("..." if start else "") + t[start : start + 60] + ("..." if t[start + 60 :] else "") for t in texts
    )
    return first, second
