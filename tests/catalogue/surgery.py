"""Edits to a copy of an ONNX export."""

import shutil
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from exportgate.graphs import editing
from exportgate.make.rewrites.saving import WEIGHTS, load, save

_NONLINEAR = ("Softmax", "Sigmoid", "Gelu", "Erf", "Relu", "HardSwish", "Tanh", "Elu", "Clip")


def copy_companions(source, folder):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.onnx*", "manifest.json"))


@contextmanager
def operate(source, folder, file="model.onnx"):
    copy_companions(source, folder)
    models = {path.name: load(path) for path in source.glob("*.onnx")}
    yield Patient(models[file])
    editing.tidy(models[file])
    save(models, folder)


def copy(source, folder):
    shutil.copytree(source, folder)
    return folder / WEIGHTS


class Patient:
    def __init__(self, model):
        self.model, self.graph = model, model.graph

    def constant(self, value, dtype=None):
        return editing.constant(self.graph, f"planted_{len(self.graph.initializers)}", np.array(value, dtype))

    def op(self, operator, *inputs, **attributes):
        """Python floats become fp32 constants; ints and lists of them, int64."""
        values = [
            item if isinstance(item, ir.Value) else self.constant(item, np.float32 if isinstance(item, float) else None)
            for item in inputs
        ]
        return editing.append(self.graph, operator, *values, **attributes)

    def port(self, name):
        return next(value for value in (*self.graph.inputs, *self.graph.outputs) if value.name == name)

    def nodes(self, operator):
        return [node for node in self.graph if node.op_type == operator]

    def wrap(self, value, change):
        """What used `value` gets `change(value)` instead, under the same name unless it is an input."""
        uses = list(value.uses())
        changed = change(value)
        for node, index in uses:
            node.replace_input_with(index, changed)
        if value.producer() is not None:
            changed.name, value.name = value.name, f"{value.name}/sound"
            changed.type, changed.shape = value.type, value.shape
        for index, output in enumerate(self.graph.outputs):
            if output is value:
                self.graph.outputs[index] = changed

    def add_output(self, name, value, shape):
        value.name, value.type, value.shape = name, ir.TensorType(ir.DataType.FLOAT), ir.Shape(shape)
        self.graph.outputs.append(value)

    def edit_weight(self, value, change):
        value.const_value = ir.tensor(np.ascontiguousarray(change(value.const_value.numpy().copy())), name=value.name)

    def size(self, value, axis):
        return self.op("Shape", value, start=axis, end=axis + 1)

    def when(self, condition, value, factor):
        """`value`, times `factor` where the condition holds."""
        return self.op("Mul", value, self.op("Where", condition, factor, 1.0))


def sharpen_attention(patient, factor=1.05):
    """Every architecture with a cache has attention, whose softmax is the first in its graph."""
    patient.wrap(patient.nodes("Softmax")[0].inputs[0], lambda scores: _finite_scaled(patient, scores, factor))


def sharpen_any(patient, factor=1.05):
    """A fault for any architecture. It changes no weight, so only a probe can find it. False if it has no place."""
    candidates = [node for operator in _NONLINEAR for node in patient.nodes(operator)]
    if candidates:
        patient.wrap(candidates[0].inputs[0], lambda value: _finite_scaled(patient, value, factor))
    return bool(candidates)


def _finite_scaled(patient, scores, factor):
    # A masked score is the least float, which must not become infinite.
    return patient.op("Mul", patient.op("Max", scores, -1e30), factor)
