"""Reading the signature of an export, whoever made it."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from exportgate.core.errors import GateError
from exportgate.graphs.ports import PAST, PRESENT
from exportgate.graphs.signature import Graph, Port

_CACHED = re.compile(r"past_key_values\.\d+\.(decoder\.|encoder\.)?(key|value)")


@dataclass(frozen=True)
class Stage:
    """One graph, with its ports under our names."""

    role: str
    inputs: Mapping[str, tuple[str, Port]]
    outputs: Mapping[str, tuple[str, Port]]

    @cached_property
    def pasts(self) -> dict[str, str]:
        """The graph's name for each input of the cache, by ours. These three are worked out once, not in each step."""
        return {ours: name for ours, (name, _) in self.inputs.items() if ours.startswith(PAST)}

    @cached_property
    def presents(self) -> dict[str, str]:
        """The graph's name for each output of the cache, by our name for the input that it becomes."""
        return {k.replace(PRESENT, PAST): name for k, (name, _) in self.outputs.items() if k.startswith(PRESENT)}

    @cached_property
    def plain(self) -> dict[str, tuple[str, Port]]:
        return {ours: entry for ours, entry in self.inputs.items() if ours not in self.pasts}

    def unknown(self, known: Collection[str]) -> list[str]:
        return [name for name in self.inputs if name not in known and not _CACHED.fullmatch(name)]


def find_layout(layouts: Sequence[Mapping[str, str]], folder: Path, suffix: str) -> dict[str, Path]:
    """The first layout whose files are all there. OpenVINO's names are ONNX's with a prefix."""
    for names in layouts:
        for prefix in ("", "openvino_"):
            files = {role: folder / f"{prefix}{name}{suffix}" for role, name in names.items()}
            if all(file.is_file() for file in files.values()):
                return files
    return {}


def read_stages(graphs: Mapping[str, Graph], names: Mapping[str, str]) -> dict[str, Stage]:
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
        return {ours.get(name, name): (name, port) for name, port in side.items()}

    return {role: Stage(role, renamed(graph.inputs), renamed(graph.outputs)) for role, graph in graphs.items()}


def with_output(stage: Stage, name: str, width: int) -> Stage:
    """torch.onnx.export names an output after whichever operator made it. One that can only be `name` is taken so."""
    outputs = dict(stage.outputs)
    alike = [key for key, (_, port) in outputs.items() if port.shape[2:] in ((width,), (None,))]
    if name not in outputs and (len(alike) == 1 or len(outputs) == 1):
        outputs[name] = outputs.pop((alike or list(outputs))[0])
    return Stage(stage.role, stage.inputs, outputs)


def require_known(stage: Stage, graph: Graph, known: Sequence[str], output: str | None) -> None:
    """`known` are the inputs that can be fed, in their usual order. The first is needed."""
    pasts = [name for name in stage.inputs if name.startswith(PAST) and ".encoder." not in name]
    needed = [*(name.replace(PAST, PRESENT) for name in pasts), *filter(None, [output])]
    if unknown := stage.unknown(known):
        problem = f"it is not known what to feed to {_some(unknown)}"
    elif absent := [name for name in needed if name not in stage.outputs]:
        problem = f"no output is known to be {_some(absent)}"
    elif known[0] not in stage.inputs:
        problem = f"no input is known to be {known[0]}"
    elif known[0] == "input_ids" and len(stage.inputs["input_ids"][1].shape) not in (0, 2):
        problem = "input_ids is not [batch, length]"
    else:
        return
    mapping = ", ".join(f'{our} = "{their}"' for our, their in _guesses(stage, known, output).items())
    raise GateError(
        f"Cannot drive {graph.files[0].name}: {problem}.\n"
        f"  inputs:  {_some([f'{name} {port}' for name, port in graph.inputs.items()])}\n"
        f"  outputs: {_some([f'{name} {port}' for name, port in graph.outputs.items()])}\n"
        "Map our names to the graph's under [models.NAME.artifacts.NAME] in models.toml. Going by their order:\n"
        f"  names = {{ {mapping} }}"
    )


def _guesses(stage: Stage, known: Sequence[str], output: str | None) -> dict[str, str]:
    spare_in, pictures = stage.unknown(known), known[0] == "pixel_values"
    spare_out = [name for name in stage.outputs if name != output and not name.startswith(PRESENT)]
    flat = [name for name in spare_in if pictures or len(stage.inputs[name][1].shape) != 4]
    guesses = dict(zip((name for name in known if name not in stage.inputs), flat, strict=False))
    if output and output not in stage.outputs and spare_out:
        guesses[output] = spare_out[0]
    for prefix, spare, ports in (
        () if pictures else ((PAST, spare_in, stage.inputs), (PRESENT, spare_out, stage.outputs))
    ):
        cached = dict.fromkeys(re.sub(r"\d+", "{n}", name, count=1) for name in spare if len(ports[name][1].shape) == 4)
        guesses |= dict(zip((f'"{prefix}{{n}}.key"', f'"{prefix}{{n}}.value"'), cached, strict=False))
    return guesses or {known[0]: "..."}


def _some(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
