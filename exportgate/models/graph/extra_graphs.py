"""The graphs that one of our folders holds for serving libraries, beside those that the checks run."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from exportgate.models.clients.openvino_genai import SUBFOLDER, TOKENIZERS
from exportgate.pipelines.pipeline import Pipeline

_GRAPH_SUFFIXES = (".onnx", ".xml")
# Graph files by their role.
Layout = dict[str, Path]


@dataclass(frozen=True)
class ExtraGraphs:
    """The graph files in a folder that the checks do not otherwise run."""

    # Each is a whole model, with at least one graph that is neither checked nor in an earlier layout.
    layouts: tuple[Layout, ...] = ()
    # The folder that holds OpenVINO's converted tokenizer and detokenizer.
    tokenizers: Path | None = None
    # The files that fit no layout, so that nothing is known about how to feed them.
    unknown: tuple[Path, ...] = ()


def is_equipped_with_graphs(suffix: str, pipeline: Pipeline) -> bool:
    """Return whether our exports of this format and pipeline come with further graphs for serving libraries.

    Those are a merged ONNX decoder, or OpenVINO GenAI's graphs.
    """
    if suffix == ".onnx":
        return bool(pipeline.encoder and pipeline.decoder)
    return suffix == ".xml" and bool(pipeline.decoder)


def find_extra_graphs(folder: Path, checked: Layout, pipeline: Pipeline) -> ExtraGraphs:
    """Return the folder's graphs beside the `checked` ones.

    There are none in a kind of folder that we add no graphs to. Its `Location` names whatever else lies there.
    """
    main_graph = checked["model"]
    if not is_equipped_with_graphs(main_graph.suffix, pipeline):
        return ExtraGraphs()
    places = (main_graph.parent, main_graph.parent / SUBFOLDER)
    known = set(checked.values())

    layouts = []
    for layout in _whole_layouts(places, pipeline, main_graph.suffix):
        if not known.issuperset(layout.values()):
            layouts.append(layout)
            known.update(layout.values())

    tokenizers = converted_tokenizers_in(places)
    if tokenizers:
        known.update(_tokenizer_files(tokenizers))

    unknown = sorted(file for file in folder.rglob("*") if file.suffix in _GRAPH_SUFFIXES and file not in known)
    return ExtraGraphs(tuple(layouts), tokenizers, tuple(unknown))


def converted_tokenizers_in(places: Sequence[Path]) -> Path | None:
    """Return the first of some folders that has OpenVINO's tokenizer and detokenizer, if any has."""
    return next((place for place in places if _all_exist(_tokenizer_files(place))), None)


def _whole_layouts(places: Sequence[Path], pipeline: Pipeline, suffix: str) -> Iterator[Layout]:
    for place in places:
        for names in pipeline.file_names(suffix):
            layout = {role: place / name for role, name in names.items()}
            if _all_exist(layout.values()):
                yield layout


def _tokenizer_files(place: Path) -> list[Path]:
    return [place / f"{name}.xml" for name in TOKENIZERS]


def _all_exist(files: Iterable[Path]) -> bool:
    return all(file.is_file() for file in files)
