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


class Tap(openvino.Op):  # type: ignore[misc]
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
    """Edit the XML itself, so that the weights need not be written again."""
    tree = ElementTree.parse(graph)
    (layers,), (edges,) = tree.findall("layers"), tree.findall("edges")
    parameter = next(layer for layer in layers if layer.get("type") == "Parameter")
    (port,) = parameter.findall("output/port")
    tap_id = str(max(int(layer.attrib["id"]) for layer in layers) + 1)

    tap = ElementTree.SubElement(layers, "layer", id=tap_id, name="tap", type="Tap", version="extension")
    ElementTree.SubElement(tap, "data", label=label)
    for side, port_id in (("input", "0"), ("output", "1")):
        own_port = copy.deepcopy(port)
        own_port.attrib = {"id": port_id, "precision": port.attrib["precision"]}
        ElementTree.SubElement(tap, side).append(own_port)

    for edge in edges:
        if edge.get("from-layer") == parameter.get("id"):
            edge.attrib |= {"from-layer": tap_id, "from-port": "1"}
    start = {"from-layer": parameter.attrib["id"], "from-port": port.attrib["id"]}
    ElementTree.SubElement(edges, "edge", start | {"to-layer": tap_id, "to-port": "0"})
    tree.write(tapped)
