"""Reads what the files beside a model's weights do: its tokenizer, its processor, its generation settings."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from exportgate.audit.settings.behaviour import Behaviour
from exportgate.audit.settings.genai_config import compare_genai_config
from exportgate.audit.settings.generation_settings import generation_behaviour
from exportgate.audit.settings.labels import label_behaviour
from exportgate.audit.settings.model_config import CONFIG, compare_model_config
from exportgate.audit.settings.second_copies import compare_second_copies
from exportgate.audit.settings.sentence_settings import sentence_behaviour
from exportgate.audit.settings.tokenization import tokenizer_behaviour
from exportgate.core.digests import file_digest, value_digest
from exportgate.core.findings import Findings
from exportgate.core.limits import Limits
from exportgate.graphs import module_outputs
from exportgate.make.folders.readme import README
from exportgate.models.clients.onnxruntime_genai import CONFIG as GENAI_CONFIG
from exportgate.models.source import SourceModel
from exportgate.run.steps import Export
from exportgate.sources.checkpoint import WEIGHT_SUFFIXES
from exportgate.store.objects import MANIFEST

_GRAPH_SUFFIXES = (".onnx", ".onnx_data", ".data", ".xml", ".engine", ".gguf")


def read_settings(export: Export, folder: Path, aspects: Sequence[str]) -> dict[str, Behaviour | None]:
    """Return each aspect's behaviour in a folder. An aspect is one kind of settings, as `_read_aspect` lists them.

    Folders whose small files are the same are read once for a model.
    """
    known = export.model.behaviours
    contents = digest_of_settings(folder, export.artifact.graph_files)
    if any((aspect, contents) not in known for aspect in aspects):
        doing = f"reading the {aspects[0]}"
        behaviours = export.context.launcher.run(doing, read_aspects, export.model.source, aspects, folder)
        for aspect, behaviour in behaviours.items():
            known[aspect, contents] = behaviour
    return {aspect: known[aspect, contents] for aspect in aspects}


def compare_loader_files(source: SourceModel, folder: Path) -> dict[str, Findings]:
    """Return how config.json, and each second copy of a setting, differs from the source. This runs in a worker."""
    generates = source.task.pipeline.decoder is not None
    return {
        CONFIG: compare_model_config(folder, source.checkpoint),
        **compare_second_copies(folder, source.checkpoint, generates),
    }


def compare_engine_files(source: SourceModel, folder: Path, limits: Limits) -> dict[str, Findings]:
    """Return how each engine's own generation settings differ from the source's. This runs in a worker."""
    longest = limits.within(source.facts.limits).max_length
    return {GENAI_CONFIG: compare_genai_config(folder, source.checkpoint.folder, source.facts, longest)}


def digest_of_settings(folder: Path, graph_files: Collection[Path]) -> str:
    """Return a digest of the files in a folder and one level below it, without graphs and our own records.

    The model's weights at the top are left out too. Those below are sentence-transformers' layers, which are settings.
    """
    unread = [MANIFEST, README, module_outputs.FILE]
    if (folder / "generation_config.json").is_file():
        # onnxruntime-genai's config is read only where there is no generation_config.json.
        unread.append(GENAI_CONFIG)
    digests = {}
    for file in (*folder.glob("*"), *folder.glob("*/*")):
        is_graph = file.suffix in _GRAPH_SUFFIXES or file in graph_files
        is_model_weights = file.parent == folder and file.suffix in WEIGHT_SUFFIXES
        if file.is_file() and file.name not in unread and not is_graph and not is_model_weights:
            digests[str(file.relative_to(folder))] = file_digest(file)
    return value_digest(digests)


def read_aspects(source: SourceModel, aspects: Sequence[str], folder: Path) -> dict[str, Behaviour | None]:
    """Return each aspect's behaviour in a folder. This runs in a worker."""
    return {aspect: _read_aspect(source, aspect, folder) for aspect in aspects}


def _read_aspect(source: SourceModel, aspect: str, folder: Path) -> Behaviour | None:
    """Return one aspect's behaviour in a folder, or None if the model or the folder has no such settings."""
    task, checkpoint, encoder = source.task, source.checkpoint, source.facts.encoder
    generates = task.pipeline.decoder is not None
    match aspect:
        case "tokenizer":
            takes_segments = bool(encoder and "token_type_ids" in encoder.shapes)
            return tokenizer_behaviour(folder, checkpoint, task.pipeline, takes_segments, task.head.reads_offsets)
        case "processor":
            return task.modality.behaviour(replace(checkpoint, folder=folder))
        case "pooling":
            return task.head.behaviour(folder)
        case "labels":
            return label_behaviour(folder) if source.facts.labels else None
        case "sentence-transformers settings":
            return None if generates else sentence_behaviour(folder, checkpoint.folder)
        case "generation settings":
            return generation_behaviour(folder, checkpoint.folder, checkpoint.trust_remote_code) if generates else None
    raise ValueError(f"There is no aspect {aspect!r}.")
