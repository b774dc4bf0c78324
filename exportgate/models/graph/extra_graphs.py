"""The graphs that one of our folders holds for serving libraries, beside those that the checks run."""

from dataclasses import dataclass
from pathlib import Path

from exportgate.models.clients.openvino_genai import SUBFOLDER, TOKENIZERS
from exportgate.pipelines.pipeline import Pipeline

_GRAPH_SUFFIXES = (".onnx", ".xml")
# Graph files by their role.
Layout = dict[str, Path]


@dataclass(frozen=True)
class ExtraGraphs:
    # Each is a whole model, and has a graph that is in no layout before it.
    layouts: tuple[Layout, ...] = ()
    # The folder that holds OpenVINO's converted tokenizer and detokenizer.
    tokenizers: Path | None = None
    # Those that fit no layout, so that nothing is known about how to feed them.
    unknown: tuple[Path, ...] = ()


def is_equipped_with_graphs(suffix: str, pipeline: Pipeline) -> bool:
    """Return whether we add graphs to such a folder: a merged ONNX decoder, or OpenVINO GenAI's graphs."""
    if suffix == ".onnx":
        return bool(pipeline.encoder and pipeline.decoder)
    return suffix == ".xml" and bool(pipeline.decoder)


def find_extra_graphs(folder: Path, checked: Layout, pipeline: Pipeline) -> ExtraGraphs:
    """Return none for a folder that we add no graphs to. Its location names whatever else lies there."""
    if not is_equipped_with_graphs(checked["model"].suffix, pipeline):
        return ExtraGraphs()
    home = checked["model"].parent
    known, layouts, tokenizers = set(checked.values()), [], None
    for place in (home, home / SUBFOLDER):
        for names in pipeline.file_names(checked["model"].suffix):
            layout = {role: place / name for role, name in names.items()}
            if all(file.is_file() for file in layout.values()) and not known.issuperset(layout.values()):
                layouts.append(layout)
                known.update(layout.values())
        pair = [place / f"{name}.xml" for name in TOKENIZERS]
        if tokenizers is None and all(file.is_file() for file in pair):
            tokenizers = place
            known.update(pair)
    unknown = sorted(file for file in folder.rglob("*") if file.suffix in _GRAPH_SUFFIXES and file not in known)
    return ExtraGraphs(tuple(layouts), tokenizers, tuple(unknown))
