"""An export's ports under our names, whoever made it."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from exportgate.core.errors import GateError
from exportgate.graphs.ports import CONV, PAST, PRESENT, RECURRENT
from exportgate.graphs.signature import Graph, Port
from exportgate.pipelines.pipeline import EMBEDS

_SYNONYMS = {
    "decoder_input_ids": "input_ids",
    "decoder_attention_mask": "attention_mask",
    "decoder_position_ids": "position_ids",
    "token_embeddings": "last_hidden_state",
    "probs": "probabilities",
}
_PART = rf"key|value|indexer\w*|(?:{CONV}|{RECURRENT})(?:_\d+)?"
_CACHED = re.compile(rf"past_key_values\.\d+\.(decoder\.|encoder\.)?({_PART})")
# How other exporters spell state. `past` or `present` is the side, and a static cache's output is `updated`.
_SPELLINGS = (
    r"(?P<side>past|present)_(?P<part>conv|recurrent)\.(?P<layer>\d+)",
    r"cache_params\.(?P<side>past|present)\.(?P<part>conv|ssm|key|value)\.(?P<layer>\d+)",
    r"(?P<side>updated_|)(?P<part>key|value)_cache\.(?P<layer>\d+)",
)
_PARTS = {"conv": CONV, "recurrent": RECURRENT, "ssm": RECURRENT}


def state_name(name: str) -> str | None:
    """Such as "0.key", for a decoder's own state. A stateful graph's variable has its two ports' names, joined."""
    match = re.search(rf"(\d+)\.(?:decoder\.)?({_PART})", _respelled(name, re.match).partition(PRESENT)[0] or name)
    return match and f"{match[1]}.{match[2]}"


def _respelled(name: str, find: Callable[[str, str], re.Match[str] | None] = re.fullmatch) -> str:
    if not (match := next(filter(None, (find(pattern, name) for pattern in _SPELLINGS)), None)):
        return _SYNONYMS.get(name, name)
    side = PAST if match["side"] in ("past", "") else PRESENT
    return f"{side}{match['layer']}.{_PARTS.get(match['part'], match['part'])}"


@dataclass(frozen=True)
class GraphPorts:
    """One graph, with its ports under our names."""

    role: str
    inputs: Mapping[str, tuple[str, Port]]
    outputs: Mapping[str, tuple[str, Port]]

    @cached_property
    def pasts(self) -> dict[str, str]:
        """The graph's name for each input of the cache, by ours. These four are worked out once, not in each step."""
        return {ours: name for ours, (name, _) in self.inputs.items() if ours.startswith(PAST)}

    @cached_property
    def presents(self) -> dict[str, str]:
        """The graph's name for each output of the cache, by our name for the input that it becomes."""
        return {k.replace(PRESENT, PAST): name for k, (name, _) in self.outputs.items() if k.startswith(PRESENT)}

    @cached_property
    def plain(self) -> dict[str, tuple[str, Port]]:
        return {ours: entry for ours, entry in self.inputs.items() if ours not in self.pasts}

    @cached_property
    def tokens(self) -> str:
        """The input by which a decoder gets them."""
        return EMBEDS if EMBEDS in self.inputs else "input_ids"

    @cached_property
    def length(self) -> int | None:
        """How many tokens each call must have, if a decoder's graph fixes that."""
        return (*self.inputs[self.tokens][1].shape, None, None)[1]

    def unknown(self, known: Collection[str]) -> list[str]:
        return [name for name in self.inputs if name not in known and not _CACHED.fullmatch(name)]


def read_ports(graphs: Mapping[str, Graph], names: Mapping[str, str]) -> dict[str, GraphPorts]:
    """`names` maps ours to the graphs'. In it, `{n}` stands for a layer's number."""
    ports = [name for graph in graphs.values() for name in (*graph.inputs, *graph.outputs)]
    ours: dict[str, str] = {}
    for our, their in names.items():
        pattern = re.escape(their).replace(re.escape("{n}"), r"(\d+)")
        matches = [match for port in ports if (match := re.fullmatch(pattern, port))]
        if not matches:
            raise GateError(f"`names` maps {our} to {their!r}, which the graph lacks. It has: {_some(ports)}.")
        ours |= {match[0]: our.replace("{n}", match[match.lastindex or 0]) for match in matches}

    def renamed(side: Mapping[str, Port]) -> dict[str, tuple[str, Port]]:
        return {ours.get(name) or _respelled(name): (name, port) for name, port in side.items()}

    return {role: GraphPorts(role, renamed(graph.inputs), renamed(graph.outputs)) for role, graph in graphs.items()}


def with_output(ports: GraphPorts, name: str, width: int) -> GraphPorts:
    """torch.onnx.export names an output after whichever operator made it. One that can only be `name` is taken so."""
    outputs = dict(ports.outputs)
    alike = [key for key, (_, port) in outputs.items() if port.shape[2:] in ((width,), (None,))]
    if name not in outputs and (len(alike) == 1 or len(outputs) == 1):
        outputs[name] = outputs.pop((alike or list(outputs))[0])
    return GraphPorts(ports.role, ports.inputs, outputs)


def require_known(ports: GraphPorts, graph: Graph, known: Sequence[str], *outputs: str | None) -> None:
    """`known` are the inputs that can be fed, in their usual order. The first is needed, as are the `outputs`."""
    pasts = [name for name in ports.inputs if name.startswith(PAST) and ".encoder." not in name]
    needed = [*(name.replace(PAST, PRESENT) for name in pasts), *filter(None, outputs)]
    if unknown := ports.unknown(known):
        problem = f"it is not known what to feed to {_some(unknown)}"
    elif absent := [name for name in needed if name not in ports.outputs]:
        problem = f"no output is known to be {_some(absent)}"
    elif known[0] not in ports.inputs:
        problem = f"no input is known to be {known[0]}"
    elif known[0] == "input_ids" and len(ports.inputs["input_ids"][1].shape) not in (0, 2):
        problem = "input_ids is not [batch, length]"
    else:
        return
    mapping = ", ".join(f'{our} = "{their}"' for our, their in _guesses(ports, known, outputs).items())
    raise GateError(
        f"Cannot drive {graph.files[0].name}: {problem}.\n"
        f"  inputs:  {_some([f'{name} {port}' for name, port in graph.inputs.items()])}\n"
        f"  outputs: {_some([f'{name} {port}' for name, port in graph.outputs.items()])}\n"
        "Map our names to the graph's under [models.NAME.artifacts.NAME] in models.toml. Going by their order:\n"
        f"  names = {{ {mapping} }}"
    )


def _guesses(ports: GraphPorts, known: Sequence[str], outputs: Sequence[str | None]) -> dict[str, str]:
    spare_in, images = ports.unknown(known), known[0] == "pixel_values"
    spare_out = [name for name in ports.outputs if name not in outputs and not name.startswith(PRESENT)]
    flat = [name for name in spare_in if images or len(ports.inputs[name][1].shape) != 4]
    guesses = dict(zip((name for name in known if name not in ports.inputs), flat, strict=False))
    guesses |= dict(zip((name for name in outputs if name and name not in ports.outputs), spare_out, strict=False))
    for prefix, spare, side in () if images else ((PAST, spare_in, ports.inputs), (PRESENT, spare_out, ports.outputs)):
        cached = dict.fromkeys(re.sub(r"\d+", "{n}", name, count=1) for name in spare if len(side[name][1].shape) == 4)
        guesses |= dict(zip((f'"{prefix}{{n}}.key"', f'"{prefix}{{n}}.value"'), cached, strict=False))
    return guesses or {known[0]: "..."}


def _some(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
