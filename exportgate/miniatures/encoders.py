"""What a miniature needs when it begins with an encoder."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers

from exportgate.miniatures.config import HEAD, HEADS, WIDTH, miniature_config
from exportgate.miniatures.tokenizer import BOS, EOS, PAD, VOCABULARY
from exportgate.pipelines import calling
from exportgate.tasks.base import Task

# A model's last output for some tokens.
Respond = Callable[[Any, torch.Tensor], torch.Tensor]
_IMAGE, _SECONDS, _POSITIONS, _LABELS = 32, 2, 512, 5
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
_SOUND = {"conv_dim": [32] * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}
# What a class needs beside those.
_NEEDED: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("data2vec-audio", "hubert", "unispeech", "unispeech-sat", "wav2vec2-conformer", "wavlm"), _SOUND),
    # As the large ones are, which take a mask. HuBERT's is as the small ones are.
    "wav2vec2": _SOUND | {"feat_extract_norm": "layer", "do_stable_layer_norm": True},
    "wav2vec2-bert": {"conv_depthwise_kernel_size": 7, "output_hidden_size": WIDTH},
    "yolos": {"image_size": [96, 160], "patch_size": 16, "num_detection_tokens": 12},
    "esm": {"vocab_size": VOCABULARY, "position_embedding_type": "rotary"},
    "funnel": {"block_sizes": [1, 1], "num_decoder_layers": 1, "d_head": HEAD},
    "luke": {"entity_vocab_size": 8, "entity_emb_size": WIDTH},
    "prophetnet": {"num_encoder_layers": 2, "num_decoder_layers": 2}
    | {"num_encoder_attention_heads": HEADS, "num_decoder_attention_heads": HEADS},
}
_BLOCKS = {"depths": [1, 1, 1, 1]}
_STAGES = _BLOCKS | {"hidden_sizes": [16, 32, 48, 64]}
_PYRAMID = _STAGES | {"num_attention_heads": [1, 2, 2, 4]}
# Every second block shifts its windows.
_WINDOWED = {"embed_dim": 32, "depths": [2, 1], "num_heads": [2, 4], "window_size": 4}
_DETECTOR = {
    "backbone_config": {"model_type": "resnet", "embedding_size": 16, "layer_type": "basic", **_STAGES},
    "d_model": WIDTH,
    "num_queries": 12,
    **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in (("layers", 2), ("ffn_dim", 96))},
    **{f"{side}_attention_heads": HEADS for side in ("encoder", "decoder")},
}
# These halve an image from stage to stage, and have a size for each stage, so they are not shrunk by names.
_STAGED: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("convnext", "convnextv2", "poolformer", "resnet"), _STAGES),
    **dict.fromkeys(("pvt_v2", "segformer"), _PYRAMID),
    **dict.fromkeys(("donut-swin", "swin", "swinv2"), _WINDOWED),
    **dict.fromkeys(("conditional_detr", "detr", "table-transformer"), _DETECTOR),
    "bit": _STAGES | {"num_groups": 4, "hidden_sizes": [32, 32, 64, 64]},
    "cvt": {"embed_dim": [16, 32, 64], "num_heads": [1, 2, 4], "depth": [1, 2, 3]},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320},
    "focalnet": _BLOCKS | {"embed_dim": 16},
    "hiera": _BLOCKS | {"embed_dim": 16, "image_size": [2 * _IMAGE] * 2},
    "levit": {"hidden_sizes": [32, 48, 64], "num_attention_heads": [2, 2, 4], "depths": [1, 1, 1]},
    "mobilevitv2": {"width_multiplier": 0.25, "n_attn_blocks": [1, 1, 1]},
    "pvt": _PYRAMID | {"id2label": {index: f"LABEL_{index}" for index in range(_LABELS)}},
    "regnet": _STAGES | {"groups_width": 4},
    "swiftformer": {"depths": [1, 1, 1, 2]},
}


def encoder_config(model_type: str, task: Task, layers: int | None) -> Any:
    if model_type != "trocr":
        config = _small(model_type, layers, task.modality.miniature_sizes)
        # Of a type with several such classes, transformers takes the one that the config names.
        if isinstance(classes := getattr(transformers, task.auto_classes[-1])._model_mapping[type(config)], tuple):
            config.architectures = [classes[0].__name__]
        config.decoder_start_token_id = BOS
        if labels := task.head.labels:
            config.id2label, config.label2id = dict(enumerate(labels)), {name: id for id, name in enumerate(labels)}
        return config
    # As in the released ones, the encoder has a width of its own, and the config asks for no cache.
    encoder = miniature_config("vit", layers, _SIZES | {"hidden_size": 96})
    decoder = miniature_config("trocr", layers, _SIZES | {"cross_attention_hidden_size": 96, "use_cache": False})
    ids = {"decoder_start_token_id": BOS, "pad_token_id": PAD, "eos_token_id": EOS}
    return transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder, **ids)


def _small(model_type: str, layers: int | None, sizes: Mapping[str, object]) -> Any:
    if model_type in _STAGED:
        return transformers.CONFIG_MAPPING[model_type](
            **{"image_size": 2 * _IMAGE, **copy.deepcopy(_STAGED[model_type])}
        )
    return miniature_config(model_type, layers, _SIZES | _NEEDED.get(model_type, {}) | {**sizes})


def responder(task: Task, media: tuple[int, ...] | None) -> Respond:
    """`media` is the shape of one image or recording."""
    pipeline, source = task.pipeline, torch.rand(1, *media) if media else torch.randint(20, 300, (1, 32))

    def respond(model: Any, ids: torch.Tensor) -> torch.Tensor:
        texts = {"input_ids": ids.view(-1, 8)} if "input_ids" in task.modality.inputs[1:] else {}
        output = calling.encode(pipeline, model, {task.modality.inputs[0]: source, **texts})
        feeds = {"input_ids": ids, "encoder_hidden_states": output}
        return calling.decode(model, feeds, None, use_cache=False).logits if pipeline.decoder else output

    return respond
