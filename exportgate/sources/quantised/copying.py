"""Writes the fp32 copy of a quantised checkpoint, a shard at a time. This runs in a worker."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from exportgate.core.errors import GateError, summarise
from exportgate.sources.checkpoint import WEIGHT_SUFFIXES
from exportgate.sources.config_files import read_json
from exportgate.sources.free_space import require_disk, require_fp32
from exportgate.sources.pretrained import QUANTISER_TENSOR, require_real_files
from exportgate.sources.quantised.declared import (
    Settings,
    UnpackingError,
    cannot_dequantise,
    without_quantization_config,
)
from exportgate.sources.quantised.layouts import PackedLayout, Tensors, is_packed, layout_of

# About this much is held in memory at once.
_SHARD_BYTES = 1_000_000_000
_SHARD_INDEX = "model.safetensors.index.json"
# Quantisers repeat their settings in these.
_QUANTISER_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")
# These tensors serve only to round activations or the cache.
_ACTIVATION_TENSOR = re.compile(
    r".*(\.(input|output|q|k|v|kv|prob)_(scale|scale_ub|zero_point)|activation_scale|qscale_act)"
)
# The model types whose linear layers are transformers' Conv1D, which holds its weight transposed, and those layers.
_CONV1D_MODEL_TYPES = ("gpt2", "openai-gpt", "imagegpt")
_CONV1D_LAYERS = (".c_attn.", ".q_attn.", ".c_proj.", ".c_fc.")
# What the arithmetic raises when settings or tensors have an unexpected form.
_MISFIT_ERRORS = (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError, ZeroDivisionError)


def write_dequantised(source: Path, names: Sequence[str], settings: Settings, folder: Path) -> None:
    """Write into `folder` the checkpoint that `source` stands for, unquantised. `names` are the source's files."""
    config = read_json(source / "config.json") or {}
    weight_files = [name for name in names if "/" not in name and name.endswith(WEIGHT_SUFFIXES)]
    has_conv1d = config.get("model_type") in _CONV1D_MODEL_TYPES
    try:
        layout = layout_of(settings)
        tensors = _map_tensors(source, weight_files)
        size = sum(_unpacked_bytes(tensor, layout.bits) for tensor in tensors.values())
        require_fp32(size)
        cure = "Free some space, as with `exportgate gc`, or choose another --store."
        require_disk(folder, size, "The dequantised checkpoint", cure)
        _write_shards(dequantised(tensors, layout, has_conv1d), folder)
    except UnpackingError as cause:
        raise cannot_dequantise(source, cause) from None
    except (KeyError, *_MISFIT_ERRORS) as error:
        raise cannot_dequantise(source, f"its quantization_config is not as expected ({summarise(error)})") from None

    for name in names:
        if name in weight_files or name in _QUANTISER_FILES or name.endswith(".index.json"):
            continue
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, folder / name)
    (folder / "config.json").write_text(json.dumps(without_quantization_config(config), indent=2))


def dequantised(tensors: Tensors, layout: PackedLayout, has_conv1d: bool = False) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor unpacked, under the name that it had before it was quantised.

    It raises if a quantiser's tensor is left over, since the weights would then be wrong without a word.
    """
    remaining = {name: tensor for name, tensor in tensors.items() if not _ACTIVATION_TENSOR.fullmatch(name)}
    prefixes = {}
    for name, tensor in remaining.items():
        prefix = layout.prefix_of(name, tensor)
        if prefix:
            prefixes[name] = prefix
    if not prefixes:
        raise UnpackingError("none of its tensors is packed as its quantization_config says")

    for name, prefix in prefixes.items():
        matrix = _unpack(name, prefix, remaining, layout)
        if has_conv1d and layout.transposes_conv1d and prefix.endswith(_CONV1D_LAYERS):
            matrix = matrix.T
        # The prefix is a module's, or else the whole name of a stack of experts.
        original_name = f"{prefix}weight" if prefix.endswith(".") else prefix
        yield original_name, matrix

    unpacked_prefixes = tuple(prefixes.values())
    for name, tensor in remaining.items():
        is_stray = name.startswith(unpacked_prefixes) or is_packed(tensor) or QUANTISER_TENSOR.search(name)
        # A "bias" is a layer's own, or with several axes an attention mask that an old checkpoint saved.
        if is_stray and not name.endswith("bias"):
            raise UnpackingError(f"{name} is no part of the layout that its quantization_config gives")
        yield name, tensor


def _unpack(name: str, prefix: str, remaining: Tensors, layout: PackedLayout) -> Tensor:
    """Return one packed tensor in fp32, and remove from `remaining` all the tensors that it was made from."""
    try:
        matrix = layout.unpack(prefix, remaining.pop(name), remaining)
    except KeyError as absent:
        raise UnpackingError(f"{name} needs {absent}, which is not there") from None
    except UnpackingError as cause:
        raise UnpackingError(f"for {name}, {cause}") from None
    except _MISFIT_ERRORS as error:
        raise UnpackingError(f"{name} does not fit its scales ({summarise(error)})") from None
    if not matrix.isfinite().all():
        raise UnpackingError(f"{name} has values that are not finite")
    return matrix


def _map_tensors(source: Path, weight_files: Sequence[str]) -> Tensors:
    """Return the source's tensors, mapped and not copied. Of several sets, it takes the one that transformers would."""
    require_real_files(source)
    index = read_json(source / _SHARD_INDEX) or {}
    indexed_files = sorted(set(index.get("weight_map", {}).values()))
    safetensors_files = [name for name in weight_files if name.endswith(".safetensors")]
    if "model.safetensors" in safetensors_files:
        chosen: Sequence[str] = ["model.safetensors"]
    else:
        chosen = indexed_files or safetensors_files or weight_files

    tensors: Tensors = {}
    for name in chosen:
        file = source / name
        try:
            in_file = load_file(file) if safetensors_files else torch.load(file, "cpu", mmap=True, weights_only=True)
        except Exception as error:
            raise GateError(f"Cannot load {file}: {summarise(error)}\nCheck that it is a whole file.") from None
        repeated = tensors.keys() & in_file.keys()
        if repeated:
            raise GateError(f"{source} has {min(repeated)} in several files. Keep one set of weights there.")
        tensors |= in_file
    return tensors


def _unpacked_bytes(tensor: Tensor, bits: int) -> int:
    return tensor.nbytes * 32 // bits if is_packed(tensor) else tensor.nbytes


def _write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(_in_shards(tensors), start=1):
        file_name = f"model-{number:05}.safetensors"
        save_file(shard, folder / file_name, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, file_name)
    (folder / _SHARD_INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))


def _in_shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[Tensors]:
    shard: Tensors = {}
    size = 0
    for name, tensor in tensors:
        if size > _SHARD_BYTES:
            yield shard
            shard = {}
            size = 0
        # A copy, since tied weights from a pickle share their memory, which safetensors refuses.
        shard[name] = tensor.clone(memory_format=torch.contiguous_format)
        size += tensor.nbytes
    yield shard
