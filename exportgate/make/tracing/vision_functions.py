"""What the tracer needs of a vision-language model, beside what any causal model has."""

from collections.abc import Iterator, Mapping
from functools import partial

import torch
from transformers import PreTrainedModel

from exportgate.make.patches import vision
from exportgate.pipelines import vision_calling
from exportgate.pipelines.calling import Function, Tensors
from exportgate.pipelines.facts import VisionFacts
from exportgate.pipelines.pipeline import DEEPSTACK, EMBEDS, IMAGE_FEATURES, PER_LAYER

Axes = Mapping[str, Mapping[int, str]]


def vision_stages(model: PreTrainedModel, facts: VisionFacts) -> Iterator[tuple[str, Function, Tensors, Axes]]:
    """Each one's role, function, example, and free axes. The tower takes one image in each call."""
    vision.patch(vision_calling.tower_of(model))
    example = {name: torch.from_numpy(each.example()) for name, each in facts.inputs.items()}
    axes = {name: {axis: f"{name}_{axis}" for axis in each.free} for name, each in facts.inputs.items()}
    tokens = {0: "image_tokens"} if len({image.count for image in facts.images}) > 1 else {}
    yield "vision", _features, example, axes | dict.fromkeys((IMAGE_FEATURES, DEEPSTACK), tokens)
    axes = {name: {0: "batch_size", 1: "sequence_length"} for name in ("input_ids", EMBEDS, PER_LAYER)}
    yield "embed", vision_calling.embed, {"input_ids": torch.ones(2, 3, dtype=torch.long)}, axes


def embedded(model: PreTrainedModel, facts: VisionFacts, example: Tensors) -> dict[str, torch.Tensor]:
    """A causal decoder's example, with embeddings in place of its tokens."""
    ids, positions = example["input_ids"], example["position_ids"]
    found = vision_calling.embed(model, example) | {
        name: value for name, value in example.items() if name != "input_ids"
    }
    found |= {"position_ids": positions.repeat(3, 1, 1)} if facts.on_grid else {}
    found |= {"token_type_ids": torch.zeros_like(ids)} if facts.typed else {}
    return found | ({DEEPSTACK: found[EMBEDS].repeat(1, 1, facts.deepstack)} if facts.deepstack else {})


def from_embeddings(step: Function) -> Function:
    return partial(_from_embeddings, step)


def _from_embeddings(step: Function, model: PreTrainedModel, given: Tensors) -> Tensors:
    with vision_calling.taking_embeddings(model, given) as feeds:
        return step(model, feeds)


def _features(model: PreTrainedModel, given: Tensors) -> Tensors:
    return vision_calling.features_of(vision_calling.see(model, given))
