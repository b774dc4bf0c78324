"""The export patch for models whose attention sees different columns with a cache than without one.

Each gets an attention mask under which its graph sees what `generate()` sees.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

# From the mask of every column, and how many of those are in the cache, to the mask that takes effect.
_MaskRule = Callable[[Tensor, int], Tensor]


def patch(model: torch.nn.Module) -> None:
    """Rewrite the attention mask of GIT and of Moshi whenever they are called with a cache."""
    module: Any
    for module in model.modules():
        class_name = type(module).__name__
        if class_name == "GitModel":
            attention = module.encoder.layer[0].attention.self
            _rewrite_mask(module, partial(_shift_past_image, attention.image_patch_tokens))
            # GIT's own shift depends on whether the cache is empty, and a trace would keep it for every call.
            attention.image_patch_tokens = 0
        elif class_name == "MoshiModel" and module.config.sliding_window:
            _rewrite_mask(module, partial(_hide_dropped_columns, module.config.sliding_window))


def _rewrite_mask(module: torch.nn.Module, rule: _MaskRule) -> None:
    def hook(_: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        cache = kwargs.get("cache")
        if cache is None:
            return args, kwargs
        mask = rule(kwargs["attention_mask"], cache.get_seq_length())
        return args, kwargs | {"attention_mask": mask}

    module.register_forward_pre_hook(hook, with_kwargs=True)


def _shift_past_image(image_tokens: int, mask: Tensor, past_length: int) -> Tensor:
    """Shift the mask as GIT does: it takes any cache to begin with an image, even where there was none."""
    columns = torch.arange(mask.shape[1])
    has_past = (columns < past_length).any()
    sources = columns - image_tokens * has_past
    return torch.where(sources < 0, 1, mask[:, sources.clamp(min=0)])


def _hide_dropped_columns(window: int, mask: Tensor, past_length: int) -> Tensor:
    """Hide the old columns that Moshi's cache drops between steps.

    Moshi's own mask has no window, and the traced cache keeps every column.
    """
    still_cached = torch.arange(mask.shape[1]) > past_length - window
    return mask * still_cached
