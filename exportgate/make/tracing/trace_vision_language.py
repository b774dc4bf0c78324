"""The stages of a vision-language pipeline: a vision encoder, a token embedding, and a decoder of embeddings."""

from dataclasses import replace
from functools import partial

import torch
from transformers import PreTrainedModel

from exportgate.make.patches import vision
from exportgate.make.tracing.trace_decoder import CausalStep, causal_axes, prepare_causal_step
from exportgate.make.tracing.traceable import EXAMPLE_BATCH, FreeAxes, Traceable, TraceRequest, make_traceable
from exportgate.pipelines import vision_calling
from exportgate.pipelines.calling import Tensors
from exportgate.pipelines.facts import BATCH, LENGTH, VisionFacts
from exportgate.pipelines.pipeline import DEEPSTACK, EMBEDS, IMAGE_TOKEN_COUNT

_EMBEDDING_EXAMPLE_LENGTH = 3
# A position on a grid has a frame, a row and a column.
_GRID_AXES = 3


def vision_language_stages(request: TraceRequest) -> dict[str, Traceable]:
    """Return the vision encoder, the token embedding and the decoder, by their roles."""
    model = request.model
    facts = request.facts.vision
    assert facts
    step, token_example = prepare_causal_step(request)
    vision_encoder = _vision_encoder_stage(model, facts)
    embedding = _embedding_stage(model)

    def free_axes(port: str) -> FreeAxes:
        if port == "position_ids" and facts.on_grid:
            return {1: BATCH, 2: LENGTH}
        return causal_axes(request, port)

    example = _example_with_embeddings(model, facts, token_example)
    decoder, _outputs = make_traceable(model, partial(_step_from_embeddings, step), example, free_axes)
    return {"vision": vision_encoder, "embed": embedding, "model": decoder}


def _vision_encoder_stage(model: PreTrainedModel, facts: VisionFacts) -> Traceable:
    """Return the vision encoder, which takes one image in each call and gives a row for each of its tokens."""
    vision.patch(vision_calling.tower_of(model))
    token_count_varies = len({image.count for image in facts.images}) > 1

    def free_axes(port: str) -> FreeAxes:
        if port in facts.inputs:
            return {axis: f"{port}_{axis}" for axis in facts.inputs[port].free}
        if token_count_varies:
            return {0: "image_tokens"}
        return {}

    example = {name: torch.from_numpy(each.example()) for name, each in facts.inputs.items()}
    stage, outputs = make_traceable(model, _image_features, example, free_axes)
    if IMAGE_TOKEN_COUNT in outputs:
        # Its features are padded to one number of rows.
        return replace(stage, axes={**stage.axes, **{name: {} for name in outputs}})
    return stage


def _image_features(model: PreTrainedModel, inputs: Tensors) -> Tensors:
    return vision_calling.features_of(vision_calling.see(model, inputs))


def _embedding_stage(model: PreTrainedModel) -> Traceable:
    example = {"input_ids": torch.ones(EXAMPLE_BATCH, _EMBEDDING_EXAMPLE_LENGTH, dtype=torch.long)}
    stage, _outputs = make_traceable(model, vision_calling.embed, example, lambda port: {0: BATCH, 1: LENGTH})
    return stage


def _example_with_embeddings(model: PreTrainedModel, facts: VisionFacts, token_example: Tensors) -> Tensors:
    """Return a causal decoder's example with embeddings in place of its tokens, and the inputs that images need."""
    example = vision_calling.embed(model, token_example)
    for name, tensor in token_example.items():
        if name != "input_ids":
            example[name] = tensor
    if facts.on_grid:
        example["position_ids"] = token_example["position_ids"].repeat(_GRID_AXES, 1, 1)
    # This decoder has to be told which tokens are an image's.
    if facts.typed:
        example["token_type_ids"] = torch.zeros_like(token_example["input_ids"])
    # This decoder adds further image features to that many of its first layers. They come side by side in one input.
    if facts.deepstack:
        example[DEEPSTACK] = example[EMBEDS].repeat(1, 1, facts.deepstack)
    return example


def _step_from_embeddings(step: CausalStep, model: PreTrainedModel, inputs: Tensors) -> Tensors:
    with vision_calling.taking_embeddings(model, inputs) as feeds:
        return step(model, feeds)
