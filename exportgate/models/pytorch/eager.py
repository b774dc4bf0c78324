"""A PyTorch model behind the interface of one stateful graph, which holds all of its stages."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from transformers import Cache, PreTrainedModel

from exportgate.core.arrays import Array
from exportgate.graphs.signature import Graph, Port
from exportgate.metrics.comparison import OTHER_RESULT
from exportgate.models.graph.encoding import is_integer
from exportgate.models.graph.vision_wiring import IMAGE_TOKEN
from exportgate.models.graph.wiring import SOURCE
from exportgate.pipelines.calling import Output, cached_tensors, decode, encode_all, encoder_inputs, first_step
from exportgate.pipelines.pipeline import DEEPSTACK, IMAGE_FEATURES, PROBABILITIES, Pipeline
from exportgate.pipelines.vision_calling import VisionEncoder, features_of
from exportgate.runtimes.base import Session

_IDS, _FLOATS = Port("int64", (None, None)), Port("float32", ())


# Outputs that a head makes of the main one and the mask, by name.
Derived = Mapping[str, Callable[[Array, Array], Array]]


def eager_graph(pipeline: Pipeline, model: PreTrainedModel, others: Sequence[str] = ()) -> Graph:
    inputs, outputs, stateful = {}, {stage.output: _FLOATS for stage in pipeline.stages}, bool(pipeline.decoder)
    if pipeline.encoder:
        text, names = "input_ids" in pipeline.encoder.inputs, encoder_inputs(pipeline, model)
        inputs = {SOURCE * stateful + name: _IDS if is_integer(name) else _FLOATS for name in names}
        outputs |= dict.fromkeys((*pipeline.encoder.beside, *pipeline.encoder.optional), _FLOATS)
        context = {"encoder_hidden_states": _FLOATS, **({"encoder_attention_mask": _IDS} if text else {})}
    else:
        first, config = first_step(model), getattr(model, "config", None)
        text_config = config.get_text_config() if config and hasattr(config, "get_text_config") else None
        depth, stateful = getattr(text_config, "num_hidden_layers", 0), first.cache is not None
        others = [
            *others,
            "token_logprobs",
            "full_hidden",
            *(f"hidden.{layer}" for layer in range(-depth - 1, depth + 1)),
        ]
        outputs = {"logits": Port("float32", (None, None, first.logits.shape[-1]))}
        context = {"attention_mask": _IDS, "position_ids": _IDS}
    if pipeline.decoder:
        inputs |= {"input_ids": _IDS, **context, "beam_idx": Port("int64", (None,))}
    if pipeline.has_vision:
        inputs, others = inputs | {IMAGE_TOKEN: Port("int64", (1,))}, [*others, IMAGE_FEATURES, DEEPSTACK]
    return Graph(inputs, outputs | dict.fromkeys(others, _FLOATS), files=(), stateful=stateful)


class EagerSession(Session):
    """It uses the cache that the model makes for itself, not the plain one that exports are traced with."""

    def __init__(
        self, pipeline: Pipeline, model: PreTrainedModel, taps: bool = False, derived: Derived | None = None
    ) -> None:
        """With `taps`, each call also returns its modules' outputs, in the order in which they are computed."""
        self._pipeline, self._model, self._derived = pipeline, model, derived or {}
        self._cache: Cache | None = None
        self._vision_encoder = VisionEncoder(model) if pipeline.has_vision else None
        self._tapped: dict[str, Array] = {}
        for name, module in list(model.named_modules())[1:] if taps else ():
            module.register_forward_hook(partial(self._tap, f"module {name}"))

    @torch.no_grad()
    def run(self, feeds: Mapping[str, Array]) -> Mapping[str, Array]:
        given = {name.removeprefix(SOURCE): torch.from_numpy(value) for name, value in feeds.items()}
        self._tapped.clear()
        if self._vision_encoder and IMAGE_TOKEN in given:
            held = self._vision_encoder.see(int(given.pop(IMAGE_TOKEN)), given)
            return (
                {name: value.numpy() for name, value in features_of(held).items()} | {IMAGE_TOKEN: held} | self._tapped
            )
        if (beams := given.pop("beam_idx", None)) is None:
            found = {
                k: v.numpy() for k, v in encode_all(self._pipeline, self._model, given).items() if torch.is_tensor(v)
            }
            main = found[self._pipeline.stages[0].output]
            mask = feeds.get("attention_mask", np.ones(main.shape[:2]))
            return (
                found
                | {name: make(main, mask) for name, make in self._derived.items() if name not in found}
                | {PROBABILITIES: main}
                | self._tapped
            )
        return _Outputs(given["input_ids"], self._step(given, beams), self._tapped)

    def reset(self) -> None:
        self._cache = None

    def state(self) -> Mapping[str, Array]:
        return {name: tensor.numpy() for name, tensor in cached_tensors(self._cache).items()}

    def settings(self) -> Mapping[str, str]:
        return {"device": "cpu", "arithmetic": "fp32"}

    def _step(self, given: Mapping[str, torch.Tensor], beams: torch.Tensor) -> Output:
        if self._cache is not None and not torch.equal(beams, torch.arange(len(beams))):
            self._cache.reorder_cache(beams)
        output = decode(self._model, given, self._cache, use_cache=True, hidden=True)
        self._cache = output.cache
        return output

    def _tap(self, name: str, module: torch.nn.Module, inputs: object, output: object) -> None:
        # An attention module also returns its weights. Where two results are alike (cos, sin), a graph may show either.
        results = [item for item in (output if isinstance(output, tuple) else [output]) if torch.is_tensor(item)]
        if results and results[0].is_floating_point():
            alike = [item for item in results if item.shape == results[0].shape]
            for key, item in zip((name, name + OTHER_RESULT), alike[::-1], strict=False):
                self._tapped[key] = item.clone().numpy()


class _Outputs(dict[str, Array]):
    """Makes the costly outputs only when they are asked for."""

    def __init__(self, ids: torch.Tensor, output: Output, tapped: Mapping[str, Array]) -> None:
        super().__init__(tapped, logits=output.logits.numpy())
        self._ids, self._output = ids, output

    def __missing__(self, name: str) -> Array:
        if name == PROBABILITIES:
            # The loop applies the softmax, as it does any transform.
            return self["logits"]
        if name == "token_logprobs":
            return self._output.logits[:, :-1].log_softmax(-1).gather(-1, self._ids[:, 1:, None])[..., 0].numpy()
        return self._output.hidden_states[-1 if name == "full_hidden" else int(name.partition(".")[2])].numpy()
