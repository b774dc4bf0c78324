"""The matrices of OpenVINO IR, read from its XML without loading the runtime."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, parse

from exportgate.audit.weights.matrix import TYPES, Contents, Grid, Matrix, Tensor, mapped, matrices
from exportgate.core.arrays import Array

_OTHER_QUANTISED = ("nf4", "f4e2m1", "f8e4m3", "f8e5m2", "u3", "u6")


class _Network:
    """One graph: the model's, or the body of a loop or a branch."""

    def __init__(self, element: Element, content: Array) -> None:
        self._content = content
        self.layers = {layer.attrib["id"]: layer for layer in element.iterfind("layers/layer")}
        self._inputs: dict[Element, dict[str, Element]] = {}
        self._readers: dict[Element, list[Element]] = {}
        for edge in element.iterfind("edges/edge"):
            source, sink = self.layers[edge.attrib["from-layer"]], self.layers[edge.attrib["to-layer"]]
            self._inputs.setdefault(sink, {})[edge.attrib["to-port"]] = source
            self._readers.setdefault(source, []).append(sink)

    def tensor(self, layer: Element) -> Tensor:
        while layer.get("type") == "Convert":
            layer = self._inputs[layer]["0"]
        data = _data(layer)
        return Tensor.at(layer.attrib["name"], data["element_type"], _shape(layer), self._content, int(data["offset"]))

    def chain(self, layer: Element) -> Iterator[Element]:
        """The layers that a constant passes through as their first input, up to the first that uses it."""
        while readers := [r for r in self._readers.get(layer, ()) if self._inputs[r]["0"] is layer]:
            layer = next((reader for reader in readers if reader.get("type") == "Gather"), readers[0])
            yield layer
            if layer.get("type") not in ("Convert", "Subtract", "Multiply", "Reshape"):
                return

    def read(self, layer: Element) -> tuple[list[Tensor], list[Matrix]]:
        """The tensors that a weight is made from, and its matrices."""
        tensor, chain = self.tensor(layer), {step.get("type"): step for step in reversed(list(self.chain(layer)))}
        if tensor.floating:
            return [tensor], list(matrices(tensor, lookup="Gather" in chain))
        operands = ["Multiply", "Subtract"] if "Subtract" in chain else ["Multiply"]
        sides = [self.tensor(self._inputs[chain[name]]["1"]) for name in operands]
        grids = [Grid.over(side.whole(), tensor.shape) for side in sides]
        shape, wanted = tensor.shape, _shape(chain["Reshape"]) if "Reshape" in chain else ()
        # Groups are an axis of their own, which a Reshape then joins to the one before it.
        for axis in range(len(shape) - 1):
            joined = (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
            if joined == wanted and all(grid.values.shape[axis + 1] == 1 for grid in grids):
                grids = [Grid.over(grid.values.squeeze(axis + 1), joined) for grid in grids]
                data = tensor.data.reshape(*joined[:-1], -1)
                tensor = replace(tensor, shape=joined, data=data)
                break
        zero = grids[1] if len(grids) > 1 else None
        return [tensor, *sides], list(matrices(tensor, grids[0], zero, "Gather" in chain))


def read_openvino(files: Sequence[Path]) -> Contents:
    found, unread, calibrated = list[Matrix](), list[tuple[str, int]](), False
    for file in files:
        try:
            root, content = parse(file).getroot(), mapped(file.with_suffix(".bin"))
            networks = [_Network(element, content) for element in (root, *root.iterfind(".//layer/*[layers]"))]
            calibrated |= any(layer.get("type") in ("FakeQuantize", "FakeConvert") for layer in root.iter("layer"))
            found += _matrices(networks, unread)
        except (OSError, ParseError, LookupError, ValueError):
            unread.append((file.name, 1))
    return Contents(tuple(found), tuple(unread), None if calibrated else "fp32")


def _matrices(networks: Sequence[_Network], unread: list[tuple[str, int]]) -> list[Matrix]:
    found: dict[tuple[tuple[int, int], ...], list[Matrix]] = {}
    for network, layer in ((each, layer) for each in networks for layer in each.layers.values()):
        kind = _data(layer).get("element_type")
        if layer.get("type") != "Const" or kind not in (*TYPES, *_OTHER_QUANTISED) or len(_shape(layer)) < 2:
            continue
        try:
            parts, read = network.read(layer)
        except (LookupError, ValueError, ZeroDivisionError):
            # A zero point or a mask is never scaled, and a weight always is.
            if kind not in ("u8", "i8", "u4", "i4", "u2") or any(
                step.get("type") in ("Multiply", "Gather") for step in network.chain(layer)
            ):
                unread.append((layer.attrib["name"], math.prod(_shape(layer))))
            continue
        # Tied weights are two constants with the same bytes.
        key = tuple(part.address for part in parts)
        if key not in found or any(matrix.lookup for matrix in read):
            found[key] = read
    sides = {address for key in found for address in key[1:]}
    return [matrix for key, read in found.items() if key[0] not in sides for matrix in read]


def _data(layer: Element) -> dict[str, str]:
    return next((data.attrib for data in layer.iterfind("data")), {})


def _shape(layer: Element) -> tuple[int, ...]:
    return tuple(int(dim.text or -1) for dim in layer.iterfind("output/port/dim"))
