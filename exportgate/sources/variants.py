"""Works out from file names alone how a folder of exports is laid out: its variants, and where their tokenizer is.

A *variant* is one export among several in a folder, such as the fp16 one beside the q4 one.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from exportgate.sources.split_files import parts_of, whole_name

_GRAPH_SUFFIXES = (".onnx", ".xml", ".gguf")
# OpenVINO's tokenizers are graphs too, and GGUF also holds vision encoders and importance matrices.
_OF_NO_MODEL = re.compile(r"tokenizer\.\w+$|(^|[-_.])mmproj[^/]*\.gguf$|(^|[./])imatrix([-_][^/]*)?\.gguf$|/mmproj")
# Repositories on the hub keep their graphs in a folder named after the format.
FORMAT_FOLDERS = ("onnx", "openvino")
_PREPROCESSING_FILE = re.compile(
    r"tokenizer(_config)?\.json|vocab\.(txt|json)|.*processor_config\.json|.*\.(model|spm)"
)


@dataclass(frozen=True)
class Variant:
    """The graphs that make one export together, such as encoder_model_q4.onnx and decoder_model_q4.onnx."""

    folder: str
    graphs: tuple[str, ...]


def is_pattern(name: str) -> bool:
    """Return whether a name has a wildcard in it."""
    return any(character in name for character in "*?[")


def is_graph(name: str) -> bool:
    """Return whether a file is one of a model's graphs. Of a split file, only the first part counts."""
    is_first_part = parts_of(name)[0] == name
    return name.lower().endswith(_GRAPH_SUFFIXES) and is_first_part and not _OF_NO_MODEL.search(name)


def split_name(file: str, stems: Collection[str]) -> tuple[str, str]:
    """Return the name of the variant that a graph belongs to, and the ending that the variant's graphs share.

    `stems` are the usual names of graphs. For decoder_model_q4.onnx the result is `model_q4` and `_q4.onnx`.
    """
    path = PurePosixPath(whole_name(file))
    any_stem = "|".join(sorted(stems, key=len, reverse=True))
    match = re.fullmatch(rf"(openvino_)?(?:{any_stem})([_.-].+)?", path.stem)
    if not match:
        return path.stem, path.suffix
    prefix, tag = match.groups("")
    return f"{prefix}model{tag}", f"{tag}{path.suffix}"


def find_variants(files: Iterable[str], place: str, stems: Collection[str]) -> dict[str, Variant]:
    """Return the variants among `files` that lie at `place`, under names that are unique even if case is ignored.

    `place` is a folder, which includes its onnx/ and openvino/, or it ends in a pattern of file names.
    """
    groups: dict[tuple[str, str, str], list[str]] = {}
    for path in _graphs_at(files, PurePosixPath(place)):
        name, ending = split_name(path.name, stems)
        groups.setdefault((str(path.parent), name, ending), []).append(path.name)

    variants: dict[str, Variant] = {}
    for (folder, name, _), graphs in groups.items():
        unique_name = re.sub(r"[^\w.+-]+", "-", name)
        taken = {other.lower() for other in variants}
        while unique_name.lower() in taken:
            unique_name += "-" + PurePosixPath(graphs[0]).suffix.removeprefix(".")
        variants[unique_name] = Variant(folder, tuple(graphs))
    return variants


def _graphs_at(files: Iterable[str], place: PurePosixPath) -> list[PurePosixPath]:
    """Return the graphs that lie in a folder or match a pattern, folder by folder and sorted within each."""
    if is_pattern(place.name):
        folders = [place.parent]
        pattern = place.name
    else:
        folders = [place, *(place / name for name in FORMAT_FOLDERS)]
        pattern = "*"
    graphs = sorted(PurePosixPath(file) for file in files if is_graph(file))
    found = []
    for folder in folders:
        found += [path for path in graphs if path.parent == folder and fnmatchcase(path.name, pattern)]
    if not is_pattern(place.name):
        # Repositories keep each large GGUF variant in a folder of its own.
        found += [path for path in graphs if path.suffix == ".gguf" and path.parents[1:2] == (place,)]
    return found


def with_preprocessing(folders: Sequence[Iterable[str]]) -> int | None:
    """Return the index of the first of these lists of file names that has a tokenizer or a processor, or else None."""
    for index, names in enumerate(folders):
        if any(_PREPROCESSING_FILE.fullmatch(name) for name in names):
            return index
    return None
