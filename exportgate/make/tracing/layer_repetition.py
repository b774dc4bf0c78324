"""Makes a whole stack of layers by copying the first few, in a graph whose weights are still inputs.

A layer's *template* is the traced layer that it is a copy of.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from exportgate.graphs.ports import PAST, PRESENT
from exportgate.make.tracing.stacks import LayerStack


class IrregularLayer(Exception):
    """A layer passes on more than its hidden state, so a copy of it would not fit. The message names that value."""


def repeat_layers(graph: Any, module_outputs: dict[str, str], stack: LayerStack) -> None:
    """Add to the graph those of the stack's layers that were not traced, and their modules to `module_outputs`."""
    # Each of a pipeline's graphs is offered every stack, and an encoder's graph lacks the decoder's.
    is_in_graph = f"{stack.name}.1" in module_outputs
    if stack.traced_depth == stack.depth or not is_in_graph:
        return
    values = {value.name: value for node in graph for value in node.outputs}
    layer_outputs = [values[module_outputs[f"{stack.name}.{layer}"]] for layer in range(stack.traced_depth)]
    template_nodes = {}
    for template in set(stack.templates[stack.traced_depth :]):
        template_nodes[template] = _layer_nodes(graph, stack, template, layer_outputs)
    last_traced = layer_outputs[-1]
    readers = [use for use in last_traced.uses() if use.node.op_type != "Shape"]

    hidden = last_traced
    for layer in range(stack.traced_depth, stack.depth):
        template = stack.templates[layer]
        renaming = _Renaming(stack, template, layer)
        copies = {layer_outputs[template - 1]: hidden}
        _copy_layer(graph, template_nodes[template], renaming, copies)
        _add_module_outputs(module_outputs, renaming, values, copies)
        hidden = copies[layer_outputs[template]]

    # A graph that only fills a cache has layers that do not feed each other.
    if not last_traced.name.startswith(PRESENT):
        for node, input_index in readers:
            node.replace_input_with(input_index, hidden)
        if last_traced.is_graph_output():
            _replace_graph_output(graph, last_traced, hidden, module_outputs, stack)
    graph.sort()


def _port_prefixes(stack: LayerStack, layer: int) -> tuple[str, ...]:
    """Return how the names of a layer's weights, and of its cache's inputs and outputs, begin."""
    return f"model.{stack.name}.{layer}.", f"{PAST}{layer}.", f"{PRESENT}{layer}."


@dataclass(frozen=True)
class _Renaming:
    """The names in a new layer, from those in its template."""

    stack: LayerStack
    template: int
    layer: int

    def is_port(self, name: str) -> bool:
        """Return whether this is one of the template's weights, or an input or output of its cache."""
        return name.startswith(_port_prefixes(self.stack, self.template))

    def of_value(self, name: str) -> str:
        old_prefixes = _port_prefixes(self.stack, self.template)
        new_prefixes = _port_prefixes(self.stack, self.layer)
        for old, new in zip(old_prefixes, new_prefixes, strict=True):
            if name.startswith(old):
                return new + name.removeprefix(old)
        return f"{name}.{self.layer}"

    def of_node(self, name: str) -> str:
        return f"{name}.{self.layer}"


def _layer_nodes(graph: Any, stack: LayerStack, layer: int, layer_outputs: list[Any]) -> list[Any]:
    """Return the nodes on the way from a layer's input, weights and past to its output and present."""
    prefixes = _port_prefixes(stack, layer)
    output = layer_outputs[layer]
    presents = [value for value in graph.outputs if value.name.startswith(prefixes)]
    needed = _ancestors([output, *presents])

    # The values that differ from one layer to the next.
    varying = {value for value in graph.inputs if value.name.startswith(prefixes)}
    varying.add(layer_outputs[layer - 1])
    nodes = []
    for node in graph:
        # Sizes are the same in every layer of a kind, so the copies share the Shape nodes.
        if node in needed and node.op_type != "Shape" and not varying.isdisjoint(node.inputs):
            nodes.append(node)
            varying.update(node.outputs)
    _require_one_output(nodes, output)
    return nodes


def _require_one_output(nodes: list[Any], output: Any) -> None:
    """Raise `IrregularLayer` unless the nodes make `output`, and other nodes read nothing else of theirs but shapes."""
    inside = set(nodes)
    inner_values = [value for node in nodes for value in node.outputs if value is not output]
    for value in inner_values:
        for use in value.uses():
            if use.node not in inside and use.node.op_type != "Shape":
                raise IrregularLayer(value.name)
    if output.producer() not in inside:
        raise IrregularLayer(output.name)


def _ancestors(values: Iterable[Any]) -> set[Any]:
    """Return every node that the values depend on."""
    found = set()
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        # An optional input that is left out is None.
        if value is None:
            continue
        node = value.producer()
        if node is not None and node not in found:
            found.add(node)
            waiting.extend(node.inputs)
    return found


def _copy_layer(graph: Any, nodes: list[Any], renaming: _Renaming, copies: dict[Any, Any]) -> None:
    """Append copies of a template's nodes and ports to the graph.

    `copies` starts with what takes the place of the template's input, and gains the copy of each of its values.
    """

    def copy_value(value: Any) -> Any:
        shape = value.shape and value.shape.copy()
        copies[value] = ir.Value(name=renaming.of_value(value.name), type=value.type, shape=shape)
        return copies[value]

    for value in list(graph.inputs):
        if value.uses() and renaming.is_port(value.name):
            graph.inputs.append(copy_value(value))
    for node in nodes:
        outputs = [copy_value(value) for value in node.outputs]
        inputs = [copies.get(value, value) for value in node.inputs]
        attributes = list(node.attributes.values())
        name = renaming.of_node(node.name)
        graph.append(ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=name))
    graph.outputs.extend([copies[value] for value in graph.outputs if renaming.is_port(value.name)])


def _add_module_outputs(
    module_outputs: dict[str, str], renaming: _Renaming, values: dict[str, Any], copies: dict[Any, Any]
) -> None:
    """Add the output of each module of a new layer, which is the copy of that module's output in the template."""
    template_path = f"{renaming.stack.name}.{renaming.template}"
    layer_path = f"{renaming.stack.name}.{renaming.layer}"
    for path, value_name in list(module_outputs.items()):
        in_template = path == template_path or path.startswith(f"{template_path}.")
        value = values.get(value_name)
        if in_template and value in copies:
            module_outputs[path.replace(template_path, layer_path)] = copies[value].name


def _replace_graph_output(graph: Any, old: Any, new: Any, module_outputs: dict[str, str], stack: LayerStack) -> None:
    """Make `new` an output of the graph in place of `old`. The two swap names, so that the port keeps its own."""
    graph.outputs[list(graph.outputs).index(old)] = new
    swapped = {old.name: new.name, new.name: old.name}
    new.name, old.name = old.name, new.name
    for path, value_name in module_outputs.items():
        if value_name in swapped and stack.name in path:
            module_outputs[path] = swapped[value_name]
