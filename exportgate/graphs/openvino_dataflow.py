"""Reads the dataflow of an OpenVINO IR from its XML, without OpenVINO."""

import graphlib
import math
from functools import partial
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from exportgate.core.arrays import Array
from exportgate.graphs.dataflow import Constant, Dataflow, Dimension, Operation, usual_axis

# OpenVINO's operators that ONNX calls by another name.
_ONNX_NAMES = {
    "Broadcast": "Expand",
    "Bucketize": "Less",
    "Ceiling": "Ceil",
    "Convert": "Cast",
    "ConvertLike": "CastLike",
    "Divide": "Div",
    "FloorMod": "Mod",
    "GreaterEqual": "GreaterOrEqual",
    "LessEqual": "LessOrEqual",
    "LogicalAnd": "And",
    "LogicalNot": "Not",
    "LogicalOr": "Or",
    "Maximum": "Max",
    "Minimum": "Min",
    "Multiply": "Mul",
    "Negative": "Neg",
    "NotEqual": "Equal",
    "ReLU": "Relu",
    "ScatterNDUpdate": "ScatterND",
    "Select": "Where",
    "ShapeOf": "Shape",
    "Subtract": "Sub",
}
_DTYPES = {"i64": "<i8", "i32": "<i4", "i16": "<i2", "f64": "<f8", "f32": "<f4", "f16": "<f2", "boolean": "?"}
# The elements in which If, Loop and TensorIterator hold a body, each with the one that connects it.
_BODIES = {"then_body": "then_port_map", "else_body": "else_port_map", "body": "port_map"}
_TO_THE_END = 2**62


def openvino_dataflow(file: Path) -> Dataflow:
    """Return the dataflow of the IR whose XML is `file`."""
    reader = _Reader(file.with_suffix(".bin"))
    net = ElementTree.parse(file).getroot()
    inputs = []
    for layer in net.iterfind("layers/layer[@type='Parameter']"):
        # An input is known by its tensor's names, which say whether it is a mask or positions.
        port = layer.find("output/port")
        name = layer.attrib["name"] if port is None else port.get("names", layer.attrib["name"])
        inputs.append(name)
        reader.operations.append(Operation("Identity", (name,), (f"{layer.attrib['id']}:0",)))
    reader.add_net(net, "")
    return Dataflow(inputs, reader.operations, reader.constants, reader.shapes.get)


class _Reader:
    """Collects the operations, constants and shapes of an IR and of its bodies, as one flat list.

    A value is named by its layer's id and its port's, after a prefix for the body that it is in.
    """

    def __init__(self, weights: Path) -> None:
        self._weights = weights
        self.operations: list[Operation] = []
        self.constants: dict[str, Constant] = {}
        self.shapes: dict[str, tuple[Dimension, ...]] = {}

    def add_net(self, net: Element, prefix: str) -> dict[str, str]:
        """Add the layers of a net or a body, and return the value that each of its Result layers gets, by id."""
        layers = {layer.attrib["id"]: layer for layer in net.iterfind("layers/layer")}
        sources: dict[str, dict[str, str]] = {layer_id: {} for layer_id in layers}
        order = graphlib.TopologicalSorter[str](dict.fromkeys(layers, ()))
        for edge in (element.attrib for element in net.iterfind("edges/edge")):
            sources[edge["to-layer"]][edge["to-port"]] = f"{prefix}{edge['from-layer']}:{edge['from-port']}"
            order.add(edge["to-layer"], edge["from-layer"])
        results = {}
        for layer_id in order.static_order():
            if layers[layer_id].get("type") == "Result":
                results[layer_id] = next(iter(sources[layer_id].values()), "")
            else:
                self._add_layer(layers[layer_id], sources[layer_id], prefix + layer_id)
        return results

    def _add_layer(self, layer: Element, sources: dict[str, str], name: str) -> None:
        kind = layer.attrib["type"]
        inputs = [sources.get(port.attrib["id"], "") for port in layer.iterfind("input/port")]
        outputs = []
        for port in layer.iterfind("output/port"):
            outputs.append(f"{name}:{port.attrib['id']}")
            self.shapes[outputs[-1]] = _shape(port)
        data = layer.find("data")
        settings = {} if data is None else data.attrib
        if kind == "Const":
            shape = tuple(int(size) for size in settings["shape"].split(",") if size.strip())
            self.constants[outputs[0]] = Constant(shape, partial(_values, self._weights, settings, shape))
        elif kind in ("If", "Loop", "TensorIterator"):
            self._add_control_flow(layer, sources, name, outputs)
        elif kind != "Parameter":
            self.operations.append(self._as_onnx(kind, inputs, tuple(outputs), settings))

    def _add_control_flow(self, layer: Element, sources: dict[str, str], name: str, outputs: list[str]) -> None:
        """Add the bodies of an If, a Loop or a TensorIterator. An If's outputs become a Where of its branches'."""
        returned = []
        for body_tag, map_tag in _BODIES.items():
            body = layer.find(body_tag)
            if body is None:
                continue
            prefix = f"{name}/{body_tag}/"
            for link in layer.iterfind(f"{map_tag}/input"):
                # A Loop's counter has no port outside. It counts as the trip count, which is port 0.
                port = "0" if link.get("purpose") == "current_iteration" else link.attrib["external_port_id"]
                parameter = f"{prefix}{link.attrib['internal_layer_id']}:0"
                self.operations.append(Operation("Identity", (sources.get(port, ""),), (parameter,)))
            results = self.add_net(body, prefix)
            links = sorted(layer.iterfind(f"{map_tag}/output"), key=lambda link: int(link.attrib["external_port_id"]))
            returned.append([results.get(link.attrib["internal_layer_id"], "") for link in links])
        if layer.get("type") == "If":
            for output, *branches in zip(outputs, *returned, strict=False):
                self.operations.append(Operation("Where", ("", *branches), (output,)))

    def _as_onnx(self, kind: str, inputs: list[str], outputs: tuple[str, ...], settings: dict[str, str]) -> Operation:
        """Return a layer as the ONNX operation that treats sizes alike. It need not compute the same values."""
        if kind == "Gather":
            axis = self._numbers(inputs[2]) or [0]
            return Operation("Gather", tuple(inputs[:2]), outputs, {"axis": axis[0]})
        if kind == "Slice":
            data, starts, stops, steps, *axes = inputs
            return Operation("Slice", (data, starts, stops, axes[0] if axes else "", steps), outputs)
        if kind == "StridedSlice":
            starts = self._unmasked(inputs[1], settings.get("begin_mask", ""), 0)
            stops = self._unmasked(inputs[2], settings.get("end_mask", ""), _TO_THE_END)
            return Operation("Slice", (inputs[0], starts, stops), outputs)
        if kind == "Clamp":
            bounds = [self._new_constant([float(settings[name])]) for name in ("min", "max")]
            return Operation("Clip", (inputs[0], *bounds), outputs)
        return Operation(_ONNX_NAMES.get(kind, kind), tuple(inputs), outputs)

    def _unmasked(self, bounds: str, mask: str, unbounded: int) -> str:
        """Return a StridedSlice's bounds with `unbounded` on each axis where its mask says to ignore them."""
        numbers = self._numbers(bounds)
        if not numbers:
            return bounds
        ignored = {axis for axis, flag in enumerate(mask.split(",")) if flag.strip() == "1"}
        return self._new_constant([unbounded if axis in ignored else number for axis, number in enumerate(numbers)])

    def _numbers(self, name: str) -> list[int]:
        values = self.constants[name].read() if name in self.constants else None
        return [] if values is None else [int(value) for value in values.flat]

    def _new_constant(self, numbers: list[float]) -> str:
        name = f"constant {len(self.constants)}"
        self.constants[name] = Constant((len(numbers),), partial(np.array, numbers))
        return name


def _shape(port: Element) -> tuple[Dimension, ...]:
    """Return a port's axes. An IR writes a free one as -1, with no name."""
    sizes = [axis.text or "" for axis in port.iterfind("dim")]
    return tuple(int(size) if size.isdigit() else usual_axis(index) for index, size in enumerate(sizes))


def _values(weights: Path, settings: dict[str, str], shape: tuple[int, ...]) -> Array | None:
    dtype = _DTYPES.get(settings["element_type"])
    if dtype is None:
        return None
    try:
        return np.fromfile(weights, dtype, math.prod(shape), offset=int(settings["offset"])).reshape(shape)
    except (OSError, ValueError):
        return None
