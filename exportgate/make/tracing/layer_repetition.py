"""Makes a whole stack of layers from the first few, in a graph whose weights are still inputs."""

from collections.abc import Iterable
from typing import Any

import onnx_ir as ir

from exportgate.graphs.ports import PAST, PRESENT
from exportgate.make.tracing.stacks import Stack


class Irregular(Exception):
    """A layer passes on more than its hidden state, so a copy of it would not fit."""


def repeat_layers(graph: Any, modules: dict[str, str], stack: Stack) -> None:
    """`modules` names each module's output, and gains those of the new layers."""
    if stack.traced == len(stack.templates) or f"{stack.name}.1" not in modules:
        return
    values = {value.name: value for node in graph for value in node.outputs}
    ends = [values[modules[f"{stack.name}.{layer}"]] for layer in range(stack.traced)]
    bodies = {layer: _body(graph, stack, layer, ends) for layer in set(stack.templates[stack.traced :])}
    last = hidden = ends[-1]
    readers = [use for use in last.uses() if use.node.op_type != "Shape"]
    for layer in range(stack.traced, len(stack.templates)):
        template = stack.templates[layer]
        copies = _copy(graph, bodies[template], {ends[template - 1]: hidden}, _prefixes(stack, template, layer))
        hidden = copies[ends[template]]
        for module, name in list(modules.items()):
            if f"{module}.".startswith(f"{stack.name}.{template}.") and values.get(name) in copies:
                modules[module.replace(f"{stack.name}.{template}", f"{stack.name}.{layer}")] = copies[values[name]].name
    # A graph that only fills a cache has layers that do not feed each other.
    if not last.name.startswith(PRESENT):
        for node, index in readers:
            node.replace_input_with(index, hidden)
        if last.is_graph_output():
            graph.outputs[list(graph.outputs).index(last)] = hidden
            names = {last.name: hidden.name, hidden.name: last.name}
            hidden.name, last.name = last.name, hidden.name
            modules |= {
                module: names[name] for module, name in modules.items() if name in names and stack.name in module
            }
    graph.sort()


def _prefixes(stack: Stack, old: int, new: int) -> dict[str, str]:
    return {f"{start}{old}.": f"{start}{new}." for start in (f"model.{stack.name}.", PAST, PRESENT)}


def _body(graph: Any, stack: Stack, layer: int, ends: list[Any]) -> list[Any]:
    """The nodes on the way from the layer's input, weights and cache to its output and cache."""
    own = tuple(_prefixes(stack, layer, layer))
    needed = _ancestors([ends[layer], *(value for value in graph.outputs if value.name.startswith(own))])
    varying = {ends[layer - 1], *(value for value in graph.inputs if value.name.startswith(own))}
    body = []
    for node in graph:
        # Sizes are the same in every layer of a kind, so the copies share them.
        if node in needed and node.op_type != "Shape" and not varying.isdisjoint(node.inputs):
            body.append(node)
            varying.update(node.outputs)
    inside = set(body)
    for value in (value for node in body for value in node.outputs if value is not ends[layer]):
        if any(use.node not in inside and use.node.op_type != "Shape" for use in value.uses()):
            raise Irregular(value.name)
    if ends[layer].producer() not in inside:
        raise Irregular(ends[layer].name)
    return body


def _ancestors(values: Iterable[Any]) -> set[Any]:
    found, waiting = set(), list(values)
    while waiting:
        if (value := waiting.pop()) is not None and (node := value.producer()) is not None and node not in found:
            found.add(node)
            waiting += node.inputs
    return found


def _copy(graph: Any, body: list[Any], copies: dict[Any, Any], prefixes: dict[str, str]) -> dict[Any, Any]:
    def renamed(name: str) -> str | None:
        return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), None)

    def like(value: Any, name: str) -> Any:
        copies[value] = ir.Value(name=name, type=value.type, shape=value.shape and value.shape.copy())
        return copies[value]

    suffix = "." + next(iter(prefixes.values())).split(".")[-2]
    for value in [value for value in graph.inputs if value.uses()]:
        if name := renamed(value.name):
            graph.inputs.append(like(value, name))
    for node in body:
        outputs = [like(value, renamed(value.name) or value.name + suffix) for value in node.outputs]
        inputs = [copies.get(value, value) for value in node.inputs]
        attributes = list(node.attributes.values())
        graph.append(ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=node.name + suffix))
    graph.outputs.extend([copies[value] for value in graph.outputs if renamed(value.name)])
    return copies
