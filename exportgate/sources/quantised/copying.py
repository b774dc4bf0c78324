"""Writes the fp32 copy of a quantised checkpoint, a shard at a time. This runs in a worker."""

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from exportgate.core.errors import summarise
from exportgate.sources.checkpoint import WEIGHT_SUFFIXES
from exportgate.sources.config_files import read_json
from exportgate.sources.free_space import require_disk, require_fp32
from exportgate.sources.quantised.declared import (
    Settings,
    UnpackingError,
    cannot_dequantise,
    without_quantization_config,
)
from exportgate.sources.quantised.layouts import Tensors, is_packed, layout_of
from exportgate.sources.quantised.reading import MISFIT_ERRORS, SHARD_INDEX, StoredTensor, dequantised, map_tensors

# About this much is held in memory at once.
_SHARD_BYTES = 1_000_000_000
# Quantisers repeat their settings in these.
_QUANTISER_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")


def write_dequantised(source: Path, names: Sequence[str], settings: Settings, folder: Path) -> None:
    """Write into `folder` the checkpoint that `source` stands for, unquantised. `names` are the source's files."""
    config = read_json(source / "config.json") or {}
    weight_files = [name for name in names if "/" not in name and name.endswith(WEIGHT_SUFFIXES)]
    try:
        layout = layout_of(settings)
        tensors = map_tensors(source, weight_files)
        size = sum(_unpacked_bytes(tensor, layout.bits) for tensor in tensors.values())
        require_fp32(size)
        cure = "Free some space, as with `exportgate gc`, or choose another --store."
        require_disk(folder, size, "The dequantised checkpoint", cure)
        _write_shards(dequantised(tensors, layout, config.get("model_type")), folder)
    except UnpackingError as cause:
        raise cannot_dequantise(source, cause) from None
    except (KeyError, *MISFIT_ERRORS) as error:
        raise cannot_dequantise(source, f"its quantization_config is not as expected ({summarise(error)})") from None

    for name in names:
        if name in weight_files or name in _QUANTISER_FILES or name.endswith(".index.json"):
            continue
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, folder / name)
    (folder / "config.json").write_text(json.dumps(without_quantization_config(config), indent=2))


def _unpacked_bytes(tensor: Tensor, bits: int) -> int:
    return tensor.nbytes * 32 // bits if is_packed(tensor) else tensor.nbytes


def _write_shards(tensors: Iterable[StoredTensor], folder: Path) -> None:
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(_in_shards(tensors), start=1):
        file_name = f"model-{number:05}.safetensors"
        save_file(shard, folder / file_name, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, file_name)
    (folder / SHARD_INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))


def _in_shards(tensors: Iterable[StoredTensor]) -> Iterator[Tensors]:
    shard: Tensors = {}
    size = 0
    for tensor in tensors:
        if size > _SHARD_BYTES:
            yield shard
            shard = {}
            size = 0
        # A copy, since tied weights from a pickle share their memory, which safetensors refuses.
        shard[tensor.name] = tensor.values.clone(memory_format=torch.contiguous_format)
        size += tensor.values.nbytes
    yield shard
