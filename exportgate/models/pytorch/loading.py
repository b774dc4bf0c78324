"""Loads a checkpoint's model for a task, in eager PyTorch and fp32. This runs in a worker."""

from collections.abc import Mapping

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from exportgate.core.errors import GateError
from exportgate.models.pytorch.backbones import without_timm
from exportgate.pipelines.calling import encoder_of
from exportgate.sources import pretrained
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.module_loading import load_module
from exportgate.tasks.base import Task


def load_model(
    task: Task, checkpoint: Checkpoint, whole: bool = False, weights: Mapping[str, torch.Tensor] | None = None
) -> PreTrainedModel:
    """Return the checkpoint's model for a task.

    A `whole` encoder is as the task's head completes it. Any other lacks its pooler, unless the task reads that.
    `weights` take the place of those in the checkpoint's folder.
    """
    if checkpoint.module:
        return load_module(checkpoint.module)
    task = task.suiting(checkpoint)
    # A checkpoint that names a class of its own may have no config to choose by.
    auto_class = task.auto_classes[-1] if checkpoint.model_class else _auto_class(task, checkpoint)
    with without_timm(checkpoint) as loadable:
        model = pretrained.load_model(loadable, auto_class, task.head.unused_weights, weights)

    encoder = task.pipeline.encoder
    if encoder is None:
        return model
    lacks_decoder = task.pipeline.decoder and not model.config.is_encoder_decoder
    if model.main_input_name not in encoder.inputs or lacks_decoder:
        raise GateError(
            f"{type(model).__name__} is not supported: {task.name} needs an encoder of {encoder.inputs[0]}."
        )
    if whole:
        return task.head.completed(model, checkpoint.folder)
    return without_pooler(task, model)


def without_pooler(task: Task, model: PreTrainedModel) -> PreTrainedModel:
    """Take the pooler out of a model if the task does not read it, and return the same model."""
    if not task.head.unused_weights or "pooler_output" in task.pipeline.stages[0].optional:
        return model
    encoder = encoder_of(task.pipeline, model)
    if getattr(encoder, "pooler", None) is not None:
        # Some models call theirs without looking whether they have one.
        encoder.pooler = torch.nn.Identity()
    return model


def _auto_class(task: Task, checkpoint: Checkpoint) -> str:
    """Return the name of the first of the task's Auto classes that can load the checkpoint."""
    config = pretrained.load_config(checkpoint)
    able = [name for name in task.auto_classes if _can_load(name, config)]
    wants_causal_model = not task.pipeline.encoder and not task.pipeline.has_vision
    if wants_causal_model and (not able or config.is_encoder_decoder or _is_encoder(config)):
        kind = config.architectures[0] if config.architectures else config.model_type
        raise GateError(f"{kind} is not a causal language model. Remove `task`, or name the one that it has.")
    if not able:
        raise GateError(f"{config.model_type} has no model for the task {task.name}. Remove `task`, or name another.")
    return able[0]


def _can_load(auto_class: str, config: PreTrainedConfig) -> bool:
    in_own_code = getattr(config, "auto_map", None) or {}
    return auto_class in in_own_code or type(config) in getattr(transformers, auto_class)._model_mapping


def _is_encoder(config: PreTrainedConfig) -> bool:
    """Return whether it is such a model as BERT, which loads as a causal one but goes on reading in both directions."""
    saved_as_causal = any("CausalLM" in name for name in config.architectures or [])
    return getattr(config, "is_decoder", True) is False and not saved_as_causal
