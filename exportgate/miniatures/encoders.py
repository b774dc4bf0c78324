"""The configs of miniatures that begin with an encoder, of text, images or audio."""

import copy
from collections.abc import Mapping
from typing import Any

import transformers

from exportgate.miniatures.config import miniature_config
from exportgate.miniatures.sizes import HEAD_WIDTH, HEADS, MLP_WIDTH, WIDTH
from exportgate.miniatures.tokenizer import BOS, EOS, PAD, VOCABULARY
from exportgate.tasks.base import Task

_IMAGE_SIDE = 32
_AUDIO_SECONDS = 2
_WHISPER_POSITIONS_PER_SECOND = 50
_POSITIONS = 512
_LABELS = 5
_TROCR_ENCODER_WIDTH = 96
# These take precedence over the sizes in `sizes.py`.
_ENCODER_SIZES = {
    "d_kv": HEAD_WIDTH,
    "d_ff": MLP_WIDTH,
    "dim": WIDTH,
    "hidden_dim": MLP_WIDTH,
    "image_size": _IMAGE_SIDE,
    "patch_size": 8,
    "max_source_positions": _WHISPER_POSITIONS_PER_SECOND * _AUDIO_SECONDS,
    "max_position_embeddings": _POSITIONS,
    "max_target_positions": _POSITIONS,
    "begin_suppress_tokens": None,
    "num_decoder_layers": None,
    "is_decoder": False,
}
# For the types that read raw audio through a stack of convolutions.
_WAVEFORM = {"conv_dim": [32] * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}
# By model type, what a class needs beside those.
_NEEDED: dict[str, dict[str, Any]] = {
    **dict.fromkeys(
        ("data2vec-audio", "hubert", "unispeech", "unispeech-sat", "wav2vec2-conformer", "wavlm"), _WAVEFORM
    ),
    # This is built as the large checkpoints are, which take a mask. HuBERT's miniature is built as the small ones are.
    "wav2vec2": _WAVEFORM | {"feat_extract_norm": "layer", "do_stable_layer_norm": True},
    "wav2vec2-bert": {"conv_depthwise_kernel_size": 7, "output_hidden_size": WIDTH},
    "yolos": {"image_size": [96, 160], "patch_size": 16, "num_detection_tokens": 12},
    "esm": {"vocab_size": VOCABULARY, "position_embedding_type": "rotary"},
    "funnel": {"block_sizes": [1, 1], "num_decoder_layers": 1, "d_head": HEAD_WIDTH},
    "luke": {"entity_vocab_size": 8, "entity_emb_size": WIDTH},
    "prophetnet": {
        "num_encoder_layers": 2,
        "num_decoder_layers": 2,
        "num_encoder_attention_heads": HEADS,
        "num_decoder_attention_heads": HEADS,
    },
}
# The parts of `_HIERARCHICAL` that several types share. A stage here is a run of blocks at one resolution.
_BLOCKS = {"depths": [1, 1, 1, 1]}
_STAGES = _BLOCKS | {"hidden_sizes": [16, 32, 48, 64]}
_PYRAMID = _STAGES | {"num_attention_heads": [1, 2, 2, 4]}
# Every second block shifts its windows.
_WINDOWED = {"embed_dim": 32, "depths": [2, 1], "num_heads": [2, 4], "window_size": 4}
_DETECTOR = {
    "backbone_config": {"model_type": "resnet", "embedding_size": 16, "layer_type": "basic", **_STAGES},
    "d_model": WIDTH,
    "num_queries": 12,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_ffn_dim": MLP_WIDTH,
    "decoder_ffn_dim": MLP_WIDTH,
    "encoder_attention_heads": HEADS,
    "decoder_attention_heads": HEADS,
}
# These types halve an image from stage to stage, and have a size for each stage, so the names of their fields do not
# tell how to shrink them. This is all that they are given.
_HIERARCHICAL: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("convnext", "convnextv2", "poolformer", "resnet"), _STAGES),
    **dict.fromkeys(("pvt_v2", "segformer"), _PYRAMID),
    **dict.fromkeys(("donut-swin", "swin", "swinv2"), _WINDOWED),
    **dict.fromkeys(("conditional_detr", "detr", "table-transformer"), _DETECTOR),
    "bit": _STAGES | {"num_groups": 4, "hidden_sizes": [32, 32, 64, 64]},
    "cvt": {"embed_dim": [16, 32, 64], "num_heads": [1, 2, 4], "depth": [1, 2, 3]},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320},
    "focalnet": _BLOCKS | {"embed_dim": 16},
    "hiera": _BLOCKS | {"embed_dim": 16, "image_size": [2 * _IMAGE_SIDE] * 2},
    "levit": {"hidden_sizes": [32, 48, 64], "num_attention_heads": [2, 2, 4], "depths": [1, 1, 1]},
    "mobilevitv2": {"width_multiplier": 0.25, "n_attn_blocks": [1, 1, 1]},
    "pvt": _PYRAMID | {"id2label": {index: f"LABEL_{index}" for index in range(_LABELS)}},
    "regnet": _STAGES | {"groups_width": 4},
    "swiftformer": {"depths": [1, 1, 1, 2]},
}


def encoder_config(model_type: str, task: Task, layers: int | None) -> Any:
    """Return the config of a miniature for a task whose pipeline begins with an encoder."""
    if model_type == "trocr":
        return _trocr_config(layers)
    config = _small_config(model_type, layers, task.modality.miniature_sizes)
    # Where a type has several classes for the task, transformers takes the one that the config names.
    classes = getattr(transformers, task.auto_classes[-1])._model_mapping[type(config)]
    if isinstance(classes, tuple):
        config.architectures = [classes[0].__name__]
    config.decoder_start_token_id = BOS
    labels = task.head.labels
    if labels:
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in enumerate(labels)}
    return config


def _small_config(model_type: str, layers: int | None, modality_sizes: Mapping[str, object]) -> Any:
    if model_type in _HIERARCHICAL:
        settings = {"image_size": 2 * _IMAGE_SIDE, **copy.deepcopy(_HIERARCHICAL[model_type])}
        return transformers.CONFIG_MAPPING[model_type](**settings)
    sizes = {**_ENCODER_SIZES, **_NEEDED.get(model_type, {}), **modality_sizes}
    return miniature_config(model_type, layers, sizes)


def _trocr_config(layers: int | None) -> Any:
    """Return the config of a ViT with TrOCR's decoder.

    As in the released checkpoints, the encoder has a width of its own, and the config asks for no cache.
    """
    encoder_sizes = _ENCODER_SIZES | {"hidden_size": _TROCR_ENCODER_WIDTH}
    decoder_sizes = _ENCODER_SIZES | {"cross_attention_hidden_size": _TROCR_ENCODER_WIDTH, "use_cache": False}
    return transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        miniature_config("vit", layers, encoder_sizes),
        miniature_config("trocr", layers, decoder_sizes),
        decoder_start_token_id=BOS,
        pad_token_id=PAD,
        eos_token_id=EOS,
    )
