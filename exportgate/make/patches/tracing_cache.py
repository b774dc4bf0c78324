"""The cache that a model is traced with when its state is more than keys and values.

It has the interface of transformers' `Cache`, and keeps each piece of state under the name of its port, such as
"0.key" or "1.conv_state".
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, cache_utils

from exportgate.graphs.ports import CONV, INDEXER, RECURRENT, slot

_ACTIVE: ContextVar["TracingCache"] = ContextVar("tracing_cache")


def active_cache() -> "TracingCache":
    """Return the cache of the step that is running, for patches to which the model passes neither cache nor mask."""
    return _ACTIVE.get()


class TracingCache(Cache):  # type: ignore[misc]
    """The state before and after one step of a decoder.

    State that is missing from `past` starts empty, or as zeros. So after one step with no past at all, `present`
    shows which state the model has.
    """

    def __init__(self, past: Mapping[str, Tensor], attention_mask: Tensor, step_length: int, layers: int) -> None:
        """Start a step of `step_length` columns. The `attention_mask` covers the past and the step."""
        super().__init__(layers=[cache_utils.DynamicLayer() for _ in range(layers)])
        self.past = past
        self.present: dict[str, Tensor] = {}
        self.past_length = _past_length(past, attention_mask, step_length)
        # 1 where a column of the step is a token, and 0 where it is padding. This is no slice, because torch.export
        # could not tell that a slice has the step's length.
        self.token_mask = attention_mask.index_select(1, torch.arange(step_length) + self.past_length)
        # For Zamba: the recurrent state that the model last asked for, and how many of its heads have been scanned.
        self.requested_state: Tensor | None = None
        self.heads_scanned = 0

    @contextmanager
    def activated(self) -> Iterator[None]:
        """Make this the cache that `active_cache` returns, for the length of the block."""
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    def past_or_zeros(self, name: str, *sizes: int, like: Tensor) -> Tensor:
        """Return a state of fixed size as it was before the step. A new one is zeros of [batch, *sizes]."""
        if name in self.past:
            return self.past[name]
        return like.new_zeros(self.token_mask.shape[0], *sizes)

    def append(self, name: str, new: Tensor) -> Tensor:
        """Add the step's columns to a state [batch, heads, columns, width], and return all the columns so far."""
        if name in self.past:
            self.present[name] = torch.cat([self.past[name], new], 2)
        else:
            self.present[name] = new
        return self.present[name]

    def slide_window(self, name: str, new: Tensor, size: int) -> Tensor:
        """Return `new` [batch, channels, length] after the `size` tokens before it, and keep the last `size` tokens.

        In a row that is padded on the left, the earlier tokens move up to the row's first token. The tokens that are
        kept end at the row's last token, before any padding on the right.
        """
        earlier = self.past_or_zeros(name, new.shape[1], size, like=new)
        window = torch.cat([earlier, new], 2)

        left_padding = (self.token_mask.cumsum(1) == 0).sum(1, keepdim=True)
        columns = torch.arange(window.shape[2])[None]
        before_first_token = columns < left_padding + size
        sources = torch.where(before_first_token, (columns - left_padding).clamp(min=0), columns)
        window = window.gather(2, sources[:, None].expand_as(window))

        kept_columns = left_padding + self.token_mask.sum(1, keepdim=True) + torch.arange(size)
        self.present[name] = window.gather(2, kept_columns[:, None].expand(-1, window.shape[1], -1))
        return window

    # The methods below are those that models call on transformers' cache.

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        """Add the step's keys and values to a layer's, and return all of them."""
        return self.append(f"{layer_idx}.key", keys), self.append(f"{layer_idx}.value", values)

    def update_conv_state(
        self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int, **_: Any
    ) -> Tensor:
        """Return the input of a layer's convolution, which is its state and then the step's tokens."""
        return self.slide_window(slot(layer_idx, CONV, state_idx), conv_states, conv_kernel_size)

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0, **_: Any) -> Tensor:
        """Replace a layer's recurrent state."""
        self.present[slot(layer_idx, RECURRENT, state_idx)] = state
        return state

    def update_compressed_states(self, states: Tensor, layer_idx: int, *_: Any, **options: Any) -> Tensor:
        """Return an indexer's keys for every column so far."""
        if "groups" in options:
            # The patches in indexers.py have formed these groups from every column already.
            return states
        return self.append(self.get_compression_tail(layer_idx), states[:, None])[:, 0]

    def get_compression_tail(self, layer_idx: int, name: str = "indexer") -> str:
        """Return the name of the state that holds an indexer's columns.

        transformers returns a tensor here. A model only passes it on to functions that indexers.py replaces.
        """
        kind = INDEXER if name == "indexer" else f"{INDEXER}_{name}"
        return slot(layer_idx, kind)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        """Return a layer's convolution state as it was before the step."""
        return self.past.get(slot(layer_idx, CONV, state_idx))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        """Return a layer's recurrent state as it was before the step."""
        self.requested_state = self.past.get(slot(layer_idx, RECURRENT, state_idx))
        self.heads_scanned = 0
        return self.requested_state

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        """Return whether the step was given any state."""
        return bool(self.past)

    def is_recording_past(self, layer_idx: int) -> bool:
        """Return False, since a graph keeps only the latest state."""
        return False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Return the number of columns before the step."""
        return self.past_length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """Return the number of keys, and the column of the first. No column is ever dropped."""
        return self.past_length + query_length, 0


def _past_length(past: Mapping[str, Tensor], attention_mask: Tensor, step_length: int) -> int:
    """Return the number of columns before the step. In a model with no attention, only the mask shows it."""
    if not past:
        return 0
    for name, tensor in past.items():
        if name.endswith(".key"):
            return tensor.shape[2]
    return attention_mask.shape[1] - step_length
