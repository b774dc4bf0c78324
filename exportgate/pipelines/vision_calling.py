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

from exportgate.pipelines.pipeline import DEEPSTACK, EMBEDS, IMAGE_FEATURES, PER_LAYER
from exportgate.pipelines.token_plan import PAD

Tensors = Mapping[str, torch.Tensor]
# A model's names for the input that tells an image's tokens from text.
TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")


def placeholder_of(model: PreTrainedModel) -> int | None:
    return getattr(model.config, "image_token_id", None)


def tower_of(model: PreTrainedModel) -> PreTrainedModel:
    """The part that has get_image_features."""
    return model.base_model if hasattr(model.base_model, "get_image_features") else model


def see(model: PreTrainedModel, feeds: Tensors) -> ModelOutput:
    """Some take their first input under another name than their processor's."""
    pixels, *_ = feeds.values()
    return tower_of(model).get_image_features(pixels, **dict(list(feeds.items())[1:]), return_dict=True)


def features_of(output: ModelOutput) -> dict[str, torch.Tensor]:
    """The outputs of the vision graph, with a row for each of the image's tokens."""

    def flat(value: Any) -> torch.Tensor:
        return value.reshape(-1, value.shape[-1]) if torch.is_tensor(value) else torch.cat(list(map(flat, value)))

    found, deep = {IMAGE_FEATURES: flat(output.pooler_output)}, output.get("deepstack_features")
    return found | ({DEEPSTACK: torch.cat(list(map(flat, deep)), dim=1)} if deep else {})


def embed(model: PreTrainedModel, feeds: Tensors) -> dict[str, torch.Tensor]:
    """The outputs of the embedding graph: what the model hands its language model for these input_ids."""
    handed: dict[str, Any] = {}

    def note(**named: Any) -> ModelOutput:
        handed.update(named)
        return MoeModelOutputWithPast(last_hidden_state=named.get(EMBEDS))

    ids = feeds["input_ids"]
    with mock.patch.object(model.get_decoder(), "forward", note):
        tower_of(model)(ids, attention_mask=torch.ones_like(ids), use_cache=False)
    embeds = model.get_input_embeddings()(ids) if handed.get(EMBEDS) is None else handed[EMBEDS]
    return {EMBEDS: embeds} | ({} if handed.get(PER_LAYER) is None else {PER_LAYER: handed[PER_LAYER]})


@contextmanager
def taking_embeddings(model: PreTrainedModel, feeds: Tensors) -> Iterator[dict[str, torch.Tensor]]:
    """From the decoder graph's inputs to the model's arguments, for one call."""
    given = dict(feeds)
    if (types := given.pop("token_type_ids", None)) is not None:
        given |= _types(model, types, given["attention_mask"])
    with ExitStack() as hooks:
        if (deep := given.pop(DEEPSTACK, None)) is not None:
            parts = torch.split(deep, given[EMBEDS].shape[-1], -1)
            for layer, part in zip(model.get_decoder().layers, parts, strict=False):
                hooks.enter_context(layer.register_forward_hook(partial(_add, part)))
        yield given


class VisionEncoder:
    """Lets a model take images' tokens among its input_ids. Its own code puts the features in their places."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._seen = model, WeakValueDictionary[int, ModelOutput]()
        model.register_forward_pre_hook(self._show, with_kwargs=True)

    def see(self, token: int, feeds: Tensors) -> ModelOutput:
        """The model knows the image for as long as the caller keeps the result."""
        output = see(self._model, feeds)
        kept = {name: output[name] for name in ("pooler_output", "deepstack_features") if name in output}
        self._seen[token] = small = type(output)(**kept)
        return small

    def _show(self, model: PreTrainedModel, arguments: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        ids, outputs = arguments[0], []
        tokens = ids[ids < PAD].tolist()
        while tokens:
            outputs.append(self._seen[tokens[0]])
            tokens = tokens[len(features_of(outputs[-1])[IMAGE_FEATURES]) :]
        if not outputs:
            return None
        joined = {"pooler_output": _joined([each.pooler_output for each in outputs])}
        if deep := [each.deepstack_features for each in outputs if "deepstack_features" in each]:
            joined["deepstack_features"] = [_joined(list(layer)) for layer in zip(*deep, strict=True)]
        named = named | _types(model, (ids < PAD).long(), named.get("attention_mask", ids))
        named["mm_encoder_outputs"] = {"image": type(outputs[0])(**joined)}
        return (ids.masked_fill(ids < PAD, placeholder_of(model) or 0),), named


def _types(model: PreTrainedModel, types: torch.Tensor, mask: torch.Tensor) -> dict[str, torch.Tensor]:
    """A model reads them by the columns of its mask, and nothing hangs on those of the past."""
    accepted = inspect.signature(model.forward).parameters
    whole = torch.cat([torch.zeros_like(mask)[:, : mask.shape[1] - types.shape[1]], types], dim=1)
    return {name: whole for name in TOKEN_TYPES if name in accepted}


def _joined(parts: list[Any]) -> Any:
    return torch.cat(parts) if torch.is_tensor(parts[0]) else [each for part in parts for each in part]


def _add(part: torch.Tensor, module: torch.nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor:
    return output + part
