"""RMS norms, RoPE and attention as single operators, for which ONNX Runtime has kernels.

These are opset 23's. ONNX Runtime's own GroupQueryAttention is no quicker, and takes fewer kinds of mask. Whatever
does not match a pattern exactly is left as it is. `patterns.py` says why onnxscript's own rules are not used.
"""

from collections import Counter

import numpy as np
import onnx_ir as ir
from onnxscript import version_converter

from exportgate.core.arrays import Array
from exportgate.graphs.editing import append, constant, take_over, tidy
from exportgate.make.rewrites.nodes import made_by, nodes_of, sole_reader
from exportgate.make.rewrites.patterns import AttentionMatch, RmsNormMatch, find_attention, find_rms_norm, find_rope
from exportgate.make.rewrites.scans import fuse_convolutions, fuse_scans

FUSED_OPSET = 23
_FUSED_OPERATORS = ("Attention", "RotaryEmbedding", "RMSNormalization")
# This permutation goes between [batch, length, heads, head size] and [batch, heads, length, head size], either way.
_SWAP_HEADS_AND_LENGTH = [0, 2, 1, 3]


def fuse(model: ir.Model, opset: int) -> Counter[str]:
    """Raise the graph to `opset`, and fuse what that allows. Return how many of each fused operator it then has."""
    if model.opset_imports[""] < opset:
        version_converter.convert_version(model, opset)
    if opset < FUSED_OPSET:
        return Counter()

    fuser = _Fuser(model.graph)
    for node in nodes_of(model.graph, "MatMul"):
        if attention := find_attention(node.outputs[0]):
            fuser.fuse_attention(attention)
    for node in nodes_of(model.graph, "Mul"):
        if norm := find_rms_norm(node.outputs[0]):
            fuser.fuse_norm(norm)
    fuse_convolutions(model.graph)
    fuse_scans(model.graph)
    tidy(model)
    # An operator with a domain is one of ONNX Runtime's own.
    return Counter(node.op_type for node in model.graph if node.op_type in _FUSED_OPERATORS or node.domain)


class _Fuser:
    """Writes fused operators into one graph. Its layers share their constants and RoPE's tables."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._constants: dict[str, ir.Value] = {}
        self._half_tables: dict[ir.Value, ir.Value] = {}

    def fuse_norm(self, norm: RmsNormMatch) -> None:
        """Replace a norm by RMSNormalization. That needs a weight, so a norm that has none gets ones."""
        weight = norm.weight
        if weight is None:
            weight = self._constant(np.ones(norm.x.shape[-1], np.float32))
        fused = append(self._graph, "RMSNormalization", norm.x, weight, axis=-1, epsilon=norm.epsilon)
        take_over(norm.result, fused)

    def fuse_attention(self, attention: AttentionMatch) -> None:
        """Replace an attention by one operator, which also takes over the cache's update. Fuse the RoPE before it."""
        key = attention.key
        value = attention.value
        has_cache = _appends_to_cache(key) and _appends_to_cache(value)
        pasts = []
        if has_cache:
            past_key, key = key.producer().inputs
            past_value, value = value.producer().inputs
            pasts = [past_key, past_value]

        attributes = {
            "q_num_heads": attention.query.shape[1],
            "kv_num_heads": attention.key.shape[1],
            "scale": attention.scale,
        }
        if attention.softcap:
            attributes["softcap"] = attention.softcap
        inputs = [self._merge_heads(each) for each in (attention.query, key, value)]
        result = append(self._graph, "Attention", *inputs, attention.mask, *pasts, **attributes)

        if has_cache:
            fused = result.producer()
            fused.resize_outputs(3)
            take_over(attention.key, fused.outputs[1])
            take_over(attention.value, fused.outputs[2])
        self._replace_result(attention, result)

    def _replace_result(self, attention: AttentionMatch, fused: ir.Value) -> None:
        """Put the fused operator's result, whose heads are merged, in the place of the attention's.

        Most models merge the heads next, so that step goes too. For the others the heads are split again.
        """
        merged = _result_with_heads_merged(attention)
        if merged is not None:
            take_over(merged, fused)
            return
        heads = attention.query.shape[1]
        split = append(self._graph, "Reshape", fused, self._constant(np.array([0, 0, heads, -1])))
        take_over(attention.result, append(self._graph, "Transpose", split, perm=_SWAP_HEADS_AND_LENGTH))

    def _merge_heads(self, value: ir.Value) -> ir.Value:
        """Return [batch, heads, length, head size] as [batch, length, heads * head size].

        Where it can, it undoes the steps that split the heads instead of adding more. RoPE on the way is fused.
        """
        heads = value.shape[1]
        head_size = value.shape[3]
        if rope := find_rope(value):
            x = self._merge_heads(rope.x)
            cos = self._first_half(rope.cos, head_size)
            sin = self._first_half(rope.sin, head_size)
            return append(self._graph, "RotaryEmbedding", x, cos, sin, num_heads=heads)

        transpose = made_by(value, "Transpose")
        if transpose is not None and _swaps_heads_and_length(transpose):
            by_token = transpose.inputs[0]
            split = made_by(by_token, "Reshape")
            if split is not None and _has_merged_heads(split.inputs[0], heads * head_size):
                return split.inputs[0]
        else:
            by_token = append(self._graph, "Transpose", value, perm=_SWAP_HEADS_AND_LENGTH)
        return append(self._graph, "Reshape", by_token, self._constant(np.array([0, 0, -1])))

    def _first_half(self, table: ir.Value, head_size: int) -> ir.Value:
        """Return the half of RoPE's cosines or sines that the kernel reads."""
        if table not in self._half_tables:
            start = self._constant(np.array([0]))
            end = self._constant(np.array([head_size // 2]))
            axis = self._constant(np.array([2]))
            self._half_tables[table] = append(self._graph, "Slice", table, start, end, axis)
        return self._half_tables[table]

    def _constant(self, array: Array) -> ir.Value:
        # Each of these has at most four values, or is all ones, so the name tells them apart.
        name = f"fused/{array.dtype}/{array.shape}/{array.flat[:4].tolist()}"
        if name not in self._constants:
            self._constants[name] = constant(self._graph, name, array)
        return self._constants[name]


def _appends_to_cache(value: ir.Value) -> bool:
    """Return whether a value is one of the graph's inputs with the step's own keys or values after it."""
    concat = made_by(value, "Concat")
    if concat is None or len(concat.inputs) != 2:
        return False
    return concat.inputs[0].is_graph_input() and concat.attributes.get_int("axis") in (2, -2)


def _result_with_heads_merged(attention: AttentionMatch) -> ir.Value | None:
    """Return the result as [batch, length, heads * head size], if that is all that the graph makes of it."""
    transpose = sole_reader(attention.result, "Transpose")
    if transpose is None or not _swaps_heads_and_length(transpose):
        return None
    reshape = sole_reader(transpose.outputs[0], "Reshape")
    width = attention.query.shape[1] * attention.value.shape[3]
    if reshape is None or not _has_merged_heads(reshape.outputs[0], width):
        return None
    return reshape.outputs[0]


def _swaps_heads_and_length(transpose: ir.Node) -> bool:
    return list(transpose.attributes.get_ints("perm", ())) == _SWAP_HEADS_AND_LENGTH


def _has_merged_heads(value: ir.Value, width: int) -> bool:
    return value.shape is not None and len(value.shape) == 3 and value.shape[2] == width
