"""A model's files on this machine, identified by their content."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath

from exportgate.core.digests import file_digest, value_digest

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
_COMPANIONS = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm", ".codes", ".tokenizer")
# In the order in which transformers looks for them.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
# Beside the digest of a part's bytes stands one of what they hold, which saving it again does not change.
SAME_AS = {"weights": "tensors", "config": "settings"}
_TEMPLATES = "additional_chat_templates/"
# The modules that sentence-transformers puts after the model.
_MODULE = re.compile(r"[1-9]\d*_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)")
_MODEL_WEIGHTS = re.compile(r"(pytorch_)?model\.(safetensors|bin)(\.index\.json)?")


@dataclass(frozen=True)
class Adapter:
    folder: Path
    base: "Checkpoint"
    # As the user would type them.
    name: str
    base_name: str
    # The base that its config names, if that is another.
    trained_on: str | None = None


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
    # What was merged to make `folder`, and whether the model is to be loaded as the base with the adapter on it.
    adapter: Adapter | None = None
    unmerged: bool = False
    # For the grid: which of its parts are cached copies that the hub has not confirmed.
    notes: tuple[str, ...] = ()
    # As its model card states it.
    licence: str | None = None
    # Where its weights in fp32 are kept while it is loaded, if memory is too small for them.
    spill: Path | None = None


def has_model_weights(names: Iterable[str]) -> bool:
    return any(map(_MODEL_WEIGHTS.fullmatch, names))


def needed_files(names: Iterable[str], code: bool, read: Callable[[str], bytes] | None = None) -> list[str]:
    """Of a repository's files, those that loading it reads: one set of weights, and what goes with them.

    With a way to `read` the small ones, it goes by what those name. Without, it takes whatever may be weights.
    """
    found = sorted(names)
    top = [name for name in found if "/" not in name or name.startswith(_TEMPLATES)]
    modules = [name for name in found if _MODULE.fullmatch(name)]
    modules = [
        name for name in modules if name[-4:] != ".bin" or f"{name.split('/')[0]}/model.safetensors" not in found
    ]
    weights = [name for name in top if name.endswith(".safetensors") and not name.startswith("consolidated")]
    if not {"model.safetensors", "model.safetensors.index.json"} & set(top):
        weights += [name for name in top if name.endswith(WEIGHT_SUFFIXES[1:]) and "training" not in name]
    # Code that comes with a checkpoint may read further weights.
    if read and (named := _named_weights(top, read)):
        weights = sorted({*named, *(weights if code else ())})
    if ADAPTER_CONFIG in top:
        # A trainer leaves its optimiser's state beside an adapter.
        own = [name for name in weights if name not in ADAPTER_WEIGHTS] * has_model_weights(top)
        weights = own + [name for name in ADAPTER_WEIGHTS if name in top][:1]
    suffixes = (*_COMPANIONS, ".py") if code else _COMPANIONS
    small = [name for name in top if PurePath(name).suffix in suffixes and name != "manifest.json"]
    more = _tokenizers_files(top, code, read) if read else ()
    return weights + modules + small + [name for name in more if name not in (*small, *weights)]


def files_in(folder: Path, code: bool = False) -> list[str]:
    """The `needed_files` of a folder."""
    found = (file for part in ("", "[1-9]*_*/", _TEMPLATES) for file in folder.glob(f"{part}*") if file.is_file())
    names = [file.relative_to(folder).as_posix() for file in found]
    return [name for name in needed_files(names, code, lambda name: (folder / name).read_bytes()) if name in names]


def _named_weights(top: Collection[str], read: Callable[[str], bytes]) -> list[str]:
    """What transformers would load. If a file that says so is damaged, loading will say what is wrong."""
    with suppress(ValueError, RecursionError, KeyError, TypeError, AttributeError):
        chosen = json.loads(read("config.json")).get("transformers_weights") if "config.json" in top else None
        if name := next((name for name in (chosen, *_WEIGHTS) if name in top), None):
            named = {*json.loads(read(name))["weight_map"].values()} if name.endswith(".json") else {name}
            return sorted(name for name in named if not name.startswith("/") and ".." not in name.split("/"))
    return []


def _tokenizers_files(top: Collection[str], code: bool, read: Callable[[str], bytes]) -> list[str]:
    """Those that its config or its own code names, and the numbered one that stands in for tokenizer.json."""
    naming = [name for name in top if re.fullmatch(r"tokenizer_config\.json" + r"|tokeniz\w+\.py" * code, name)]
    quoted = {word.decode() for name in naming for word in re.findall(rb"""["'/]([\w-]+\.[\w.-]+)["']""", read(name))}
    numbered = "tokenizer.json" not in top
    found = (name for name in top if name in quoted or (numbered and name.startswith("tokenizer.model.")))
    return [name for name in found if not name.endswith((".py", ".md", *WEIGHT_SUFFIXES))]


def digest_files(folder: Path, code: bool, everything: bool) -> dict[str, str]:
    """`everything` is for a class of the user's own, which may read any file."""
    names = (file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    visible = (name for name in names if not any(part.startswith((".", "__pycache__")) for part in name.split("/")))
    return {name: file_digest(folder / name) for name in (visible if everything else files_in(folder, code))}


def digest_parts(digests: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    def part(name: str) -> str:
        if _MODULE.fullmatch(name) and not name.startswith("1_Pooling/"):
            return "modules"
        if name.endswith((*WEIGHT_SUFFIXES, ".index.json")):
            return "weights"
        return (
            "tokenizer" if re.search("token|vocab|merges|codes|piece|template|processor|normalizer", name) else "config"
        )

    return tuple(
        (wanted, value_digest({name: digest for name, digest in digests.items() if part(name) == wanted})[:12])
        for wanted in ("weights", "config", "tokenizer", *{"modules"} & set(map(part, digests)))
    )
