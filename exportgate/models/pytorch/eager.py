"""A PyTorch model behind the interface of one stateful graph, which holds all of its stages.

The inputs of a call say which stage is meant: an image's token for the vision encoder, `beam_idx` for the decoder, and
neither for the encoder.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from transformers import Cache, PreTrainedModel

from exportgate.core.arrays import Array
from exportgate.graphs.signature import Graph, Port
from exportgate.metrics.comparison import OTHER_RESULT
from exportgate.models.graph.encoding import is_integer
from exportgate.models.graph.loaded_graphs import MODULE_PREFIX
from exportgate.models.graph.vision_wiring import IMAGE_TOKEN
from exportgate.models.graph.wiring import ENCODER_PREFIX
from exportgate.pipelines.calling import Output, Tensors, cached_tensors, decode, encode_all, encoder_inputs, first_step
from exportgate.pipelines.facts import DecoderFacts
from exportgate.pipelines.pipeline import DEEPSTACK, IMAGE_FEATURES, PROBABILITIES, Pipeline, Stage
from exportgate.pipelines.vision_calling import VisionEncoder, features_of
from exportgate.runtimes.base import Session

_INTEGERS = Port("int64", (None, None))
_FLOATS = Port("float32", ())
_BEAMS = Port("int64", (None,))

# Outputs that a head makes of the main output and the attention mask, by name.
DerivedOutputs = Mapping[str, Callable[[Array, Array], Array]]


def eager_graph(
    pipeline: Pipeline, model: PreTrainedModel, other_outputs: Sequence[str] = (), decoder: DecoderFacts | None = None
) -> Graph:
    """Return the signature of a model's EagerSession, with `other_outputs` beside those of its stages.

    A causal model is run once to find it, unless the facts of its `decoder` are given.
    """
    if pipeline.encoder:
        graph = _encoder_graph(pipeline, pipeline.encoder, model)
    elif decoder:
        graph = _causal_graph(pipeline, model, decoder.vocabulary, decoder.incremental)
    else:
        first = first_step(model)
        graph = _causal_graph(pipeline, model, first.logits.shape[-1], has_cache=first.cache is not None)
    return replace(graph, outputs={**graph.outputs, **dict.fromkeys(other_outputs, _FLOATS)})


def _encoder_graph(pipeline: Pipeline, encoder: Stage, model: PreTrainedModel) -> Graph:
    """Return the signature of a model that has an encoder, and may have a decoder after it."""
    prefix = ENCODER_PREFIX if pipeline.decoder else ""
    inputs = {prefix + name: _INTEGERS if is_integer(name) else _FLOATS for name in encoder_inputs(pipeline, model)}
    if pipeline.decoder:
        inputs["input_ids"] = _INTEGERS
        inputs["encoder_hidden_states"] = _FLOATS
        if "input_ids" in encoder.inputs:
            inputs["encoder_attention_mask"] = _INTEGERS
        inputs["beam_idx"] = _BEAMS
    outputs = [*(stage.output for stage in pipeline.stages), *encoder.beside, *encoder.optional]
    return Graph(inputs, dict.fromkeys(outputs, _FLOATS), files=(), stateful=bool(pipeline.decoder))


def _causal_graph(pipeline: Pipeline, model: PreTrainedModel, vocabulary: int, has_cache: bool) -> Graph:
    """Return the signature of a causal language model, which may have a vision encoder before it."""
    inputs = {"input_ids": _INTEGERS, "attention_mask": _INTEGERS, "position_ids": _INTEGERS, "beam_idx": _BEAMS}
    # The hidden states are the embeddings and then each layer's output. They may be counted from either end.
    states = _layer_count(model) + 1
    names = ["token_logprobs", "full_hidden", *(f"hidden.{index}" for index in range(-states, states))]
    if pipeline.has_vision:
        inputs[IMAGE_TOKEN] = Port("int64", (1,))
        names += [IMAGE_FEATURES, DEEPSTACK]
    outputs = {"logits": Port("float32", (None, None, vocabulary)), **dict.fromkeys(names, _FLOATS)}
    return Graph(inputs, outputs, files=(), stateful=has_cache)


def _layer_count(model: PreTrainedModel) -> int:
    """Return how many layers a language model has, or 0 for a plain module that has no config to say."""
    config = getattr(model, "config", None)
    if not config or not hasattr(config, "get_text_config"):
        return 0
    return getattr(config.get_text_config(), "num_hidden_layers", 0)


class EagerSession(Session):
    """A PyTorch model as a loaded graph. It uses its own cache, not the plain one that exports are traced with."""

    def __init__(
        self, pipeline: Pipeline, model: PreTrainedModel, taps: bool = False, derived: DerivedOutputs | None = None
    ) -> None:
        """With `taps`, each call also returns its modules' outputs, in the order in which they are computed."""
        self._pipeline = pipeline
        self._model = model
        self._derived = derived or {}
        self._cache: Cache | None = None
        self._vision_encoder = VisionEncoder(model) if pipeline.has_vision else None
        # The modules' outputs in the latest call.
        self._module_outputs: dict[str, Array] = {}
        if taps:
            for name, module in model.named_modules():
                if module is not model:
                    module.register_forward_hook(partial(self._record_output, MODULE_PREFIX + name))

    @torch.no_grad()
    def run(self, feeds: Mapping[str, Array]) -> Mapping[str, Array]:
        """Run the stage that the inputs are for, and return its outputs."""
        inputs = {name.removeprefix(ENCODER_PREFIX): torch.as_tensor(value) for name, value in feeds.items()}
        self._module_outputs.clear()
        if self._vision_encoder and IMAGE_TOKEN in inputs:
            token = int(inputs.pop(IMAGE_TOKEN))
            return self._encode_image(self._vision_encoder, token, inputs)
        if "beam_idx" not in inputs:
            return self._encode(inputs, feeds.get("attention_mask"))
        beams = inputs.pop("beam_idx")
        output = self._step(inputs, beams)
        return _StepOutputs(inputs["input_ids"], output, self._module_outputs)

    def reset(self) -> None:
        """Forget the cache."""
        self._cache = None

    def state(self) -> Mapping[str, Array]:
        """Return the cache's tensors, by names such as "0.key"."""
        return {name: tensor.numpy(force=True) for name, tensor in cached_tensors(self._cache).items()}

    def settings(self) -> Mapping[str, str]:
        """Return the device and the precision, which are always the same."""
        return {"device": "cpu", "arithmetic": "fp32"}

    def _encode_image(self, vision_encoder: VisionEncoder, token: int, pixels: Tensors) -> dict[str, Array]:
        encoded = vision_encoder.see(token, pixels)
        outputs = {name: value.numpy(force=True) for name, value in features_of(encoded).items()}
        # The decoder knows the image for as long as the caller keeps this.
        outputs[IMAGE_TOKEN] = encoded
        return outputs | self._module_outputs

    def _encode(self, inputs: Tensors, mask: Array | None) -> dict[str, Array]:
        returned = encode_all(self._pipeline, self._model, inputs)
        outputs = {name: value.numpy(force=True) for name, value in returned.items() if torch.is_tensor(value)}
        main = outputs[self._pipeline.stages[0].output]
        if mask is None:
            mask = np.ones(main.shape[:2])
        for name, derive in self._derived.items():
            if name not in outputs:
                outputs[name] = derive(main, mask)
        # The caller applies the softmax, as it does any transform.
        outputs[PROBABILITIES] = main
        return outputs | self._module_outputs

    def _step(self, inputs: Tensors, beams: torch.Tensor) -> Output:
        """Run the decoder on top of the cache, after row i has taken over the cache of row `beams[i]`."""
        if self._cache is not None and not torch.equal(beams, torch.arange(len(beams))):
            self._cache.reorder_cache(beams)
        output = decode(self._model, inputs, self._cache, use_cache=True, hidden=True)
        self._cache = output.cache
        return output

    def _record_output(self, name: str, module: torch.nn.Module, inputs: object, output: object) -> None:
        items = output if isinstance(output, tuple) else (output,)
        tensors = [item for item in items if torch.is_tensor(item)]
        if not tensors or not tensors[0].is_floating_point():
            return
        # An attention module also returns its weights. Where two results are alike (cos, sin), a graph may show either.
        alike = [tensor for tensor in tensors if tensor.shape == tensors[0].shape]
        self._module_outputs[name] = alike[-1].clone().numpy(force=True)
        if len(alike) > 1:
            self._module_outputs[name + OTHER_RESULT] = alike[-2].clone().numpy(force=True)


class _StepOutputs(dict[str, Array]):
    """A decoder's outputs for one step. The costly ones are made only when they are asked for."""

    def __init__(self, ids: torch.Tensor, output: Output, module_outputs: Mapping[str, Array]) -> None:
        super().__init__(module_outputs, logits=output.logits.numpy(force=True))
        self._ids = ids
        self._output = output

    def __missing__(self, name: str) -> Array:
        if name == PROBABILITIES:
            # The caller applies the softmax, as it does any transform.
            return self["logits"]
        if name == "token_logprobs":
            logprobs = self._output.logits[:, :-1].log_softmax(-1)
            next_ids = self._ids[:, 1:, None]
            return logprobs.gather(-1, next_ids)[..., 0].numpy(force=True)
        index = -1 if name == "full_hidden" else int(name.partition(".")[2])
        return self._output.hidden_states[index].numpy(force=True)
