"""Masks for models that see other columns through their cache than without it. Each gives what generate() sees."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

# From the mask of every column, and how many of those are in the cache, to the mask that takes effect.
Rule = Callable[[torch.Tensor, int], torch.Tensor]


def patch(model: torch.nn.Module) -> None:
    part: Any
    for part in model.modules():
        if type(part).__name__ == "GitModel":
            attention = part.encoder.layer[0].attention.self
            _apply(part, partial(_after_image, attention.image_patch_tokens))
            # Its own shift hangs on whether the cache is empty, and a trace would keep it for every call.
            attention.image_patch_tokens = 0
        elif type(part).__name__ == "MoshiModel" and part.config.sliding_window:
            _apply(part, partial(_still_cached, part.config.sliding_window))


def _apply(module: torch.nn.Module, rule: Rule) -> None:
    def change(_: torch.nn.Module, arguments: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if named.get("cache") is None:
            return arguments, named
        return arguments, named | {"attention_mask": rule(named["attention_mask"], named["cache"].get_seq_length())}

    module.register_forward_pre_hook(change, with_kwargs=True)


def _after_image(image_tokens: int, mask: torch.Tensor, past: int) -> torch.Tensor:
    """GIT takes any cache to begin with an image, and shifts the mask past it, even where there was no image."""
    columns = torch.arange(mask.shape[1])
    source = columns - image_tokens * (columns < past).any()
    return torch.where(source < 0, 1, mask[:, source.clamp(min=0)])


def _still_cached(window: int, mask: torch.Tensor, past: int) -> torch.Tensor:
    """Moshi's mask has no window. Its cache drops old columns between steps, and the traced one keeps them."""
    return mask * (torch.arange(mask.shape[1]) > past - window)
