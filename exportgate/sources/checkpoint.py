"""A model's files on this machine, identified by their content."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath

from exportgate.core.digests import file_digest, value_digest
from exportgate.core.errors import GateError

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
_COMPANIONS = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm")
_FOLDERS = ("additional_chat_templates/", "1_Pooling/")
# The layers that sentence-transformers puts after the pooling.
_DENSE = re.compile(r"\d+_Dense/(config\.json|model\.safetensors)")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    digest: str
    trust_remote_code: bool = False
    model_class: str | None = None
    # The hub's commit, where there is one.
    commit: str | None = None
    # Weights that are in a file of their own, not where transformers looks.
    state_dict: Path | None = None
    # Short digests of its weights, its config and its tokenizer, by which a report says what has changed.
    parts: tuple[tuple[str, str], ...] = ()
    # The source's quant_method, if `folder` is a copy that was dequantised.
    dequantised: str | None = None


def needed_files(names: Iterable[str], code: bool) -> list[str]:
    """Of a repository's files, those that loading it reads: one set of weights, and what goes with them."""
    found = sorted(names)
    top, modules = (
        [name for name in found if "/" not in name or name.startswith(_FOLDERS)],
        list(filter(_DENSE.fullmatch, found)),
    )
    weights = [name for name in top if name.endswith(".safetensors") and not name.startswith("consolidated")]
    if not {"model.safetensors", "model.safetensors.index.json"} & set(top):
        weights += [name for name in top if name.endswith(WEIGHT_SUFFIXES[1:]) and "training" not in name]
    suffixes = (*_COMPANIONS, ".py") if code else _COMPANIONS
    return weights + modules + [name for name in top if PurePath(name).suffix in suffixes and name != "manifest.json"]


def digest_files(folder: Path, code: bool, everything: bool) -> dict[str, str]:
    """`everything` is for a class of the user's own, which may read any file."""
    if not folder.is_dir():
        raise GateError(f"{folder} is not a folder. Give the folder that save_pretrained wrote, or a hub id.")
    found = (
        folder.rglob("*")
        if everything
        else [file for part in ("", "*_Dense/", *_FOLDERS) for file in folder.glob(f"{part}*")]
    )
    names = [file.relative_to(folder).as_posix() for file in found if file.is_file()]
    visible = [name for name in names if not any(part.startswith((".", "__pycache__")) for part in name.split("/"))]
    return {name: file_digest(folder / name) for name in (visible if everything else needed_files(names, code))}


def digest_parts(digests: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    def part(name: str) -> str:
        if name.endswith((*WEIGHT_SUFFIXES, ".index.json")):
            return "weights"
        return "tokenizer" if re.search("token|vocab|merges|piece|template|processor|normalizer", name) else "config"

    return tuple(
        (wanted, value_digest({name: digest for name, digest in digests.items() if part(name) == wanted})[:12])
        for wanted in ("weights", "config", "tokenizer")
    )
