"""Refuses a graph that cannot be fed or read, and suggests the `names` that would map its ports to ours."""

import re
from collections.abc import Iterable, Mapping, Sequence

from exportgate.core.errors import GateError
from exportgate.graphs.ports import PAST, PRESENT, is_cross
from exportgate.graphs.signature import Graph, Port
from exportgate.models.graph.ports import GraphPorts, NamedPort, is_state_input, list_ports

# Keys and values are [batch, heads, past, width].
_CACHE_AXES = 4


def require_ports(ports: GraphPorts, graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Raise a GateError unless the graph takes only `inputs` and state, and gives all the `outputs`.

    The `inputs` are those that can be fed, in their usual order. The graph must take the first.
    """
    problems = _problems(ports, inputs, outputs)
    if not problems:
        return
    guesses = _guessed_names(ports, inputs, outputs)
    mapping = ", ".join(f'{ours} = "{theirs}"' for ours, theirs in guesses.items())
    raise GateError(
        f"Cannot drive {graph.files[0].name}: {problems[0]}.\n"
        f"  inputs:  {_describe(graph.inputs)}\n"
        f"  outputs: {_describe(graph.outputs)}\n"
        "Map our names to the graph's under [models.NAME.artifacts.NAME] in models.toml. Going by their order:\n"
        f"  names = {{ {mapping} }}"
    )


def _problems(ports: GraphPorts, inputs: Sequence[str], outputs: Sequence[str]) -> list[str]:
    """Return what keeps the graph from being fed or read, with the most telling problem first."""
    problems = []
    unknown = _unknown_inputs(ports, inputs)
    if unknown:
        problems.append(f"it is not known what to feed to {list_ports(unknown)}")

    # Cross-attention's keys and values never change, so a graph need not return them.
    presents = [name.replace(PAST, PRESENT) for name in ports.pasts if not is_cross(name)]
    absent = [name for name in (*presents, *outputs) if name not in ports.outputs]
    if absent:
        problems.append(f"no output is known to be {list_ports(absent)}")

    main_input = inputs[0]
    if main_input not in ports.inputs:
        problems.append(f"no input is known to be {main_input}")
    # A port with no axes is one whose shape the file does not state.
    elif main_input == "input_ids" and len(ports.inputs["input_ids"].port.shape) not in (0, 2):
        problems.append("input_ids is not [batch, length]")
    return problems


def _unknown_inputs(ports: GraphPorts, known: Sequence[str]) -> list[str]:
    return [name for name in ports.inputs if name not in known and not is_state_input(name)]


def _guessed_names(ports: GraphPorts, inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    """Return the graph's unknown ports by the names that it lacks, paired in their order."""
    spare_inputs = _unknown_inputs(ports, inputs)
    spare_outputs = [name for name in ports.outputs if name not in outputs and not name.startswith(PRESENT)]
    cache_inputs: list[str] = []
    cache_outputs: list[str] = []
    # Images and their feature maps have as many axes as a cache has.
    if inputs[0] != "pixel_values":
        cache_inputs = _shaped_like_a_cache(spare_inputs, ports.inputs)
        cache_outputs = _shaped_like_a_cache(spare_outputs, ports.outputs)

    absent_inputs = [name for name in inputs if name not in ports.inputs]
    absent_outputs = [name for name in outputs if name not in ports.outputs]
    guesses = _paired(absent_inputs, [name for name in spare_inputs if name not in cache_inputs])
    guesses |= _paired(absent_outputs, spare_outputs)
    guesses |= _guessed_cache_names(PAST, cache_inputs)
    guesses |= _guessed_cache_names(PRESENT, cache_outputs)
    return guesses or {inputs[0]: "..."}


def _shaped_like_a_cache(names: Sequence[str], ports: Mapping[str, NamedPort]) -> list[str]:
    return [name for name in names if len(ports[name].port.shape) == _CACHE_AXES]


def _guessed_cache_names(prefix: str, names: Sequence[str]) -> dict[str, str]:
    """Return the first two patterns among the names, as those of every layer's key and value."""
    patterns = dict.fromkeys(re.sub(r"\d+", "{n}", name, count=1) for name in names)
    return _paired([f'"{prefix}{{n}}.key"', f'"{prefix}{{n}}.value"'], patterns)


def _paired(ours: Iterable[str], theirs: Iterable[str]) -> dict[str, str]:
    return dict(zip(ours, theirs, strict=False))


def _describe(ports: Mapping[str, Port]) -> str:
    return list_ports([f"{name} {port}" for name, port in ports.items()])
