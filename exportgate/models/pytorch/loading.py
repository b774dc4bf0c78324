"""A checkpoint's model for a task, in eager PyTorch and fp32. This runs in a worker."""

import torch
import transformers
from transformers import PreTrainedModel

from exportgate.core.errors import GateError
from exportgate.models.pytorch.backbones import without_timm
from exportgate.pipelines.calling import encoder_of
from exportgate.sources import pretrained
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import Task


def load_model(task: Task, checkpoint: Checkpoint, whole: bool = False) -> PreTrainedModel:
    """Unless it is `whole`, without a pooler that the task does not read."""
    task = task.suiting(checkpoint)
    pipeline, unused = task.pipeline, task.head.unused_weights
    auto_class = task.auto_classes[-1] if checkpoint.model_class else _auto_class(task, checkpoint)
    with without_timm(checkpoint) as loadable:
        model = pretrained.load_model(loadable, auto_class, unused)
    if not pipeline.encoder:
        return model
    main = pipeline.encoder.inputs[0]
    if model.main_input_name not in pipeline.encoder.inputs or (
        pipeline.decoder and not model.config.is_encoder_decoder
    ):
        raise GateError(f"{type(model).__name__} is not supported: {task.name} needs an encoder of {main}.")
    return task.head.completed(model, checkpoint.folder) if whole else without_pooler(task, model)


def without_pooler(task: Task, model: PreTrainedModel) -> PreTrainedModel:
    unread = task.head.unused_weights and "pooler_output" not in task.pipeline.stages[0].optional
    if unread and getattr(encoder := encoder_of(task.pipeline, model), "pooler", None) is not None:
        # Some models call theirs without looking whether they have one.
        encoder.pooler = torch.nn.Identity()
    return model


def _auto_class(task: Task, checkpoint: Checkpoint) -> str:
    config = pretrained.load_config(checkpoint)
    own_code, classes = getattr(config, "auto_map", None) or {}, config.architectures or []
    known = [
        name
        for name in task.auto_classes
        if name in own_code or type(config) in getattr(transformers, name)._model_mapping
    ]
    if not task.pipeline.encoder and not task.pipeline.has_vision:
        # An encoder loads as a causal model too, but goes on reading in both directions.
        encoder = getattr(config, "is_decoder", True) is False and not any("CausalLM" in name for name in classes)
        if not known or config.is_encoder_decoder or encoder:
            kind = classes[0] if classes else config.model_type
            raise GateError(f"{kind} is not a causal language model. Remove `task`, or name the one that it has.")
    if not known:
        raise GateError(f"{config.model_type} has no model for the task {task.name}. Remove `task`, or name another.")
    return known[0]
