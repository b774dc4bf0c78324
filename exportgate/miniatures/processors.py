"""The processor of a vision-language miniature. One serves all the types whose vision encoders take the same inputs."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from exportgate.core.files import write_json
from exportgate.miniatures.tokenizer import make_tokenizer
from exportgate.miniatures.vision_language import IMAGE_SIDE, PATCH_SIDE, POOLING_SIDE
from exportgate.pipelines import vision_calling
from exportgate.pipelines.pipeline import IMAGE_FEATURES

# OpenVINO GenAI knows the tokens of these types only by the names that they have in the released models.
_RELEASED_TOKENS = {
    "llava": {"image_token": "<image>"},
    "gemma3": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
}
# OpenVINO GenAI also puts an image into the prompt as the released templates do, whatever the folder's template says.
_RELEASED_IMAGE_PROMPTS = {"llava": "<image>\n", "gemma3": "<start_of_image>"}
# The tokens that Gemma's processors put at the beginning and the end of an image, and that Gemma 4's has for audio.
_IMAGE_BRACKETS = {"boi_token": "<tool>", "eoi_token": "</tool>"}
_AUDIO_TOKENS = {"audio_token": "<media8>", "boa_token": "<media9>", "eoa_token": "<media10>"}
# IMAGE is replaced by what stands for an image in a prompt.
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<turn>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class _ProcessorChoice:
    """One of transformers' processors, with its settings for a miniature."""

    # The name of its class, without "Processor".
    family: str
    image_processor: Any
    settings: Mapping[str, Any] = field(default_factory=dict)
    # The tokens that it asks the tokenizer for, beside the image's own, by their roles.
    tokens: Mapping[str, str] = field(default_factory=dict)


def write_processor(model: Any, folder: Path) -> None:
    """Write a processor and a tokenizer that suit the model. This may change the config's `image_token_id`."""
    choice = _choose_processor(model)
    _make_tokenizer_for(choice, model.config).save_pretrained(folder)
    settings = {
        **choice.settings,
        "processor_class": f"{choice.family}Processor",
        "image_processor": choice.image_processor.to_dict(),
    }
    write_json(folder / "processor_config.json", settings)


def _make_tokenizer_for(choice: _ProcessorChoice, config: Any) -> Any:
    """Return a tokenizer that has the tokens which the processor asks for, and a chat template that takes images."""
    tokenizer = make_tokenizer()
    tokens = {"image_token": tokenizer.convert_ids_to_tokens(config.image_token_id), **choice.tokens}
    released = _RELEASED_TOKENS.get(config.model_type)
    if released:
        tokenizer = make_tokenizer(renamed={tokens[role]: name for role, name in released.items()})
        tokens = dict(released)

    if choice.family.startswith("Idefics"):
        # These processors know their tokens by name, and not by role.
        tokenizer.add_tokens(["<fake_token_around_image>", "<image>", "<end_of_utterance>"], special_tokens=True)
        config.image_token_id = tokenizer.convert_tokens_to_ids("<image>")
        image_marker = "<image>"
    else:
        tokenizer._set_model_specific_special_tokens(tokens)
        image_marker = tokens["boi_token"] if choice.family == "Gemma3" else tokens["image_token"]
    image_prompt = _RELEASED_IMAGE_PROMPTS.get(config.model_type, f"[{image_marker}]")
    tokenizer.chat_template = _CHAT_TEMPLATE.replace("IMAGE", image_prompt)
    return tokenizer


def _choose_processor(model: Any) -> _ProcessorChoice:
    """Return the processor that makes the inputs which the model's vision encoder takes."""
    inputs = inspect.signature(vision_calling.tower_of(model).get_image_features).parameters
    if "image_grid_thw" in inputs:
        return _qwen2_vl(model.config.vision_config)
    if "image_position_ids" in inputs:
        return _gemma4()

    side = _image_side(model.config.vision_config)
    takes_tiles = "pixel_attention_mask" in inputs
    image_tokens = _count_image_tokens(model, side, takes_tiles)
    if model.config.model_type == "idefics2":
        return _idefics2(side, image_tokens)
    if takes_tiles:
        return _idefics3(side, image_tokens)
    if model.config.model_type == "gemma3":
        return _gemma3(side, image_tokens)
    return _llava(side, image_tokens)


def _image_side(vision_config: Any) -> int:
    size = getattr(vision_config, "image_size", IMAGE_SIDE)
    return size if isinstance(size, int) else int(size[0])


@torch.no_grad()
def _count_image_tokens(model: Any, side: int, takes_tiles: bool) -> int:
    """Return how many tokens the model makes of one square image, or one tile."""
    pixels = torch.rand(1, 3, side, side)
    if takes_tiles:
        pixels = pixels[None]
    output = vision_calling.see(model, {"pixel_values": pixels})
    return len(vision_calling.features_of(output)[IMAGE_FEATURES])


def _qwen2_vl(vision_config: Any) -> _ProcessorChoice:
    image_processor = transformers.Qwen2VLImageProcessorPil(
        # These are areas, despite their names.
        size={"shortest_edge": 4 * PATCH_SIDE**2, "longest_edge": 100 * PATCH_SIDE**2},
        patch_size=PATCH_SIDE,
        merge_size=getattr(vision_config, "spatial_merge_size", 2),
        temporal_patch_size=getattr(vision_config, "temporal_patch_size", 1),
    )
    return _ProcessorChoice("Qwen2VL", image_processor)


def _gemma4() -> _ProcessorChoice:
    image_processor = transformers.Gemma4ImageProcessorPil(
        patch_size=PATCH_SIDE, max_soft_tokens=70, pooling_kernel_size=POOLING_SIDE
    )
    return _ProcessorChoice("Gemma4", image_processor, tokens=_IMAGE_BRACKETS | _AUDIO_TOKENS)


def _idefics2(side: int, image_tokens: int) -> _ProcessorChoice:
    size = {"longest_edge": side, "shortest_edge": 2 * PATCH_SIDE}
    image_processor = transformers.Idefics2ImageProcessorPil(size=size)
    return _ProcessorChoice("Idefics2", image_processor, {"image_seq_len": image_tokens})


def _idefics3(side: int, image_tokens: int) -> _ProcessorChoice:
    image_processor = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 2 * side}, max_image_size={"longest_edge": side}
    )
    return _ProcessorChoice("Idefics3", image_processor, {"image_seq_len": image_tokens})


def _gemma3(side: int, image_tokens: int) -> _ProcessorChoice:
    image_processor = transformers.Gemma3ImageProcessorPil(size={"height": side, "width": side})
    return _ProcessorChoice("Gemma3", image_processor, {"image_seq_length": image_tokens}, _IMAGE_BRACKETS)


def _llava(side: int, image_tokens: int) -> _ProcessorChoice:
    image_processor = transformers.CLIPImageProcessorPil(
        size={"shortest_edge": side}, crop_size={"height": side, "width": side}
    )
    # LlavaProcessor counts a token for each patch, and then the additional ones. With the whole image as one patch, it
    # can be made to count any number of tokens.
    settings = {"patch_size": side, "num_additional_image_tokens": image_tokens - 1}
    return _ProcessorChoice("Llava", image_processor, settings)
