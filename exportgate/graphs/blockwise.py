"""Weights in 8 or 4 bits, with a scale per block.

ONNX Runtime's own quantiser passes over a tied head, which is a third of a small model. Here the head and the
embedding share one packed tensor.
"""

from typing import Any

import numpy as np

from exportgate.graphs.editing import append, constant, linear_layers, lookups, take_over, tidy
from exportgate.runtimes.base import Array

BLOCK = 32
# 4 lets the kernel round each block of activations to 8 bits. Without it, decoding is several times slower than fp32.
_ACCURACY_LEVEL = 4
_ROWS_AT_ONCE = 4096


def quantise_blockwise(model: Any, bits: int) -> None:
    graph = model.graph
    packed: dict[tuple[Any, bool], tuple[Any, Any]] = {}

    def pack(weight: Any, transposed: bool) -> tuple[Any, Any]:
        if (weight, transposed) not in packed:
            rows = weight.const_value.numpy() if transposed else weight.const_value.numpy().T
            parts = [_pack(rows[start : start + _ROWS_AT_ONCE], bits) for start in range(0, len(rows), _ROWS_AT_ONCE)]
            data, scales = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
            name = f"{weight.name}/{len(packed)}"
            packed[weight, transposed] = (
                constant(graph, f"{name}/packed", data),
                constant(graph, f"{name}/scales", scales),
            )
        return packed[weight, transposed]

    for node, weight, transposed in list(linear_layers(model)):
        inputs, outputs = weight.shape[::-1] if transposed else weight.shape
        settings = {"K": inputs, "N": outputs, "bits": bits, "block_size": BLOCK, "accuracy_level": _ACCURACY_LEVEL}
        product = append(graph, "com.microsoft::MatMulNBits", node.inputs[0], *pack(weight, transposed), **settings)
        take_over(node.outputs[0], product)
    for node, table in list(lookups(model)):
        if table.shape[1] % BLOCK == 0:
            data, scales = pack(table, True)
            flat = append(graph, "Reshape", data, constant(graph, f"{node.name}/shape", np.array([table.shape[0], -1])))
            settings = {"bits": bits, "block_size": BLOCK, "gather_axis": 0, "quantize_axis": 1}
            rows = append(graph, "com.microsoft::GatherBlockQuantized", flat, node.inputs[1], scales, **settings)
            take_over(node.outputs[0], rows)
    tidy(model)


def _pack(rows: Array, bits: int) -> tuple[Array, Array]:
    """Bytes [rows, blocks, block bytes] around a zero point of half the range, and scales [rows, blocks]."""
    half = 2 ** (bits - 1)
    blocks = np.pad(rows, ((0, 0), (0, -rows.shape[1] % BLOCK))).reshape(len(rows), -1, BLOCK).astype(np.float32)
    # The range has one more step below zero than above, so the largest value is sent there, whatever its sign.
    peak = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1)
    scales = np.where(peak == 0, 1, peak / -half).astype(np.float32)
    steps = (np.clip(np.rint(blocks / scales), -half, half - 1) + half).astype(np.uint8)
    return (steps if bits == 8 else steps[..., 0::2] | steps[..., 1::2] << 4), scales[..., 0].astype(rows.dtype)
