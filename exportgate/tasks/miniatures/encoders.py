"""What a miniature needs when it begins with an encoder."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

from exportgate.pipelines import calling
from exportgate.tasks.base import Task
from exportgate.tasks.miniatures.config import HEAD, WIDTH, miniature_config
from exportgate.tasks.miniatures.tokenizer import BOS, EOS, PAD

# A model's last output for some tokens.
Respond = Callable[[Any, torch.Tensor], torch.Tensor]
_IMAGE, _SECONDS, _POSITIONS = 32, 2, 512
_SIZES = {
    "d_kv": HEAD,
    "d_ff": 96,
    "dim": WIDTH,
    "hidden_dim": 96,
    "image_size": _IMAGE,
    "patch_size": 8,
    "max_source_positions": 50 * _SECONDS,
    "max_position_embeddings": _POSITIONS,
    "max_target_positions": _POSITIONS,
    "begin_suppress_tokens": None,
    "num_decoder_layers": None,
    "is_decoder": False,
}


def encoder_config(model_type: str, task: Task, layers: int | None) -> Any:
    if model_type != "trocr":
        config = miniature_config(model_type, layers, _SIZES)
        config.decoder_start_token_id = BOS
        if not task.pipeline.stages[0].per_position:
            config.num_labels = 5
        return config
    # As in the released ones, the encoder has a width of its own, and the config asks for no cache.
    encoder = miniature_config("vit", layers, _SIZES | {"hidden_size": 96})
    decoder = miniature_config("trocr", layers, _SIZES | {"cross_attention_hidden_size": 96, "use_cache": False})
    ids = {"decoder_start_token_id": BOS, "pad_token_id": PAD, "eos_token_id": EOS}
    return transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder, **ids)


def responder(task: Task, media: tuple[int, ...] | None) -> Respond:
    """`media` is the shape of one image or recording."""
    pipeline, source = task.pipeline, torch.rand(1, *media) if media else torch.randint(20, 300, (1, 32))

    def respond(model: Any, ids: torch.Tensor) -> torch.Tensor:
        output = calling.encode(pipeline, model, {task.modality.inputs[0]: source})
        feeds = {"input_ids": ids, "encoder_hidden_states": output}
        return calling.decode(model, feeds, None, use_cache=False).logits if pipeline.decoder else output

    return respond
