"""OpenVINO has an operator for a grouped product, which reads only the chosen experts' weights, compressed or not.

It cannot read the Scan that stands for one in ONNX, so that is taken out before the graph is converted.
"""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import onnx_ir as ir
import openvino
from openvino import Type, opset17
from openvino import opset13 as ops
from openvino.frontend import ConversionExtension

from exportgate.graphs.editing import append, tidy
from exportgate.make.rewrites.grouped_products import grouped_products
from exportgate.make.rewrites.saving import WEIGHTS

_OPERATOR = "GroupedProduct"


def convert(file: Path, within: Path) -> Any:
    """An ONNX graph as OpenVINO's. A scratch folder may be made `within` another."""
    core, model = openvino.Core(), ir.load(file)
    if not (products := list(grouped_products(model))):
        return core.read_model(file)
    for each in products:
        each.replace(append(model.graph, _OPERATOR, each.rows, each.stack, each.ends))
    tidy(model)
    core.add_extension(ConversionExtension(_OPERATOR, _grouped_product))
    with tempfile.TemporaryDirectory(dir=within) as scratch:
        ir.save(model, Path(scratch, file.name))
        try:
            os.link(file.with_name(WEIGHTS), Path(scratch, WEIGHTS))
        except OSError:
            shutil.copy(file.with_name(WEIGHTS), scratch)
        return core.read_model(Path(scratch, file.name))


def _grouped_product(node: Any) -> list[Any]:
    rows, stack, ends = map(node.get_input, range(3))
    if stack.get_element_type() != Type.f32:
        stack = ops.convert(stack, Type.f32)
        stack.get_rt_info()["decompression_0"] = ""
    return list(opset17.grouped_matmul(rows, stack, ops.convert(ends, Type.i32)).outputs())
