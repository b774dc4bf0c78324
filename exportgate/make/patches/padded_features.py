"""The export patch for a vision encoder whose output's size depends on its input's values, which TensorRT cannot run.

Gemma 4 pads every image to one number of patches, and drops the features of the padding. The patched encoder keeps them
as its last rows, and says how many rows come before those.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from exportgate.make.patches.model_parts import find_modules
from exportgate.pipelines.pipeline import IMAGE_TOKEN_COUNT

# The position of a patch that is padding.
_NOWHERE = -1


def keep_padding(model: torch.nn.Module) -> None:
    """Have the model's vision encoder give the same number of rows for every image, if it would drop some."""
    for gemma in find_modules(model, "Gemma4Model"):
        gemma.get_image_features = partial(_features_with_padding, gemma)


def _features_with_padding(model: Any, pixels: Tensor, image_position_ids: Tensor, **_: Any) -> Any:
    """Return one image's features, followed by those of its padding."""
    tower = model.vision_tower
    is_padding = (image_position_ids == _NOWHERE).all(dim=-1)
    patches = tower.patch_embedder(pixels, image_position_ids, is_padding)
    encoded = tower.encoder(inputs_embeds=patches, attention_mask=~is_padding, pixel_position_ids=image_position_ids)

    patches_per_token = tower.config.pooling_kernel_size**2
    rows = pixels.shape[-2] // patches_per_token
    pooled, _is_image = tower.pooler(encoded.last_hidden_state, image_position_ids, is_padding, rows)
    if tower.config.standardize:
        pooled = (pooled - tower.std_bias) * tower.std_scale

    output = BaseModelOutputWithPooling(pooler_output=model.embed_vision(inputs_embeds=pooled))
    output[IMAGE_TOKEN_COUNT] = (~is_padding).sum(dim=-1) // patches_per_token
    return output
