"""A graph's inputs and outputs under our names, which are optimum's, whoever made the graph."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from exportgate.core.errors import GateError
from exportgate.graphs.ports import CONV, PAST, PRESENT, RECURRENT, slot
from exportgate.graphs.signature import Graph, Port
from exportgate.pipelines.pipeline import EMBEDS

# Our name for each port that other exporters call something else.
_SYNONYMS = {
    "decoder_input_ids": "input_ids",
    "decoder_attention_mask": "attention_mask",
    "decoder_position_ids": "position_ids",
    "token_embeddings": "last_hidden_state",
    "probs": "probabilities",
}
_STATE_KIND = rf"key|value|indexer\w*|(?:{CONV}|{RECURRENT})(?:_\d+)?"
_STATE_INPUT = re.compile(rf"past_key_values\.\d+\.(decoder\.|encoder\.)?({_STATE_KIND})")
_LAYER_AND_KIND = re.compile(rf"(\d+)\.(?:decoder\.)?({_STATE_KIND})")
# How other exporters spell state. `past` or `present` is the side, and a static cache's output is `updated`.
_OTHER_STATE_SPELLINGS = (
    r"(?P<side>past|present)_(?P<kind>conv|recurrent)\.(?P<layer>\d+)",
    r"cache_params\.(?P<side>past|present)\.(?P<kind>conv|ssm|key|value)\.(?P<layer>\d+)",
    r"(?P<side>updated_|)(?P<kind>key|value)_cache\.(?P<layer>\d+)",
)
_OUR_STATE_KINDS = {"conv": CONV, "recurrent": RECURRENT, "ssm": RECURRENT}

# transformers.exporters names a tensor of the cache by its path there, such as `cache.layers.0.keys`. It puts `input.`
# and `output.` before a path that is on both sides of one graph.
_CACHE_PATH = re.compile(r"(?:input\.|output\.)?((?:cache|cache_params|state)\..+?)(?:output\..+)?")
_KNOWN_CACHE_PATH = re.compile(
    r"\w+\.layers\.(?P<layer>\d+)\.(?P<kind>key|value|conv_state|recurrent_state)s(?:\.(?P<index>\d+))?"
)
# A message lists at most this many ports.
_MOST_LISTED = 8


class NamedPort(NamedTuple):
    """A port, with the name that its own graph gives it."""

    name: str
    port: Port


class FixedSizes(NamedTuple):
    """The batch size and the length that a signature fixes. Each is None if it is free."""

    batch: int | None
    length: int | None


@dataclass(frozen=True)
class GraphPorts:
    """One graph's ports, by our names for them. The properties are cached, since every decode step reads them."""

    # The graph's key among an export's graphs, such as "encoder".
    role: str
    inputs: Mapping[str, NamedPort]
    outputs: Mapping[str, NamedPort]
    # The rest of a cache that transformers.exporters has made ports of, such as a count of tokens, by path. Each
    # output is fed back as it is.
    carried_inputs: Mapping[str, NamedPort] = field(default_factory=dict)
    carried_outputs: Mapping[str, NamedPort] = field(default_factory=dict)

    @cached_property
    def pasts(self) -> dict[str, str]:
        """The graph's name for each input of the cache, by ours."""
        return {ours: named.name for ours, named in self.inputs.items() if ours.startswith(PAST)}

    @cached_property
    def presents(self) -> dict[str, str]:
        """The graph's name for each output of the cache, by our name for the input that it becomes."""
        return {
            ours.replace(PRESENT, PAST): named.name for ours, named in self.outputs.items() if ours.startswith(PRESENT)
        }

    @cached_property
    def step_inputs(self) -> dict[str, NamedPort]:
        """The inputs that are not part of the cache."""
        return {ours: named for ours, named in self.inputs.items() if ours not in self.pasts}

    @cached_property
    def tokens(self) -> str:
        """Our name for the input by which a decoder gets its tokens: their ids, or their embeddings."""
        return EMBEDS if EMBEDS in self.inputs else "input_ids"

    @cached_property
    def length(self) -> int | None:
        """How many tokens each call must have, if a decoder's graph fixes that."""
        return self.fixed_sizes(self.tokens).length

    def fixed_sizes(self, name: str) -> FixedSizes:
        """Return the sizes of an input's first two axes, where they are fixed."""
        shape = self.inputs[name].port.shape
        batch = shape[0] if shape else None
        length = shape[1] if len(shape) > 1 else None
        return FixedSizes(batch, length)


def read_ports(graphs: Mapping[str, Graph], names: Mapping[str, str]) -> dict[str, GraphPorts]:
    """Return each graph's ports under our names, by role.

    `names` is the user's map from our names to the graphs'. In it, `{n}` stands for a layer's number.
    """
    mapped = _mapped_by_user(graphs, names)

    found = {}
    for role, graph in graphs.items():
        inputs, carried_inputs = _under_our_names(graph.inputs, mapped, PAST)
        outputs, carried_outputs = _under_our_names(graph.outputs, mapped, PRESENT)
        found[role] = GraphPorts(role, inputs, outputs, carried_inputs, carried_outputs)
    return found


def _under_our_names(
    ports: Mapping[str, Port], mapped: Mapping[str, str], side: str
) -> tuple[dict[str, NamedPort], dict[str, NamedPort]]:
    """Return one side's ports by our names, and those that are only carried by their paths.

    `side` is PAST for inputs and PRESENT for outputs.
    """
    named = {}
    carried = {}
    for name, port in ports.items():
        ours = mapped.get(name) or _our_name(name)
        path = cache_path(ours)
        if path is None:
            named[ours] = NamedPort(name, port)
        elif short_name := _short_name_of_path(path):
            named[side + short_name] = NamedPort(name, port)
        else:
            carried[path] = NamedPort(name, port)
    return named, carried


def cache_path(name: str) -> str | None:
    """Return the path in the cache that transformers.exporters names a port or a variable by, if the name is such."""
    match = _CACHE_PATH.fullmatch(name)
    return match[1] if match else None


def _short_name_of_path(path: str) -> str | None:
    """Return a name such as "0.key" for a path in transformers' cache, if that holds a known kind of state."""
    match = _KNOWN_CACHE_PATH.fullmatch(path)
    if match is None:
        return None
    return slot(int(match["layer"]), match["kind"], int(match["index"] or 0))


def with_output_recognised(ports: GraphPorts, name: str, width: int) -> GraphPorts:
    """Return the ports with `name` given to the only output that can have it: the lone one, or the one this wide.

    torch.onnx.export names an output after whichever operator made it, so its name says nothing.
    """
    if name in ports.outputs:
        return ports
    candidates = [ours for ours, named in ports.outputs.items() if named.port.shape[2:] in ((width,), (None,))]
    if len(ports.outputs) == 1:
        candidates = list(ports.outputs)
    if len(candidates) != 1:
        return ports
    outputs = dict(ports.outputs)
    outputs[name] = outputs.pop(candidates[0])
    return replace(ports, outputs=outputs)


def is_state_input(name: str) -> bool:
    """Return whether one of our names is that of an input which carries a known kind of state."""
    return bool(_STATE_INPUT.fullmatch(name))


def state_name(name: str) -> str | None:
    """Return a short name such as "0.key" for a port or variable of a decoder's own state, and None for any other."""
    # A stateful graph names each variable after its two ports, joined, so only the beginning is read.
    first_port = _our_name(name, re.match).partition(PRESENT)[0]
    if path := cache_path(first_port):
        return _short_name_of_path(path)
    match = _LAYER_AND_KIND.search(first_port or name)
    if match is None:
        return None
    return f"{match[1]}.{match[2]}"


def list_ports(names: Sequence[str]) -> str:
    """Return the first few of some ports, and how many more there are, for a message."""
    first_few = ", ".join(names[:_MOST_LISTED])
    if len(names) > _MOST_LISTED:
        return f"{first_few} and {len(names) - _MOST_LISTED} more"
    return first_few


def _mapped_by_user(graphs: Mapping[str, Graph], names: Mapping[str, str]) -> dict[str, str]:
    """Return our name for each port that the user's `names` cover, by the graph's name."""
    port_names = [name for graph in graphs.values() for name in (*graph.inputs, *graph.outputs)]
    mapped = {}
    for ours, theirs in names.items():
        pattern = re.compile(re.escape(theirs).replace(re.escape("{n}"), r"(\d+)"))
        matches = [match for match in map(pattern.fullmatch, port_names) if match]
        if not matches:
            raise GateError(
                f"`names` maps {ours} to {theirs!r}, which the graph lacks. It has: {list_ports(port_names)}."
            )
        for match in matches:
            # Without `{n}` the pattern has no group, and `ours` has no place for a layer either.
            layer = match[match.lastindex or 0]
            mapped[match[0]] = ours.replace("{n}", layer)
    return mapped


def _our_name(name: str, matches: Callable[[str, str], re.Match[str] | None] = re.fullmatch) -> str:
    """Return our name for a port that is spelled in some known way, or else the port's own."""
    for pattern in _OTHER_STATE_SPELLINGS:
        match = matches(pattern, name)
        if match:
            side = PAST if match["side"] in ("past", "") else PRESENT
            kind = _OUR_STATE_KINDS.get(match["kind"], match["kind"])
            return f"{side}{match['layer']}.{kind}"
    return _SYNONYMS.get(name, name)
