"""The weights of an ONNX graph: their precisions and sizes, and where they lie in its weight files."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from exportgate.graphs.signature import Weight

# Writers align each tensor in a weight file, to at most this many bytes.
ALIGNMENT = 65536
# The name and the bits of each type that a weight may have.
_PRECISIONS = {
    onnx.TensorProto.FLOAT: ("fp32", 32),
    onnx.TensorProto.DOUBLE: ("fp32", 64),
    onnx.TensorProto.FLOAT16: ("fp16", 16),
    onnx.TensorProto.BFLOAT16: ("bf16", 16),
    onnx.TensorProto.INT8: ("int8", 8),
    onnx.TensorProto.UINT8: ("int8", 8),
    onnx.TensorProto.INT4: ("int4", 4),
    onnx.TensorProto.UINT4: ("int4", 4),
}
# For operators that take quantised weights: the inputs that are scales, zero points or tables, not weights.
_SIDE_INPUTS = {
    "MatMulNBits": slice(2, None),
    "GatherBlockQuantized": slice(2, None),
    "DequantizeLinear": slice(1, None),
    "GroupQueryAttention": slice(7, 9),
    "RotaryEmbedding": slice(1, None),
}
# For operators that pack several weights in a byte: those inputs, and the attribute that gives their bits.
_PACKED_INPUTS = {
    "MatMulNBits": (slice(1, 2), "bits"),
    "GatherBlockQuantized": (slice(0, 1), "bits"),
    "QMoE": (slice(2, 9, 3), "expert_weight_bits"),
}
_DEFAULT_PACKED_BITS = 4
# Operators to which a weight with more than two axes is a stack of experts.
_TAKE_STACKS = ("MatMul", "MoE", "QMoE", "Scan")

# Where a tensor starts and ends in a weight file.
Span = tuple[int, int]


@dataclass(frozen=True)
class WeightFiles:
    """The files that hold a graph's external tensors."""

    files: tuple[Path, ...]
    # Why any of them cannot be loaded.
    problems: tuple[str, ...]
    # Bytes in them that no tensor refers to.
    stray_bytes: int


def inspect_weight_files(folder: Path, tensors: Iterable[Any]) -> WeightFiles:
    """Return which files these tensors are in, and whether each is in the folder, whole, and fully used."""
    spans = _external_spans(tensors)
    problems = []
    stray_bytes = 0
    for location, used in spans.items():
        file = folder / location
        if Path(location).is_absolute() or ".." in Path(location).parts:
            problems.append(f"its weights are at {location}, outside its folder")
        elif not file.is_file():
            problems.append(f"its weight file {location} is missing")
        elif file.stat().st_size < max(end for _, end in used):
            problems.append(f"its weight file {location} is cut short")
        else:
            stray_bytes += _unused_bytes(sorted(used), file.stat().st_size)
    return WeightFiles(tuple(folder / location for location in spans), tuple(problems), stray_bytes)


def find_weights(tensors: Mapping[str, Any], nodes: Sequence[Any]) -> tuple[Weight, ...]:
    """Return the matrices among a graph's tensors, leaving out scales, zero points and tables."""
    side_inputs = _side_inputs(nodes)
    packed_bits = _packed_bits(nodes)
    stacks = {name for node in nodes if node.op_type in _TAKE_STACKS for name in node.input}
    # bitsandbytes' layout is one flat row of bytes, whose matrix only the operator knows.
    flat = {node.input[1] for node in nodes if node.op_type == "MatMulBnb4"}
    packed_bits |= dict.fromkeys(flat, 4)
    # Several tensors may name the same bytes of a weight file, which are then stored once.
    distinct = {str(tensor.external_data or name): name for name, tensor in tensors.items()}

    weights = []
    for name in distinct.values():
        tensor = tensors[name]
        is_matrix = name in flat or sum(size > 1 for size in tensor.dims) > 1
        if tensor.data_type not in _PRECISIONS or not is_matrix or name in side_inputs:
            continue
        precision, bits = _PRECISIONS[tensor.data_type]
        if name in packed_bits:
            bits = packed_bits[name]
            precision = f"int{bits}"
        is_stack = name in stacks and len(tensor.dims) > 2
        weights.append(Weight(precision, _byte_count(tensor) * 8 // bits, is_stack))
    return tuple(weights)


def _side_inputs(nodes: Sequence[Any]) -> set[str]:
    """Return the names of the tensors that go with quantised weights and are not weights themselves."""
    names: set[str] = set()
    for node in nodes:
        if node.op_type in _SIDE_INPUTS:
            names.update(node.input[_SIDE_INPUTS[node.op_type]])
        elif node.op_type == "QMoE":
            weights, _ = _PACKED_INPUTS["QMoE"]
            names |= set(node.input) - set(node.input[weights])
    # A stored tensor may reach its operator through a Scan or a Cast.
    names |= {outer for inner, outer in _scanned(nodes) if inner in names}
    names |= {node.input[0] for node in nodes if node.op_type == "Cast" and node.output[0] in names}
    return names


def _packed_bits(nodes: Sequence[Any]) -> dict[str, int]:
    """Return the bits of each weight that is packed into bytes, by its name."""
    bits: dict[str, int] = {}
    for node in nodes:
        if node.op_type in _PACKED_INPUTS:
            inputs, attribute_name = _PACKED_INPUTS[node.op_type]
            stated = [attribute.i for attribute in node.attribute if attribute.name == attribute_name]
            bits |= dict.fromkeys(node.input[inputs], stated[0] if stated else _DEFAULT_PACKED_BITS)
    bits |= {outer: bits[inner] for inner, outer in _scanned(nodes) if inner in bits}
    # A reshaped copy of packed weights, which lets an embedding share the head's, is packed too.
    copies = [node for node in nodes if node.input and node.output and node.output[0] in bits]
    bits |= {node.input[0]: bits[node.output[0]] for node in copies}
    return bits


def _scanned(nodes: Sequence[Any]) -> list[tuple[str, str]]:
    """Return the name that a Scan's body has for each stack that it walks, with that stack's name outside."""
    names = []
    for node in nodes:
        if node.op_type == "Scan":
            body = next(attribute.g for attribute in node.attribute if attribute.name == "body")
            names += [(port.name, outer) for port, outer in zip(body.input, node.input, strict=False)]
    return names


def _byte_count(tensor: Any) -> int:
    if tensor.data_type in _PRECISIONS:
        _, bits = _PRECISIONS[tensor.data_type]
    else:
        bits = 8 * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return int(math.prod(tensor.dims) * bits // 8)


def _external_spans(tensors: Iterable[Any]) -> dict[str, set[Span]]:
    """Return the spans that tensors take up, by the location of their file."""
    spans: dict[str, set[Span]] = {}
    for tensor in tensors:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            entry = {item.key: item.value for item in tensor.external_data}
            start = int(entry.get("offset", 0))
            length = int(entry.get("length", _byte_count(tensor)))
            spans.setdefault(entry["location"], set()).add((start, start + length))
    return spans


def _unused_bytes(spans: list[Span], file_size: int) -> int:
    """Return the bytes in those gaps between sorted spans that are too large to be alignment."""
    gap_starts = [0, *(end for _, end in spans)]
    gap_ends = [*(start for start, _ in spans), file_size]
    gaps = [end - start for start, end in zip(gap_starts, gap_ends, strict=True)]
    return sum(gap for gap in gaps if gap >= ALIGNMENT)
