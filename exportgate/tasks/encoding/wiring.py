"""Works out from their signatures how to drive an export's graphs, whoever made them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from exportgate.core.errors import GateError
from exportgate.core.limits import Limits
from exportgate.graphs.ports import PAST
from exportgate.graphs.signature import Graph
from exportgate.tasks.encoding.facts import Facts
from exportgate.tasks.encoding.kinds import Kind
from exportgate.tasks.signatures import Stage, find_layout, read_stages, require_known, with_output
from exportgate.tasks.text_generation import wiring as causal

# How the encoder's inputs begin where one graph is both encoder and decoder, as a PyTorch model is.
SOURCE = "source."
_DECODER = (
    "input_ids",
    "encoder_hidden_states",
    "encoder_attention_mask",
    "attention_mask",
    "position_ids",
    "cache_position",
    "beam_idx",
    "use_cache_branch",
)
_SYNONYMS = {
    "decoder_input_ids": "input_ids",
    "decoder_attention_mask": "attention_mask",
    "decoder_position_ids": "position_ids",
    "token_embeddings": "last_hidden_state",
}
_ENCODER = {"encoder": "encoder_model"}
# File names by role, the layouts that serving code prefers first.
_LAYOUTS = (
    {**_ENCODER, "cross": "cross_attention_model", "model": "decoder_model"},
    {**_ENCODER, "model": "decoder_model_merged"},
    {**_ENCODER, "model": "decoder_model", "decode": "decoder_with_past_model"},
    {**_ENCODER, "model": "decoder_model"},
)


@dataclass(frozen=True)
class Wiring:
    encoder: Stage
    cross: Stage | None
    decoder: causal.Wiring | None
    limits: Limits
    # The batch and length that the encoder's signature fixes, if it does.
    fixed: tuple[int | None, int | None]
    # Where its own processor and tokenizer may be.
    folder: Path | None
    other_outputs = ()
    repeats = ("decode",)


def layout(kind: Kind, folder: Path, suffix: str) -> dict[str, Path]:
    return find_layout(_LAYOUTS if kind.head == "decoder" else [{"model": "model"}], folder, suffix)


def wire(graphs: Mapping[str, Graph], facts: Facts, names: Mapping[str, str], folder: Path | None) -> Wiring:
    kind = facts.kind
    stages = {role: _plainly_named(stage) for role, stage in read_stages(graphs, names).items()}
    if kind.head == "decoder" and "encoder" not in stages:
        stages |= _halves(stages["model"], graphs["model"])
    encoder = stages["encoder" if kind.head == "decoder" else "model"]
    encoder = with_output(encoder, kind.output, facts.output_shape[-1])
    require_known(encoder, graphs[encoder.role], kind.inputs, kind.output)
    batch, length, *_ = *encoder.inputs[kind.inputs[0]][1].shape, None, None
    length = length if kind.reads == "text" else None
    masked = kind.reads != "text" or "attention_mask" in encoder.inputs
    if (length and not masked) or (batch and kind.head == "decoder"):
        lack = "a fixed batch and a decoder" if masked else "a fixed length and no attention_mask"
        raise GateError(f"{graphs[encoder.role].files[0].name} has {lack}. Export it with free sizes.")
    limits = Limits("any" if masked else "none", batch, length, static=bool(batch or length))
    if kind.head != "decoder":
        return Wiring(encoder, None, None, limits, (batch, length), folder)
    decoders = {role: with_output(stages[role], "logits", facts.vocabulary) for role in {"model", "decode"} & {*stages}}
    for role, stage in decoders.items():
        require_known(stage, graphs[role], _DECODER, "logits")
    if cross := stages.get("cross"):
        require_known(cross, graphs["cross"], ("encoder_hidden_states",), None)
    decoder = causal.wire_decoder(decoders, graphs["model"], facts.stop_ids, folder)
    limits = limits.within(replace(decoder.limits, padding="any"))
    return Wiring(encoder, cross, decoder, limits, (batch, length), folder)


def _plainly_named(stage: Stage) -> Stage:
    inputs, outputs = ({_SYNONYMS.get(k, k): v for k, v in side.items()} for side in (stage.inputs, stage.outputs))
    return Stage(stage.role, inputs, outputs)


def _halves(whole: Stage, graph: Graph) -> dict[str, Stage]:
    source = {name.removeprefix(SOURCE): port for name, port in whole.inputs.items() if name.startswith(SOURCE)}
    if not source:
        raise GateError(
            f"{graph.files[0].name} is one graph, and this model has an encoder and a decoder. "
            "Give the folder that holds encoder_model and decoder_model."
        )
    rest = {name: port for name, port in whole.inputs.items() if not name.startswith(SOURCE)}
    return {"encoder": replace(whole, inputs=source), "model": replace(whole, inputs=rest)}


def broken_promises(wiring: Wiring, facts: Facts, options: Mapping[str, Any]) -> Iterator[str]:
    inputs = {name: port for name, (_, port) in wiring.encoder.inputs.items()}
    for name, sizes in facts.shapes.items():
        if name not in inputs:
            if "cache" in options:
                yield f"it has no input {name}, which the source takes"
        elif not sizes and name == "input_ids" and inputs[name].dtype not in ("int64", "int32"):
            yield f"{name} is {inputs[name].dtype}, which cannot hold every value"
        elif any(found not in (None, size) for found, size in zip(inputs[name].shape[1:], sizes, strict=False)):
            yield f"{name} is {inputs[name]}, and the source's processor makes {sizes}"
    widths = [(wiring.encoder, facts.kind.output, facts.output_shape[-1])]
    for stage, name, width in widths + (
        [(wiring.decoder.prompt[0], "logits", facts.vocabulary)] if wiring.decoder else []
    ):
        if (columns := (stage.outputs[name][1].shape or [None])[-1]) not in (None, width):
            yield f"{name} has {columns} columns, and the source's has {width}"
    if "cache" in options and any(wiring.fixed):
        yield f"{facts.kind.inputs[0]} is {inputs[facts.kind.inputs[0]]}, and the target promises any batch and length"
    if "cache" not in options or wiring.decoder is None:
        return
    if wiring.limits.cache != options["cache"]:
        yield f"it has {'no' if options['cache'] else 'a'} cache, and the target promises the other"
    if options["cache"] and not wiring.decoder.stateful:
        yield from (
            f"it has no input {PAST}{name}"
            for name in facts.cache
            if PAST + name not in wiring.decoder.decode[0].inputs
        )
