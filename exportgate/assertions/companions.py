"""The files beside an artifact's graphs against the source's, by what they do."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from exportgate.cells.run import CellRun
from exportgate.core.digests import file_digest, value_digest
from exportgate.core.errors import GateError, NotApplicable, WorkerLost
from exportgate.graphs import module_outputs
from exportgate.parity.evidence import Findings
from exportgate.sources.checkpoint import WEIGHT_SUFFIXES, Checkpoint
from exportgate.store.objects import MANIFEST
from exportgate.tasks.base import Behaviour, Task
from exportgate.tasks.settings import generation_behaviour, tokenizer_behaviour

_GRAPHS = (".onnx", ".onnx_data", ".data", ".xml", ".engine")


class Companions:
    def __init__(self, run: CellRun) -> None:
        self._run, self._artifact, self._source = run, run.artifact, run.model.source

    def differences(self, *aspects: str) -> Findings:
        """How the `tokenizer`, `processor` or `generation settings` in its folder behave unlike the source's."""
        folder, own = self._artifact.folder, self._artifact.own
        expected = {k: v for k, v in self._behaviours(aspects, self._source.checkpoint.folder).items() if v is not None}
        if not expected:
            raise NotApplicable(f"the source has no {' and no '.join(aspects)}")
        try:
            found = self._behaviours(list(expected), folder) if folder else {}
        except WorkerLost:
            raise
        except GateError as error:
            return Findings(len(expected), [f"The artifact's {' or '.join(expected)} cannot be used: {error}"])
        if not own and not any(found.values()):
            raise NotApplicable(f"it comes with no {' and no '.join(expected)}")
        compared, problems = 0, []
        for aspect, wanted in expected.items():
            if (values := found.get(aspect)) is None:
                problems += [f"The artifact's folder lacks the source's {aspect}."] * own
                continue
            stated = [name for name in wanted if values.get(name) is not ...]
            compared += len(stated)
            for name in (name for name in stated if values.get(name) != wanted[name]):
                ours, theirs = _excerpts(values.get(name), wanted[name])
                problems.append(f"{aspect.capitalize()}: {name} is {ours}, and the source's is {theirs}.")
        return Findings(compared, problems)

    def _behaviours(self, aspects: Sequence[str], folder: Path) -> dict[str, Behaviour | None]:
        # Folders whose small files are the same, byte for byte, behave the same.
        skipped, known = (MANIFEST, module_outputs.FILE), self._run.model.behaviours
        files = [
            file for file in (*folder.glob("*"), *folder.glob("*/*")) if file.is_file() and file.name not in skipped
        ]
        files = [
            f for f in files if f.suffix not in (*WEIGHT_SUFFIXES, *_GRAPHS) and f not in self._artifact.graph_files
        ]
        contents = value_digest({str(file.relative_to(folder)): file_digest(file) for file in files})
        if any((aspect, contents) not in known for aspect in aspects):
            arguments = self._source.task, aspects, replace(self._source.checkpoint, folder=folder)
            read = self._run.launcher.run(f"reading the {' and '.join(aspects)}", _behaviours, *arguments)
            known |= {(aspect, contents): behaviour for aspect, behaviour in zip(aspects, read, strict=True)}
        return {aspect: known[aspect, contents] for aspect in aspects}


def _behaviours(task: Task, aspects: Sequence[str], checkpoint: Checkpoint) -> list[Behaviour | None]:
    folder = checkpoint.folder
    readers = {
        "tokenizer": lambda: tokenizer_behaviour(folder, checkpoint.trust_remote_code),
        "processor": lambda: task.modality.behaviour(checkpoint) or task.head.behaviour(folder),
        "generation settings": lambda: generation_behaviour(folder) if task.pipeline.decoder else None,
    }
    return [readers[aspect]() for aspect in aspects]  # type: ignore[no-untyped-call]


def _excerpts(ours: object, theirs: object) -> tuple[str, str]:
    """Two values around the place where they first differ."""
    texts = repr(ours), repr(theirs)
    start = max(0, next((i for i, pair in enumerate(zip(*texts, strict=False)) if pair[0] != pair[1]), 0) - 20)
    first, second = (
        ("..." if start else "") + t[start : start + 60] + ("..." if t[start + 60 :] else "") for t in texts
    )
    return first, second
