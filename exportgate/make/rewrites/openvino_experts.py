"""Converts an ONNX graph to OpenVINO's form, with each grouped product as OpenVINO's own operator.

That operator reads only the chosen experts' weights, compressed or not. OpenVINO cannot read the Scan that stands for a
grouped product in ONNX, so that is taken out before the graph is converted.
"""

import os
import shutil
import tempfile
from pathlib import Path

import onnx_ir as ir
import openvino
from openvino import Type, opset17
from openvino import opset13 as ops
from openvino.frontend import ConversionExtension, NodeContext

from exportgate.graphs.editing import append, tidy
from exportgate.make.rewrites.grouped_products import grouped_products
from exportgate.make.rewrites.openvino_packing import decompressed
from exportgate.make.rewrites.saving import WEIGHTS

# The ONNX operator that stands for a grouped product during the conversion.
_OPERATOR = "GroupedProduct"


def convert(file: Path, within: Path) -> openvino.Model:
    """Return the ONNX graph in `file` as an OpenVINO model. A scratch folder may be made in the folder `within`."""
    core = openvino.Core()
    model = ir.load(file)
    products = list(grouped_products(model))
    if not products:
        return core.read_model(file)
    for product in products:
        product.replace(append(model.graph, _OPERATOR, product.rows, product.stack, product.ends))
    tidy(model)
    core.add_extension(ConversionExtension(_OPERATOR, _convert_grouped_product))
    with tempfile.TemporaryDirectory(dir=within) as scratch:
        ir.save(model, Path(scratch, file.name))
        _link_or_copy(file.with_name(WEIGHTS), Path(scratch, WEIGHTS))
        return core.read_model(Path(scratch, file.name))


def _link_or_copy(file: Path, new: Path) -> None:
    try:
        os.link(file, new)
    except OSError:
        shutil.copy(file, new)


def _convert_grouped_product(node: NodeContext) -> list[openvino.Output]:
    rows = node.get_input(0)
    stack = node.get_input(1)
    ends = node.get_input(2)
    if stack.get_element_type() != Type.f32:
        stack = decompressed(stack)
    product = opset17.grouped_matmul(rows, stack, ops.convert(ends, Type.i32))
    return list(product.outputs())
