"""Works out from its signature how to drive an export, whoever made it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exportgate.errors import GateError
from exportgate.limits import Limits
from exportgate.runtimes.base import Graph, Port
from exportgate.tasks.text_generation.facts import Facts
from exportgate.tasks.text_generation.ports import PAST, PRESENT
from exportgate.tasks.text_generation.probes import extra_outputs
from exportgate.tasks.text_generation.settings import generation_behaviour

_PLAIN = ("input_ids", "attention_mask", "position_ids")
_KNOWN = (*_PLAIN, "cache_position", "beam_idx", "use_cache_branch", "full_hidden")
_CACHED = re.compile(r"past_key_values\.\d+\.(key|value)")
# File names by role, the layouts that serving code prefers first.
_LAYOUTS = (
    {"model": "model"},
    {"model": "openvino_model"},
    {"model": "decoder_model_merged"},
    {"model": "decoder_model", "decode": "decoder_with_past_model"},
    {"model": "backbone", "head": "lm_head"},
)


@dataclass(frozen=True)
class Stage:
    """One graph, with its ports under our names."""

    role: str
    inputs: Mapping[str, tuple[str, Port]]
    outputs: Mapping[str, tuple[str, Port]]


@dataclass(frozen=True)
class Wiring:
    # The graphs that run in turn for the first step, and for later ones.
    prompt: tuple[Stage, ...]
    decode: tuple[Stage, ...]
    limits: Limits
    stateful: bool
    # The batch and length that the signature fixes, if it does.
    fixed: tuple[int | None, int | None]
    # Shorter steps are filled up to this length.
    shortest: int
    stop_ids: tuple[int, ...]

    @property
    def other_outputs(self) -> list[str]:
        # Which layer a foreign `hidden` is cannot be known.
        return [
            name for name in ("token_logprobs", "full_hidden") if any(name in stage.outputs for stage in self.prompt)
        ]


def layout(folder: Path, suffix: str) -> dict[str, Path]:
    for names in _LAYOUTS:
        files = {role: folder / f"{name}{suffix}" for role, name in names.items()}
        if all(file.is_file() for file in files.values()):
            return files
    return {}


def wire(graphs: Mapping[str, Graph], facts: Facts, names: Mapping[str, str], folder: Path | None) -> Wiring:
    ours = _inverse(names, graphs)
    stages = {role: _stage(role, graph, ours, facts) for role, graph in graphs.items()}
    prompt = tuple(stages[role] for role in ("model", "head") if role in stages)
    decode = (stages["decode"],) if "decode" in stages else prompt
    for role, stage in stages.items():
        if problem := _problem(stage, last=role != "model" or "head" not in stages):
            raise GateError(_unknown_signature(problem, graphs[role], stage))
    first, later, graph = prompt[0], decode[0], graphs["model"]
    batch, length = first.inputs["input_ids"][1].shape or (None, None)
    cache = graph.stateful or any(name.startswith(PAST) for name in later.inputs)
    pasts = [port for name, (_, port) in later.inputs.items() if name.startswith(PAST)]
    if (cache and length) or any(len(port.shape) != 4 or port.shape[2] for port in pasts):
        raise GateError(
            f"{graph.files[0].name} has a cache of fixed length or unknown layout, which cannot be driven. "
            "Export it with [batch, heads, past, width] tensors and free lengths, or without a cache."
        )
    one_by_one = later.inputs["input_ids"][1].shape[1:] == (1,)
    limits = Limits(
        # With no mask, a causal model is still right under padding that comes after the tokens.
        padding="any" if "attention_mask" in first.inputs else "right",
        max_batch=batch,
        max_length=length,
        cache=cache,
        # ONNX Runtime's CPU kernel refuses several tokens on top of a cache unless the batch is one row.
        chunks="none" if one_by_one else "alone" if "GroupQueryAttention" in graph.operators else "any",
        reorder=not graph.stateful or "beam_idx" in first.inputs,
        static=bool(length),
    )
    settings = generation_behaviour(folder) if folder else None
    stop_ids = facts.stop_ids if settings is None else settings["eos_token_id"]
    return Wiring(prompt, decode, limits, graph.stateful, (batch, length), length or graph.shortest, tuple(stop_ids))


def _inverse(names: Mapping[str, str], graphs: Mapping[str, Graph]) -> dict[str, str]:
    """The graph's names to ours. `{n}` stands for a layer's number."""
    ports = [name for graph in graphs.values() for name in (*graph.inputs, *graph.outputs)]
    inverse: dict[str, str] = {}
    for our, their in names.items():
        pattern = re.escape(their).replace(re.escape("{n}"), r"(\d+)")
        matches = [match for port in ports if (match := re.fullmatch(pattern, port))]
        if not matches:
            raise GateError(f"`names` maps {our} to {their!r}, which the graph lacks. It has: {_some(ports)}.")
        inverse |= {match[0]: our.replace("{n}", match[match.lastindex or 0]) for match in matches}
    return inverse


def _stage(role: str, graph: Graph, ours: Mapping[str, str], facts: Facts) -> Stage:
    inputs = {ours.get(name, name): (name, port) for name, port in graph.inputs.items()}
    outputs = {ours.get(name, name): (name, port) for name, port in graph.outputs.items()}
    if "logits" not in outputs and "full_hidden" not in outputs:
        # torch.onnx.export names an output after whichever operator made it.
        alike = [name for name, (_, port) in outputs.items() if port.shape[2:] in ((facts.vocabulary,), (None,))]
        if len(alike) == 1 or len(outputs) == 1:
            outputs["logits"] = outputs.pop((alike or list(outputs))[0])
    return Stage(role, inputs, outputs)


def _problem(stage: Stage, last: bool) -> str | None:
    unknown = [name for name in stage.inputs if name not in _KNOWN and not _CACHED.fullmatch(name)]
    if unknown:
        return f"it is not known what to feed to {_some(unknown)}"
    needed = [name.replace(PAST, PRESENT) for name in stage.inputs if name.startswith(PAST)]
    if absent := [name for name in [*needed, "logits" if last else "full_hidden"] if name not in stage.outputs]:
        return f"no output is known to be {_some(absent)}"
    if stage.role != "head" and "input_ids" not in stage.inputs:
        return "no input is known to be input_ids"
    if stage.role != "head" and len(stage.inputs["input_ids"][1].shape) not in (0, 2):
        return "input_ids is not [batch, length]"
    return None


def _unknown_signature(problem: str, graph: Graph, stage: Stage) -> str:
    spare_in = [name for name in stage.inputs if name not in _KNOWN and not _CACHED.fullmatch(name)]
    spare_out = [name for name in stage.outputs if name != "logits" and not name.startswith(PRESENT)]
    flat = [name for name in spare_in if len(stage.inputs[name][1].shape) != 4]
    guesses = dict(zip((name for name in _PLAIN if name not in stage.inputs), flat, strict=False))
    if "logits" not in stage.outputs and spare_out:
        guesses["logits"] = spare_out[0]
    for prefix, spare, ports in ((PAST, spare_in, stage.inputs), (PRESENT, spare_out, stage.outputs)):
        cached = dict.fromkeys(re.sub(r"\d+", "{n}", name, count=1) for name in spare if len(ports[name][1].shape) == 4)
        guesses |= dict(zip((f'"{prefix}{{n}}.key"', f'"{prefix}{{n}}.value"'), cached, strict=False))
    mapping = ", ".join(f'{our} = "{their}"' for our, their in (guesses or {"input_ids": "..."}).items())
    return (
        f"Cannot drive {graph.files[0].name}: {problem}.\n"
        f"  inputs:  {_some([f'{name} {port}' for name, port in graph.inputs.items()])}\n"
        f"  outputs: {_some([f'{name} {port}' for name, port in graph.outputs.items()])}\n"
        "Map our names to the graph's under [models.NAME.artifacts.NAME] in models.toml. Going by their order:\n"
        f"  names = {{ {mapping} }}"
    )


def _some(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def broken_promises(wiring: Wiring, facts: Facts, options: Mapping[str, Any]) -> list[str]:
    return list(_broken_promises(wiring, facts, options))


def _broken_promises(wiring: Wiring, facts: Facts, options: Mapping[str, Any]) -> Iterator[str]:
    inputs = {name: port for stage in wiring.decode for name, (_, port) in stage.inputs.items()}
    outputs = {name: port for stage in wiring.prompt for name, (_, port) in stage.outputs.items()}
    if (columns := (outputs["logits"].shape or [None])[-1]) not in (None, facts.vocabulary):
        yield f"logits has {columns} columns, and the source has {facts.vocabulary} tokens"
    for name, port in inputs.items():
        if name in _PLAIN and name != "attention_mask" and port.dtype not in ("int64", "int32"):
            yield f"{name} is {port.dtype}, which cannot hold every value"
    if "cache" not in options:
        return
    shape = options.get("static_shape")
    if wiring.limits.cache != (cache := bool(options["cache"] and not shape and facts.incremental)):
        yield f"it has {'no' if cache else 'a'} cache, and the target promises {'one' if cache else 'none'}"
    if wiring.fixed != tuple(shape or (None, None)):
        yield f"input_ids is {inputs['input_ids']}, and the target promises {shape or 'any batch and length'}"
    for name in _PLAIN[: 1 if "layer" in options else 2]:
        if name not in inputs:
            yield f"it has no input {name}"
    for name in extra_outputs(facts, options):
        if name.partition(".")[0] not in outputs:
            yield f"it has no output {name.partition('.')[0]}"
    for name, (heads, width) in facts.cache.items() if wiring.limits.cache and not wiring.stateful else ():
        past = inputs.get(PAST + name)
        if past is None or past.shape[1] not in (None, heads) or past.shape[3] not in (None, width):
            yield f"{PAST}{name} is {past or 'missing'}, and the source has {heads} heads of width {width}"
