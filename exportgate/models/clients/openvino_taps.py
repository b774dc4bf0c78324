"""Records what OpenVINO GenAI feeds a graph, since its pipelines show neither their features nor their prompts.

A tap is an operator in Python that passes a graph's input through and keeps a copy. This runs in that client's
interpreter.
"""

import copy
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import openvino
import openvino_genai

from exportgate.core.arrays import Array

# Every value that each tapped input has had, by the name that its tap was given.
RECORDED: defaultdict[str, list[Array]] = defaultdict(list)
# The ids of a tap's two ports in the XML.
_TAP_INPUT = "0"
_TAP_OUTPUT = "1"


class Tap(openvino.Op):  # type: ignore[misc]
    """An operator that passes its input through and records a copy. OpenVINO's Op prescribes its methods."""

    class_type_info = openvino.DiscreteTypeInfo("Tap", "extension")

    def __init__(self, inputs: Any = None, label: str = "") -> None:
        super().__init__(self, inputs)
        self._attributes = {"label": label}

    def validate_and_infer_types(self) -> None:
        self.set_output_type(0, self.get_input_element_type(0), self.get_input_partial_shape(0))

    def clone_with_new_inputs(self, inputs: Any) -> "Tap":
        return Tap(inputs, self._attributes["label"])

    def get_type_info(self) -> Any:
        return self.class_type_info

    def visit_attributes(self, visitor: Any) -> bool:
        visitor.on_attributes(self._attributes)
        return True

    def has_evaluate(self) -> bool:
        return True

    def evaluate(self, outputs: Any, inputs: Any) -> bool:
        RECORDED[self._attributes["label"]].append(inputs[0].data.copy())
        outputs[0].shape = inputs[0].shape
        inputs[0].copy_to(outputs[0])
        return True


def write_tapped_copy(folder: Path, scratch: Path, labels: Mapping[str, str]) -> None:
    """Fill `scratch` with links to the files of `folder`, and tap the first input of each graph that has a label."""
    for file in folder.iterdir():
        if file.name in labels:
            _write_tapped(file, scratch / file.name, labels[file.name])
        else:
            (scratch / file.name).symlink_to(file.resolve())
    # In release 2026.4 WhisperPipeline takes no extensions. LLMPipeline adds them to the core that all pipelines
    # share, before it finds that there is no model to load.
    with suppress(RuntimeError):
        openvino_genai.LLMPipeline(scratch / "no model", "CPU", extensions=[openvino.OpExtension(Tap)])


def _write_tapped(graph: Path, tapped: Path, label: str) -> None:
    """Write a graph with a tap after its first input. Only the XML is edited, so the weights are not written again."""
    tree = ElementTree.parse(graph)
    (layers,) = tree.findall("layers")
    (edges,) = tree.findall("edges")
    parameter = next(layer for layer in layers if layer.get("type") == "Parameter")
    (port,) = parameter.findall("output/port")
    tap_id = _add_tap_layer(layers, port, label)

    # Whatever read the input reads the tap, and the tap reads the input.
    for edge in edges:
        if edge.get("from-layer") == parameter.get("id"):
            edge.attrib |= {"from-layer": tap_id, "from-port": _TAP_OUTPUT}
    start = {"from-layer": parameter.attrib["id"], "from-port": port.attrib["id"]}
    ElementTree.SubElement(edges, "edge", start | {"to-layer": tap_id, "to-port": _TAP_INPUT})
    tree.write(tapped)


def _add_tap_layer(layers: ElementTree.Element, port: ElementTree.Element, label: str) -> str:
    """Add a tap whose input and output have the type and shape of `port`, and return its id."""
    tap_id = str(max(int(layer.attrib["id"]) for layer in layers) + 1)
    tap = ElementTree.SubElement(layers, "layer", id=tap_id, name="tap", type="Tap", version="extension")
    ElementTree.SubElement(tap, "data", label=label)
    for side, port_id in (("input", _TAP_INPUT), ("output", _TAP_OUTPUT)):
        own_port = copy.deepcopy(port)
        own_port.attrib = {"id": port_id, "precision": port.attrib["precision"]}
        ElementTree.SubElement(tap, side).append(own_port)
    return tap_id
