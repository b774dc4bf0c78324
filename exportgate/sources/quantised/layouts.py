"""For each quant_method: which tensors are packed, and how each becomes a matrix in fp32.

To add a method, write a function from its settings to a `PackedLayout`, and list it in `_LAYOUTS_BY_METHOD`.
"""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from exportgate.sources.quantised.declared import Settings, UnpackingError, method_of
from exportgate.sources.quantised.unpacking import (
    FP8_TYPES,
    MX_BLOCK,
    dequantise_small_floats,
    expand_blocks,
    unpack_integers,
)

Tensors = dict[str, Tensor]
# What the libraries take where a config leaves these out.
_DEFAULT_FP8_BLOCK = (128, 128)
_DEFAULT_GROUP_SIZE = 128
# The names that an FP8 weight's scales may have after its prefix.
_FP8_SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight", "_scale_inv", "_scale")
# AWQ packs eight columns into a word. This is the place of each within it.
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
_INT8_MAX = 127
_COMPRESSED_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mxfp4-pack-quantized")


class Unpacked(NamedTuple):
    """A weight in fp32."""

    matrix: Tensor
    # For a format of integers: the scale of each value, which is the distance to the next one that it could hold.
    steps: Tensor | None = None


@dataclass(frozen=True)
class PackedLayout:
    """How one quantisation method stores a weight."""

    # A pattern for the names of packed tensors. Its group is the prefix that a weight shares with its scales.
    packed_name: str
    # Takes that prefix, the packed values, and the tensors that remain, from which it pops each one that it uses.
    unpack: Callable[[str, Tensor, Tensors], Unpacked]
    # The bits that each value is stored in.
    bits: int
    # Whether it stores GPT-2's Conv1D layers transposed, as if they were Linear.
    transposes_conv1d: bool = False

    def prefix_of(self, name: str, tensor: Tensor) -> str | None:
        """Return the prefix of a packed weight's name, or None if the tensor is not one."""
        match = re.fullmatch(self.packed_name, name)
        if match and is_packed(tensor):
            return match[1]
        return None


def is_packed(tensor: Tensor) -> bool:
    """Return whether a tensor has the rank and the type of quantised weights."""
    return tensor.dim() > 1 and tensor.dtype in (*FP8_TYPES, torch.int8, torch.uint8, torch.int16, torch.int32)


def layout_of(settings: Settings) -> PackedLayout:
    """Return the layout that a quantization_config describes, and raise if it is one that cannot be read."""
    method = method_of(settings)
    _require_one_of("quant_method", method, *_LAYOUTS_BY_METHOD)
    return _LAYOUTS_BY_METHOD[method](settings)


def _require_one_of(name: str, value: Any, *known: Any) -> None:
    if value not in known:
        raise UnpackingError(f"its {name} is {value}, and only these can be read: {', '.join(map(str, known))}")


def _require_unset(settings: Settings, *names: str) -> None:
    for name in names:
        if settings.get(name):
            raise UnpackingError(
                f"its quantization_config sets {name}, which changes more than how the weights are stored"
            )


def _wrong_width(bits: int) -> UnpackingError:
    return UnpackingError(f"it is not packed at the {bits} bits that the config gives")


def _group_of_each_input(input_count: int, settings: Settings, group_count: int) -> Tensor:
    """Return the group that each input channel takes its scale from. A group_size of -1 means one for all."""
    group_size = settings.get("group_size", _DEFAULT_GROUP_SIZE)
    groups = torch.arange(input_count) // (group_size if group_size > 0 else input_count)
    if groups[-1] + 1 != group_count:
        raise UnpackingError(
            f"its {group_count} scales a row do not suit {input_count} columns in groups of {group_size}"
        )
    return groups


# FP8 and MXFP4


def _fp8_layout(settings: Settings) -> PackedLayout:
    default_block = (1, MX_BLOCK) if method_of(settings) == "mxfp8" else _DEFAULT_FP8_BLOCK
    block = settings.get("weight_block_size", default_block)
    # A layer's `weight`, or a stack of experts such as `gate_up_proj`.
    packed_name = r"(.*\.(?=weight$)|.*_proj$)(?:weight)?"
    return PackedLayout(packed_name, partial(_unpack_fp8, block), bits=8)


def _unpack_fp8(block: Sequence[int] | None, prefix: str, values: Tensor, remaining: Tensors) -> Unpacked:
    for name in _FP8_SCALE_NAMES:
        if prefix + name in remaining:
            return Unpacked(dequantise_small_floats(values, remaining.pop(prefix + name), block))
    raise KeyError(prefix + _FP8_SCALE_NAMES[0])


def _mxfp4_layout(settings: Settings) -> PackedLayout:
    return PackedLayout(r"(.*_proj)_blocks", _unpack_mxfp4, bits=4)


def _unpack_mxfp4(prefix: str, blocks: Tensor, remaining: Tensors) -> Unpacked:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    scales = remaining.pop(f"{prefix}_scales")
    _require_one_of("layout", (blocks.dim(), blocks.dtype, scales.dtype), (4, torch.uint8, torch.uint8))
    return Unpacked(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))


# GPTQ and AWQ


def _gptq_layout(settings: Settings) -> PackedLayout:
    version = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if settings.get("is_marlin_format"):
        version = "marlin"
    bits = settings.get("bits", 0)
    _require_one_of("format", version, "gptq", "gptq_v2")
    _require_one_of("bits", bits, 2, 3, 4, 8)
    _require_unset(settings, "rotation", "adapter")
    return PackedLayout(r"(.*\.)qweight", partial(_unpack_gptq, settings, version), bits, transposes_conv1d=True)


def _unpack_gptq(settings: Settings, version: str, prefix: str, words: Tensor, remaining: Tensors) -> Unpacked:
    bits = settings["bits"]
    values = unpack_integers(words.T, bits)
    scales = remaining.pop(f"{prefix}scales").float()
    zeros = unpack_integers(remaining.pop(f"{prefix}qzeros"), bits)
    if version == "gptq":
        # The first version stores each zero point less one.
        zeros = (zeros + 1) % (1 << bits)
    if zeros.shape != scales.shape:
        raise _wrong_width(bits)
    if settings.get("desc_act") or f"{prefix}g_idx" in remaining:
        groups = remaining.pop(f"{prefix}g_idx").long()
    else:
        groups = _group_of_each_input(values.shape[1], settings, len(scales))
    steps = scales[groups].T
    return Unpacked((values - zeros[groups].T) * steps, steps)


def _awq_layout(settings: Settings) -> PackedLayout:
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if settings.get("backend") == "llm-awq":
        version = "llm-awq"
    _require_one_of("version", version, "gemm")
    _require_one_of("bits", settings.get("bits", 4), 4)
    _require_one_of("zero_point", settings.get("zero_point", True), True)
    return PackedLayout(r"(.*\.)qweight", partial(_unpack_awq, settings), bits=4, transposes_conv1d=True)


def _unpack_awq(settings: Settings, prefix: str, words: Tensor, remaining: Tensors) -> Unpacked:
    packed_zeros = remaining.pop(f"{prefix}qzeros")
    values = _awq_integers(words)
    zeros = _awq_integers(packed_zeros)
    scales = remaining.pop(f"{prefix}scales").float()
    groups = _group_of_each_input(len(values), settings, len(scales))
    steps = scales[groups].T
    return Unpacked((values - zeros[groups]).T * steps, steps)


def _awq_integers(words: Tensor) -> Tensor:
    """Return the 4-bit integers in AWQ's words, in the order of their columns."""
    by_word = unpack_integers(words, 4).reshape(len(words), -1, len(_AWQ_ORDER))
    return by_word[..., _AWQ_ORDER].flatten(1)


# bitsandbytes


def _bitsandbytes_layout(settings: Settings) -> PackedLayout:
    if not settings.get("load_in_4bit"):
        return PackedLayout(r"(.*\.)weight", _unpack_bitsandbytes_int8, bits=8, transposes_conv1d=True)
    _require_one_of("bnb_4bit_quant_storage", settings.get("bnb_4bit_quant_storage", "uint8"), "uint8")
    return PackedLayout(r"(.*\.)weight", _unpack_bitsandbytes_4bit, bits=4, transposes_conv1d=True)


def _unpack_bitsandbytes_int8(prefix: str, values: Tensor, remaining: Tensors) -> Unpacked:
    _require_one_of("weight_format", int(remaining.pop(f"{prefix}weight_format", 0)), 0)
    _require_one_of("type", values.dtype, torch.int8)
    row_maxima = remaining.pop(f"{prefix}SCB").float()
    steps = expand_blocks(row_maxima / _INT8_MAX, values.shape, None)
    return Unpacked(values * steps, steps)


def _unpack_bitsandbytes_4bit(prefix: str, octets: Tensor, remaining: Tensors) -> Unpacked:
    def take(name: str) -> Tensor:
        return remaining.pop(f"{prefix}weight.{name}")

    quant_type = "fp4" if f"{prefix}weight.quant_state.bitsandbytes__fp4" in remaining else "nf4"
    # The state is JSON, stored as a tensor of bytes.
    state = json.loads(take(f"quant_state.bitsandbytes__{quant_type}").numpy().tobytes())
    maxima = take("absmax")
    if "nested_blocksize" in state:
        # With double quantisation, the maxima are codes themselves.
        nested_maxima = take("nested_absmax").float()
        maxima = _look_up_codes(maxima, take("nested_quant_map"), nested_maxima, state["nested_blocksize"])
        maxima = maxima + state["nested_offset"]
    shape = torch.Size(state["shape"])
    # The first code of a byte is in its upper half.
    codes = torch.stack([octets >> 4, octets & 15], -1).flatten()[: shape.numel()]
    return Unpacked(_look_up_codes(codes, take("quant_map"), maxima.float(), state["blocksize"]).reshape(shape))


def _look_up_codes(codes: Tensor, code_book: Tensor, maxima: Tensor, block_size: int) -> Tensor:
    """Return the value of each code in a flat tensor, times the maximum of its block."""
    values = code_book.float()[codes.int()]
    return values * expand_blocks(maxima[None], (1, len(values)), (1, block_size))[0]


# compressed-tensors


def _compressed_tensors_layout(settings: Settings) -> PackedLayout:
    _require_one_of("format", settings.get("format"), *_COMPRESSED_FORMATS)
    sparsity = settings.get("sparsity_config") or {}
    _require_one_of("sparsity format", sparsity.get("format", "dense"), "dense")
    _require_unset(settings, "transform_config", "moe_sparsity_config")
    scheme = _only_weight_scheme(settings)
    bits = scheme["num_bits"]
    _require_one_of("num_bits", bits, 4, 8)
    group_size = scheme.get("group_size") or -1
    block = (1, group_size) if group_size > 0 else scheme.get("block_structure")
    is_symmetric = scheme.get("symmetric", True)
    return PackedLayout(
        r"(.*\.)weight(?:_packed)?", partial(_unpack_compressed_tensors, bits, block, is_symmetric), bits
    )


def _only_weight_scheme(settings: Settings) -> Settings:
    """Return the scheme of the weights, and raise unless all config_groups agree on its width and its block."""
    schemes: list[Settings] = [group["weights"] for group in settings["config_groups"].values() if group.get("weights")]
    forms = [(scheme.get("num_bits"), scheme.get("group_size"), scheme.get("block_structure")) for scheme in schemes]
    if not forms or any(form != forms[0] for form in forms):
        raise UnpackingError("its config_groups do not give one width and one block for all weights")
    return schemes[0]


def _unpack_compressed_tensors(
    bits: int, block: Sequence[int] | None, is_symmetric: bool, prefix: str, values: Tensor, remaining: Tensors
) -> Unpacked:
    scales = remaining.pop(f"{prefix}weight_scale")
    zeros_name = f"{prefix}weight_zero_point"
    zeros = remaining.pop(zeros_name, torch.zeros(1)) if is_symmetric else remaining.pop(zeros_name)
    if values.dtype in (*FP8_TYPES, torch.uint8):
        if zeros.float().any():
            raise UnpackingError("it has zero points for floats")
        return Unpacked(dequantise_small_floats(values, scales, block))
    if values.dtype != torch.int8:
        rows, columns = remaining.pop(f"{prefix}weight_shape").tolist()
        if values.shape != (rows, math.ceil(columns * bits / 32)):
            raise _wrong_width(bits)
        # Signed integers are shifted to be unsigned before they are packed.
        offset = 1 << (bits - 1)
        values = unpack_integers(values, bits)[:, :columns] - offset
        if zeros.dtype == torch.int32:
            zeros = unpack_integers(zeros.T, bits).T[:rows] - offset
    if is_symmetric and zeros.any():
        raise UnpackingError("it has zero points, which engines do not read, since the config says it is symmetric")
    centred = values - expand_blocks(zeros.float(), values.shape, block)
    steps = expand_blocks(scales.float(), values.shape, block)
    return Unpacked(centred * steps, steps)


_LAYOUTS_BY_METHOD: dict[str, Callable[[Settings], PackedLayout]] = {
    "fp8": _fp8_layout,
    "fbgemm_fp8": _fp8_layout,
    "mxfp8": _fp8_layout,
    "mxfp4": _mxfp4_layout,
    "gptq": _gptq_layout,
    "awq": _awq_layout,
    "bitsandbytes": _bitsandbytes_layout,
    "compressed-tensors": _compressed_tensors_layout,
}
