"""Stores an ONNX graph's weights in 8 or 4 bits with a scale per block, or in a format that is chosen for each.

ONNX Runtime's own quantiser passes over a tied head, which is a third of a small model. Here the head and the
embedding share one packed tensor.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from exportgate.core.arrays import Array
from exportgate.core.precision import Format
from exportgate.core.quantisation_plan import FP16, FP32
from exportgate.graphs.editing import append, constant, linear_layers, lookups, take_over, tidy
from exportgate.make.rewrites.fused_experts import quantise_experts
from exportgate.make.rewrites.grouped_products import grouped_products
from exportgate.make.rewrites.nodes import nodes_of
from exportgate.make.rewrites.packing import (
    GROUP,
    Rounded,
    Rounder,
    WeightSlot,
    grouped_formats,
    joined,
    nibbles,
    round_to_nearest,
)

# Level 4 lets the kernel round each block of activations to 8 bits. Without it, decoding is several times slower than
# in fp32.
_ACCURACY_LEVEL = 4
# A router's scores reach the choice of experts through these operators, and in at most this many steps.
_ROUTER_SCORING = ("Add", "Cast", "Div", "Mul", "Reshape", "Sigmoid", "Softmax", "Softplus", "Sqrt", "Tanh")
_MOST_STEPS_TO_A_CHOICE = 6
# With its top bit flipped, a byte that counts from half the range is the same number in two's complement.
_TOP_BIT = 0x80


@dataclass(frozen=True)
class _WeightMatrix:
    """A weight of two axes, and which way round the graph holds it."""

    value: ir.Value
    outputs_first: bool

    @property
    def rows(self) -> Array:
        """Its values as [outputs, inputs]."""
        array: Array = self.value.const_value.numpy()
        return array if self.outputs_first else array.T


def quantise_blockwise(model: ir.Model, bits: int) -> None:
    """Round every linear layer, embedding and expert to the nearest step, in groups of 32."""
    store_weights(model, partial(round_to_nearest, format=Format(bits, GROUP)), kernels=False)


def quantise_kernels(model: ir.Model) -> None:
    """Round every convolution's weight to 8 bits, with a scale for each output channel."""
    packer = _Packer(model.graph, partial(round_to_nearest, format=Format(8)))
    for kernel in _convolution_kernels(model):
        packer.pack_kernel(kernel)
    tidy(model)


def quantise_stacks(model: ir.Model, bits: int) -> None:
    """Round only the experts, which ONNX Runtime's own quantisers pass over. Their activations are not rounded."""
    quantise_experts(model, partial(round_to_nearest, format=Format(bits, GROUP)), accuracy_level=None)
    tidy(model)


def slots(model: ir.Model, kernels: bool) -> Iterator[WeightSlot]:
    """Yield each weight that `store_weights` will ask to have rounded.

    A convolution runs more slowly in 8 bits, so those are included only with `kernels`.
    """
    for layers in _layers_by_input(model):
        for node, matrix in layers.items():
            formats = (*grouped_formats(matrix.rows.shape[1]), FP16, FP32)
            yield WeightSlot(matrix.value.name, matrix.rows, "product", formats, together=node.inputs[0])
    for _, table in _embeddings(model):
        formats = (*grouped_formats(table.rows.shape[1]), FP16, FP32)
        yield WeightSlot(table.value.name, table.rows, "table", formats)
    for product in grouped_products(model):
        stack = product.stack.const_value.numpy()
        formats = (*grouped_formats(stack.shape[2]), FP32)
        yield WeightSlot(product.stack.name, stack, "stack", formats, together=product.ends, scale_bytes=4)
    if kernels:
        for kernel in _convolution_kernels(model):
            yield WeightSlot(kernel.name, _kernel_rows(kernel), "kernel", (Format(8), FP16, FP32))
    tidy(model)


def store_weights(model: ir.Model, rounder: Rounder, kernels: bool) -> None:
    """Replace each weight by what `rounder` returns for it. With `kernels`, that includes those of convolutions."""
    packer = _Packer(model.graph, rounder)
    for layers in _layers_by_input(model):
        packer.pack_linear_layers(layers)
    for lookup, table in _embeddings(model):
        packer.pack_embedding(lookup, table)
    if kernels:
        for kernel in _convolution_kernels(model):
            packer.pack_kernel(kernel)
    packer.convert_fp16_weights()
    quantise_experts(model, rounder, _ACCURACY_LEVEL)
    tidy(model)


class _Packer:
    """Puts rounded weights into one graph. A weight that several nodes read is rounded and stored once."""

    def __init__(self, graph: ir.Graph, rounder: Rounder) -> None:
        self._graph = graph
        self._rounder = rounder
        self._rounded: dict[_WeightMatrix, Rounded] = {}
        self._packed: dict[tuple[_WeightMatrix, ...], list[ir.Value]] = {}
        self._fp16_weights: list[ir.Value] = []

    def pack_linear_layers(self, layers: dict[ir.Node, _WeightMatrix]) -> None:
        """Replace layers that read the same value by one MatMulNBits for each integer format among them."""
        by_format: dict[Format, dict[ir.Node, _WeightMatrix]] = {}
        for node, matrix in layers.items():
            by_format.setdefault(self._round(matrix).format, {})[node] = matrix
        for format in sorted(by_format):
            if format.integer:
                self._multiply_as_one(by_format[format], format)

    def pack_embedding(self, lookup: ir.Node, table: _WeightMatrix) -> None:
        """Replace a Gather by GatherBlockQuantized, if its table gets an integer format."""
        format = self._round(table).format
        if not format.integer:
            return
        data, *scales_and_zeros = self._pack(table)
        # The bytes are laid out for MatMulNBits, which a tied head shares them with. This operator wants two axes.
        flat_shape = constant(self._graph, f"{lookup.name}/shape", np.array([len(table.rows), -1]))
        flat = append(self._graph, "Reshape", data, flat_shape)
        rows = append(
            self._graph,
            "com.microsoft::GatherBlockQuantized",
            flat,
            lookup.inputs[1],
            *scales_and_zeros,
            bits=format.bits,
            block_size=format.group,
            gather_axis=0,
            quantize_axis=1,
        )
        take_over(lookup.outputs[0], rows)

    def pack_kernel(self, kernel: ir.Value) -> None:
        """Put a convolution's weight behind a DequantizeLinear, if it gets an integer format."""
        rounded = self._rounder(_kernel_rows(kernel))
        if rounded.format == FP16:
            self._fp16_weights.append(kernel)
        if not rounded.format.integer:
            return
        signed = (rounded.data ^ _TOP_BIT).view(np.int8).reshape(*kernel.shape)
        integers = constant(self._graph, f"{kernel.name}/packed", signed)
        scales = constant(self._graph, f"{kernel.name}/scales", rounded.scales.ravel().astype(kernel.dtype.numpy()))
        kernel.replace_all_uses_with(append(self._graph, "DequantizeLinear", integers, scales, axis=0))

    def convert_fp16_weights(self) -> None:
        """Store in fp16 the weights that got that format. This comes last, since a Cast hides a weight."""
        for weight in dict.fromkeys(self._fp16_weights):
            in_fp16 = weight.const_value.numpy().astype(np.float16)
            weight.replace_all_uses_with(self._constant_as(weight.dtype, f"{weight.name}/fp16", in_fp16))

    def _round(self, matrix: _WeightMatrix) -> Rounded:
        if matrix not in self._rounded:
            self._rounded[matrix] = self._rounder(matrix.rows)
            if self._rounded[matrix].format == FP16:
                self._fp16_weights.append(matrix.value)
        return self._rounded[matrix]

    def _pack(self, *matrices: _WeightMatrix) -> list[ir.Value]:
        """Return the packed integers, the scales and any zero points of the matrices, joined row after row."""
        if matrices in self._packed:
            return self._packed[matrices]
        rounded = joined([self._round(matrix) for matrix in matrices])
        first = matrices[0].value
        name = f"{first.name}/{len(self._packed)}"
        values = [
            constant(self._graph, f"{name}/packed", rounded.data),
            self._constant_as(first.dtype, f"{name}/scales", rounded.scales),
        ]
        if rounded.zeros is not None:
            values.append(constant(self._graph, f"{name}/zeros", nibbles(rounded.zeros)))
        self._packed[matrices] = values
        return values

    def _multiply_as_one(self, layers: dict[ir.Node, _WeightMatrix], format: Format) -> None:
        first = next(iter(layers))
        widths = [len(matrix.rows) for matrix in layers.values()]
        product = append(
            self._graph,
            "com.microsoft::MatMulNBits",
            first.inputs[0],
            *self._pack(*layers.values()),
            K=layers[first].rows.shape[1],
            N=sum(widths),
            bits=format.bits,
            block_size=format.group,
            accuracy_level=_ACCURACY_LEVEL,
        )
        for node, part in zip(layers, self._split(product, widths, first.name), strict=True):
            take_over(node.outputs[0], part)

    def _split(self, product: ir.Value, widths: Sequence[int], name: str) -> list[ir.Value]:
        if len(widths) == 1:
            return [product]
        sizes = constant(self._graph, f"{name}/widths", np.array(widths))
        split = append(self._graph, "Split", product, sizes, axis=-1).producer()
        split.resize_outputs(len(widths))
        return list(split.outputs)

    def _constant_as(self, dtype: ir.DataType, name: str, array: Array) -> ir.Value:
        """Store an array as it is, and return it cast to `dtype`. ONNX Runtime casts a constant once, on loading."""
        value = constant(self._graph, name, array)
        if value.dtype == dtype:
            return value
        return append(self._graph, "Cast", value, to=dtype)


def _layers_by_input(model: ir.Model) -> list[dict[ir.Node, _WeightMatrix]]:
    """Return the linear layers, in groups that read the same value, as those for queries, keys and values do.

    Run as one product, a group rounds that value only once.
    """
    groups: dict[ir.Value, dict[ir.Node, _WeightMatrix]] = {}
    for node, weight, outputs_first in list(linear_layers(model)):
        if not _is_router(node):
            groups.setdefault(node.inputs[0], {})[node] = _WeightMatrix(weight, outputs_first)
    return list(groups.values())


def _embeddings(model: ir.Model) -> list[tuple[ir.Node, _WeightMatrix]]:
    """Return each Gather from a table that can be packed, with that table."""
    found = []
    for lookup, table in lookups(model):
        if table.shape[1] % GROUP == 0 and not _is_expert_index(lookup.inputs[1]):
            found.append((lookup, _WeightMatrix(table, outputs_first=True)))
    return found


def _convolution_kernels(model: ir.Model) -> list[ir.Value]:
    """Return the convolutions' weights that have at least a group of values for each output channel."""
    found = []
    for kernel in dict.fromkeys(node.inputs[1] for node in nodes_of(model.graph, "Conv")):
        is_fp32_weight = kernel.is_initializer() and kernel.dtype == ir.DataType.FLOAT
        if is_fp32_weight and kernel.const_value.size >= GROUP * kernel.shape[0]:
            found.append(kernel)
    return found


def _kernel_rows(kernel: ir.Value) -> Array:
    array: Array = kernel.const_value.numpy()
    return array.reshape(len(array), -1)


def _is_router(product: ir.Node) -> bool:
    """Return whether a product's scores go straight to a choice of experts.

    A router is left in floats: it is small, and its rounding would send tokens to other experts.
    """
    nodes = {product}
    for _ in range(_MOST_STEPS_TO_A_CHOICE):
        readers = {use.node for node in nodes for value in node.outputs for use in value.uses()}
        if any(reader.op_type in ("TopK", "ArgMax") for reader in readers):
            return True
        nodes = {reader for reader in readers if reader.op_type in _ROUTER_SCORING}
    return False


def _is_expert_index(index: ir.Value) -> bool:
    """Return whether a value is a router's choice. What is looked up by that is a bias or a norm, not an embedding."""
    producer = index.producer()
    if producer is None:
        return False
    if producer.op_type == "Reshape":
        return _is_expert_index(producer.inputs[0])
    return bool(producer.op_type == "TopK")
