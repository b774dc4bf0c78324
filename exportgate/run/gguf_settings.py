"""Compares the settings in a GGUF file with the source's, as far as its task reads them. This runs in a worker."""

from dataclasses import replace
from pathlib import Path

from exportgate.audit.settings.gguf_generation import compare_generation
from exportgate.audit.settings.gguf_metadata import compare_metadata
from exportgate.audit.settings.gguf_tokenizer import compare_tokenizer
from exportgate.core.findings import Findings
from exportgate.core.limits import Limits
from exportgate.llamacpp.engine import Pooling
from exportgate.llamacpp.header import GgufFile, read_gguf
from exportgate.models.llamacpp.runtime import EMBEDDER, RERANKER
from exportgate.models.source import SourceModel
from exportgate.sources.config_files import model_config
from exportgate.tasks.heads.sentence_modules import SentenceModules

# llama.cpp's pooling for each of sentence-transformers' that it has.
_POOLINGS = {"mean": Pooling.MEAN, "cls": Pooling.CLS, "lasttoken": Pooling.LAST}
_MOST_OWN_TEXTS = 500


def compare_held_settings(part: str, file: Path, source: SourceModel, limits: Limits) -> Findings:
    """Return how one part of a file's settings differs: "model", "tokenizer" or "generation"."""
    gguf = read_gguf(file)
    generates = source.facts.decoder is not None
    if part == "tokenizer":
        findings = compare_tokenizer(gguf, source.checkpoint, generates, _own_texts(source))
        if source.task.name == RERANKER:
            return replace(findings, not_checked=[*findings.not_checked, "how a server joins a query and a passage"])
        return findings
    if part == "generation":
        return compare_generation(gguf, source.checkpoint) if generates else Findings(0)
    findings = compare_metadata(gguf, source.checkpoint, limits.within(source.facts.limits).max_length)
    return replace(findings, problems=[*findings.problems, *_wrong_pooling(gguf, source), *_lost_segments(source)])


def _own_texts(source: SourceModel) -> dict[str, str]:
    """Return the first of the user's inputs, each under its file and line."""
    return {item.origin: item.label for item in source.facts.samples.own[:_MOST_OWN_TEXTS] if item.origin}


def _wrong_pooling(gguf: GgufFile, source: SourceModel) -> list[str]:
    """Return a sentence if an embedder's file pools its states otherwise than the source does."""
    if source.task.name != EMBEDDER:
        return []
    modules = SentenceModules.read(source.checkpoint.folder)
    key = f"{gguf.architecture}.pooling_type"
    found = gguf.metadata.get(key)
    wanted = " and ".join(modules.poolings)
    if not modules.stated or (found is not None and found == _POOLINGS.get(wanted)):
        return []
    names = {int(pooling): pooling.name.lower() for pooling in Pooling}
    in_file = "not in the file" if found is None else f"{found} ({names.get(found, 'unknown')})"
    return [f"{key} is {in_file}, and the source's pooling is {wanted}."]


def _lost_segments(source: SourceModel) -> list[str]:
    """Return a sentence if a reranker needs token_type_ids, which the engine does not take."""
    encoder = source.facts.encoder
    has_segments = (model_config(source.checkpoint.folder) or {}).get("type_vocab_size", 0) > 1
    if source.task.name != RERANKER or not encoder or "token_type_ids" not in encoder.shapes or not has_segments:
        return []
    return [
        "The source tells the passage from the query by token_type_ids, and llama.cpp gives every token the type 0. "
        "No GGUF file can score as it does; use another format."
    ]
