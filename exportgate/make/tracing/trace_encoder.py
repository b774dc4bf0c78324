"""The stage of an encoder: the whole of an encoder-only pipeline, and the first stage of an encoder-decoder."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from transformers import PreTrainedModel

from exportgate.make.patches import apply_common_patches
from exportgate.make.tracing.traceable import (
    EXAMPLE_BATCH,
    FreeAxes,
    StageModule,
    Traceable,
    TraceRequest,
    make_traceable,
    static_sizes,
)
from exportgate.models.graph.encoding import plain_feeds
from exportgate.pipelines.calling import Tensors, encode_all
from exportgate.pipelines.facts import BATCH, LENGTH, TEXTS, EncoderFacts, Facts, Samples
from exportgate.pipelines.items import MediaItem
from exportgate.pipelines.pipeline import Pipeline
from exportgate.tasks.heads.sentence_modules import OUTPUT as SENTENCE_EMBEDDING

# How much longer an encoder's example is than a decoder's, so that it differs from the decoder's past too.
_EXTRA_LENGTH = 4
# How many texts the example compares with an image, in a model like CLIP.
_EXAMPLE_TEXTS = 3
# The first free axis of an image or a recording is this many times the least that the model takes.
_MEDIA_SCALE = 4


def encoder_stages(request: TraceRequest) -> dict[str, Traceable]:
    """Return the one stage of an encoder-only pipeline, by its role."""
    assert request.pipeline.encoder
    apply_common_patches(request.model)
    encoder, _states = encoder_stage(request)
    # The task's head has added a sentence-transformers model's pooling and later modules under this name.
    if hasattr(request.model, "sentence"):
        encoder = _with_sentence_embedding(encoder, request.model)
    if request.traits.static_shape:
        encoder = replace(encoder, axes={})
    return {request.pipeline.encoder.role: encoder}


def encoder_stage(request: TraceRequest) -> tuple[Traceable, torch.Tensor]:
    """Return the pipeline's encoder, and its main output for the example."""
    stage = request.pipeline.encoder
    facts = request.facts.encoder
    assert stage
    assert facts
    example = encoder_example(request.facts, request.length + _EXTRA_LENGTH, request.traits.static_shape)
    encode = partial(_encode, request.pipeline, (stage.output, *facts.beside))
    encoder, outputs = make_traceable(request.model, encode, example, partial(_free_axes, facts))
    return encoder, outputs[stage.output]


def encoder_example(facts: Facts, length: int, static_shape: Sequence[int] | None = None) -> dict[str, torch.Tensor]:
    """Return inputs to trace an encoder with: of the `static_shape`, or else small ones with `length` tokens."""
    assert facts.encoder
    sizes = {BATCH: EXAMPLE_BATCH, LENGTH: length, TEXTS: _EXAMPLE_TEXTS}
    sizes |= _media_sizes(facts.encoder, facts.samples)
    if static_shape:
        sizes |= static_sizes(static_shape, facts.encoder.free_axes)
    return {name: torch.from_numpy(value) for name, value in plain_feeds(facts.encoder, sizes).items()}


def _media_sizes(facts: EncoderFacts, samples: Samples) -> dict[str, int]:
    """Return a size for each free axis of an image or a recording. They are small, since the example is really run."""
    sample = samples.builtin[0]
    if not isinstance(sample, MediaItem) or not sample.size:
        return {}
    main_input = next(iter(facts.shapes))
    axes_after_batch = list(facts.free(main_input).values())[1:]
    return {name: sample.least * (_MEDIA_SCALE + index) for index, name in enumerate(axes_after_batch)}


def _free_axes(facts: EncoderFacts, port: str) -> FreeAxes:
    return facts.free(port) or {0: BATCH}


def _encode(pipeline: Pipeline, output_names: tuple[str, ...], model: PreTrainedModel, inputs: Tensors) -> Tensors:
    outputs = encode_all(pipeline, model, inputs)
    return {name: outputs[name] for name in output_names}


def _with_sentence_embedding(encoder: Traceable, model: PreTrainedModel) -> Traceable:
    """Return the stage of a sentence-transformers model, which has its pooled vector as one more output."""
    outputs = [*encoder.outputs, SENTENCE_EMBEDDING]
    module = StageModule(model, list(encoder.example), partial(_call_whole_model, outputs)).eval()
    axes = {**encoder.axes, SENTENCE_EMBEDDING: {0: BATCH}}
    return replace(encoder, module=module, outputs=outputs, axes=axes)


def _call_whole_model(output_names: list[str], model: PreTrainedModel, inputs: Tensors) -> Tensors:
    outputs = model(**inputs, return_dict=True)
    return {name: outputs[name] for name in output_names}
