"""These models as flat functions of tensors, with optimum's names for them.

With a cache there are three: the encoder; cross-attention's keys and values, worked out once from the encoder's states;
and a decoder that takes those for any number of steps. No two of them hold the same layer.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers

from exportgate.core.errors import GateError
from exportgate.graphs.ports import PAST, PRESENT, is_cross
from exportgate.graphs.tracing import Traceable
from exportgate.tasks.encoding.calling import decode, decoder_cache, encode, encoder_inputs, input_shape
from exportgate.tasks.encoding.kinds import Kind

Tensors = dict[str, torch.Tensor]
# No size is 0 or 1, which torch.export would take as fixed, and no two are equal.
_BATCH = 2


class _Flat(torch.nn.Module):
    def __init__(self, model: Any, inputs: list[str], function: Callable[[Any, Tensors], Tensors]) -> None:
        super().__init__()
        self.model, self._inputs, self._function = model, inputs, function

    def forward(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(self._function(self.model, dict(zip(self._inputs, tensors, strict=True))).values())


@torch.no_grad()
def traceables(kind: Kind, model: Any, options: Mapping[str, Any]) -> dict[str, Traceable]:
    if (length := options["trace_length"]) < 2:
        raise GateError("trace_length must be at least 2, since PyTorch takes a length of 1 to be fixed.")
    text = kind.reads == "text"

    def flat(function: Callable[[Any, Tensors], Tensors], example: Tensors, decoder: bool) -> Traceable:
        outputs = list(function(model, dict(example)))
        axes = {name: _axes(name, kind, decoder) for name in (*example, *outputs)}
        return Traceable(_Flat(model, list(example), function).eval(), example, outputs, axes)

    shape, dtype = ((length + 4,), torch.long) if text else (input_shape(kind, model), torch.float32)
    source = {name: torch.ones(_BATCH, *shape, dtype=dtype) for name in encoder_inputs(kind, model)}
    encoder = flat(lambda model, given: {kind.output: encode(kind, model, given)}, source, decoder=False)
    if kind.head != "decoder":
        return {"model.onnx": encoder}
    states = {"encoder_hidden_states": encode(kind, model, source)}
    step = {"input_ids": torch.ones(_BATCH, length, dtype=torch.long)}
    step |= {"encoder_attention_mask": source["attention_mask"].clone()} if text else {}
    if not options["cache"]:
        return {"encoder_model.onnx": encoder, "decoder_model.onnx": flat(_uncached, step | states, decoder=True)}
    cache = _empty_cache()
    decode(model, torch.ones(_BATCH, length + 2, dtype=torch.long), states["encoder_hidden_states"], None, cache, True)
    past = {PAST + name: tensor.contiguous() for name, tensor in decoder_cache(cache).items()}
    width = states["encoder_hidden_states"].shape[-1]
    return {
        "encoder_model.onnx": encoder,
        "cross_attention_model.onnx": flat(_cross, states, decoder=True),
        "decoder_model.onnx": flat(lambda model, given: _cached(model, given, width), step | past, decoder=True),
    }


def _axes(name: str, kind: Kind, decoder: bool) -> dict[int, str]:
    if name.startswith((PAST, PRESENT)) and not is_cross(name):
        grown = " + decoder_sequence_length" if name.startswith(PRESENT) else ""
        return {0: "batch_size", 2: f"past_decoder_sequence_length{grown}"}
    if decoder and name in ("input_ids", "logits"):
        return {0: "batch_size", 1: "decoder_sequence_length"}
    if kind.reads != "text" or name == "logits":
        return {0: "batch_size"}
    return {0: "batch_size", 2 if is_cross(name) else 1: "encoder_sequence_length" if decoder else "sequence_length"}


def _empty_cache() -> Any:
    return transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())


def _uncached(model: Any, given: Tensors) -> Tensors:
    mask = given.get("encoder_attention_mask")
    return {"logits": decode(model, given["input_ids"], given["encoder_hidden_states"], mask, None, False).logits}


def _cross(model: Any, given: Tensors) -> Tensors:
    """The decoder takes one step, and the tracer drops all of it that these keys and values do not need."""
    states, cache = given["encoder_hidden_states"], _empty_cache()
    decode(model, torch.ones(states.shape[0], 1, dtype=torch.long), states, None, cache, True)
    return {PRESENT + name: tensor for name, tensor in decoder_cache(cache).items() if ".encoder." in name}


def _cached(model: Any, given: Tensors, width: int) -> Tensors:
    own, cross = transformers.DynamicCache(), transformers.DynamicCache()
    for name in [name for name in given if name.endswith(".key")]:
        key, value, layer = given[name], given[name.removesuffix("key") + "value"], int(name.split(".")[1])
        (cross if is_cross(name) else own).update(key, value, layer)
        if is_cross(name):
            # update() has joined them to an empty tensor, which would be a copy in every step.
            cross.layers[layer].keys, cross.layers[layer].values = key, value
    cache, first = transformers.EncoderDecoderCache(own, cross), given[f"{PAST}0.encoder.key"]
    # With its keys and values in the cache, cross-attention reads only the shape of the states.
    states = torch.zeros(first.shape[0], first.shape[2], width)
    logits = decode(model, given["input_ids"], states, given.get("encoder_attention_mask"), cache, True).logits
    return {"logits": logits} | {PRESENT + k: v for k, v in decoder_cache(cache).items() if ".decoder." in k}
