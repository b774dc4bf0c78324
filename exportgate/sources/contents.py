"""Digests of what a checkpoint's files hold, which saving it again does not change."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from exportgate.core.digests import value_digest
from exportgate.sources.config_files import read_json
from exportgate.sources.tensor_files import MappedTensor, tensors_in

_SHARD = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_SHARD_INDEX = "model.safetensors.index.json"
_SETTINGS_FILES = ("config.json", "generation_config.json")
# transformers writes these keys to say where and when a file was saved, and never reads them.
_STAMPS = ("transformers_version", "_name_or_path", "_commit_hash")
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
    "normalizer.json",
)
_SET_BY_EACH_CALL = ("truncation", "padding")
_TOKENIZER_SETTINGS = ("chat_template", "model_max_length", "padding_side", "truncation_side", "model_input_names")
_DIGEST_LENGTH = 12


def by_contents(folder: Path, files: Mapping[str, str]) -> dict[str, str]:
    """Return the digests in `files`, with those of settings and of weights replaced by digests of their contents.

    All shards become one entry, so the way they are split does not count. A file that cannot be read keeps the digest
    of its bytes, and loading it will say what is wrong.
    """
    digests = dict(files)
    for name in _SETTINGS_FILES:
        if name not in files:
            continue
        try:
            digests[name] = value_digest(json.loads((folder / name).read_bytes(), object_hook=_without_stamps))
        except (ValueError, RecursionError):
            continue

    shards = [name for name in files if _SHARD.fullmatch(name)]
    tensors = _tensors_of_shards([folder / name for name in shards])
    if not tensors:
        return digests
    for name in (*shards, _SHARD_INDEX):
        digests.pop(name, None)
    described = {
        name: [tensor.dtype, tensor.shape, hashlib.sha256(tensor.data).hexdigest()] for name, tensor in tensors.items()
    }
    digests["model.safetensors"] = value_digest(described)
    return digests


def _tensors_of_shards(shards: Sequence[Path]) -> dict[str, MappedTensor]:
    """Return the tensors of all the shards, or none if a shard is damaged or two have a tensor of the same name."""
    tensors: dict[str, MappedTensor] = {}
    for shard in shards:
        in_shard = tensors_in(shard)
        # Where two shards have one name, the index says which counts, so the index must stay in the digest.
        if not in_shard or in_shard.keys() & tensors.keys():
            return {}
        tensors |= in_shard
    return tensors


def _without_stamps(values: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in values.items() if name not in _STAMPS}


def preprocessing_digest(folder: Path, tokenizer: Any) -> str:
    """Return a digest of a loaded tokenizer and of the processor's settings, or "" if only their bytes can say.

    Saving a tokenizer again drops files, rewrites keys and records the last call's padding, and changes none of this.
    """
    described: dict[str, object] = {}
    for name in _PROCESSOR_FILES:
        described[name] = _without_stamps(read_json(folder / name) or {})
    if tokenizer is not None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            return ""
        steps = json.loads(tokenizer.backend_tokenizer.to_str())
        described["steps"] = {name: step for name, step in steps.items() if name not in _SET_BY_EACH_CALL}
        described["settings"] = {name: getattr(tokenizer, name, None) for name in _TOKENIZER_SETTINGS}
        described["special tokens"] = {name: str(token) for name, token in tokenizer.special_tokens_map.items()}
    return value_digest(described)[:_DIGEST_LENGTH]
