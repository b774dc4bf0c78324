"""Each stage as a flat function of tensors, with optimum's names for them.

After an encoder, cross-attention's keys and values are a graph of their own, so that no layer is in two graphs.
"""

from functools import partial

import torch
import transformers
from transformers import Cache, PreTrainedModel

from exportgate.core.errors import GateError
from exportgate.graphs.ports import PAST, PRESENT, is_cross, is_replaced
from exportgate.make.patches import make_traceable
from exportgate.make.patches.carried import Carried
from exportgate.make.tracing.to_onnx import Traceable
from exportgate.make.tracing.vision_functions import Axes, embedded, from_embeddings, vision_stages
from exportgate.models.graph.encoding import plain_feeds
from exportgate.pipelines.calling import (
    Function,
    Tensors,
    cached_tensors,
    decode,
    encode_all,
    first_step,
    has_other_layers,
    replaces_state,
)
from exportgate.pipelines.facts import BATCH, LENGTH, TEXTS, Facts
from exportgate.pipelines.items import MediaItem
from exportgate.pipelines.pipeline import EMBEDS, ExportTraits, Pipeline

# No size is 0 or 1, which torch.export would take as fixed, and no two are equal.
_BATCH, _MORE_PAST, _MORE_SOURCE, _TEXTS = 2, 2, 4, 3


class _Flat(torch.nn.Module):
    def __init__(self, model: PreTrainedModel, inputs: list[str], function: Function) -> None:
        super().__init__()
        self.model, self._inputs, self._function = model, inputs, function

    def forward(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(self._function(self.model, dict(zip(self._inputs, tensors, strict=True))).values())


@torch.no_grad()
def traceables(
    pipeline: Pipeline, model: PreTrainedModel, facts: Facts, traits: ExportTraits, length: int
) -> dict[str, Traceable]:
    """By the name of each one's ONNX file. `length` is that of the example."""
    if length < 2 and not traits.static_shape:
        raise GateError("trace_length must be at least 2, since PyTorch takes a length of 1 to be fixed.")
    causal = facts.decoder and not pipeline.encoder
    carrying = bool(causal and (replaces_state(model) or has_other_layers(first_step(model).cache)))
    make_traceable(model, carrying)
    made, context, states = dict[str, Traceable](), {}, None

    def add(role: str, function: Function, example: Tensors, free: Axes | None = None) -> Tensors:
        outputs, encodes = function(model, example), bool(pipeline.encoder) and not made
        axes = {name: _axes(name, pipeline, facts, encodes, traits) for name in (*example, *outputs)}
        axes = {name: dict((free or {}).get(name, each)) for name, each in axes.items()}
        traceable = Traceable(_Flat(model, list(example), function).eval(), example, list(outputs), axes)
        made[f"{pipeline.layouts[0][role]}.onnx"] = traceable
        return outputs

    if (stage := pipeline.encoder) and facts.encoder:
        free = {BATCH: _BATCH, LENGTH: length + _MORE_SOURCE, TEXTS: _TEXTS} | _small_sizes(facts)
        source = {name: torch.from_numpy(value) for name, value in plain_feeds(facts.encoder, free).items()}
        states = add(stage.role, partial(_encode, pipeline, (stage.output, *facts.encoder.beside)), source)[
            stage.output
        ]
        context = {"encoder_attention_mask": source["attention_mask"].clone()} if "attention_mask" in source else {}
    if facts.decoder is None:
        return made
    cached = bool(traits.cache and not traits.static_shape and facts.decoder.incremental)
    layer = _layer(facts.decoder.layers, traits.layer) if "hidden" in traits.outputs else None
    batch, length = traits.static_shape or (_BATCH, length)
    past, example = (
        (length + _MORE_PAST) * cached,
        {"input_ids": torch.ones(batch, length, dtype=torch.long), **context},
    )
    if states is None and layer is None:
        example["attention_mask"] = torch.ones(batch, past + length, dtype=torch.long)
        example["position_ids"] = torch.arange(past, past + length).repeat(batch, 1)
    if states is not None and cached:
        add("cross", _cross, {"encoder_hidden_states": states})
    elif states is not None:
        example["encoder_hidden_states"] = states
    step: Function = partial(_step, layer, 0 if states is None else states.shape[-1], facts.decoder.layers * carrying)
    if not cached:
        tensors: Tensors = {}
    elif carrying:
        tensors = _carried_state(model, facts.decoder.layers)
    else:
        tensors = cached_tensors(first_step(model, states).cache, states is not None)
    if cached and not tensors:
        raise GateError(
            "This model keeps its state in a way of its own, so it has no graph with a cache. Use onnx-nocache."
        )
    for name, tensor in tensors.items():
        sizes = list(tensor.shape[1:])
        if not is_cross(PAST + name) and not is_replaced(name):
            sizes[1] = past
        example[PAST + name] = tensor.new_zeros(batch, *sizes)
    if facts.vision:
        for each in vision_stages(model, facts.vision):
            add(*each)
        example, step = embedded(model, facts.vision, example), from_embeddings(step)
    on_grid = {"position_ids": {1: "batch_size", 2: "sequence_length"}} if facts.vision and facts.vision.on_grid else {}
    add("model", step, example, on_grid)
    return made


def _small_sizes(facts: Facts) -> dict[str, int]:
    """For the free axes of an image or a recording, since the example is really run."""
    assert facts.encoder
    item, main = facts.samples.builtin[0], next(iter(facts.encoder.shapes))
    if not isinstance(item, MediaItem) or not item.size:
        return {}
    free = list(facts.encoder.free(main).values())[1:]
    return {name: item.least * (4 + index) for index, name in enumerate(free)}


def _encode(pipeline: Pipeline, names: tuple[str, ...], model: PreTrainedModel, given: Tensors) -> Tensors:
    outputs = encode_all(pipeline, model, given)
    return {name: outputs[name] for name in names}


def _axes(name: str, pipeline: Pipeline, facts: Facts, encodes: bool, traits: ExportTraits) -> dict[int, str]:
    """The names of a port's free axes."""
    length = "decoder_sequence_length" if pipeline.encoder else "sequence_length"
    total = f"past_{length} + {length}"
    if encodes and facts.encoder:
        return facts.encoder.free(name) or {0: BATCH}
    if is_cross(name) or name.startswith("encoder_"):
        free = {2 if is_cross(name) else 1: "encoder_sequence_length"}
        free = free if facts.encoder and facts.encoder.reads_tokens else {}
    elif name.startswith((PAST, PRESENT)):
        free = {} if is_replaced(name) else {2: f"past_{length}" if name.startswith(PAST) else total}
    else:
        cached = traits.cache and facts.decoder and facts.decoder.incremental
        free = {1: total if name == "attention_mask" and cached else length}
    return {} if traits.static_shape else {0: "batch_size", **free}


def _layer(depth: int, chosen: int | None) -> int:
    if not depth:
        raise GateError("Splitting needs a transformers model, which can return its hidden states. Use onnx-nocache.")
    if chosen is not None and not -depth - 1 <= chosen <= depth:
        raise GateError(f"layer = {chosen} is out of range. This model has hidden states 0 to {depth}.")
    return depth - 1 if chosen is None else chosen


def _plain_cache(given: Tensors, cross: bool) -> Cache:
    """A cache made without a config keeps every column in every layer, so one graph serves any length."""
    own, other = transformers.DynamicCache(), transformers.DynamicCache()
    for name in (name for name in given if name.endswith(".key")):
        key, value, layer = given[name], given[name.removesuffix("key") + "value"], int(name.split(".")[1])
        (other if is_cross(name) else own).update(key, value, layer)
        if is_cross(name):
            # update() has joined them to an empty tensor, which would be a copy in every step.
            other.layers[layer].keys, other.layers[layer].values = key, value
    return transformers.EncoderDecoderCache(own, other) if cross else own


def _cross(model: PreTrainedModel, given: Tensors) -> Tensors:
    """The decoder takes one step, and the tracer drops all of it that these keys and values do not need."""
    cache, ids = _plain_cache({}, cross=True), torch.ones(given["encoder_hidden_states"].shape[0], 1, dtype=torch.long)
    decode(model, {"input_ids": ids, **given}, cache, use_cache=True)
    return {PRESENT + name: tensor for name, tensor in cached_tensors(cache, True).items() if ".encoder." in name}


def _carried_state(model: PreTrainedModel, layers: int) -> Tensors:
    """Which state the stand-ins keep, by layer."""
    ids = torch.ones(_BATCH, 3, dtype=torch.long)
    with (carried := Carried({}, ids, ids.shape[1], layers)).stepping():
        decode(model, {"input_ids": ids, "attention_mask": ids}, carried, use_cache=True)
    return dict(sorted(carried.made.items(), key=lambda item: int(item[0].partition(".")[0])))


def _step(layer: int | None, source_width: int, carrying: int, model: PreTrainedModel, given: Tensors) -> Tensors:
    """`carrying` is the number of layers of a model whose state is more than keys and values; else 0."""
    feeds = {name: value for name, value in given.items() if not name.startswith(PAST)}
    pasts = {name.removeprefix(PAST): value for name, value in given.items() if name.startswith(PAST)}
    length = feeds[EMBEDS if EMBEDS in feeds else "input_ids"].shape[1]
    if not source_width and "attention_mask" not in feeds:
        feeds["attention_mask"] = torch.ones_like(feeds["input_ids"])
    elif source_width and pasts:
        # With its keys and values in the cache, cross-attention reads only the shape of the states.
        first = pasts["0.encoder.key"]
        feeds["encoder_hidden_states"] = torch.zeros(first.shape[0], first.shape[2], source_width)
    if carrying:
        with (carried := Carried(pasts, feeds["attention_mask"], length, carrying)).stepping():
            output = decode(model, feeds, carried, use_cache=True, hidden=layer is not None)
        tensors = {name: carried.made[name] for name in pasts}
    else:
        cache = _plain_cache(given, bool(source_width)) if pasts else None
        output = decode(model, feeds, cache, use_cache=cache is not None, hidden=layer is not None)
        tensors = cached_tensors(cache, bool(source_width))
    if layer is not None:
        states = output.hidden_states
        return {"logits": output.logits, "hidden": states[layer].clone(), "full_hidden": states[-1]}
    presents = {PRESENT + name: each for name, each in tensors.items() if ".encoder." not in name}
    return {"logits": output.logits, **presents}
