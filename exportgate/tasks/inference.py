"""Which task a checkpoint is for. This runs in a worker."""

from pathlib import Path

import transformers
from transformers.models.auto import modeling_auto

from exportgate.core.errors import GateError
from exportgate.inputs.files import read_texts
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.pretrained import load_config
from exportgate.tasks import TEXT_GENERATION, TRANSFORMERS_TASKS
from exportgate.tasks.cross_encoders import is_cross_encoder
from exportgate.tasks.heads.sentence_modules import has_pooling

# sentence-transformers loads a model of these tasks without its head, and pools its states.
_POOLED_TASKS = (TEXT_GENERATION, "text2text-generation", "image-text-to-text")


def infer_task(checkpoint: Checkpoint, inputs: Path | None = None) -> str:
    """Return the task of the model's class, unless the folder shows that it is an embedder or a reranker."""
    # A class of the user's own is taken for a causal language model, unless models.toml sets `task`.
    if checkpoint.model_class:
        return TEXT_GENERATION
    config = load_config(checkpoint)
    task = _task_of_class(config)
    if task in _POOLED_TASKS and has_pooling(checkpoint.folder):
        return "feature-extraction"
    is_reranker = task == "text-classification" and config.num_labels == 1 and is_cross_encoder(checkpoint.folder)
    # text-ranking takes only pairs, and whoever gives single texts uses the model as a classifier.
    if is_reranker and not _has_single_texts(inputs):
        return "text-ranking"
    return task


def _has_single_texts(inputs: Path | None) -> bool:
    return any(len(parts) == 1 for parts in read_texts(inputs, "expected").inputs)


def _task_of_class(config: transformers.PreTrainedConfig) -> str:
    class_name = config.architectures[0] if config.architectures else ""
    if config.model_type == "timm_wrapper" and not config.architectures:
        return "image-classification" if config.num_labels else "image-feature-extraction"
    task = _task_by_class_ending(class_name) or _task_by_auto_class(config, class_name)
    if task is None:
        raise GateError(
            f"{class_name or config.model_type} is for none of the supported tasks ({', '.join(TRANSFORMERS_TASKS)}). "
            "If one of them does suit it, set `task` in models.toml."
        )
    # A bare model, or one with a head for pretraining, embeds whatever it reads.
    if task == "feature-extraction" and _reads_images(class_name):
        return "image-feature-extraction"
    return task


def _task_by_class_ending(class_name: str) -> str | None:
    return next((task.name for task in TRANSFORMERS_TASKS.values() if class_name.endswith(task.class_endings)), None)


def _task_by_auto_class(config: transformers.PreTrainedConfig, class_name: str) -> str | None:
    """Return the task for which transformers' auto classes list the model, where its class's name does not tell."""
    config_type = type(config)
    # A name such as BartForSequenceClassification shows a head for some other task. MaskFormer's shows none.
    names_no_head = "For" not in class_name.replace("ForConditionalGeneration", "").replace("Former", "")

    if class_name == modeling_auto.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES.get(config.model_type):
        return "zero-shot-image-classification"
    if config.model_type == "vision-encoder-decoder":
        return "image-to-text"
    if config.is_encoder_decoder:
        if config_type in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
            return "automatic-speech-recognition"
        if names_no_head and config_type in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
            return "text2text-generation"
    if class_name == modeling_auto.MODEL_MAPPING_NAMES.get(config.model_type):
        return "feature-extraction"
    remote_classes = getattr(config, "auto_map", None) or {}
    if "AutoModelForCausalLM" in remote_classes:
        return TEXT_GENERATION
    if names_no_head and config_type in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return TEXT_GENERATION
    if names_no_head and config_type in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return "image-text-to-text"
    return None


def _reads_images(class_name: str) -> bool:
    model_class = getattr(transformers, class_name, None)
    return getattr(model_class, "main_input_name", None) == "pixel_values"
