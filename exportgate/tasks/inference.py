"""Which task a checkpoint is for. This runs in a worker."""

from pathlib import Path

import transformers
from transformers.models.auto import modeling_auto

from exportgate.core.errors import GateError
from exportgate.inputs.files import read_texts
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.pretrained import load_config
from exportgate.tasks import TASKS, TEXT_GENERATION
from exportgate.tasks.cross_encoders import is_cross_encoder
from exportgate.tasks.heads.sentence_modules import has_pooling

# sentence-transformers loads a model of these tasks without its head, and pools its states.
_POOLED_TASKS = (TEXT_GENERATION, "text2text-generation", "image-text-to-text")


def infer_task(checkpoint: Checkpoint, inputs: Path | None = None) -> str:
    """Return the task of the model's class, unless the folder shows that it is an embedder or a reranker."""
    if checkpoint.model_class:
        return TEXT_GENERATION
    config = load_config(checkpoint)
    task = _task_of_class(config)
    if task in _POOLED_TASKS and has_pooling(checkpoint.folder):
        return "feature-extraction"
    if task == "text-classification" and config.num_labels == 1 and is_cross_encoder(checkpoint.folder):
        # text-ranking takes only pairs, and whoever gives single texts uses the model as a classifier.
        return task if inputs and _has_single_texts(inputs) else "text-ranking"
    return task


def _has_single_texts(inputs: Path) -> bool:
    return any(len(parts) == 1 for parts in read_texts(inputs, "expected").inputs)


def _task_of_class(config: transformers.PreTrainedConfig) -> str:
    if config.model_type == "timm_wrapper" and not config.architectures:
        return "image-classification" if config.num_labels else "image-feature-extraction"
    name = (config.architectures or [""])[0]
    # A bare model, or one with a head for pretraining, embeds whatever it reads.
    has_vision = getattr(getattr(transformers, name, None), "main_input_name", None) == "pixel_values"
    embedding = "image-feature-extraction" if has_vision else "feature-extraction"
    if task := next((task.name for task in TASKS.values() if name.endswith(task.class_endings)), None):
        return embedding if task == "feature-extraction" else task
    if name and name == modeling_auto.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES.get(config.model_type):
        return "zero-shot-image-classification"
    if config.model_type == "vision-encoder-decoder":
        return "image-to-text"
    if config.is_encoder_decoder and type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        return "automatic-speech-recognition"
    generic = "For" not in name.replace("ForConditionalGeneration", "").replace("Former", "")
    if generic and config.is_encoder_decoder and type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return "text2text-generation"
    if name and name == modeling_auto.MODEL_MAPPING_NAMES.get(config.model_type):
        return embedding
    own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    if own_code or (generic and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        return TEXT_GENERATION
    if generic and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return "image-text-to-text"
    raise GateError(
        f"{name or config.model_type} is for none of the supported tasks ({', '.join(TASKS)}). "
        "If one of them does suit it, set `task` in models.toml."
    )
