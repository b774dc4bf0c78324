"""A vision-language model's stages in PyTorch. The reference and the tracer both call these."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock
from weakref import WeakValueDictionary

import torch
from transformers import PreTrainedModel
from transformers.modeling_outputs import MoeModelOutputWithPast
from transformers.utils import ModelOutput

from exportgate.pipelines.pipeline import DEEPSTACK, EMBEDS, IMAGE_FEATURES, IMAGE_TOKEN_COUNT, PER_LAYER
from exportgate.pipelines.token_plan import PAD

Tensors = Mapping[str, torch.Tensor]
# A model's names for the input that tells an image's tokens from text.
TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")


def placeholder_of(model: PreTrainedModel) -> int | None:
    """Return the id that stands for an image's places in the model's prompts, if it has one."""
    return getattr(model.config, "image_token_id", None)


def tower_of(model: PreTrainedModel) -> PreTrainedModel:
    """Return the part of a model that has get_image_features. That holds the language model too."""
    return model.base_model if hasattr(model.base_model, "get_image_features") else model


def see(model: PreTrainedModel, feeds: Tensors) -> ModelOutput:
    """Run the vision encoder on what the processor made of an image."""
    # The first input goes by position, since some models have another name for it than their processor has.
    first, *others = feeds
    named = {name: feeds[name] for name in others}
    return tower_of(model).get_image_features(feeds[first], **named, return_dict=True)


def features_of(output: ModelOutput) -> dict[str, torch.Tensor]:
    """Return the outputs of the vision graph, which have a row for each of the image's tokens."""
    features = {IMAGE_FEATURES: _as_rows(output.pooler_output)}
    layers = output.get("deepstack_features")
    if layers:
        features[DEEPSTACK] = torch.cat([_as_rows(layer) for layer in layers], dim=1)
    if IMAGE_TOKEN_COUNT in output:
        features[IMAGE_TOKEN_COUNT] = output[IMAGE_TOKEN_COUNT]
    return features


def embed(model: PreTrainedModel, feeds: Tensors) -> dict[str, torch.Tensor]:
    """Return the outputs of the embedding graph: what the model hands its language model for these input_ids."""
    handed: dict[str, Any] = {}

    def record_arguments(**named: Any) -> ModelOutput:
        handed.update(named)
        return MoeModelOutputWithPast(last_hidden_state=named.get(EMBEDS))

    ids = feeds["input_ids"]
    with mock.patch.object(model.get_decoder(), "forward", record_arguments):
        tower_of(model)(ids, attention_mask=torch.ones_like(ids), use_cache=False)
    if handed.get(EMBEDS) is None:
        # This model leaves the lookup to its language model.
        handed[EMBEDS] = model.get_input_embeddings()(ids)
    return {name: handed[name] for name in (EMBEDS, PER_LAYER) if handed.get(name) is not None}


@contextmanager
def taking_embeddings(model: PreTrainedModel, feeds: Tensors) -> Iterator[dict[str, torch.Tensor]]:
    """Turn the decoder graph's inputs into the model's arguments, for one call inside the `with` block."""
    arguments = dict(feeds)
    token_types = arguments.pop("token_type_ids", None)
    if token_types is not None:
        arguments |= _token_type_arguments(model, token_types, arguments["attention_mask"])
    deepstack = arguments.pop(DEEPSTACK, None)
    with ExitStack() as hooks:
        if deepstack is not None:
            by_layer = torch.split(deepstack, arguments[EMBEDS].shape[-1], -1)
            for layer, features in zip(model.get_decoder().layers, by_layer, strict=False):
                hooks.enter_context(layer.register_forward_hook(partial(_add_to_output, features)))
        yield arguments


class VisionEncoder:
    """Lets a model take images' tokens among its input_ids. Its own code puts the features in their places."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        # The encoder's output for each image, by the image's token.
        self._seen = WeakValueDictionary[int, ModelOutput]()
        model.register_forward_pre_hook(self._put_in_images, with_kwargs=True)

    def see(self, token: int, feeds: Tensors) -> ModelOutput:
        """Encode the image that has this token. The model knows it for as long as the caller keeps the result."""
        output = see(self._model, feeds)
        needed = {name: output[name] for name in ("pooler_output", "deepstack_features") if name in output}
        small = type(output)(**needed)
        self._seen[token] = small
        return small

    def _put_in_images(
        self, model: PreTrainedModel, arguments: Any, named: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]] | None:
        """Return a call's arguments with placeholders and features for its images' tokens, or None if it has none."""
        ids = arguments[0]
        is_image = ids < PAD
        outputs = self._outputs_of(ids[is_image].tolist())
        if not outputs:
            return None
        named = named | _token_type_arguments(model, is_image.long(), named.get("attention_mask", ids))
        named["mm_encoder_outputs"] = {"image": _joined_outputs(outputs)}
        return (ids.masked_fill(is_image, placeholder_of(model) or 0),), named

    def _outputs_of(self, tokens: list[int]) -> list[ModelOutput]:
        """Return the encoder's output for each image in turn. An image has a token for each row of its features."""
        outputs = []
        start = 0
        while start < len(tokens):
            output = self._seen[tokens[start]]
            outputs.append(output)
            start += len(features_of(output)[IMAGE_FEATURES])
        return outputs


def _as_rows(value: Any) -> torch.Tensor:
    """Return a tensor, or a list of them, as one matrix."""
    if torch.is_tensor(value):
        return value.reshape(-1, value.shape[-1])
    return torch.cat([_as_rows(part) for part in value])


def _token_type_arguments(model: PreTrainedModel, types: torch.Tensor, mask: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return a step's token types under each name that the model takes."""
    accepted = inspect.signature(model.forward).parameters
    # A model reads them by the columns of its mask, and those of the past make no difference.
    past = torch.zeros_like(mask)[:, : mask.shape[1] - types.shape[1]]
    whole = torch.cat([past, types], dim=1)
    return {name: whole for name in TOKEN_TYPES if name in accepted}


def _joined_outputs(outputs: list[ModelOutput]) -> ModelOutput:
    """Return the output that the encoder would give for all these images at once."""
    joined = {"pooler_output": _joined([output.pooler_output for output in outputs])}
    deepstacks = [output.deepstack_features for output in outputs if "deepstack_features" in output]
    if deepstacks:
        joined["deepstack_features"] = [_joined(list(layer)) for layer in zip(*deepstacks, strict=True)]
    return type(outputs[0])(**joined)


def _joined(parts: list[Any]) -> Any:
    if torch.is_tensor(parts[0]):
        return torch.cat(parts)
    return [tensor for part in parts for tensor in part]


def _add_to_output(
    features: torch.Tensor, module: torch.nn.Module, inputs: object, output: torch.Tensor
) -> torch.Tensor:
    return output + features
