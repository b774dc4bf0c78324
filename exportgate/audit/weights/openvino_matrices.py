"""Reads the matrices of OpenVINO IR from its XML and its .bin file, without loading the runtime."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, parse

from exportgate.audit.weights.matrix import UnreadWeights, WeightInventory, WeightMatrix, matrices
from exportgate.audit.weights.raw_tensor import ELEMENT_TYPES, MemoryRange, RawTensor, map_file
from exportgate.audit.weights.scale_grid import ScaleGrid
from exportgate.core.arrays import Array

_UNDECODABLE_TYPES = ("nf4", "f4e2m1", "f8e4m3", "f8e5m2", "u3", "u6")
# A zero point or a mask may have one of these types too.
_PLAIN_INTEGER_TYPES = ("u8", "i8", "u4", "i4", "u2")
# The layers by which a graph turns a compressed weight into floats.
_DECOMPRESSING_LAYERS = ("Convert", "Subtract", "Multiply", "Reshape")
# These round activations with scales that come from calibration.
_CALIBRATED_LAYERS = ("FakeQuantize", "FakeConvert")


@dataclass(frozen=True)
class _ConstantWeight:
    """The matrices of one Const layer."""

    # Where the tensors that it is made from lie: its own values first, then any scales and zero points.
    parts: tuple[MemoryRange, ...]
    matrices: tuple[WeightMatrix, ...]


class _IrGraph:
    """One graph of the IR: the model's, or the body of a loop or a branch."""

    def __init__(self, element: Element, weight_file: Array) -> None:
        self._weight_file = weight_file
        self._layers = {layer.attrib["id"]: layer for layer in element.iterfind("layers/layer")}
        # For each layer: the layer that feeds each of its ports, and the layers that it feeds.
        self._inputs: dict[Element, dict[str, Element]] = {}
        self._consumers: dict[Element, list[Element]] = {}
        for edge in element.iterfind("edges/edge"):
            producer = self._layers[edge.attrib["from-layer"]]
            consumer = self._layers[edge.attrib["to-layer"]]
            self._inputs.setdefault(consumer, {})[edge.attrib["to-port"]] = producer
            self._consumers.setdefault(producer, []).append(consumer)

    def possible_weights(self) -> list[Element]:
        """Return the Const layers that have several axes, and a type that weights may have."""
        found = []
        for layer in self._layers.values():
            has_weight_type = _element_type(layer) in (*ELEMENT_TYPES, *_UNDECODABLE_TYPES)
            if layer.get("type") == "Const" and has_weight_type and len(_output_shape(layer)) >= 2:
                found.append(layer)
        return found

    def read(self, constant: Element) -> _ConstantWeight:
        """Return a Const layer's matrices. It raises if the layer holds integers that are not scaled in a known way."""
        tensor = self._tensor(constant)
        later = self._later_layers(constant)
        is_lookup_table = "Gather" in later
        if tensor.is_float:
            return _ConstantWeight((tensor.memory_range,), tuple(matrices(tensor, is_lookup_table=is_lookup_table)))

        operands = [self._second_input(later["Multiply"])]
        if "Subtract" in later:
            operands.append(self._second_input(later["Subtract"]))
        grids = [ScaleGrid.for_tensor(operand.decoded(), tensor.shape) for operand in operands]
        if "Reshape" in later:
            tensor, grids = _join_group_axis(tensor, grids, _output_shape(later["Reshape"]))
        scale = grids[0]
        zero = grids[1] if "Subtract" in later else None
        parts = tuple(part.memory_range for part in (tensor, *operands))
        return _ConstantWeight(parts, tuple(matrices(tensor, scale, zero, is_lookup_table)))

    def is_surely_weight(self, constant: Element) -> bool:
        """Return whether a Const layer is a weight, and not a zero point or a mask, which are never scaled."""
        if _element_type(constant) not in _PLAIN_INTEGER_TYPES:
            return True
        later = self._later_layers(constant)
        return "Multiply" in later or "Gather" in later

    def _tensor(self, layer: Element) -> RawTensor:
        while layer.get("type") == "Convert":
            layer = self._inputs[layer]["0"]
        data = _data_attributes(layer)
        return RawTensor.from_bytes(
            layer.attrib["name"], data["element_type"], _output_shape(layer), self._weight_file, int(data["offset"])
        )

    def _second_input(self, layer: Element) -> RawTensor:
        return self._tensor(self._inputs[layer]["1"])

    def _later_layers(self, constant: Element) -> dict[str, Element]:
        """Return the layers that a constant passes through as their first input, up to the one that uses it.

        They are keyed by type, and of several of one type the first is kept.
        """
        by_type: dict[str, Element] = {}
        layer = constant
        while True:
            consumers = [each for each in self._consumers.get(layer, ()) if self._inputs[each]["0"] is layer]
            if not consumers:
                return by_type
            # A tied embedding feeds both a lookup and the head.
            lookups = [each for each in consumers if each.get("type") == "Gather"]
            layer = lookups[0] if lookups else consumers[0]
            by_type.setdefault(layer.get("type", ""), layer)
            if layer.get("type") not in _DECOMPRESSING_LAYERS:
                return by_type


def read_openvino(files: Sequence[Path]) -> WeightInventory:
    """Return the matrices of these .xml files, each of which has its .bin file beside it."""
    found: list[WeightMatrix] = []
    unread: list[UnreadWeights] = []
    is_calibrated = False
    for file in files:
        try:
            root = parse(file).getroot()
            weight_file = map_file(file.with_suffix(".bin"))
            bodies = root.iterfind(".//layer/*[layers]")
            graphs = [_IrGraph(element, weight_file) for element in (root, *bodies)]
            if any(layer.get("type") in _CALIBRATED_LAYERS for layer in root.iter("layer")):
                is_calibrated = True
            found += _read_matrices(graphs, unread)
        except (OSError, ParseError, LookupError, ValueError):
            unread.append(UnreadWeights(file.name))
    return WeightInventory(tuple(found), tuple(unread), activations=None if is_calibrated else "fp32")


def _read_matrices(graphs: Sequence[_IrGraph], unread: list[UnreadWeights]) -> list[WeightMatrix]:
    """Return the matrices of one file's graphs. Weights that cannot be read are added to `unread`."""
    weights: dict[tuple[MemoryRange, ...], _ConstantWeight] = {}
    for graph in graphs:
        for constant in graph.possible_weights():
            try:
                weight = graph.read(constant)
            except (LookupError, ValueError, ZeroDivisionError):
                if graph.is_surely_weight(constant):
                    unread.append(UnreadWeights(constant.attrib["name"], math.prod(_output_shape(constant))))
                continue
            # Tied weights are two constants with the same bytes. The one that is looked up stands for both.
            if weight.parts not in weights or any(matrix.is_lookup_table for matrix in weight.matrices):
                weights[weight.parts] = weight

    scales_and_zero_points = {part for parts in weights for part in parts[1:]}
    found: list[WeightMatrix] = []
    for weight in weights.values():
        if weight.parts[0] not in scales_and_zero_points:
            found += weight.matrices
    return found


def _join_group_axis(
    tensor: RawTensor, grids: list[ScaleGrid], reshaped: tuple[int, ...]
) -> tuple[RawTensor, list[ScaleGrid]]:
    """Return a weight and its grids in the shape that a later Reshape gives it, or unchanged if that is not a join.

    The values of a group are stored along an axis of their own, which the Reshape joins to the one before it.
    """
    shape = tensor.shape
    for axis in range(len(shape) - 1):
        group_axis = axis + 1
        joined = (*shape[:axis], shape[axis] * shape[group_axis], *shape[group_axis + 1 :])
        if joined == reshaped and all(grid.values.shape[group_axis] == 1 for grid in grids):
            joined_grids = [ScaleGrid.for_tensor(grid.values.squeeze(group_axis), joined) for grid in grids]
            return replace(tensor, shape=joined, data=tensor.data.reshape(*joined[:-1], -1)), joined_grids
    return tensor, grids


def _data_attributes(layer: Element) -> dict[str, str]:
    data = layer.find("data")
    return {} if data is None else data.attrib


def _element_type(layer: Element) -> str | None:
    return _data_attributes(layer).get("element_type")


def _output_shape(layer: Element) -> tuple[int, ...]:
    return tuple(int(dim.text or -1) for dim in layer.iterfind("output/port/dim"))
