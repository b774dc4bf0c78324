"""How a folder of exports is laid out, going by its file names alone: its variants, and where their tokenizer is."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

FORMATS = (".onnx", ".xml")
# Repositories on the hub keep their graphs in a folder named after the format.
FORMAT_FOLDERS = ("onnx", "openvino")
_PREPROCESSING = re.compile(r"tokenizer(_config)?\.json|vocab\.(txt|json)|.*processor_config\.json|.*\.(model|spm)")


@dataclass(frozen=True)
class Variant:
    folder: str
    graphs: tuple[str, ...]


def is_pattern(name: str) -> bool:
    return bool(set(name) & set("*?["))


def is_graph(name: str) -> bool:
    """OpenVINO's tokenizers are graphs too, though not of the model."""
    return name.lower().endswith(FORMATS) and not re.search(r"tokenizer\.\w+$", name)


def split_name(file: str, stems: Collection[str]) -> tuple[str, str]:
    """The variant that a graph belongs to, and the ending that its graphs share: `model_q4` and `_q4.onnx`."""
    path, longest_first = PurePosixPath(file), "|".join(sorted(stems, key=len, reverse=True))
    if match := re.fullmatch(rf"(openvino_)?(?:{longest_first})([_.-].+)?", path.stem):
        return f"{match[1] or ''}model{match[2] or ''}", f"{match[2] or ''}{path.suffix}"
    return path.stem, path.suffix


def find_variants(files: Iterable[str], place: str, stems: Collection[str]) -> dict[str, Variant]:
    """By name. `place` is a folder, which includes its onnx/ and openvino/, or ends in a pattern of file names."""
    where, groups = PurePosixPath(place), dict[tuple[str, str, str], list[str]]()
    pattern = where.name if is_pattern(where.name) else None
    paths = sorted(PurePosixPath(file) for file in files if is_graph(file))
    for folder in [where.parent] if pattern else [where, *(where / name for name in FORMAT_FOLDERS)]:
        for path in (path for path in paths if path.parent == folder and fnmatchcase(path.name, pattern or "*")):
            groups.setdefault((str(folder), *split_name(path.name, stems)), []).append(path.name)
    found: dict[str, Variant] = {}
    for (parent, name, _), graphs in groups.items():
        name = re.sub(r"[^\w.+-]+", "-", name)
        while name.lower() in map(str.lower, found):
            name += "-" + PurePosixPath(graphs[0]).suffix[1:]
        found[name] = Variant(parent, tuple(graphs))
    return found


def with_preprocessing(folders: Sequence[Iterable[str]]) -> int | None:
    """Which of these lists of file names is the first to have a tokenizer or a processor."""
    return next((index for index, names in enumerate(folders) if any(map(_PREPROCESSING.fullmatch, names))), None)
