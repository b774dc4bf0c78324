"""A causal language model as a flat function of tensors, with optimum's names for them."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers

from exportgate.core.errors import GateError
from exportgate.graphs.ports import PAST, PRESENT
from exportgate.graphs.tracing import Traceable
from exportgate.tasks.text_generation.calling import cached_tensors, call, first_call

# No size is 0 or 1, which torch.export would take as fixed, and no two are equal.
_BATCH, _PAST = 2, 5
_NEW = {0: "batch_size", 1: "sequence_length"}
_TOTAL = "past_sequence_length + sequence_length"


class _Flat(torch.nn.Module):
    def __init__(self, model: Any, inputs: list[str], layer: int | None) -> None:
        super().__init__()
        self.model, self._inputs, self._layer = model, inputs, layer

    def forward(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        given = dict(zip(self._inputs, tensors, strict=True))
        # A cache made without a config keeps every column in every layer, so one graph serves any length.
        cache = transformers.DynamicCache() if any(name.startswith(PAST) for name in given) else None
        for layer in [int(name.split(".")[1]) for name in given if name.endswith(".key")]:
            assert cache is not None
            cache.update(given.pop(f"{PAST}{layer}.key"), given.pop(f"{PAST}{layer}.value"), layer)
        hidden = self._layer is not None
        ids = given.pop("input_ids")
        given.setdefault("attention_mask", torch.ones_like(ids))
        output = call(self.model, ids, cache, use_cache=cache is not None, output_hidden_states=hidden, **given)
        if hidden:
            return output.logits, output.hidden_states[self._layer].clone(), output.hidden_states[-1]
        return output.logits, *cached_tensors(cache).values()


def traceable(model: Any, options: Mapping[str, Any]) -> Traceable:
    first, static = first_call(model), options.get("static_shape")
    layer = _layer(model, options["layer"]) if "layer" in options else None
    cached = bool(options["cache"] and not static and first.cache is not None)
    tensors = cached_tensors(first.cache) if cached else {}
    if cached and not tensors:
        raise GateError(
            "This model's state is not plain keys and values, so it has no graph with a cache. Use onnx-nocache."
        )
    batch, length = static or (_BATCH, options["trace_length"])
    if length < 2 and not static:
        raise GateError("trace_length must be at least 2, since PyTorch takes a length of 1 to be fixed.")
    past = (_PAST if length != _PAST else _PAST + 2) if cached else 0
    example = {"input_ids": torch.ones(batch, length, dtype=torch.long)}
    if layer is None:
        example["attention_mask"] = torch.ones(batch, past + length, dtype=torch.long)
        example["position_ids"] = torch.arange(past, past + length).repeat(batch, 1)
    outputs = ["logits", *(["hidden", "full_hidden"] if layer is not None else [])]
    axes = dict.fromkeys([*example, *outputs], _NEW)
    if cached:
        axes["attention_mask"] = {0: "batch_size", 1: _TOTAL}
    for name, tensor in tensors.items():
        example[PAST + name] = torch.zeros(batch, tensor.shape[1], past, tensor.shape[3])
        axes[PAST + name] = {0: "batch_size", 2: "past_sequence_length"}
        axes[PRESENT + name] = {0: "batch_size", 2: _TOTAL}
        outputs.append(PRESENT + name)
    return Traceable(_Flat(model, list(example), layer).eval(), example, outputs, {} if static else axes)


def _layer(model: Any, chosen: int | None) -> int:
    config = getattr(model, "config", None)
    if not hasattr(config, "get_text_config"):
        raise GateError("Splitting needs a transformers model, which can return its hidden states. Use onnx-nocache.")
    depth: int = model.config.get_text_config(decoder=True).num_hidden_layers
    if chosen is not None and not -depth - 1 <= chosen <= depth:
        raise GateError(f"layer = {chosen} is out of range. This model has hidden states 0 to {depth}.")
    return depth - 1 if chosen is None else chosen
