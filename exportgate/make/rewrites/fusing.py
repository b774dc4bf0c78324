"""Norms, RoPE and attention as single operators, for which ONNX Runtime has kernels.

These are opset 23's. ONNX Runtime's own GroupQueryAttention is no quicker, and takes no mask as generally. Whatever
does not match a pattern exactly is left as it is.
"""

from collections import Counter
from typing import Any

import numpy as np
from onnxscript import version_converter

from exportgate.graphs.editing import append, constant, take_over, tidy
from exportgate.make.rewrites.patterns import (
    Attention,
    find_attention,
    find_rms_norm,
    find_rotation,
    made_by,
    sole_reader,
)
from exportgate.make.rewrites.scans import fuse_convolutions, fuse_scans

FUSED_OPSET = 23
_HEADS_FIRST = [0, 2, 1, 3]


def fuse(model: Any, opset: int) -> Counter[str]:
    """Raise the graph to `opset`, and fuse what that allows. How many of each operator were made."""
    if model.opset_imports[""] < opset:
        version_converter.convert_version(model, opset)
    if opset < FUSED_OPSET:
        return Counter()
    fuser = _Fuser(model.graph)
    for node in list(model.graph):
        if node.op_type == "MatMul" and (found := find_attention(node.outputs[0])):
            fuser.attention(found)
    for node in list(model.graph):
        if node.op_type == "Mul" and (norm := find_rms_norm(node.outputs[0])):
            fuser.norm(*norm)
    fuse_convolutions(model.graph)
    fuse_scans(model.graph)
    tidy(model)
    fused = ("Attention", "RotaryEmbedding", "RMSNormalization")
    return Counter(node.op_type for node in model.graph if node.op_type in fused or node.domain)


class _Fuser:
    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self._constants: dict[str, Any] = {}
        self._halves: dict[Any, Any] = {}

    def norm(self, value: Any, weight: Any, epsilon: float, result: Any) -> None:
        weight = weight or self._constant(np.ones(value.shape[-1], np.float32))
        take_over(result, append(self._graph, "RMSNormalization", value, weight, axis=-1, epsilon=epsilon))

    def attention(self, found: Attention) -> None:
        heads = {"q_num_heads": found.query.shape[1], "kv_num_heads": found.key.shape[1]}
        joins = [made_by(value, "Concat") for value in (found.key, found.value)]
        cached = all(join and _is_cache(join) for join in joins)
        new = [join.inputs[1] for join in joins] if cached else [found.key, found.value]
        inputs = [*map(self._flat, (found.query, *new)), found.mask, *(join.inputs[0] for join in joins if cached)]
        settings = {**heads, "scale": found.scale, **({"softcap": found.cap} if found.cap else {})}
        flat = append(self._graph, "Attention", *inputs, **settings)
        if cached:
            flat.producer().resize_outputs(3)
            for old, present in zip((found.key, found.value), flat.producer().outputs[1:], strict=True):
                take_over(old, present)
        swapped = sole_reader(found.result, "Transpose")
        merged = swapped and _swaps_heads(swapped) and sole_reader(swapped.outputs[0], "Reshape")
        if merged and _merges_heads(merged.outputs[0], found):
            take_over(merged.outputs[0], flat)
        else:
            split = append(self._graph, "Reshape", flat, self._constant(np.array([0, 0, heads["q_num_heads"], -1])))
            take_over(found.result, append(self._graph, "Transpose", split, perm=_HEADS_FIRST))

    def _flat(self, value: Any) -> Any:
        """From [batch, heads, length, width] to [batch, length, heads * width], by undoing what made it if possible."""
        if rotation := find_rotation(value):
            plain, *tables = rotation
            halves = (self._half(table, value.shape[3] // 2) for table in tables)
            return append(self._graph, "RotaryEmbedding", self._flat(plain), *halves, num_heads=value.shape[1])
        if (swap := made_by(value, "Transpose")) and _swaps_heads(swap):
            split = made_by(swap.inputs[0], "Reshape")
            shape = split and split.inputs[0].shape
            if shape and len(shape) == 3 and shape[2] == value.shape[1] * value.shape[3]:
                return split.inputs[0]
            by_token = swap.inputs[0]
        else:
            by_token = append(self._graph, "Transpose", value, perm=_HEADS_FIRST)
        return append(self._graph, "Reshape", by_token, self._constant(np.array([0, 0, -1])))

    def _half(self, table: Any, width: int) -> Any:
        if table not in self._halves:
            ends = (self._constant(np.array([number])) for number in (0, width, 2))
            self._halves[table] = append(self._graph, "Slice", table, *ends)
        return self._halves[table]

    def _constant(self, array: Any) -> Any:
        name = f"fused/{array.dtype}/{array.shape}/{array.flat[:4].tolist()}"
        if name not in self._constants:
            self._constants[name] = constant(self._graph, name, array)
        return self._constants[name]


def _is_cache(join: Any) -> bool:
    past, *new = join.inputs
    return len(new) == 1 and past.is_graph_input() and join.attributes.get_int("axis") in (2, -2)


def _swaps_heads(transpose: Any) -> bool:
    return list(transpose.attributes.get_ints("perm", ())) == _HEADS_FIRST


def _merges_heads(value: Any, found: Attention) -> bool:
    return bool(value.shape) and len(value.shape) == 3 and value.shape[2] == found.query.shape[1] * found.value.shape[3]
