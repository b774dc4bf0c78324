"""The files beside an artifact's graphs against the source's, by what they do."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from exportgate.audit.settings.behaviour import Behaviour, compare
from exportgate.audit.settings.generation_settings import generation_behaviour
from exportgate.audit.settings.labels import label_behaviour
from exportgate.audit.settings.sentence_settings import sentence_behaviour
from exportgate.audit.settings.tokenization import self_disagreement, tokenizer_behaviour
from exportgate.core.digests import file_digest, value_digest
from exportgate.core.errors import GateError, NotApplicable, WorkerLost
from exportgate.core.findings import Findings
from exportgate.graphs import module_outputs
from exportgate.make.folders.readme import README
from exportgate.models.clients.onnxruntime_genai import CONFIG
from exportgate.models.source import SourceModel
from exportgate.run.run import CellRun
from exportgate.sources.checkpoint import WEIGHT_SUFFIXES
from exportgate.store.objects import MANIFEST

_GRAPHS = (".onnx", ".onnx_data", ".data", ".xml", ".engine")
# Nothing can be fed without these, so a folder that has other companions must have them. The source's files for each.
_PREPROCESSING = {
    "tokenizer": "its tokenizer's files",
    "processor": "its preprocessor_config.json or processor_config.json",
}


class Companions:
    def __init__(self, run: CellRun) -> None:
        self._run, self._artifact, self._source = run, run.artifact, run.model.source

    def differences(self, *aspects: str) -> Findings:
        """How each of these, as `_behaviours` names them, behaves in its folder unlike in the source's."""
        folder, own = self._artifact.folder, self._artifact.own
        expected = {k: v for k, v in self._behaviours(aspects, self._source.checkpoint.folder).items() if v is not None}
        if not (stated := [aspect for aspect, wanted in expected.items() if wanted]):
            raise NotApplicable(f"the source has no {' and no '.join(aspects[:2])}")
        try:
            found = self._behaviours(list(expected), folder) if folder else {}
        except WorkerLost:
            raise
        except GateError as error:
            return Findings(1, [f"The artifact's {' or '.join(stated)} cannot be used: {error}"])
        if not own and not any(found.values()):
            raise NotApplicable(f"it comes with no {' and no '.join(stated)}")
        compared, problems, not_checked = 0, [], []
        for aspect, wanted in expected.items():
            values = found.get(aspect)
            if values is not None:
                findings = compare(values, wanted)
                compared += findings.compared
                problems += [f"{aspect.capitalize()}: {problem}" for problem in findings.problems]
            elif wanted and aspect in _PREPROCESSING:
                problems.append(
                    f"The artifact's folder lacks the source's {aspect}. Copy {_PREPROCESSING[aspect]} there."
                )
            elif wanted and own:
                problems.append(f"The artifact's folder lacks the source's {aspect}.")
            elif wanted:
                # Others often leave these to the code that serves the graph, as transformers.js's exports do.
                not_checked.append(f"its {aspect}, which its folder does not hold")
        return Findings(compared, problems, not_checked=not_checked)

    def source_note(self, *aspects: str) -> str | None:
        """Return where the source's tokenizer disagrees with itself. The `aspects` are read along with it."""
        tokenizer = self._behaviours(aspects, self._source.checkpoint.folder).get("tokenizer")
        return self_disagreement(tokenizer) if tokenizer else None

    def _behaviours(self, aspects: Sequence[str], folder: Path) -> dict[str, Behaviour | None]:
        # Folders whose small files are the same, byte for byte, behave the same.
        skipped, known = [MANIFEST, README, module_outputs.FILE], self._run.model.behaviours
        # It is read only for want of the other.
        skipped += [CONFIG] * (folder / "generation_config.json").is_file()
        files = [
            file for file in (*folder.glob("*"), *folder.glob("*/*")) if file.is_file() and file.name not in skipped
        ]
        files = [
            f for f in files if f.suffix not in (*WEIGHT_SUFFIXES, *_GRAPHS) and f not in self._artifact.graph_files
        ]
        contents = value_digest({str(file.relative_to(folder)): file_digest(file) for file in files})
        if any((aspect, contents) not in known for aspect in aspects):
            arguments = self._source, aspects, folder
            read = self._run.launcher.run(f"reading the {aspects[0]}", _behaviours, *arguments)
            known |= {(aspect, contents): behaviour for aspect, behaviour in zip(aspects, read, strict=True)}
        return {aspect: known[aspect, contents] for aspect in aspects}


def _behaviours(source: SourceModel, aspects: Sequence[str], folder: Path) -> list[Behaviour | None]:
    task, checkpoint, encoder = source.task, source.checkpoint, source.facts.encoder
    segments, decodes = bool(encoder and "token_type_ids" in encoder.shapes), task.pipeline.decoder
    readers: dict[str, Callable[[], Behaviour | None]] = {
        "tokenizer": lambda: tokenizer_behaviour(folder, checkpoint, task.pipeline, segments),
        "processor": lambda: task.modality.behaviour(replace(checkpoint, folder=folder)),
        "pooling": lambda: task.head.behaviour(folder),
        "labels": lambda: label_behaviour(folder) if source.facts.labels else None,
        "sentence-transformers settings": lambda: None if decodes else sentence_behaviour(folder, checkpoint.folder),
        "generation settings": lambda: (
            generation_behaviour(folder, checkpoint.folder, checkpoint.trust_remote_code) if decodes else None
        ),
    }
    return [readers[aspect]() for aspect in aspects]
