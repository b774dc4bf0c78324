"""Reads the facts of how a vision-language model takes images. This runs in a worker."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError, summarise
from exportgate.pipelines import calling, vision_calling
from exportgate.pipelines.calling import Tensors
from exportgate.pipelines.facts import PromptImage, Samples, TowerInput, VisionFacts
from exportgate.pipelines.image_tokens import grid_offsets, placed, with_features
from exportgate.pipelines.pipeline import DEEPSTACK, EMBEDS, Pipeline
from exportgate.pipelines.token_plan import PAD
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.config_files import model_config
from exportgate.tasks.modalities.chat_processor import prompt
from exportgate.tasks.modalities.chats import image_of

# The outputs of a processor that are about the prompt's text. The rest are about its images.
_TEXT_INPUTS = ("input_ids", "attention_mask", *vision_calling.TOKEN_TYPES)
# Two ways to the same logits in fp32 differ by less than this share of their size.
_FP32_NOISE = 1e-3


def study_vision(model: PreTrainedModel, processor: Any, samples: Samples) -> VisionFacts:
    """Return how a model takes images. It raises a GateError if the model cannot be run as our three stages."""
    if "mm_encoder_outputs" not in inspect.signature(model.forward).parameters:
        raise _unsupported(model, "it does not put its images' features among its embeddings")
    placeholder = vision_calling.placeholder_of(model)
    one_embedding = vision_calling.embed(model, {"input_ids": torch.tensor([[1]])})[EMBEDS]
    assert placeholder is not None
    builtin = [image for image in samples.images if not image.item.own]
    processed = [prompt(processor, [image_of(image.item, None)], "") for image in builtin]
    facts = VisionFacts(
        images=samples.images,
        inputs=_encoder_inputs(model, processed),
        placeholder=placeholder,
        filler=samples.passage[-1],
        width=one_embedding.shape[-1],
        on_grid=hasattr(model.base_model, "get_rope_index"),
    )
    two_images = list(reversed(builtin[:2]))
    try:
        return _fitted_to_plain_call(model, processor, facts, two_images)
    except (ValueError, TypeError, RuntimeError, IndexError, AttributeError) as error:
        raise _unsupported(model, f"it does not run as three graphs ({summarise(error, 160)})") from None


def notes_on_other_towers(pipeline: Pipeline, checkpoint: Checkpoint) -> list[str]:
    """Return notes of the towers that a language model's checkpoint has, and that its task does not export."""
    if pipeline.encoder:
        return []
    config = model_config(checkpoint.folder) or {}
    notes = []
    if config.get("vision_config") is not None and not pipeline.has_vision:
        notes.append('its vision tower is not checked: task = "image-text-to-text" includes it')
    if config.get("audio_config") is not None:
        notes.append("its audio tower is not checked: no task includes it")
    return notes


def _unsupported(model: PreTrainedModel, why: str) -> GateError:
    return GateError(f"{type(model).__name__} is not supported for image-text-to-text: {why}.")


# The vision encoder's inputs.


def _encoder_inputs(model: PreTrainedModel, processed: Sequence[dict[str, Array]]) -> dict[str, TowerInput]:
    """Return the vision encoder's inputs, the main one first, from what the processor made of several images."""
    first_parameter, *other_parameters = inspect.signature(vision_calling.tower_of(model).get_image_features).parameters
    made = [name for name in processed[0] if name not in _TEXT_INPUTS]
    main = first_parameter if first_parameter in made else made[0]
    names = [main, *(name for name in other_parameters if name in made)]
    return {name: _describe_input([np.asarray(outputs[name]) for outputs in processed]) for name in names}


def _describe_input(examples: Sequence[Array]) -> TowerInput:
    """Return one input as it is for the first image. An axis is free if its size differs between images."""
    first = examples[0]
    free = tuple(axis for axis in range(first.ndim) if len({example.shape[axis] for example in examples}) > 1)
    if first.dtype.kind == "f":
        # These are pixels, and any value will do for them.
        return TowerInput(first.shape, free, "float32", (0.1,))
    dtype = "bool" if first.dtype == bool else "int64"
    values = first.ravel()
    if values.min() == values.max():
        values = values[:1]
    return TowerInput(first.shape, free, dtype, tuple(float(value) for value in values))


# Our three stages against one plain call.


def _fitted_to_plain_call(
    model: PreTrainedModel, processor: Any, facts: VisionFacts, images: Sequence[PromptImage]
) -> VisionFacts:
    """Return the facts under which our three stages give the logits of one plain call, on a prompt with these images.

    Both sides of a comparison get their positions and token types from our code, so only this holds it to the model.
    """
    inputs = prompt(processor, [image_of(image.item, None) for image in images], "What is here?", "pt")
    expected = model(**inputs, use_cache=False)
    tokens = inputs["input_ids"].numpy().copy()
    tokens[tokens == facts.placeholder] = [image.token for image in images for _ in range(image.count)]
    # Each row has an image token's embedding, and then what is added to each of the first layers.
    features = torch.cat(list(vision_calling.features_of(expected.image_outputs).values()), dim=1).numpy()
    facts = replace(facts, deepstack=features.shape[1] // facts.width - 1)

    counts = [image.count for image, _ in placed(tokens[0], facts)]
    parts = np.split(features, np.cumsum(counts)[:-1])
    features_by_token = {image.token: part for image, part in zip(images, parts, strict=True)}
    feeds = _decoder_feeds(model, inputs, tokens, features_by_token, facts)

    token_types = torch.from_numpy(tokens < PAD).long()
    untyped_error = _logits_error(model, feeds, expected.logits)
    typed_error = _logits_error(model, feeds | {"token_type_ids": token_types}, expected.logits)
    error = min(untyped_error, typed_error)
    # An error that is NaN must fail too.
    if not error < _FP32_NOISE:
        raise _unsupported(model, f"it puts images into a prompt in a way of its own (logits differ by {error:.2g})")
    return replace(facts, typed=typed_error < untyped_error)


def _decoder_feeds(
    model: PreTrainedModel, inputs: Tensors, tokens: Array, features: dict[int, Array], facts: VisionFacts
) -> dict[str, torch.Tensor]:
    """Return the decoder's inputs for a prompt, as our stages make them. `tokens` has each image's own token."""
    width = facts.width
    feeds = dict(vision_calling.embed(model, inputs))
    feeds["attention_mask"] = torch.ones_like(inputs["input_ids"])

    widened = np.pad(feeds[EMBEDS].numpy(), ((0, 0), (0, 0), (0, facts.deepstack * width)))
    merged = with_features(widened, tokens, features, facts)
    feeds[EMBEDS] = torch.from_numpy(merged[..., :width])
    if facts.deepstack:
        feeds[DEEPSTACK] = torch.from_numpy(merged[..., width:])

    positions = np.arange(tokens.shape[1])[None]
    if facts.on_grid:
        positions = positions + grid_offsets(tokens, facts)
    feeds["position_ids"] = torch.from_numpy(positions)
    return feeds


def _logits_error(model: PreTrainedModel, feeds: Tensors, expected: torch.Tensor) -> float:
    """Return the largest error of the decoder's logits for some inputs, as a share of the expected ones' spread."""
    with vision_calling.taking_embeddings(model, feeds) as arguments:
        logits = calling.decode(model, arguments, None, use_cache=False).logits
    return float((logits - expected).abs().max() / expected.std())
