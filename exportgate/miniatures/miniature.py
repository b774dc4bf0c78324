"""Writes a miniature as a checkpoint, with its tokenizer and its processor. This runs in a worker."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from exportgate.core.errors import GateError, suggest, summarise
from exportgate.miniatures.config import miniature_config
from exportgate.miniatures.encoders import encoder_config
from exportgate.miniatures.processors import write_processor
from exportgate.miniatures.random_weights import random_model, settle_batch_norms
from exportgate.miniatures.tokenizer import BOS, END_OF_TURN, EOS, VOCABULARY, make_tokenizer
from exportgate.miniatures.tuning import Forward, causal_forward, encoder_forward, rounding_noise, vary_reply
from exportgate.miniatures.vision_language import vision_language_config
from exportgate.samples.texts import GREETING
from exportgate.tasks import TRANSFORMERS_TASKS
from exportgate.tasks.base import Task

# The standard deviations of weights that are tried, in turn. At transformers' 0.02, a lost soft-cap moves logits by
# less than fp32 noise, and at 0.4 the noise itself is large. The later ones are for architectures that amplify noise.
_SPREADS = (0.15, 0.05, 0.015)
# A spread is taken once its `rounding_noise` is below this.
_MOST_NOISE = 2e-4
# In these types, an image fades to nothing on its way through batch norms that have seen none.
_NEED_SETTLED_NORMS = ("mobilenet_v1", "mobilenet_v2", "mobilevit", "mobilevitv2")


def write_miniature(model_type: str, task_name: str | None, folder: Path, layers: int | None = None) -> None:
    """Write a miniature of this type, for the named task or else the type's own.

    With no number of `layers`, it has one layer of each kind.
    """
    task = miniature_task(model_type, task_name)
    try:
        if task.pipeline.has_vision:
            parts = _vision_language_parts(model_type, task, layers, folder)
        elif task.pipeline.encoder and task.pipeline.decoder:
            parts = _encoder_decoder_parts(model_type, task, layers)
        elif task.pipeline.encoder:
            parts = _encoder_parts(model_type, task, layers)
        else:
            parts = _decoder_parts(model_type, task, layers)
    except GateError:
        raise
    except Exception as error:
        raise GateError(f"Cannot make a miniature of {model_type}: {summarise(error)}. Use a checkpoint.") from None
    for part in parts:
        if part is not None:
            part.save_pretrained(folder)


def miniature_task(model_type: str, task_name: str | None) -> Task:
    """Return the first task, or variant of a task, for which transformers has a model of this type."""
    tasks = [TRANSFORMERS_TASKS[task_name]] if task_name else list(TRANSFORMERS_TASKS.values())
    offered: list[str] = []
    for task in tasks:
        for candidate in (task, *task.variants):
            auto_class = getattr(transformers, candidate.auto_classes[-1])
            # For each model type, the name of the class that the auto class loads.
            class_names = auto_class._model_mapping._model_mapping
            model_types = list(class_names)
            # A model from images to text is put together from two types, so only those that the task lists can be made.
            if candidate.pipeline.decoder and "pixel_values" in candidate.modality.inputs:
                model_types = list(candidate.miniatures)
            offered += model_types
            if model_type not in model_types:
                continue
            # A variant is only for the classes whose names end as it says.
            if candidate is task or str(class_names[model_type]).endswith(candidate.class_endings):
                return candidate
    for_task = f" for {task_name}" if task_name else ""
    raise GateError(f"There is no miniature of the model type {model_type!r}{for_task}. {suggest(model_type, offered)}")


@dataclass(frozen=True)
class _Drawn:
    """A model with random weights."""

    model: Any
    config: Any
    # The processor of its images or recordings, if it begins with an encoder of those.
    processor: Any
    forward: Forward


def _decoder_parts(model_type: str, task: Task, layers: int | None) -> list[Any]:
    """Return the model and the tokenizer of a causal miniature."""
    drawn = _draw_with_little_noise(model_type, task, partial(miniature_config, model_type, layers))
    model = drawn.model
    tokenizer = make_tokenizer()
    _prepare_generation(model_type, drawn, tokenizer(GREETING)["input_ids"])
    if type(model.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        model = _inside_whole_model(model, drawn.config)
    return [model, tokenizer]


def _vision_language_parts(model_type: str, task: Task, layers: int | None, folder: Path) -> list[Any]:
    """Return the model of a vision-language miniature. Its processor and tokenizer are written to the folder."""
    drawn = _draw_with_little_noise(model_type, task, partial(vision_language_config, model_type, layers))
    _prepare_generation(model_type, drawn, make_tokenizer()(GREETING)["input_ids"])
    write_processor(drawn.model, folder)
    return [drawn.model]


def _encoder_parts(model_type: str, task: Task, layers: int | None) -> list[Any]:
    """Return the model, the processor and the tokenizer of an encoder. Either of the last two may be None."""
    drawn = _draw_with_little_noise(model_type, task, partial(encoder_config, model_type, task, layers))
    tokenizer = task.modality.miniature_tokenizer(make_tokenizer(pairs=True))
    return [drawn.model, drawn.processor, tokenizer]


def _encoder_decoder_parts(model_type: str, task: Task, layers: int | None) -> list[Any]:
    """Return the model, the processor and the tokenizer of an encoder-decoder. One of text has no processor."""
    drawn = _draw_with_little_noise(model_type, task, partial(encoder_config, model_type, task, layers))
    _prepare_generation(model_type, drawn, [BOS])
    return [drawn.model, drawn.processor, make_tokenizer(pairs=True)]


def _draw_with_little_noise(model_type: str, task: Task, make_config: Callable[[], Any]) -> _Drawn:
    """Return a model with the widest spread at which rounding moves its outputs little, or else with the narrowest."""
    for spread in _SPREADS:
        drawn = _draw(model_type, task, make_config(), spread)
        if rounding_noise(drawn.model, drawn.forward) < _MOST_NOISE:
            break
    return drawn


def _draw(model_type: str, task: Task, config: Any, spread: float) -> _Drawn:
    model = random_model(config, task.auto_classes[-1], spread)
    if not task.pipeline.encoder:
        return _Drawn(model, config, None, causal_forward)
    processor, media_shape = task.modality.miniature(getattr(config, "encoder", config)) or (None, None)
    forward = encoder_forward(task, media_shape)
    if media_shape and model_type in _NEED_SETTLED_NORMS:
        settle_batch_norms(model, media_shape)
    return _Drawn(model, config, processor, forward)


def _prepare_generation(model_type: str, drawn: _Drawn, prompt: list[int]) -> None:
    """Make the model's reply to the prompt vary, and give it an end token that it does generate."""
    generation = drawn.model.generation_config
    if model_type == "whisper":
        _set_whisper_generation(generation)
        prompt = [*prompt, generation.no_timestamps_token_id]
    reply = vary_reply(drawn.model, drawn.forward, prompt)
    # A random model may never say its end token. Ending on one that it does say gives the stopping check work.
    last_new_token = list(dict.fromkeys(reply))[-1]
    end_tokens = [EOS, END_OF_TURN]
    if last_new_token not in end_tokens:
        end_tokens.append(last_new_token)
    generation.eos_token_id = end_tokens


def _set_whisper_generation(generation: Any) -> None:
    """Set the two fields that OpenVINO GenAI needs in Whisper's generation config."""
    generation.is_multilingual = False
    # Every id after this one would be a timestamp, so it is the last.
    generation.no_timestamps_token_id = VOCABULARY - 1
    # With this flag set, transformers would drop both as it loads the file.
    generation._from_model_config = False


def _inside_whole_model(language_model: Any, config: Any) -> Any:
    """Return a vision-language model that holds this language model.

    transformers has no causal class for some language models' own configs, and loads them only as part of such a model.
    """
    whole = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    whole.get_decoder().load_state_dict(language_model.model.state_dict())
    whole.get_output_embeddings().load_state_dict(language_model.get_output_embeddings().state_dict())
    whole.generation_config = language_model.generation_config
    return whole
