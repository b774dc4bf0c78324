"""Works out which port of a graph stands for which input and output of a user's module, whoever made the graph."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from exportgate.core.errors import GateError, suggest
from exportgate.core.limits import Limits
from exportgate.graphs.signature import Graph, Port
from exportgate.models.graph.ports import GraphPorts, NamedPort, list_ports
from exportgate.pipelines.module_facts import BATCH, ModuleFacts, TensorFacts

_COUNTED_OUTPUT = re.compile(r"output_\d+")


@dataclass(frozen=True)
class ModuleWiring:
    """How the graph of a user's module is fed and read."""

    # The graph's ports by the module's names for them. It may lack some, and its further outputs are left out.
    ports: GraphPorts
    limits: Limits
    # The graph's own names for its outputs that the module does not have.
    unknown_outputs: tuple[str, ...]


def wire_module(graph: Graph, facts: ModuleFacts, names: Mapping[str, str]) -> ModuleWiring:
    """Return the wiring of a graph. `names` is the user's map from the module's names to the graph's."""
    _require_known_names(graph, facts, names)
    # Exporters drop an input that nothing reads.
    dropped = [name for name in facts.unused_inputs if name not in graph.inputs and name not in names]
    read = {name: tensor for name, tensor in facts.inputs.items() if name not in dropped}
    inputs = _paired(read if len(read) == len(graph.inputs) else facts.inputs, graph.inputs, names)
    outputs = _paired(facts.outputs, graph.outputs, names)
    if name := next(_left_over(graph.inputs, inputs), None):
        unpaired = next((ours for ours in facts.inputs if ours not in inputs), "NAME")
        expected = ", ".join(f"{ours} {tensor}" for ours, tensor in facts.inputs.items())
        raise GateError(
            f"The graph's input {name} ({graph.inputs[name]}) is none of the module's: {expected}. If it is one of "
            f'them, say which with names = {{ {unpaired} = "{name}" }} in its entry in the matrix.'
        )
    ports = GraphPorts("model", inputs, outputs)
    return ModuleWiring(ports, _limits(ports, facts), tuple(_left_over(graph.outputs, outputs)))


def _require_known_names(graph: Graph, facts: ModuleFacts, names: Mapping[str, str]) -> None:
    ours_known = [*facts.inputs, *facts.outputs]
    theirs_known = [*graph.inputs, *graph.outputs]
    for ours, theirs in names.items():
        if ours not in ours_known:
            raise GateError(f"`names` maps {ours}, which is no port of the module. {suggest(ours, ours_known)}")
        if theirs not in (graph.inputs if ours in facts.inputs else graph.outputs):
            raise GateError(
                f"`names` maps {ours} to {theirs!r}, which the graph lacks. It has: {list_ports(theirs_known)}."
            )


def _paired(
    ours: Mapping[str, TensorFacts], theirs: Mapping[str, Port], names: Mapping[str, str]
) -> dict[str, NamedPort]:
    """Return the graph's port for each of the module's: by `names`, by the same name, or else in order."""
    chosen = {name: names[name] for name in ours if name in names}
    # A name such as output_1 only counts a tuple's members, and another exporter may count them from 1.
    counts_alike = all(name in theirs for name in ours if _COUNTED_OUTPUT.fullmatch(name))
    for name in ours:
        is_telling = counts_alike or not _COUNTED_OUTPUT.fullmatch(name)
        if is_telling and name not in chosen and name in theirs and name not in chosen.values():
            chosen[name] = name

    unpaired = [name for name in ours if name not in chosen]
    remaining = [name for name in theirs if name not in chosen.values()]
    for name in list(unpaired):
        fitting = next((other for other in remaining if fits(theirs[other], ours[name])), None)
        if fitting:
            chosen[name] = fitting
            unpaired.remove(name)
            remaining.remove(fitting)
    # What is left on both sides is the same port in another shape, which the check of the signature reports.
    if len(unpaired) == len(remaining):
        chosen.update(zip(unpaired, remaining, strict=True))
    return {name: NamedPort(chosen[name], theirs[chosen[name]]) for name in ours if name in chosen}


def _left_over(theirs: Mapping[str, Port], paired: Mapping[str, NamedPort]) -> Iterator[str]:
    taken = {named.name for named in paired.values()}
    return (name for name in theirs if name not in taken)


def fits(port: Port, tensor: TensorFacts) -> bool:
    """Return whether a graph's port has the kind of type and the fixed sizes of one of the module's."""
    return ("float" in port.dtype) == tensor.is_float and has_shape(port, tensor)


def has_shape(port: Port, tensor: TensorFacts) -> bool:
    """Return whether a port has the sizes that the module fixes. One that states no shape may have any."""
    if not port.shape:
        return True
    if len(port.shape) != len(tensor.axes):
        return False
    sizes = zip(port.shape, tensor.axes, strict=True)
    return all(found in (None, size) for found, size in sizes if isinstance(size, int))


def _limits(ports: GraphPorts, facts: ModuleFacts) -> Limits:
    """Return the limits of a graph that fixes some of the sizes that the module leaves free."""
    fixed: dict[str, int] = {}
    for name, (_, port) in ports.inputs.items():
        for axis, axis_name in facts.inputs[name].free.items():
            if axis < len(port.shape) and (size := port.shape[axis]):
                fixed.setdefault(axis_name, size)
    sizes = tuple(fixed.get(axis.name, 0) for axis in facts.free_axes)
    return Limits(
        # With no padding, every row is brought to the size in `max_size`.
        padding="none" if any(sizes) else "any",
        max_batch=fixed.get(BATCH),
        static=bool(fixed),
        fixed_axes=tuple(fixed.items()),
        max_size=sizes if any(sizes) else (),
    )
