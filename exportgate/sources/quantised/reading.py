"""Reads the tensors of a quantised checkpoint one at a time, unpacked. This runs in a worker."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from exportgate.core.errors import GateError, summarise
from exportgate.sources.config_files import read_json
from exportgate.sources.pretrained import QUANTISER_TENSOR, require_real_files
from exportgate.sources.quantised.declared import UnpackingError, declared, shards_in
from exportgate.sources.quantised.layouts import PackedLayout, Tensors, Unpacked, is_packed, layout_of

SHARD_INDEX = "model.safetensors.index.json"
# These tensors serve only to round activations or the cache.
_ACTIVATION_TENSOR = re.compile(
    r".*(\.(input|output|q|k|v|kv|prob)_(scale|scale_ub|zero_point)|activation_scale|qscale_act)"
)
# The model types whose linear layers are transformers' Conv1D, which holds its weight transposed, and those layers.
_CONV1D_MODEL_TYPES = ("gpt2", "openai-gpt", "imagegpt")
_CONV1D_LAYERS = (".c_attn.", ".q_attn.", ".c_proj.", ".c_fc.")
# What the arithmetic raises when settings or tensors have an unexpected form.
MISFIT_ERRORS = (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError, ZeroDivisionError)


@dataclass(frozen=True)
class StoredTensor:
    """One tensor of a quantised checkpoint, under the name that it had before that was quantised."""

    name: str
    # In fp32 if it was packed, and otherwise as it is stored.
    values: Tensor
    was_packed: bool = False
    # For packed integers: the scale of each value.
    steps: Tensor | None = None


def dequantised(tensors: Tensors, layout: PackedLayout, model_type: object = None) -> Iterator[StoredTensor]:
    """Yield each tensor, unpacked if it is packed.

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
        matrix, steps = _unpack(name, prefix, remaining, layout)
        if model_type in _CONV1D_MODEL_TYPES and layout.transposes_conv1d and prefix.endswith(_CONV1D_LAYERS):
            matrix = matrix.T
            steps = None if steps is None else steps.T
        # The prefix is a module's, or else the whole name of a stack of experts.
        original_name = f"{prefix}weight" if prefix.endswith(".") else prefix
        yield StoredTensor(original_name, matrix, was_packed=True, steps=steps)

    unpacked_prefixes = tuple(prefixes.values())
    for name, tensor in remaining.items():
        is_stray = name.startswith(unpacked_prefixes) or is_packed(tensor) or QUANTISER_TENSOR.search(name)
        # A "bias" is a layer's own, or with several axes an attention mask that an old checkpoint saved.
        if is_stray and not name.endswith("bias"):
            raise UnpackingError(f"{name} is no part of the layout that its quantization_config gives")
        yield StoredTensor(name, tensor)


def _unpack(name: str, prefix: str, remaining: Tensors, layout: PackedLayout) -> Unpacked:
    """Return one packed tensor in fp32, and remove from `remaining` all the tensors that it was made from."""
    try:
        unpacked = layout.unpack(prefix, remaining.pop(name), remaining)
    except KeyError as absent:
        raise UnpackingError(f"{name} needs {absent}, which is not there") from None
    except UnpackingError as cause:
        raise UnpackingError(f"for {name}, {cause}") from None
    except MISFIT_ERRORS as error:
        raise UnpackingError(f"{name} does not fit its scales ({summarise(error)})") from None
    if not unpacked.matrix.isfinite().all():
        raise UnpackingError(f"{name} has values that are not finite")
    return unpacked


def map_tensors(source: Path, weight_files: Sequence[str]) -> Tensors:
    """Return the source's tensors, mapped and not copied. Of several sets, it takes the one that transformers would."""
    require_real_files(source)
    index = read_json(source / SHARD_INDEX) or {}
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


def read_folder(folder: Path) -> tuple[PackedLayout, Iterator[StoredTensor]]:
    """Return the layout of a folder of quantised safetensors, and its tensors. Those raise an UnpackingError if wrong.

    It raises a GateError for a layout that cannot be read, which says nothing against the folder.
    """
    try:
        layout = layout_of(declared(folder) or {})
    except UnpackingError as cause:
        raise GateError(f"{folder} cannot be checked: {cause}.") from None
    except (KeyError, *MISFIT_ERRORS) as error:
        raise GateError(f"{folder} has a quantization_config that is not as expected ({summarise(error)}).") from None
    tensors = map_tensors(folder, [file.name for file in shards_in(folder)])
    config = read_json(folder / "config.json") or {}
    return layout, dequantised(tensors, layout, config.get("model_type"))
