"""Weights in 8 or 4 bits, with a scale per block.

ONNX Runtime's own quantiser passes over a tied head, which is a third of a small model. Here the head and the
embedding share one packed tensor.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from exportgate.core.arrays import Array
from exportgate.graphs.editing import append, constant, linear_layers, lookups, take_over, tidy
from exportgate.graphs.fused_experts import quantise_experts

BLOCK = 32
# 4 lets the kernel round each block of activations to 8 bits. Without it, decoding is several times slower than fp32.
_ACCURACY = 4
_ROWS_AT_ONCE = 4096
_SCORING = ("Add", "Cast", "Div", "Mul", "Reshape", "Sigmoid", "Softmax", "Softplus", "Sqrt", "Tanh")
_STEPS_TO_A_CHOICE = 6
# A weight, and whether it is stored as [outputs, inputs].
Matrix = tuple[Any, bool]


def quantise_blockwise(model: Any, bits: int) -> None:
    graph = model.graph
    packed: dict[tuple[Matrix, ...], tuple[Any, Any]] = {}

    def pack(*matrices: Matrix) -> tuple[Any, Any]:
        if matrices not in packed:
            parts = [
                _pack(rows[start : start + _ROWS_AT_ONCE], bits)
                for rows in map(_rows, matrices)
                for start in range(0, len(rows), _ROWS_AT_ONCE)
            ]
            data, scales = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
            name = f"{matrices[0][0].name}/{len(packed)}"
            packed[matrices] = constant(graph, f"{name}/packed", data), constant(graph, f"{name}/scales", scales)
        return packed[matrices]

    for layers in _by_input(model):
        first = next(iter(layers))
        widths, inputs = zip(*(_rows(matrix).shape for matrix in layers.values()), strict=True)
        settings = {"K": inputs[0], "N": sum(widths), "bits": bits, "block_size": BLOCK, "accuracy_level": _ACCURACY}
        product = append(graph, "com.microsoft::MatMulNBits", first.inputs[0], *pack(*layers.values()), **settings)
        for node, part in zip(layers, _split(graph, product, widths, first.name), strict=True):
            take_over(node.outputs[0], part)
    for node, table in list(lookups(model)):
        if table.shape[1] % BLOCK == 0 and not _is_chosen(node.inputs[1]):
            data, scales = pack((table, True))
            flat = append(graph, "Reshape", data, constant(graph, f"{node.name}/shape", np.array([table.shape[0], -1])))
            settings = {"bits": bits, "block_size": BLOCK, "gather_axis": 0, "quantize_axis": 1}
            rows = append(graph, "com.microsoft::GatherBlockQuantized", flat, node.inputs[1], scales, **settings)
            take_over(node.outputs[0], rows)
    quantise_experts(model, partial(_pack, bits=bits), bits, BLOCK, _ACCURACY)
    tidy(model)


def quantise_stacks(model: Any, bits: int) -> None:
    """Only the experts, which ONNX Runtime's own quantisers pass over. Their activations are not rounded."""
    quantise_experts(model, partial(_pack, bits=bits), bits, BLOCK, None)
    tidy(model)


def _by_input(model: Any) -> list[dict[Any, Matrix]]:
    """Layers that read the same value, as queries, keys and values do. As one product, they round it only once."""
    groups: dict[Any, dict[Any, Matrix]] = {}
    for node, weight, transposed in list(linear_layers(model)):
        if not _is_router(node):
            groups.setdefault(node.inputs[0], {})[node] = weight, transposed
    return list(groups.values())


def _is_router(product: Any) -> bool:
    """A router is small, and its rounding would send tokens to other experts. Its scores go straight to a choice."""
    nodes = {product}
    for _ in range(_STEPS_TO_A_CHOICE):
        readers = {use.node for node in nodes for value in node.outputs for use in value.uses()}
        nodes = {node for node in readers if node.op_type in _SCORING}
        if any(node.op_type in ("TopK", "ArgMax") for node in readers):
            return True
    return False


def _is_chosen(index: Any) -> bool:
    """What is looked up by an expert's number is its bias or its norm."""
    maker = index.producer()
    return bool(maker) and (maker.op_type == "TopK" or (maker.op_type == "Reshape" and _is_chosen(maker.inputs[0])))


def _rows(matrix: Matrix) -> Array:
    weight, transposed = matrix
    array: Array = weight.const_value.numpy()
    return array if transposed else array.T


def _split(graph: Any, product: Any, widths: Sequence[int], name: str) -> Sequence[Any]:
    if len(widths) == 1:
        return [product]
    split = append(graph, "Split", product, constant(graph, f"{name}/widths", np.array(widths)), axis=-1).producer()
    split.resize_outputs(len(widths))
    return tuple(split.outputs)


def _pack(rows: Array, bits: int) -> tuple[Array, Array]:
    """Bytes [rows, blocks, block bytes] around a zero point of half the range, and scales [rows, blocks]."""
    half = 2 ** (bits - 1)
    blocks = np.pad(rows, ((0, 0), (0, -rows.shape[1] % BLOCK))).reshape(len(rows), -1, BLOCK).astype(np.float32)
    # The range has one more step below zero than above, so the largest value is sent there, whatever its sign.
    peak = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1)
    scales = np.where(peak == 0, 1, peak / -half).astype(np.float32)
    steps = (np.clip(np.rint(blocks / scales), -half, half - 1) + half).astype(np.uint8)
    return (steps if bits == 8 else steps[..., 0::2] | steps[..., 1::2] << 4), scales[..., 0].astype(rows.dtype)
