"""What is wrong with an artifact's files, found without comparing answers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from exportgate.cells.artifact import stored_precision
from exportgate.cells.run import CellRun
from exportgate.core.digests import file_digest, value_digest
from exportgate.core.errors import GateError, NotApplicable, WorkerLost
from exportgate.core.precision import BITS
from exportgate.graphs import module_outputs
from exportgate.graphs.signature import Weight
from exportgate.parity.evidence import Measure
from exportgate.sources.checkpoint import WEIGHT_SUFFIXES
from exportgate.store.objects import MANIFEST
from exportgate.tasks import load_task

# With nothing tied, the share of the parameters that may look repeated.
_UNTIED_SPARE = 0.25


class Audit:
    def __init__(self, run: CellRun) -> None:
        self._run, self._artifact, self._subject = run, run.artifact, run.subject
        self.scratch = run.run_config.store.area("drafts")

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
        weights = {role: graph.weights or () for role, graph in self._artifact.graphs.items()}
        apart = [weights.pop(role) for role in self._artifact.wiring.repeats if role in weights]
        together = [weight for group in weights.values() for weight in group]
        spare = max(_spare_values(group, facts.matrix_sizes, parameters) for group in (together, *apart))
        # A quantised head and the embedding that it is tied to are rightly two different tensors.
        copies = 1.5 if BITS[self._artifact.precision.name] <= 8 else 0.5
        limit = facts.tied_parameters * copies / parameters or _UNTIED_SPARE
        return [
            Measure("repeated_weights", spare / parameters, limit, "a share of the parameters; are some there twice?"),
            Measure("unused_bytes", unused, 0, "in its weight files; were they appended to?"),
        ]

    def sizes(self) -> dict[str, float]:
        facts = self._subject.facts
        before, after = min(facts.parameters, facts.all_parameters) * 4 / 1e6, self._artifact.bytes / 1e6
        return {"fp32_mb": before, "size_mb": after, "size_ratio": after / before}

    def size_measure(self) -> Measure:
        return Measure("size_mb", self.sizes()["size_mb"], self._run.cell.budgets["size_mb"], "your budget size_mb")

    def differences(self, *aspects: str) -> list[str]:
        """How the `tokenizer`, `processor` or `generation` settings in its folder behave unlike the source's."""
        source = self._subject.checkpoint.folder
        labels = {aspect: aspect.replace("generation", "generation settings") for aspect in aspects}
        expected = {aspect: found for aspect, found in self._behaviours(aspects, source).items() if found is not None}
        if not expected:
            raise NotApplicable(f"the source has no {' and no '.join(labels.values())}")
        try:
            found = self._behaviours(list(expected), self._artifact.folder) if self._artifact.folder else {}
        except WorkerLost:
            raise
        except GateError as error:
            return [f"The artifact's {' or '.join(map(labels.__getitem__, expected))} cannot be used: {error}"]
        if not self._artifact.own and not any(found.values()):
            raise NotApplicable(f"it comes with no {' and no '.join(map(labels.__getitem__, expected))}")
        problems = []
        for aspect, wanted in expected.items():
            if (values := found.get(aspect)) is None and self._artifact.own:
                problems.append(f"The artifact's folder lacks the source's {labels[aspect]}.")
            for name in (name for name in wanted if values and values.get(name) not in (..., wanted[name])):
                ours, theirs = _excerpts((values or {}).get(name), wanted[name])
                problems.append(f"{labels[aspect].capitalize()}: {name} is {ours}, and the source's is {theirs}.")
        return problems

    def _behaviours(self, aspects: Sequence[str], folder: Path) -> dict[str, dict[str, Any] | None]:
        # Folders whose small files are the same, byte for byte, behave the same.
        files = [file for file in (*folder.glob("*"), *folder.glob("*/*")) if file.is_file() and _may_be_read(file)]
        files = [file for file in files if file not in self._artifact.graph_files]
        contents = value_digest({str(file.relative_to(folder)): file_digest(file) for file in files})
        known = self._subject.known.setdefault(("behaviour", contents), {})
        if not set(aspects) <= set(known):
            arguments = self._subject.task_name, aspects, folder, self._subject.checkpoint.trust_remote_code
            known |= self._run.launcher.run(f"reading the {' and '.join(aspects)} files", _behaviours, *arguments)
        return {aspect: known[aspect] for aspect in aspects}


def _may_be_read(file: Path) -> bool:
    graphs = (".onnx", ".onnx_data", ".data", ".xml", ".engine")
    return file.suffix not in (*WEIGHT_SUFFIXES, *graphs) and file.name not in (MANIFEST, module_outputs.FILE)


def _behaviours(task: str, aspects: Sequence[str], folder: Path, trusted: bool) -> dict[str, dict[str, Any] | None]:
    return {aspect: load_task(task).behaviour(aspect, folder, trusted) for aspect in aspects}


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
