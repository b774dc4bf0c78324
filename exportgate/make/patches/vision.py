"""Vision towers that loop in Python over their images' sizes. These serve one image of any size."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import vision_utils
from transformers.modeling_outputs import BaseModelOutputWithPooling

from exportgate.make.patches.replacing import numbered, replace_functions


@dataclass(frozen=True)
class _Segments:
    """Stands for cu_seqlens. To the code that splits by it, it is one segment; windows are a mask."""

    length: int
    mask: torch.Tensor | None = None

    def __getitem__(self, part: slice) -> "_Segments":
        return self

    def __sub__(self, other: object) -> "_Segments":
        return self

    def tolist(self) -> list[int]:
        return [self.length]

    def cumsum(self, axis: int) -> torch.Tensor:
        return torch.full((1,), self.length)


class _Grid:
    """The patches of one image, which come in square blocks that are merged into a token each."""

    length = 0
    _mask: torch.Tensor | None = None

    def cells(self, grid: torch.Tensor, merge: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Each patch's row and column."""
        index, across = torch.arange(self.length), grid[0, 2] // merge
        block = index // merge**2
        return block // across * merge + index // merge % merge, block % across * merge + index % merge

    def positions(self, grid: torch.Tensor, spatial_merge_size: int, include_temporal: bool = False, **_: Any) -> Any:
        rows, columns = self.cells(grid, spatial_merge_size)
        return torch.stack([*[0 * rows] * include_temporal, rows, columns], dim=-1)

    def segments(self, *_: Any, **__: Any) -> _Segments:
        return _Segments(self.length)

    def windows(self, grid: torch.Tensor, spatial_merge_size: int, window_size: int, patch_size: int, **_: Any) -> Any:
        """The patches stay in their order."""
        side = window_size // spatial_merge_size // patch_size * spatial_merge_size
        rows, columns = self.cells(grid, spatial_merge_size)
        window = rows // side * grid[0, 2] + columns // side
        mask = torch.where(window[:, None] == window, 0.0, torch.finfo(torch.float32).min)
        return torch.arange(self.length // spatial_merge_size**2), _Segments(self.length, mask[None, None])

    def taps(
        self,
        grid: torch.Tensor,
        num_grid_per_side: int,
        mode: str = "bilinear",
        align_corners: bool = False,
        spatial_merge_size: int = 1,
        padding: str = "border",
        **_: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Which rows of a square table of positions each patch blends, and by what weights."""
        (rows, down), (columns, across) = (
            vision_utils._interpolation_axis_taps_weights(index, size, num_grid_per_side, mode, align_corners, padding)
            for index, size in zip(self.cells(grid, spatial_merge_size), (grid[0, 1:2], grid[0, 2:]), strict=True)
        )
        indices = rows[:, :, None] * num_grid_per_side + columns[:, None]
        return indices.flatten(1), (down[:, :, None] * across[:, None]).flatten(1)

    def note_mask(self, _: torch.nn.Module, arguments: Any, named: dict[str, Any]) -> None:
        self._mask = getattr(named.get("cu_seqlens"), "mask", None)

    def attend(self, attention: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        mask, self._mask = self._mask, None
        return attention(*arguments, **(named if mask is None else named | {"attention_mask": mask}))


def patch(tower: Any) -> None:
    """`tower` has get_image_features."""
    grid, features = _Grid(), tower.get_image_features
    stand_ins: dict[str, Callable[..., Any]] = {
        "get_vision_position_ids": grid.positions,
        "get_vision_cu_seqlens": grid.segments,
        "get_vision_attention_seqlens": lambda *_, **__: (grid.segments(), None),
        "get_vision_window_index": grid.windows,
        "get_vision_interpolation_indices_and_weights": grid.taps,
    }
    replace_functions(tower, stand_ins)
    windowed = [part for part in tower.modules() if hasattr(part, "fullatt_block_indexes")]
    for block in (block for part in windowed for block in part.blocks):
        block.register_forward_pre_hook(grid.note_mask, with_kwargs=True)
    for file in {sys.modules[type(part).__module__] for part in windowed}:
        vars(file)["eager_attention_forward"] = partial(grid.attend, file.eager_attention_forward)
    for _, part in numbered(tower, "Idefics2Model", "Idefics3Model", "SmolVLMModel"):
        features = partial(_tiles, part)

    def counted(pixels: torch.Tensor, **named: Any) -> Any:
        grid.length = pixels.shape[0]
        return features(pixels, **named)

    tower.get_image_features = counted


def _tiles(model: Any, pixels: torch.Tensor, pixel_attention_mask: torch.Tensor, **_: Any) -> Any:
    """One image has no blank tiles to drop, so their number stays known."""
    size = model.config.vision_config.patch_size
    mask = torch.nn.functional.max_pool2d(pixel_attention_mask[0][:, None].float(), size)[:, 0] > 0
    states = model.vision_model(pixel_values=pixels[0], patch_attention_mask=mask).last_hidden_state
    resampled = {"attention_mask": mask.flatten(1)} if hasattr(model.connector, "perceiver_resampler") else {}
    return BaseModelOutputWithPooling(pooler_output=model.connector(states, **resampled))
