"""A model's files on this machine: which files of a folder they are, and the digests that identify them."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from exportgate.core.digests import file_digest, value_digest

_PICKLE_SUFFIXES = (".bin", ".pt", ".pth")
WEIGHT_SUFFIXES = (".safetensors", *_PICKLE_SUFFIXES)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# The parts "weights" and "config" have digests of their files' bytes. This names the part that has the digest of what
# those files hold, which saving them again does not change. See contents.py.
SAME_AS = {"weights": "tensors", "config": "settings"}

_COMPANION_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm", ".codes", ".tokenizer")
# In the order in which transformers looks for them.
_STANDARD_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_MODEL_WEIGHTS = re.compile(r"(pytorch_)?model\.(safetensors|bin)(\.index\.json)?")
_TEMPLATE_FOLDER = "additional_chat_templates/"
# A file of one of the modules that sentence-transformers puts after the model, such as 2_Dense/config.json.
_MODULE_FILE = re.compile(r"[1-9]\d*_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)")
_TOKENIZER_FILE = re.compile("token|vocab|merges|codes|piece|template|processor|normalizer")
_QUOTED_FILE_NAME = re.compile(rb"""["'/]([\w-]+\.[\w.-]+)["']""")
# A report shows the digests of parts, so they are short.
PART_DIGEST_LENGTH = 12

# Returns the bytes of one of a repository's files, by name.
_ReadFile = Callable[[str], bytes]


@dataclass(frozen=True)
class Adapter:
    """A PEFT adapter's folder, with the base that it goes on."""

    folder: Path
    base: "Checkpoint"
    # The names of the adapter and of the base, as the user would type them.
    name: str
    base_name: str
    # The base that its config names, if that is not the one that it is put on.
    trained_on: str | None = None


@dataclass(frozen=True)
class UserModule:
    """A `torch.nn.Module` of the user's own, before it is loaded."""

    # The function that returns it, as "package.module:function".
    function: str
    # The folder from which that is imported, and in which it is called.
    home: Path
    # The axes beside the batch whose size is free, each as the name of an input and the axis's number.
    dynamic: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class ModuleIdentity:
    """Digests of what decides the answers of a user's module, with what the reports must say of it."""

    weights: str
    # Its code and its layers' settings.
    definition: str
    # The operators and constants of one call.
    call: str
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Checkpoint:
    """A folder that transformers can load, with its identity and with how it is to be loaded."""

    folder: Path
    digest: str
    trust_remote_code: bool = False
    # A class of the user's own that loads it, as `module:Class`.
    model_class: str | None = None
    # The hub's commit, where there is one.
    commit: str | None = None
    # Weights that are in a file of their own, not where transformers looks.
    state_dict: Path | None = None
    # Short digests of its weights, its config and its tokenizer, by which a report says what has changed.
    parts: tuple[tuple[str, str], ...] = ()
    # The source's quant_method, if `folder` is a copy that was dequantised.
    dequantised: str | None = None
    # The adapter that was merged to make `folder`.
    adapter: Adapter | None = None
    # Whether the model is to be loaded as the base with that adapter on it, in place of the merged weights.
    unmerged: bool = False
    # Notes for the terminal's report: which of its files are cached copies that the hub has not confirmed.
    notes: tuple[str, ...] = ()
    # The licence that its model card states.
    licence: str | None = None
    # The prefixes that the matrix gives an embedder's inputs, as pairs of "query" or "document" and a text.
    prompts: tuple[tuple[str, str], ...] = ()
    # The folder in which its fp32 weights are kept while it is loaded, if memory is too small. See streaming.py.
    spill: Path | None = None
    # Whether all of them are kept there, rather than only those that memory has no room for.
    spill_all: bool = False
    # If set, this is what is loaded, and `folder` holds only a copy of its weights.
    module: UserModule | None = None
    # Whether it comes from a recording, so that `folder` has all its files but the weights.
    is_recorded: bool = False


def has_model_weights(names: Iterable[str]) -> bool:
    """Return whether these file names include the weights of a whole model, as opposed to an adapter's."""
    return any(_MODEL_WEIGHTS.fullmatch(name) for name in names)


def files_in(folder: Path, code: bool = False) -> list[str]:
    """Return the names of the files in a folder that loading it reads. `code` says whether its own code is trusted."""
    names = []
    # The top level, the modules of sentence-transformers such as 1_Pooling/, and the further chat templates.
    for subfolder in ("", "[1-9]*_*/", _TEMPLATE_FOLDER):
        for file in folder.glob(f"{subfolder}*"):
            if file.is_file():
                names.append(file.relative_to(folder).as_posix())
    needed = needed_files(names, code, lambda name: (folder / name).read_bytes())
    return [name for name in needed if name in names]


def needed_files(names: Iterable[str], code: bool, read: _ReadFile | None = None) -> list[str]:
    """Return those of a repository's files that loading it reads: one set of weights, and what goes with them.

    `code` says whether the repository's own code is trusted. With a way to `read` the small files, the choice follows
    what they name. Without one, it takes whatever may be weights.
    """
    all_names = sorted(names)
    top_level = [name for name in all_names if "/" not in name or name.startswith(_TEMPLATE_FOLDER)]
    weights = _weight_files(top_level, code, read)
    suffixes = (*_COMPANION_SUFFIXES, ".py") if code else _COMPANION_SUFFIXES
    companions = [name for name in top_level if PurePath(name).suffix in suffixes and name != "manifest.json"]
    needed = weights + _module_files(all_names) + companions
    if read:
        for name in _further_tokenizer_files(top_level, code, read):
            if name not in companions and name not in weights:
                needed.append(name)
    return needed


def _module_files(names: Sequence[str]) -> list[str]:
    """Return the files of sentence-transformers' modules, without a pickle that has a safetensors file beside it."""
    files = []
    for name in names:
        if not _MODULE_FILE.fullmatch(name):
            continue
        module_folder = name.split("/")[0]
        if name.endswith(".bin") and f"{module_folder}/model.safetensors" in names:
            continue
        files.append(name)
    return files


def _weight_files(top_level: Sequence[str], code: bool, read: _ReadFile | None) -> list[str]:
    """Return one set of the model's weight files, and the adapter's if there is one."""
    weights = _possible_weight_files(top_level)
    named = _named_weight_files(top_level, read) if read else []
    if named and code:
        # Code that comes with a checkpoint may read further weights.
        weights = sorted({*named, *weights})
    elif named:
        weights = named
    if ADAPTER_CONFIG not in top_level:
        return weights

    adapter_weights = [name for name in ADAPTER_WEIGHTS if name in top_level][:1]
    if not has_model_weights(top_level):
        # Whatever else looks like weights is the optimiser's state, which a trainer leaves beside an adapter.
        return adapter_weights
    return [name for name in weights if name not in ADAPTER_WEIGHTS] + adapter_weights


def _possible_weight_files(top_level: Sequence[str]) -> list[str]:
    """Return the files that look like weights, without pickles if the standard safetensors are there."""
    files = [name for name in top_level if name.endswith(".safetensors") and not name.startswith("consolidated")]
    if "model.safetensors" in top_level or "model.safetensors.index.json" in top_level:
        return files
    return files + [name for name in top_level if name.endswith(_PICKLE_SUFFIXES) and "training" not in name]


def _named_weight_files(top_level: Collection[str], read: _ReadFile) -> list[str]:
    """Return the weight files that transformers would load, going by config.json and the index of shards."""
    try:
        configured = None
        if "config.json" in top_level:
            configured = json.loads(read("config.json")).get("transformers_weights")
        present = [name for name in (configured, *_STANDARD_WEIGHT_FILES) if name and name in top_level]
        if not present:
            return []
        files = {present[0]}
        if present[0].endswith(".json"):
            files = set(json.loads(read(present[0]))["weight_map"].values())
        return sorted(name for name in files if _stays_inside_folder(name))
    except (ValueError, RecursionError, KeyError, TypeError, AttributeError):
        # One of the two files is damaged, and loading the model will say how.
        return []


def _stays_inside_folder(name: str) -> bool:
    return not name.startswith("/") and ".." not in name.split("/")


def _further_tokenizer_files(top_level: Collection[str], code: bool, read: _ReadFile) -> list[str]:
    """Return the files that the tokenizer's config or code names, and tokenizer.model.* if no JSON is there."""
    mentioned = set[str]()
    for name in top_level:
        is_tokenizer_code = code and re.fullmatch(r"tokeniz\w+\.py", name)
        if name == "tokenizer_config.json" or is_tokenizer_code:
            mentioned.update(word.decode() for word in _QUOTED_FILE_NAME.findall(read(name)))
    if "tokenizer.json" not in top_level:
        mentioned.update(name for name in top_level if name.startswith("tokenizer.model."))
    return [name for name in top_level if name in mentioned and not name.endswith((".py", ".md", *WEIGHT_SUFFIXES))]


def digest_files(folder: Path, code: bool, everything: bool) -> dict[str, str]:
    """Return the digest of each file that loading the folder reads, by name.

    `everything` takes all files that are not hidden. It is for a class of the user's own, which may read any of them.
    """
    names = _visible_files(folder) if everything else files_in(folder, code)
    return {name: file_digest(folder / name) for name in names}


def _visible_files(folder: Path) -> list[str]:
    names = []
    for file in folder.rglob("*"):
        relative = file.relative_to(folder)
        is_hidden = any(part.startswith((".", "__pycache__")) for part in relative.parts)
        if file.is_file() and not is_hidden:
            names.append(relative.as_posix())
    return names


def digest_parts(digests: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    """Return a short digest for each part of a checkpoint: its weights, config, tokenizer and any modules."""
    by_part: dict[str, dict[str, str]] = {"weights": {}, "config": {}, "tokenizer": {}}
    for name, digest in digests.items():
        by_part.setdefault(_part_of(name), {})[name] = digest
    return tuple((part, value_digest(files)[:PART_DIGEST_LENGTH]) for part, files in by_part.items())


def _part_of(name: str) -> str:
    """Return the part of a checkpoint that a file belongs to."""
    if _MODULE_FILE.fullmatch(name) and not name.startswith("1_Pooling/"):
        return "modules"
    if name.endswith((*WEIGHT_SUFFIXES, ".index.json")):
        return "weights"
    if _TOKENIZER_FILE.search(name):
        return "tokenizer"
    return "config"
