"""The configs of vision-language miniatures, which have a small vision encoder before their language model."""

from typing import Any

import transformers

from exportgate.miniatures.config import miniature_config
from exportgate.miniatures.sizes import MLP_WIDTH, WIDTH, all_set_to

IMAGE_SIDE = 32
PATCH_SIDE = 8
POOLING_SIDE = 2
# These take precedence over the sizes in `sizes.py`.
_VISION_SIZES = {
    "image_size": IMAGE_SIDE,
    "patch_size": PATCH_SIDE,
    "window_size": 4 * PATCH_SIDE,
    "fullatt_block_indexes": [1],
    "global_attn_indexes": [1],
    "deepstack_visual_indexes": [0],
    "num_position_embeddings": 25,
    "pooling_kernel_size": POOLING_SIDE,
    "resampler_n_latents": 6,
    "resampler_depth": 1,
    **all_set_to(WIDTH, "projection_dim output_channels projector_input_dim projector_output_dim"),
    **all_set_to(MLP_WIDTH, "alignment_intermediate_size projector_hidden_size mlp_dim"),
}
# By model type, what a class needs beside those.
_NEEDED: dict[str, dict[str, Any]] = {
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    # As in the larger released ones, an image's tokens read one another in both directions.
    "gemma4": {"use_bidirectional_attention": "vision"},
    "got_ocr2": {"image_size": 4 * IMAGE_SIDE, "window_size": 6},
    "llama4": {"intermediate_size": 4 * WIDTH, "vision_output_dim": WIDTH},
    "pp_chart2table": {"image_size": 4 * IMAGE_SIDE, "window_size": 6},
    "vipllava": {"vision_feature_layer": [-2, -1]},
}
# With fewer rotating pairs of channels than this, a head would have none to turn by a token's column.
_FEWEST_ROTARY_PAIRS = 4


def vision_language_config(model_type: str, layers: int | None) -> Any:
    """Return the config of a vision-language miniature."""
    config = miniature_config(model_type, layers, _VISION_SIZES | _NEEDED.get(model_type, {}))
    has_vision_encoder = hasattr(getattr(config, "vision_config", None), "to_dict")
    has_image_token = getattr(config, "image_token_id", None) is not None
    if not has_vision_encoder or not has_image_token:
        raise ValueError("it has no vision tower whose features stand for tokens of its prompt")
    text_config = config.get_text_config()
    model_class = transformers.MODEL_MAPPING.get(type(config), None)
    if hasattr(model_class, "get_rope_index") and "rope_theta" in text_config.rope_parameters:
        _fit_mrope(text_config)
    return config


def _fit_mrope(text_config: Any) -> None:
    """Share a small head's rotating pairs of channels among the frame, row and column of multimodal RoPE."""
    rope = text_config.rope_parameters
    head_width = getattr(text_config, "head_dim", None) or text_config.hidden_size // text_config.num_attention_heads
    pairs = int(head_width * rope.get("partial_rotary_factor", 1)) // 2
    if pairs < _FEWEST_ROTARY_PAIRS:
        rope["partial_rotary_factor"] = 0.5
        pairs = _FEWEST_ROTARY_PAIRS
    third = pairs // 3
    rope["mrope_section"] = [pairs - 2 * third, third, third]
