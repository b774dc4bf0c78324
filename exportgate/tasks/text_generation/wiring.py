"""Works out from its signature how to drive an export, whoever made it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exportgate.core.errors import GateError
from exportgate.core.limits import Limits
from exportgate.graphs.ports import PAST, is_cross
from exportgate.graphs.signature import Graph
from exportgate.tasks.settings import generation_behaviour
from exportgate.tasks.signatures import Stage, find_layout, read_stages, require_known, with_output
from exportgate.tasks.text_generation.facts import Facts
from exportgate.tasks.text_generation.probes import extra_outputs

_PLAIN = ("input_ids", "attention_mask", "position_ids")
_KNOWN = (*_PLAIN, "cache_position", "beam_idx", "use_cache_branch")
# File names by role, the layouts that serving code prefers first.
_LAYOUTS = (
    {"model": "model"},
    {"model": "decoder_model_merged"},
    {"model": "decoder_model", "decode": "decoder_with_past_model"},
    {"model": "backbone", "head": "lm_head"},
)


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
    repeats = ("decode", "head")

    @property
    def other_outputs(self) -> list[str]:
        # Which layer a foreign `hidden` is cannot be known.
        return [
            name for name in ("token_logprobs", "full_hidden") if any(name in stage.outputs for stage in self.prompt)
        ]


def layout(folder: Path, suffix: str) -> dict[str, Path]:
    return find_layout(_LAYOUTS, folder, suffix)


def wire(graphs: Mapping[str, Graph], facts: Facts, names: Mapping[str, str], folder: Path | None) -> Wiring:
    stages = read_stages(graphs, names)
    for role, stage in stages.items():
        if role == "model" and "head" in stages:
            require_known(stage, graphs[role], _KNOWN, "full_hidden")
        else:
            stages[role] = stage if "full_hidden" in stage.outputs else with_output(stage, "logits", facts.vocabulary)
            require_known(stages[role], graphs[role], ("full_hidden",) if role == "head" else _KNOWN, "logits")
    return wire_decoder(stages, graphs["model"], facts.stop_ids, folder)


def wire_decoder(stages: Mapping[str, Stage], graph: Graph, stop_ids: Sequence[int], folder: Path | None) -> Wiring:
    """Each side of a comparison stops at the end tokens in its own `folder`, if that names any."""
    prompt = tuple(stages[role] for role in ("model", "head") if role in stages)
    decode = (stages["decode"],) if "decode" in stages else prompt
    first, later = prompt[0], decode[0]
    batch, length = first.inputs["input_ids"][1].shape or (None, None)
    cache = graph.stateful or any(name.startswith(PAST) for name in later.inputs)
    pasts = [port for name, (_, port) in later.inputs.items() if name.startswith(PAST) and not is_cross(name)]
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
    stop_ids = stop_ids if settings is None else settings["eos_token_id"]
    return Wiring(prompt, decode, limits, graph.stateful, (batch, length), length or graph.shortest, tuple(stop_ids))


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
