"""The export patch for vision encoders that loop in Python over the sizes of their images.

A patched encoder takes one image of any size in each call. In this file alone, "patches" are the squares of an image.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import vision_utils
from transformers.modeling_outputs import BaseModelOutputWithPooling

from exportgate.make.patches.model_parts import find_modules, replace_functions


def patch(model: Any) -> None:
    """Make `get_image_features` traceable. `model` is the part of a vision-language model that has that method."""
    grid = _ImageGrid()
    replace_functions(
        model,
        {
            "get_vision_position_ids": grid.position_ids,
            "get_vision_cu_seqlens": grid.segments,
            "get_vision_attention_seqlens": grid.attention_segments,
            "get_vision_window_index": grid.windows,
            "get_vision_interpolation_indices_and_weights": grid.interpolation,
        },
    )
    _patch_window_attention(model)

    get_image_features = model.get_image_features
    for tiling_model in find_modules(model, "Idefics2Model", "Idefics3Model", "SmolVLMModel"):
        get_image_features = partial(_features_of_tiles, tiling_model)

    def count_patches_and_encode(pixels: Tensor, **kwargs: Any) -> Any:
        grid.patch_count = pixels.shape[0]
        return get_image_features(pixels, **kwargs)

    model.get_image_features = count_patches_and_encode


@dataclass(frozen=True)
class _OneSegment:
    """What an encoder gets as `cu_seqlens`, the bounds by which it splits the patches for attention.

    However the encoder slices, subtracts or sums those bounds, all the patches are one segment. Windows are a mask.
    """

    length: int
    window_mask: Tensor | None = None

    def __getitem__(self, part: slice) -> "_OneSegment":
        return self

    def __sub__(self, other: object) -> "_OneSegment":
        return self

    def tolist(self) -> list[int]:
        return [self.length]

    def cumsum(self, axis: int) -> Tensor:
        return torch.full((1,), self.length)


class _ImageGrid:
    """The patches of one image. They come in square blocks, each of which is merged into one token.

    The public methods replace transformers' `get_vision_*` functions. Their `grid` is [[frames, height, width]].
    """

    def __init__(self) -> None:
        # The grid's sizes are values in the graph, so the number of patches is taken from the shape of the pixels.
        self.patch_count = 0

    def position_ids(self, grid: Tensor, spatial_merge_size: int, include_temporal: bool = False, **_: Any) -> Tensor:
        """Return each patch's row and column, after its frame if `include_temporal`."""
        rows, columns = self._rows_and_columns(grid, spatial_merge_size)
        frames = 0 * rows
        if include_temporal:
            return torch.stack([frames, rows, columns], dim=-1)
        return torch.stack([rows, columns], dim=-1)

    def segments(self, *_: Any, **__: Any) -> _OneSegment:
        """Return the bounds for attention over the whole image."""
        return _OneSegment(self.patch_count)

    def attention_segments(self, *_: Any, **__: Any) -> tuple[_OneSegment, None]:
        """Return the bounds for attention over the whole image, and no length of the longest segment."""
        return self.segments(), None

    def windows(
        self, grid: Tensor, spatial_merge_size: int, window_size: int, patch_size: int, **_: Any
    ) -> tuple[Tensor, _OneSegment]:
        """Return the order of the blocks, which stays as it is, and a mask that keeps attention within each window."""
        window_side = window_size // spatial_merge_size // patch_size * spatial_merge_size
        rows, columns = self._rows_and_columns(grid, spatial_merge_size)
        window_numbers = rows // window_side * grid[0, 2] + columns // window_side
        same_window = window_numbers[:, None] == window_numbers
        mask = torch.where(same_window, 0.0, torch.finfo(torch.float32).min)
        block_order = torch.arange(self.patch_count // spatial_merge_size**2)
        return block_order, _OneSegment(self.patch_count, mask[None, None])

    def interpolation(
        self,
        grid: Tensor,
        num_grid_per_side: int,
        mode: str = "bilinear",
        align_corners: bool = False,
        spatial_merge_size: int = 1,
        padding: str = "border",
        **_: Any,
    ) -> tuple[Tensor, Tensor]:
        """Return which entries of a square table of position embeddings each patch blends, and by what weights."""
        rows, columns = self._rows_and_columns(grid, spatial_merge_size)
        height = grid[0, 1:2]
        width = grid[0, 2:]
        along_axis = vision_utils._interpolation_axis_taps_weights
        table_rows, row_weights = along_axis(rows, height, num_grid_per_side, mode, align_corners, padding)
        table_columns, column_weights = along_axis(columns, width, num_grid_per_side, mode, align_corners, padding)
        indices = (table_rows[:, :, None] * num_grid_per_side + table_columns[:, None]).flatten(1)
        weights = (row_weights[:, :, None] * column_weights[:, None]).flatten(1)
        return indices, weights

    def _rows_and_columns(self, grid: Tensor, block_side: int) -> tuple[Tensor, Tensor]:
        patches = torch.arange(self.patch_count)
        blocks_across = grid[0, 2] // block_side
        blocks = patches // block_side**2
        rows = blocks // blocks_across * block_side + patches // block_side % block_side
        columns = blocks % blocks_across * block_side + patches % block_side
        return rows, columns


class _WindowMaskRelay:
    """Carries a window mask from a block's `cu_seqlens` to its attention function, which is called with no mask."""

    def __init__(self) -> None:
        self._mask: Tensor | None = None

    def before_block(self, _: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._mask = getattr(kwargs.get("cu_seqlens"), "window_mask", None)

    def attend(self, attention: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._mask is not None:
            kwargs["attention_mask"] = self._mask
        # The language model uses the same attention function, and must not get this mask.
        self._mask = None
        return attention(*args, **kwargs)


def _patch_window_attention(model: Any) -> None:
    """Give the window mask to the attention of an encoder like Qwen2.5-VL's, most of whose blocks have windows."""
    relay = _WindowMaskRelay()
    encoders = [module for module in model.modules() if hasattr(module, "fullatt_block_indexes")]
    for encoder in encoders:
        for block in encoder.blocks:
            block.register_forward_pre_hook(relay.before_block, with_kwargs=True)
    for file in {sys.modules[type(encoder).__module__] for encoder in encoders}:
        vars(file)["eager_attention_forward"] = partial(relay.attend, file.eager_attention_forward)


def _features_of_tiles(model: Any, pixels: Tensor, pixel_attention_mask: Tensor, **_: Any) -> Any:
    """Return the features of one image's tiles. It has no blank tiles to drop, so their number stays known."""
    patch_size = model.config.vision_config.patch_size
    pixel_mask = pixel_attention_mask[0][:, None].float()
    patch_mask = torch.nn.functional.max_pool2d(pixel_mask, patch_size)[:, 0] > 0
    states = model.vision_model(pixel_values=pixels[0], patch_attention_mask=patch_mask).last_hidden_state
    if hasattr(model.connector, "perceiver_resampler"):
        features = model.connector(states, attention_mask=patch_mask.flatten(1))
    else:
        features = model.connector(states)
    return BaseModelOutputWithPooling(pooler_output=features)
