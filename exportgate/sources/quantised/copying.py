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
from exportgate.sources.pretrained import QUANTISERS_TENSOR, require_real_files
from exportgate.sources.quantised.declared import Settings, Unreadable, refusal, undeclared
from exportgate.sources.quantised.layouts import Layout, Tensors, is_packed, layout_of

_SHARD_BYTES = 1_000_000_000
_INDEX = "model.safetensors.index.json"
# Quantisers repeat their settings in these.
_SETTINGS_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")
# These serve only to round activations or the cache.
_ACTIVATIONS = re.compile(r".*(\.(input|output|q|k|v|kv|prob)_(scale|scale_ub|zero_point)|activation_scale|qscale_act)")
_CONV1D_TYPES, _CONV1D = ("gpt2", "openai-gpt", "imagegpt"), (".c_attn.", ".q_attn.", ".c_proj.", ".c_fc.")
_MISFITS = (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError, ZeroDivisionError)


def write_dequantised(source: Path, names: Sequence[str], settings: Settings, folder: Path) -> None:
    """`names` are those of the source's files."""
    config = read_json(source / "config.json") or {}
    weights = [name for name in names if "/" not in name and name.endswith(WEIGHT_SUFFIXES)]
    try:
        layout = layout_of(settings)
        tensors = _read(source, weights)
        size = sum(_fp32_bytes(tensor, layout.bits) for tensor in tensors.values())
        require_fp32(size)
        cure = "Free some space, as with `exportgate gc`, or choose another --store."
        require_disk(folder, size, "The dequantised checkpoint", cure)
        _write_shards(dequantised(tensors, layout, config.get("model_type") in _CONV1D_TYPES), folder)
    except Unreadable as cause:
        raise refusal(source, cause) from None
    except (KeyError, *_MISFITS) as error:
        raise refusal(source, f"its quantization_config is not as expected ({summarise(error)})") from None
    for name in names:
        if name not in (*weights, *_SETTINGS_FILES) and not name.endswith(".index.json"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, folder / name)
    (folder / "config.json").write_text(json.dumps(undeclared(config), indent=2))


def dequantised(tensors: Tensors, layout: Layout, conv1d: bool = False) -> Iterator[tuple[str, Tensor]]:
    """Under the names that they had before they were quantised. Whatever it cannot account for is refused."""
    rest = {name: tensor for name, tensor in tensors.items() if not _ACTIVATIONS.fullmatch(name)}
    starts = {name: start for name, tensor in rest.items() if (start := layout.start_of(name, tensor))}
    if not starts:
        raise Unreadable("none of its tensors is packed as its quantization_config says")
    for name, start in starts.items():
        matrix = _unpacked(name, start, rest, layout)
        transposed = conv1d and layout.linear and start.endswith(_CONV1D)
        yield start + "weight" * start.endswith("."), matrix.T if transposed else matrix
    modules = tuple(starts.values())
    for name, tensor in rest.items():
        # A "bias" of several axes is an attention mask that an old checkpoint saved.
        stray = name.startswith(modules) or is_packed(tensor) or QUANTISERS_TENSOR.search(name)
        if stray and not name.endswith("bias"):
            raise Unreadable(f"{name} is no part of the layout that its quantization_config gives")
        yield name, tensor


def _unpacked(name: str, start: str, rest: Tensors, layout: Layout) -> Tensor:
    try:
        matrix = layout.unpack(start, rest.pop(name), rest)
    except KeyError as absent:
        raise Unreadable(f"{name} needs {absent}, which is not there") from None
    except Unreadable as cause:
        raise Unreadable(f"for {name}, {cause}") from None
    except _MISFITS as error:
        raise Unreadable(f"{name} does not fit its scales ({summarise(error)})") from None
    if not matrix.isfinite().all():
        raise Unreadable(f"{name} has values that are not finite")
    return matrix


def _read(source: Path, names: Sequence[str]) -> Tensors:
    """Mapped, not copied. Of several sets of weights, the one that transformers would take."""
    require_real_files(source)
    indexed = sorted(set((read_json(source / _INDEX) or {}).get("weight_map", {}).values()))
    safe = [name for name in names if name.endswith(".safetensors")]
    tensors: Tensors = {}
    for name in ["model.safetensors"] if "model.safetensors" in safe else indexed or safe or names:
        try:
            file = source / name
            part = load_file(file) if safe else torch.load(file, "cpu", mmap=True, weights_only=True)
        except Exception as error:
            raise GateError(f"Cannot load {file}: {summarise(error)}\nCheck that it is a whole file.") from None
        if twice := sorted(tensors.keys() & part.keys()):
            raise GateError(f"{source} has {twice[0]} in several files. Keep one set of weights there.")
        tensors |= part
    return tensors


def _fp32_bytes(tensor: Tensor, bits: int) -> int:
    return tensor.nbytes * 32 // bits if is_packed(tensor) else tensor.nbytes


def _write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    files = dict[str, str]()
    for number, shard in enumerate(_in_shards(tensors), 1):
        save_file(shard, folder / (name := f"model-{number:05}.safetensors"), {"format": "pt"})
        files |= dict.fromkeys(shard, name)
    (folder / _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}, indent=2))


def _in_shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[Tensors]:
    shard, size = dict[str, Tensor](), 0
    for name, tensor in tensors:
        if size > _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        # A copy, since tied weights from a pickle share their memory, which safetensors refuses.
        shard[name], size = tensor.clone(memory_format=torch.contiguous_format), size + tensor.nbytes
    yield shard
