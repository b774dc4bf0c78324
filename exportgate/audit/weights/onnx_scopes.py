"""Walks an ONNX graph and its subgraphs, and finds the constant that lies behind a value."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx

from exportgate.audit.weights.matrix import UnreadWeights
from exportgate.audit.weights.onnx_files import OnnxFiles
from exportgate.audit.weights.raw_tensor import RawTensor

# These operators pass a weight on with the same values.
PASS_THROUGH = ("Identity", "Cast", "Transpose", "Reshape")


@dataclass
class OnnxScope:
    """One graph's nodes, with the values that it can see: its own, and those of the graphs around it."""

    nodes: Sequence[Any] = ()
    # The constants of a type that weights may have.
    tensors: dict[str, RawTensor] = field(default_factory=dict)
    # The TensorProto of every constant, which includes the shapes that Reshape takes.
    protos: dict[str, Any] = field(default_factory=dict)
    # For each value: the node that makes it, and the nodes of this graph alone that take it.
    producers: dict[str, Any] = field(default_factory=dict)
    consumers: dict[str, list[Any]] = field(default_factory=dict)

    def origin(self, name: str, through: Sequence[str] = PASS_THROUGH) -> str:
        """Return the name of the value that this one comes from, looking back through these operators."""
        while name in self.producers and self.producers[name].op_type in through:
            name = self.producers[name].input[0]
        return name

    def constant(self, name: str) -> RawTensor:
        """Return the constant behind a value, transposed and reshaped as the graph does it.

        For rows that were looked up, it returns the whole table. It raises KeyError if the value is not a constant.
        """
        if name in self.tensors:
            return self.tensors[name]
        node = self.producers[name]
        if node.op_type not in (*PASS_THROUGH, "Gather"):
            raise KeyError(name)
        tensor = self.constant(node.input[0])
        # After a lookup, an operator moves the rows that were looked up, and not the table.
        if node.op_type not in ("Transpose", "Reshape") or self._is_looked_up(name):
            return tensor
        if tensor.is_packed:
            raise ValueError("packed values cannot be moved")
        if node.op_type == "Transpose":
            data = tensor.data.transpose(attributes_of(node).get("perm"))
        else:
            data = tensor.data.reshape(onnx.numpy_helper.to_array(self.protos[node.input[1]]))
        return replace(tensor, shape=data.shape, data=data)

    def _is_looked_up(self, name: str) -> bool:
        producer = self.producers.get(self.origin(name))
        return producer is not None and producer.op_type == "Gather"


def attributes_of(node: Any) -> dict[str, Any]:
    """Return a node's attributes by name."""
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def read_scopes(files: Sequence[Path]) -> tuple[list[OnnxScope], list[UnreadWeights]]:
    """Return a scope for every graph and subgraph in these files, and the files and tensors that could not be read."""
    opened = OnnxFiles()
    scopes: list[OnnxScope] = []
    unread: list[UnreadWeights] = []
    for file in files:
        try:
            scopes.extend(_walk(opened.graph(file), OnnxScope(), opened, file.parent, unread))
        except Exception:
            unread.append(UnreadWeights(file.name))
    return scopes, unread


def _walk(
    graph: Any, outer: OnnxScope, opened: OnnxFiles, folder: Path, unread: list[UnreadWeights]
) -> Iterator[OnnxScope]:
    """Yield the scope of a graph and then those of its subgraphs. Tensors that cannot be read are added to `unread`."""
    own_protos = _constants_of(graph)
    scope = OnnxScope(list(graph.node), dict(outer.tensors), outer.protos | own_protos, dict(outer.producers))
    for name, proto in own_protos.items():
        try:
            tensor = opened.tensor(name, proto, folder)
        except (OSError, LookupError, ValueError):
            unread.append(UnreadWeights(name, math.prod(proto.dims)))
            continue
        if tensor:
            scope.tensors[name] = tensor
    for node in scope.nodes:
        for name in node.output:
            scope.producers[name] = node
        for name in node.input:
            scope.consumers.setdefault(name, []).append(node)
    yield scope

    for node in scope.nodes:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                visible = replace(scope, tensors=scope.tensors | _scanned_stacks(node, attribute.g, scope))
                yield from _walk(attribute.g, visible, opened, folder, unread)


def _constants_of(graph: Any) -> dict[str, Any]:
    """Return the TensorProto of each of a graph's initializers and Constant nodes, by the name of its value."""
    protos = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type != "Constant":
            continue
        for attribute in node.attribute:
            if attribute.name == "value":
                protos[node.output[0]] = attribute.t
    return protos


def _scanned_stacks(node: Any, body: Any, scope: OnnxScope) -> dict[str, RawTensor]:
    """Return the constants that a Scan walks along, by the names that its body has for them."""
    if node.op_type != "Scan":
        return {}
    stacks = {}
    for body_input, name in zip(body.input, node.input, strict=False):
        if name in scope.tensors:
            stacks[body_input.name] = scope.tensors[name]
    return stacks
