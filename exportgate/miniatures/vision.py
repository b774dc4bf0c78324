"""What a miniature needs when it is a vision-language model: a small tower, and a processor to suit it."""

import inspect
from pathlib import Path
from typing import Any

import torch
import transformers

from exportgate.core.files import write_json
from exportgate.miniatures.config import WIDTH, miniature_config
from exportgate.miniatures.tokenizer import make_tokenizer
from exportgate.pipelines import vision_calling
from exportgate.pipelines.pipeline import IMAGE_FEATURES

_IMAGE, _PATCH = 32, 8
_SIZES = {
    "image_size": _IMAGE,
    "patch_size": _PATCH,
    "window_size": 4 * _PATCH,
    "fullatt_block_indexes": [1],
    "global_attn_indexes": [1],
    "deepstack_visual_indexes": [0],
    "num_position_embeddings": 25,
    "pooling_kernel_size": 2,
    "resampler_n_latents": 6,
    "resampler_depth": 1,
    **dict.fromkeys(("projection_dim", "output_channels", "projector_input_dim", "projector_output_dim"), WIDTH),
    **dict.fromkeys(("alignment_intermediate_size", "projector_hidden_size", "mlp_dim"), 96),
}
_NEEDED: dict[str, dict[str, Any]] = {
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    # As in the larger released ones, an image's tokens read one another in both directions.
    "gemma4": {"use_bidirectional_attention": "vision"},
    "got_ocr2": {"image_size": 4 * _IMAGE, "window_size": 6},
    "llama4": {"intermediate_size": 4 * WIDTH, "vision_output_dim": WIDTH},
    "pp_chart2table": {"image_size": 4 * _IMAGE, "window_size": 6},
    "vipllava": {"vision_feature_layer": [-2, -1]},
}
# OpenVINO GenAI knows the tokens of these types only by the names that they have in the released models.
_RELEASED_NAMES = {
    "llava": {"image_token": "<image>"},
    "gemma3": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
}
# It also puts an image into the prompt as the released templates do, whatever the folder's template says.
_RELEASED_PROMPTS = {"llava": "<image>\n", "gemma3": "<start_of_image>"}
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<turn>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def vision_config(model_type: str, layers: int | None) -> Any:
    config = miniature_config(model_type, layers, _SIZES | _NEEDED.get(model_type, {}))
    if (
        not hasattr(getattr(config, "vision_config", None), "to_dict")
        or getattr(config, "image_token_id", None) is None
    ):
        raise ValueError("it has no vision tower whose features stand for tokens of its prompt")
    text, whole = config.get_text_config(), transformers.MODEL_MAPPING.get(type(config), None)
    if hasattr(whole, "get_rope_index") and "rope_theta" in (rope := text.rope_parameters):
        width = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        pairs = int(width * rope.get("partial_rotary_factor", 1)) // 2
        # A quarter of so narrow a head would leave no pair to turn by width.
        rope |= {"partial_rotary_factor": 0.5} if pairs < 4 else {}
        rope["mrope_section"] = [max(4, pairs) - 2 * (third := max(4, pairs) // 3), third, third]
    return config


def write_processor(model: Any, folder: Path) -> None:
    """And the tokenizer. One processor serves all the types whose towers take the same inputs."""
    tokenizer, config = make_tokenizer(), model.config
    image = tokenizer.convert_ids_to_tokens(config.image_token_id)
    kind, pixels, settings, tokens = _processor(model)
    if released := _RELEASED_NAMES.get(config.model_type):
        ours = {"image_token": image, **tokens}
        tokenizer = make_tokenizer(renamed={ours[role]: name for role, name in released.items()})
        image, tokens = released["image_token"], released
    if kind.startswith("Idefics"):
        # These know their tokens by name.
        tokenizer.add_tokens(["<fake_token_around_image>", image := "<image>", "<end_of_utterance>"], True)
        config.image_token_id = tokenizer.convert_tokens_to_ids(image)
    else:
        tokenizer._set_model_specific_special_tokens({"image_token": image, **tokens})
    asked = tokens["boi_token"] if kind == "Gemma3" else image
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", _RELEASED_PROMPTS.get(config.model_type, f"[{asked}]"))
    tokenizer.save_pretrained(folder)
    settings |= {"processor_class": f"{kind}Processor", "image_processor": pixels.to_dict()}
    write_json(folder / "processor_config.json", settings)


def _processor(model: Any) -> tuple[str, Any, dict[str, Any], dict[str, str]]:
    """Its kind, its part for images, its settings, and the tokens that it asks the tokenizer for."""
    config, tower = model.config.vision_config, vision_calling.tower_of(model)
    takes = inspect.signature(tower.get_image_features).parameters
    ends, side = {"boi_token": "<tool>", "eoi_token": "</tool>"}, getattr(config, "image_size", _IMAGE)
    side, merge = side if isinstance(side, int) else side[0], getattr(config, "spatial_merge_size", 2)
    square = {"height": side, "width": side}
    if "image_grid_thw" in takes:
        sizes = {"shortest_edge": 4 * _PATCH**2, "longest_edge": 100 * _PATCH**2}
        frames = getattr(config, "temporal_patch_size", 1)
        made = transformers.Qwen2VLImageProcessorPil
        return "Qwen2VL", made(size=sizes, patch_size=_PATCH, merge_size=merge, temporal_patch_size=frames), {}, {}
    if "image_position_ids" in takes:
        pixels = transformers.Gemma4ImageProcessorPil(patch_size=_PATCH, max_soft_tokens=70, pooling_kernel_size=2)
        return (
            "Gemma4",
            pixels,
            {},
            ends | {"audio_token": "<media8>", "boa_token": "<media9>", "eoa_token": "<media10>"},
        )
    tiled = "pixel_attention_mask" in takes
    with torch.no_grad():
        output = vision_calling.see(model, {"pixel_values": torch.rand(*[1] * (1 + tiled), 3, side, side)})
    count = len(vision_calling.features_of(output)[IMAGE_FEATURES])
    if model.config.model_type == "idefics2":
        pixels = transformers.Idefics2ImageProcessorPil(size={"longest_edge": side, "shortest_edge": 2 * _PATCH})
        return "Idefics2", pixels, {"image_seq_len": count}, {}
    if tiled:
        tiles = {"size": {"longest_edge": 2 * side}, "max_image_size": {"longest_edge": side}}
        return "Idefics3", transformers.Idefics3ImageProcessorPil(**tiles), {"image_seq_len": count}, {}
    if model.config.model_type == "gemma3":
        return "Gemma3", transformers.Gemma3ImageProcessorPil(size=square), {"image_seq_length": count}, ends
    pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size=square)
    return "Llava", pixels, {"patch_size": side, "num_additional_image_tokens": count - 1}, {}
