"""Reads the facts of a vision-language model's images. This runs in a worker."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError, summarise
from exportgate.pipelines import calling, vision_calling
from exportgate.pipelines.facts import PromptImage, Samples, TowerInput, VisionFacts
from exportgate.pipelines.image_tokens import grid_offsets, placed, with_features
from exportgate.pipelines.pipeline import DEEPSTACK, EMBEDS, Pipeline
from exportgate.pipelines.token_plan import PAD
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.config_files import model_config
from exportgate.tasks.modalities.chat_processor import prompt
from exportgate.tasks.modalities.chats import image_of

_OF_TEXT = ("input_ids", "attention_mask", *vision_calling.TOKEN_TYPES)
# Two ways to the same logits in fp32 differ by less than this share of their size.
_NOISE = 1e-3


def study_vision(model: PreTrainedModel, processor: Any, samples: Samples) -> VisionFacts:
    if "mm_encoder_outputs" not in inspect.signature(model.forward).parameters:
        raise _unsupported(model, "it does not put its images' features among its embeddings")
    drawn = [image for image in samples.images if not image.item.own]
    placeholder, embeds = (
        vision_calling.placeholder_of(model),
        vision_calling.embed(model, {"input_ids": torch.tensor([[1]])})[EMBEDS],
    )
    assert placeholder is not None
    on_grid = hasattr(model.base_model, "get_rope_index")
    inputs = _inputs(model, [prompt(processor, [image_of(image.item, None)], "") for image in drawn])
    facts = VisionFacts(samples.images, inputs, placeholder, samples.passage[-1], embeds.shape[-1], on_grid)
    try:
        return _as_transformers_does(model, processor, facts, drawn[1::-1])
    except (ValueError, TypeError, RuntimeError, IndexError, AttributeError) as error:
        raise _unsupported(model, f"it does not run as three graphs ({summarise(error, 160)})") from None


def graph_parts(model: PreTrainedModel) -> list[list[torch.nn.Module]]:
    """A head is rightly a copy of the embedding that it is tied to, since the two are in different graphs."""
    parts = [part for name, part in model.base_model.named_children() if "audio" not in name]
    return [parts, *([[head]] if (head := model.get_output_embeddings()) else [])]


def other_towers(pipeline: Pipeline, checkpoint: Checkpoint) -> Iterator[str]:
    """Notes of the towers that a language model's checkpoint has, and that its task does not export."""
    config = {} if pipeline.encoder else model_config(checkpoint.folder) or {}
    if config.get("vision_config") is not None and not pipeline.has_vision:
        yield 'its vision tower is not checked: task = "image-text-to-text" includes it'
    if config.get("audio_config") is not None:
        yield "its audio tower is not checked: no task includes it"


def _inputs(model: PreTrainedModel, made: Sequence[dict[str, Array]]) -> dict[str, TowerInput]:
    """An axis is free if its size differs between images."""
    first, *accepted = inspect.signature(vision_calling.tower_of(model).get_image_features).parameters
    names = [name for name in made[0] if name not in _OF_TEXT]
    main, found = first if first in names else names[0], {}
    for name in (main, *(name for name in accepted if name in names)):
        value = np.asarray(made[0][name])
        free = tuple(axis for axis in range(value.ndim) if len({np.shape(each[name])[axis] for each in made}) > 1)
        values = [0.1] if value.dtype.kind == "f" else np.unique(value) if value.min() == value.max() else value.ravel()
        dtype = "float32" if value.dtype.kind == "f" else "bool" if value.dtype == bool else "int64"
        found[name] = TowerInput(value.shape, free, dtype, tuple(map(float, values)))
    return found


def _as_transformers_does(
    model: PreTrainedModel, processor: Any, facts: VisionFacts, images: Sequence[PromptImage]
) -> VisionFacts:
    """The facts under which our three stages give the logits of one plain call, on a prompt with two images.

    Both sides of a comparison get their positions and token types from our loop, so only this holds it to the model.
    """
    given = prompt(processor, [image_of(image.item, None) for image in images], "What is here?", "pt")
    expected, ids = model(**given, use_cache=False), given["input_ids"]
    tokens = ids.numpy().copy()
    tokens[tokens == facts.placeholder] = [image.token for image in images for _ in range(image.count)]
    wide = torch.cat(list(vision_calling.features_of(expected.image_outputs).values()), dim=1).numpy()
    parts = np.split(wide, np.cumsum([image.count for image, _ in placed(tokens[0], facts)])[:-1])
    facts = replace(facts, deepstack=wide.shape[1] // facts.width - 1)
    feeds = vision_calling.embed(model, given) | {"attention_mask": torch.ones_like(ids)}
    embeds = np.pad(feeds[EMBEDS].numpy(), ((0, 0), (0, 0), (0, facts.deepstack * facts.width)))
    merged = with_features(embeds, tokens, {each.token: part for each, part in zip(images, parts, strict=True)}, facts)
    positions = np.arange(ids.shape[1])[None] + (grid_offsets(tokens, facts) if facts.on_grid else 0)
    values = {EMBEDS: merged[..., : facts.width], "position_ids": positions}
    values |= {DEEPSTACK: merged[..., facts.width :]} if facts.deepstack else {}
    feeds |= {name: torch.from_numpy(value) for name, value in values.items()}
    errors = {}
    for typed in (False, True):
        types = {"token_type_ids": torch.from_numpy(tokens < PAD).long()} if typed else {}
        with vision_calling.taking_embeddings(model, feeds | types) as arguments:
            logits = calling.decode(model, arguments, None, use_cache=False).logits
        errors[typed] = float((logits - expected.logits).abs().max() / expected.logits.std())
    if not (best := min(errors.values())) < _NOISE:
        raise _unsupported(model, f"it puts images into a prompt in a way of its own (logits differ by {best:.2g})")
    return replace(facts, typed=errors[True] < errors[False])


def _unsupported(model: PreTrainedModel, why: str) -> GateError:
    return GateError(f"{type(model).__name__} is not supported for image-text-to-text: {why}.")
