"""For each quant_method: which tensors are packed, and how each becomes a matrix in fp32."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from exportgate.sources.quantised.declared import Settings, Unreadable, method_of
from exportgate.sources.quantised.unpacking import FP8, fields, small_floats, spread

Tensors = dict[str, Tensor]
# Where the columns of a word lie in it.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
_COMPRESSED_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mxfp4-pack-quantized")


@dataclass(frozen=True)
class Layout:
    # Matches the names of packed tensors. Its group is the start that the tensors which go with one share.
    packed: str
    # Takes that start and the packed values, and removes from the other tensors those that it uses.
    unpack: Callable[[str, Tensor, Tensors], Tensor]
    bits: int
    # Whether it stores GPT-2's Conv1D layers transposed, as if they were Linear.
    linear: bool = False

    def start_of(self, name: str, tensor: Tensor) -> str | None:
        match = re.fullmatch(self.packed, name)
        return match[1] if match and is_packed(tensor) else None


def is_packed(tensor: Tensor) -> bool:
    return tensor.dim() > 1 and tensor.dtype in (*FP8, torch.int8, torch.uint8, torch.int16, torch.int32)


def layout_of(settings: Settings) -> Layout:
    method = method_of(settings)
    if method not in _METHODS:
        raise Unreadable(f"its quant_method is {method}, and only these can be read: {', '.join(_METHODS)}")
    return _METHODS[method](settings)


def _require(name: str, value: Any, *known: Any) -> None:
    if value not in known:
        raise Unreadable(f"its {name} is {value}, and only these can be read: {', '.join(map(str, known))}")


def _forbid(settings: Settings, *names: str) -> None:
    if name := next((name for name in names if settings.get(name)), None):
        raise Unreadable(f"its quantization_config sets {name}, which changes more than how the weights are stored")


def _fp8(settings: Settings) -> Layout:
    block = settings.get("weight_block_size", (1, 32) if method_of(settings) == "mxfp8" else (128, 128))

    def unpack(start: str, values: Tensor, rest: Tensors) -> Tensor:
        endings = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight", "_scale_inv", "_scale")
        name = next((start + ending for ending in endings if start + ending in rest), start + endings[0])
        return small_floats(values, rest.pop(name), block)

    return Layout(r"(.*\.(?=weight$)|.*_proj$)(?:weight)?", unpack, 8)


def _mxfp4(settings: Settings) -> Layout:
    def unpack(start: str, blocks: Tensor, rest: Tensors) -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        scales = rest.pop(f"{start}_scales")
        _require("layout", (blocks.dim(), blocks.dtype, scales.dtype), (4, torch.uint8, torch.uint8))
        experts: Tensor = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return experts

    return Layout(r"(.*_proj)_blocks", unpack, 4)


def _gptq(settings: Settings) -> Layout:
    version = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    _require("format", "marlin" if settings.get("is_marlin_format") else version, "gptq", "gptq_v2")
    _require("bits", bits := settings.get("bits", 0), 2, 3, 4, 8)
    _forbid(settings, "rotation", "adapter")

    def unpack(start: str, words: Tensor, rest: Tensors) -> Tensor:
        values, scales = fields(words.T, bits), rest.pop(f"{start}scales").float()
        # The first version stores each zero point less one.
        zeros = (fields(rest.pop(f"{start}qzeros"), bits) + (version == "gptq")) % (1 << bits)
        if zeros.shape != scales.shape:
            raise Unreadable(f"it is not packed at the {bits} bits that the config gives")
        if settings.get("desc_act") or f"{start}g_idx" in rest:
            groups = rest.pop(f"{start}g_idx").long()
        else:
            groups = _groups(values.shape[1], settings.get("group_size", 128), len(scales))
        return scales[groups].T.mul(values - zeros[groups].T)

    return Layout(r"(.*\.)qweight", unpack, bits, linear=True)


def _awq(settings: Settings) -> Layout:
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    _require("version", "llm-awq" if settings.get("backend") == "llm-awq" else version, "gemm")
    _require("bits", settings.get("bits", 4), 4)
    _require("zero_point", settings.get("zero_point", True), True)

    def unpack(start: str, words: Tensor, rest: Tensors) -> Tensor:
        values, zeros = (
            fields(each, 4).reshape(len(each), -1, 8)[..., _AWQ_PLACES].flatten(1)
            for each in (words, rest.pop(f"{start}qzeros"))
        )
        scales = rest.pop(f"{start}scales").float()
        groups = _groups(len(values), settings.get("group_size", 128), len(scales))
        return ((values - zeros[groups]) * scales[groups]).T

    return Layout(r"(.*\.)qweight", unpack, 4, linear=True)


def _groups(columns: int, size: int, count: int) -> Tensor:
    groups = torch.arange(columns) // (size if size > 0 else columns)
    if groups[-1] + 1 != count:
        raise Unreadable(f"its {count} scales a row do not suit {columns} columns in groups of {size}")
    return groups


def _bitsandbytes(settings: Settings) -> Layout:
    if settings.get("load_in_4bit"):
        _require("bnb_4bit_quant_storage", settings.get("bnb_4bit_quant_storage", "uint8"), "uint8")
        return Layout(r"(.*\.)weight", _from_code_book, 4, linear=True)
    return Layout(r"(.*\.)weight", _from_row_maxima, 8, linear=True)


def _from_code_book(start: str, octets: Tensor, rest: Tensors) -> Tensor:
    def take(name: str) -> Tensor:
        return rest.pop(f"{start}weight.{name}")

    def scaled(codes: Tensor, prefix: str, maxima: Tensor) -> Tensor:
        values = take(f"{prefix}quant_map").float()[codes.int()]
        return values * spread(maxima[None], (1, len(values)), (1, state[f"{prefix}blocksize"]))[0]

    kind = "fp4" if f"{start}weight.quant_state.bitsandbytes__fp4" in rest else "nf4"
    state, maxima = json.loads(take(f"quant_state.bitsandbytes__{kind}").numpy().tobytes()), take("absmax")
    if "nested_blocksize" in state:
        maxima = scaled(maxima, "nested_", take("nested_absmax").float()) + state["nested_offset"]
    shape = torch.Size(state["shape"])
    codes = torch.stack([octets >> 4, octets & 15], -1).flatten()[: shape.numel()]
    return scaled(codes, "", maxima.float()).reshape(shape)


def _from_row_maxima(start: str, values: Tensor, rest: Tensors) -> Tensor:
    _require("weight_format", int(rest.pop(f"{start}weight_format", 0)), 0)
    _require("type", values.dtype, torch.int8)
    return values * spread(rest.pop(f"{start}SCB").float() / 127, values.shape, None)


def _compressed_tensors(settings: Settings) -> Layout:
    _require("format", settings.get("format"), *_COMPRESSED_FORMATS)
    _require("sparsity format", (settings.get("sparsity_config") or {}).get("format", "dense"), "dense")
    _forbid(settings, "transform_config", "moe_sparsity_config")
    schemes = [group["weights"] for group in settings["config_groups"].values() if group.get("weights")]
    if len({str([each.get(key) for key in ("num_bits", "group_size", "block_structure")]) for each in schemes}) != 1:
        raise Unreadable("its config_groups do not give one width and one block for all weights")
    bits, size = schemes[0]["num_bits"], schemes[0].get("group_size") or -1
    _require("num_bits", bits, 4, 8)
    block = (1, size) if size > 0 else schemes[0].get("block_structure")
    return Layout(r"(.*\.)weight(?:_packed)?", partial(_from_scheme, bits, block), bits)


def _from_scheme(bits: int, block: Any, start: str, values: Tensor, rest: Tensors) -> Tensor:
    scales = rest.pop(f"{start}weight_scale")
    if values.dtype in (*FP8, torch.uint8):
        if (zeros := rest.pop(f"{start}weight_zero_point", None)) is not None and zeros.float().any():
            raise Unreadable("it has zero points for floats")
        return small_floats(values, scales, block)
    zeros = rest.pop(f"{start}weight_zero_point", torch.zeros(1))
    if values.dtype != torch.int8:
        rows, columns = rest.pop(f"{start}weight_shape").tolist()
        if values.shape != (rows, -(-columns * bits // 32)):
            raise Unreadable(f"it is not packed at the {bits} bits that the config gives")
        values = fields(values, bits)[:, :columns] - (1 << bits - 1)
        if zeros.dtype == torch.int32:
            zeros = fields(zeros.T, bits).T[:rows] - (1 << bits - 1)
    return (values - spread(zeros.float(), values.shape, block)) * spread(scales.float(), values.shape, block)


_METHODS: dict[str, Callable[[Settings], Layout]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp8": _fp8,
    "mxfp4": _mxfp4,
    "gptq": _gptq,
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
}
