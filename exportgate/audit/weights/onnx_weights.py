"""The matrices of ONNX graphs, and what their operators do to activations."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from exportgate.audit.weights.matrix import TYPES, Contents, Grid, Matrix, Tensor, decode, matrices
from exportgate.audit.weights.onnx_files import OnnxFiles
from exportgate.core.precision import Activations

# Which inputs are the weight, its scale and its zero point. None is a scale that is applied further on.
_QUANTISED = {
    "DequantizeLinear": (0, 1, 2),
    "GatherBlockQuantized": (0, 2, 3),
    "MatMulNBits": (1, 2, 3),
    "MatMulInteger": (1, None, 3),
    "ConvInteger": (1, None, 3),
    "DynamicQuantizeMatMul": (1, 2, 3),
    "MatMulIntegerToFloat": (1, 3, 5),
    "QAttention": (1, 4, 7),
    "QLinearMatMul": (3, 4, 5),
    "QLinearConv": (3, 4, 5),
    "QGemm": (3, 4, 5),
}
# The same for each of QMoE's stacks.
_EXPERTS = ((2, 3, 11), (5, 6, 12), (8, 9, 13))
_PASSING = ("Identity", "Cast", "Transpose", "Reshape")
_LOOKUPS = ("Gather", "GatherBlockQuantized", "EmbedLayerNormalization")
_SMALLEST = 256
# From the finest to the coarsest.
_ROUNDINGS: tuple[Activations | None, ...] = ("fp32", "fp16", "int8-block", "int8-tensor", None)


@dataclass
class _Scope:
    """The values that one graph can see: its own, and those of the graphs around it."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    shapes: dict[str, Any] = field(default_factory=dict)
    makers: dict[str, Any] = field(default_factory=dict)
    readers: dict[str, list[Any]] = field(default_factory=dict)

    def origin(self, name: str, through: Sequence[str] = _PASSING) -> str:
        while name in self.makers and self.makers[name].op_type in through:
            name = self.makers[name].input[0]
        return name

    def constant(self, name: str) -> Tensor:
        if name in self.tensors:
            return self.tensors[name]
        node = self.makers[name]
        tensor = self.constant(node.input[0])
        if node.op_type in _PASSING and self.is_looked_up(name):
            # It moves the rows that were looked up, and not the table.
            return tensor
        if node.op_type == "Transpose":
            data = tensor.data.transpose(_settings(node).get("perm"))
        elif node.op_type == "Reshape":
            data = tensor.data.reshape(onnx.numpy_helper.to_array(self.shapes[node.input[1]]))
        elif node.op_type in (*_PASSING, "Gather"):
            return tensor
        else:
            raise KeyError(name)
        if TYPES[tensor.kind][1] < 8:
            raise ValueError("packed values cannot be moved")
        return replace(tensor, shape=data.shape, data=data)

    def is_looked_up(self, name: str) -> bool:
        maker = self.makers.get(self.origin(name))
        return maker is not None and maker.op_type == "Gather"

    def widens(self, name: str) -> bool:
        """Whether a tensor is only stored in its type, and is read as fp32."""
        readers = self.readers.get(name, ())
        return all(node.op_type == "Cast" and _settings(node)["to"] == onnx.TensorProto.FLOAT for node in readers)

    def later_scale(self, node: Any) -> Tensor:
        """quantize_dynamic multiplies an integer product by the product of both sides' scales."""
        while node.op_type != "Mul":
            made, node = node.output[0], self.readers[node.output[0]][0]
        product = self.makers[next(name for name in node.input if name != made)]
        return self.constant(next(name for name in product.input if self.origin(name) in self.tensors))


def read_onnx(files: Sequence[Path]) -> Contents:
    opened, unread = OnnxFiles(), list[tuple[str, int]]()
    scopes: list[tuple[Any, _Scope]] = []
    for file in files:
        try:
            scopes += _scopes(opened.graph(file), _Scope(), opened, file.parent, unread)
        except Exception:
            unread.append((file.name, 1))
    found: dict[tuple[tuple[int, int], ...], list[Matrix]] = {}
    used, tables, roundings = set[tuple[int, int]](), set[tuple[int, int]](), set[Activations | None]()
    for node, scope in ((node, scope) for graph, scope in scopes for node in graph.node):
        roundings.add(_rounding(node, scope))
        if node.op_type in _LOOKUPS:
            origins = (scope.origin(name, (*_PASSING, "DequantizeLinear")) for name in node.input)
            tables |= {scope.tensors[name].address for name in origins if name in scope.tensors}
        elif node.op_type in ("QuantizeLinear", "DynamicQuantizeLinear"):
            # A weight that is rounded only when the graph runs.
            source = scope.tensors.get(scope.origin(node.input[0], (*_PASSING, "DequantizeLinear")))
            unread += [(source.name, math.prod(source.shape))] if source and len(source.shape) > 1 else []
        for places in _places(node):
            # Activations pass through these operators too, and end here as a missing constant.
            with suppress(LookupError, ValueError, StopIteration, ZeroDivisionError):
                parts, read = _dequantised(node, scope, *places)
                found[tuple(part.address for part in parts)] = read
                used |= {part.address for part in parts}
    for address, tensor in {t.address: t for _, scope in scopes for t in scope.tensors.values()}.items():
        if address not in used and tensor.floating:
            found[address,] = list(matrices(tensor))
        # Bytes that are all 0 or 1 are a mask.
        elif address not in used and math.prod(tensor.shape) >= _SMALLEST and tensor.data.max() > 1:
            unread.append((tensor.name, math.prod(tensor.shape)))
    read = [replace(matrix, lookup=key[0] in tables) for key, stack in found.items() for matrix in stack]
    half = any(
        t.kind in ("f16", "bf16") and not scope.widens(n) for _, scope in scopes for n, t in scope.tensors.items()
    )
    return Contents(tuple(read), tuple(unread), max(roundings, key=_ROUNDINGS.index, default=None), half)


def _scopes(
    graph: Any, outer: _Scope, opened: OnnxFiles, folder: Path, unread: list[tuple[str, int]]
) -> Iterator[tuple[Any, _Scope]]:
    protos = {tensor.name: tensor for tensor in graph.initializer}
    protos |= {
        n.output[0]: a.t for n in graph.node if n.op_type == "Constant" for a in n.attribute if a.name == "value"
    }
    makers = {name: node for node in graph.node for name in node.output}
    scope = _Scope(dict(outer.tensors), outer.shapes | protos, outer.makers | makers)
    for name, proto in protos.items():
        try:
            if tensor := opened.tensor(name, proto, folder):
                scope.tensors[name] = tensor
        except (OSError, LookupError, ValueError):
            unread.append((name, math.prod(proto.dims)))
    for node in graph.node:
        for name in node.input:
            scope.readers.setdefault(name, []).append(node)
    yield graph, scope
    for node, inner in ((n, a.g) for n in graph.node for a in n.attribute if a.type == onnx.AttributeProto.GRAPH):
        # A Scan's body has names of its own for the stacks that it walks.
        ports = zip(inner.input, node.input, strict=False) if node.op_type == "Scan" else ()
        walked = {port.name: scope.tensors[name] for port, name in ports if name in scope.tensors}
        yield from _scopes(inner, replace(scope, tensors=scope.tensors | walked), opened, folder, unread)


def _settings(node: Any) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def _places(node: Any) -> Sequence[tuple[int, int | None, int]]:
    return _EXPERTS if node.op_type == "QMoE" else [_QUANTISED[node.op_type]] if node.op_type in _QUANTISED else []


def _dequantised(
    node: Any, scope: _Scope, weight_at: int, scale_at: int | None, zero_at: int
) -> tuple[list[Tensor], list[Matrix]]:
    """The tensors that a node's weight is made from, the weight's own first, and its matrices."""
    operator, settings, inputs = node.op_type, _settings(node), dict(enumerate(node.input))
    weight = scope.constant(inputs[weight_at])
    scale = scope.later_scale(node) if scale_at is None else scope.constant(inputs[scale_at])
    zero = scope.constant(inputs[zero_at]) if inputs.get(zero_at) else None
    parts, scales, zeros = [weight, scale, *([zero] if zero else [])], scale.whole(), zero.whole() if zero else None
    if weight.kind == "q" or scale.kind == "q" or (operator == "MatMulNBits" and inputs.get(4)):
        raise ValueError("a float of 8 bits or fewer, or groups in an order of their own")
    axis = 0 if "Conv" in operator or settings.get("transB") else 1 if operator == "DequantizeLinear" else -1
    axis, block = settings.get("axis", settings.get("quantize_axis", axis)), settings.get("block_size", 0)
    if operator == "GatherBlockQuantized":
        axis, block = settings.get("quantize_axis", 1), block or 128
    if operator in ("MatMulNBits", "GatherBlockQuantized", "QMoE") and weight.kind == "u8":
        bits, shape = _unpacked(operator, settings, weight, scale, weight_at)
        weight = Tensor(weight.name, f"u{bits}", shape, weight.data.reshape(*shape[:-1], -1))
        scales = scales.reshape(*shape[:-1], -1)
        if not zero:
            zeros = np.full(1, 2 ** (bits - 1), np.float32)
        else:
            # With one for each row, QMoE packs those of an expert's rows together.
            lines = scale.shape[:-1] if operator == "QMoE" else shape[:-1]
            zeros = decode(zero.data.reshape(*lines, -1), zero.kind if zero.floating else weight.kind)
            zeros = zeros[..., : scales.size // math.prod(lines)].reshape(scales.shape)
    grids = [
        None if values is None else Grid.over(values, weight.shape, axis, block if values.size > 1 else 0)
        for values in (scales, zeros)
    ]
    return parts, list(matrices(weight, grids[0], grids[1]))


def _unpacked(
    operator: str, settings: dict[str, Any], weight: Tensor, scale: Tensor, place: int
) -> tuple[int, tuple[int, ...]]:
    """The bits of each value in packed bytes, and their shape: a matrix, or a stack of them."""
    if operator != "QMoE":
        bits, stack = settings.get("bits", 4), weight.shape[:-3]
        return bits, (*stack, settings.get("N", weight.shape[0]), settings.get("K", weight.shape[-1] * 8 // bits))
    if settings.get("quant_type", b"int") != b"int":
        raise ValueError("a float of 8 bits or fewer")
    bits = settings.get(f"fc{(place + 1) // 3}_expert_weight_bits", settings.get("expert_weight_bits", 4))
    # Some exporters declare the last two axes the other way round, so the scales say how many rows there are.
    return bits, (*scale.shape[:2], math.prod(weight.shape[1:]) * 8 // bits // scale.shape[1])


def _rounding(node: Any, scope: _Scope) -> Activations | None:
    operator = node.op_type
    if operator == "QuantizeLinear" or operator.startswith("QLinear"):
        return None
    # A twin rounds only what goes into linear layers.
    if operator == "ConvInteger" or (operator == "MatMulInteger" and scope.origin(node.input[1]) not in scope.tensors):
        return None
    if operator in ("DynamicQuantizeLinear", "DynamicQuantizeMatMul"):
        return "int8-tensor"
    if operator == "QMoE" or (operator == "MatMulNBits" and _settings(node).get("accuracy_level") == 4):
        return "int8-block"
    maker = scope.makers.get(node.input[1]) if operator in ("MatMul", "Gemm") else None
    # ONNX Runtime fuses the pair into a MatMulNBits of accuracy level 4.
    if maker and maker.op_type == "DequantizeLinear":
        return "int8-block"
    inputs = node.input if operator in ("MatMul", "Gemm", "Conv", "MatMulNBits") else ()
    return "fp16" if any(scope.tensors[name].kind == "f16" for name in inputs if name in scope.tensors) else "fp32"
