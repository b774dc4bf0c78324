"""Which task a checkpoint is for. This runs in a worker."""

import transformers

from exportgate.core.errors import GateError
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.loading import load_config
from exportgate.tasks import TASKS, TEXT_GENERATION


def infer_task(checkpoint: Checkpoint) -> str:
    if checkpoint.model_class:
        return TEXT_GENERATION
    config = load_config(checkpoint)
    name = (config.architectures or [""])[0]
    if task := next((task.name for task in TASKS.values() if name.endswith(task.class_endings)), None):
        return task
    if config.model_type == "vision-encoder-decoder":
        return "image-to-text"
    if config.is_encoder_decoder and type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        return "automatic-speech-recognition"
    generic = "For" not in name.replace("ForConditionalGeneration", "").replace("Former", "")
    if generic and config.is_encoder_decoder and type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return "text2text-generation"
    if name and name == transformers.models.auto.modeling_auto.MODEL_MAPPING_NAMES.get(config.model_type):
        return "feature-extraction"
    own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    if own_code or (generic and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        return TEXT_GENERATION
    if generic and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return "image-text-to-text"
    raise GateError(
        f"{name or config.model_type} is for none of the supported tasks ({', '.join(TASKS)}). "
        "If one of them does suit it, set `task` in models.toml."
    )
