"""An ONNX graph's weights in 8 or 4 bits, with a scale per block, or in a format that is chosen for each.

ONNX Runtime's own quantiser passes over a tied head, which is a third of a small model. Here the head and the
embedding share one packed tensor.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from exportgate.core.arrays import Array
from exportgate.core.precision import Format
from exportgate.core.quantisation_plan import FP16, FP32
from exportgate.graphs.editing import append, constant, linear_layers, lookups, take_over, tidy
from exportgate.make.rewrites.fused_experts import quantise_experts
from exportgate.make.rewrites.grouped_products import grouped_products
from exportgate.make.rewrites.packing import GROUP, Rounded, Slot, Store, grouped_formats, joined, nibbles, plainly

# 4 lets the kernel round each block of activations to 8 bits. Without it, decoding is several times slower than fp32.
_ACCURACY = 4
_SCORING = ("Add", "Cast", "Div", "Mul", "Reshape", "Sigmoid", "Softmax", "Softplus", "Sqrt", "Tanh")
_STEPS_TO_A_CHOICE = 6
# A weight, and whether it is stored as [outputs, inputs].
Matrix = tuple[Any, bool]


def quantise_blockwise(model: Any, bits: int) -> None:
    store_weights(model, partial(plainly, format=Format(bits, GROUP)), kernels=False)


def quantise_stacks(model: Any, bits: int) -> None:
    """Only the experts, which ONNX Runtime's own quantisers pass over. Their activations are not rounded."""
    quantise_experts(model, partial(plainly, format=Format(bits, GROUP)), None)
    tidy(model)


def slots(model: Any, kernels: bool) -> Iterator[Slot]:
    """What `store_weights` asks its store for. A convolution in 8 bits runs more slowly, so those are optional."""
    for layers in _by_input(model):
        for matrix in layers.values():
            rows, shared = _rows(matrix), next(iter(layers)).inputs[0]
            yield Slot(matrix[0].name, rows, "product", (*grouped_formats(rows.shape[1]), FP16, FP32), shared)
    for _, table in _tables(model):
        yield Slot(table.name, _rows((table, True)), "table", (*grouped_formats(table.shape[1]), FP16, FP32))
    for each in grouped_products(model):
        stack = each.stack.const_value.numpy()
        yield Slot(each.stack.name, stack, "stack", (*grouped_formats(stack.shape[2]), FP32), each.ends, scale_bytes=4)
    for kernel in _kernels(model) if kernels else ():
        yield Slot(kernel.name, _flat(kernel), "kernel", (Format(8), FP16, FP32))
    tidy(model)


def store_weights(model: Any, store: Store, kernels: bool) -> None:
    graph, halved = model.graph, list[Any]()
    packed: dict[tuple[Matrix, ...], list[Any]] = {}

    @cache
    def rounded(matrix: Matrix) -> Rounded:
        found = store(_rows(matrix))
        halved.extend([matrix[0]] * (found.format == FP16))
        return found

    def pack(*matrices: Matrix) -> list[Any]:
        if matrices not in packed:
            first = matrices[0][0]
            packed[matrices] = _constants(first, f"{first.name}/{len(packed)}", joined(list(map(rounded, matrices))))
        return packed[matrices]

    for readers in _by_input(model):
        for format in sorted({each.format for each in map(rounded, readers.values()) if each.format.integer}):
            layers = {node: matrix for node, matrix in readers.items() if rounded(matrix).format == format}
            first, (widths, inputs) = next(iter(layers)), zip(*(_rows(m).shape for m in layers.values()), strict=True)
            settings = {"K": inputs[0], "N": sum(widths), "bits": format.bits, "block_size": format.group}
            operands = first.inputs[0], *pack(*layers.values())
            product = append(graph, "com.microsoft::MatMulNBits", *operands, **settings, accuracy_level=_ACCURACY)
            for node, part in zip(layers, _split(graph, product, widths, first.name), strict=True):
                take_over(node.outputs[0], part)
    for node, table in _tables(model):
        if (format := rounded((table, True)).format).integer:
            data, *sides = pack((table, True))
            flat = append(graph, "Reshape", data, constant(graph, f"{node.name}/shape", np.array([table.shape[0], -1])))
            settings = {"bits": format.bits, "block_size": format.group, "gather_axis": 0, "quantize_axis": 1}
            rows = append(graph, "com.microsoft::GatherBlockQuantized", flat, node.inputs[1], *sides, **settings)
            take_over(node.outputs[0], rows)
    for kernel in _kernels(model) if kernels else ():
        if (found := store(_flat(kernel))).format.integer:
            steps = constant(graph, f"{kernel.name}/packed", (found.data ^ 128).view(np.int8).reshape(*kernel.shape))
            scales = constant(graph, f"{kernel.name}/scales", found.scales.ravel().astype(kernel.dtype.numpy()))
            kernel.replace_all_uses_with(append(graph, "DequantizeLinear", steps, scales, axis=0))
        halved += [kernel] * (found.format == FP16)
    for weight in dict.fromkeys(halved):
        weight.replace_all_uses_with(_widened(weight, f"{weight.name}/fp16", weight.const_value.numpy().astype("f2")))
    quantise_experts(model, store, _ACCURACY)
    tidy(model)


def _constants(weight: Any, name: str, rounded: Rounded) -> list[Any]:
    found = [constant(weight.graph, f"{name}/packed", rounded.data), _widened(weight, f"{name}/scales", rounded.scales)]
    return found if rounded.zeros is None else [*found, constant(weight.graph, f"{name}/zeros", nibbles(rounded.zeros))]


def _widened(weight: Any, name: str, array: Array) -> Any:
    """In the weight's own type. ONNX Runtime casts a constant once, as it loads the graph."""
    value = constant(weight.graph, name, array)
    return value if value.dtype == weight.dtype else append(weight.graph, "Cast", value, to=weight.dtype)


def _tables(model: Any) -> list[tuple[Any, Any]]:
    return [(n, table) for n, table in lookups(model) if table.shape[1] % GROUP == 0 and not _is_chosen(n.inputs[1])]


def _kernels(model: Any) -> list[Any]:
    weights = dict.fromkeys(node.inputs[1] for node in model.graph if node.op_type == "Conv")
    return [each for each in weights if each.is_initializer() and each.dtype == ir.DataType.FLOAT and _is_wide(each)]


def _is_wide(kernel: Any) -> bool:
    return bool(kernel.const_value.size >= GROUP * kernel.shape[0])


def _flat(kernel: Any) -> Array:
    array: Array = kernel.const_value.numpy()
    return array.reshape(len(array), -1)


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
