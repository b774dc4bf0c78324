"""Counts the parameters that an export of a model needs, by which its size is judged."""

from collections.abc import Iterable

import torch
from transformers import PreTrainedModel

from exportgate.pipelines.facts import Parameters
from exportgate.pipelines.pipeline import Pipeline

# The modules whose weights one graph holds.
_GraphModules = list[torch.nn.Module]


def count_parameters(pipeline: Pipeline, model: PreTrainedModel) -> Parameters:
    """Return a model's counts. They go by graph, so an embedding that two graphs share is rightly needed twice."""
    needed: list[torch.Tensor] = []
    used_count = 0
    for parts in _graphs(pipeline, model):
        modules = {id(module): module for part in parts for module in part.modules()}
        # A tied weight is here once for each module that uses it.
        uses = [parameter for module in modules.values() for parameter in module.parameters(recurse=False)]
        distinct = {id(parameter): parameter for parameter in uses}
        needed += distinct.values()
        used_count += _count(uses)

    # A causal model's weights may be saved alone, and they then include the parts that are never run.
    stored = needed if pipeline.encoder or pipeline.has_vision else list(model.parameters())
    return Parameters(
        needed=_count(needed),
        tied=used_count - _count(needed),
        total=_count(model.parameters()),
        matrices=tuple(parameter.numel() for parameter in stored if parameter.dim() > 1),
    )


def _graphs(pipeline: Pipeline, model: PreTrainedModel) -> list[_GraphModules]:
    """Return the modules whose weights each of an export's graphs holds."""
    if pipeline.encoder and pipeline.decoder:
        decoder = [model.get_decoder(), model.get_output_embeddings()]
        if hasattr(model, "enc_to_dec_proj"):
            decoder.append(model.enc_to_dec_proj)
        return [[model.get_encoder()], decoder]
    if pipeline.has_vision:
        return _vision_language_graphs(model)
    if pipeline.decoder and hasattr(model, "get_decoder") and hasattr(model.config, "text_config"):
        # Only the language model of a multimodal checkpoint is exported.
        return [[model.get_decoder(), model.get_output_embeddings()]]
    return [[model]]


def _vision_language_graphs(model: PreTrainedModel) -> list[_GraphModules]:
    body = [part for name, part in model.base_model.named_children() if "audio" not in name]
    head = model.get_output_embeddings()
    # A head is rightly a copy of the embedding that it is tied to, since the two are in different graphs.
    return [body, [head]] if head else [body]


def _count(parameters: Iterable[torch.Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)
