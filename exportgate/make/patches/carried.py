"""The state of the step that is being traced, behind the interface of transformers' cache."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from transformers import Cache, cache_utils

from exportgate.graphs.ports import CONV, INDEXER, RECURRENT, slot

_CURRENT: ContextVar["Carried"] = ContextVar("carried")


def current() -> "Carried":
    """For stand-ins to which the model passes neither its cache nor its mask."""
    return _CURRENT.get()


class Carried(Cache):  # type: ignore[misc]
    """State that is not `given` starts empty, or as zeros. So one call with none shows which the model has."""

    def __init__(self, given: Mapping[str, torch.Tensor], mask: torch.Tensor, length: int, layers: int) -> None:
        """`given` is by names such as "0.key", `mask` covers the past too, and `length` is that of the step."""
        super().__init__(layers=[cache_utils.DynamicLayer() for _ in range(layers)])
        self.given, self.made, self.whole_mask = given, dict[str, torch.Tensor](), mask
        keys = (tensor.shape[2] for name, tensor in given.items() if name.endswith(".key"))
        self.past = next(keys, mask.shape[1] - length if given else 0)
        # Which of the step's columns are tokens. A slice would have a length that the tracer cannot equate with it.
        self.mask = mask.index_select(1, torch.arange(length) + self.past)
        # The recurrent state that the model last asked for, and how many of its parts have been scanned.
        self.asked: torch.Tensor | None = None
        self.scanned = 0

    @contextmanager
    def stepping(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    def held(self, name: str, *sizes: int, like: torch.Tensor) -> torch.Tensor:
        return self.given[name] if name in self.given else like.new_zeros(self.mask.shape[0], *sizes)

    def append(self, name: str, new: torch.Tensor) -> torch.Tensor:
        """All columns so far of a tensor [batch, heads, columns, width]."""
        self.made[name] = torch.cat([self.given[name], new], 2) if name in self.given else new
        return self.made[name]

    def window(self, name: str, new: torch.Tensor, size: int) -> torch.Tensor:
        """`new` [batch, channels, length] after the `size` tokens that came before it, which are the state.

        The state moves up to the row's first token, past any padding, and the next state ends at its last one.
        """
        whole = torch.cat([self.held(name, new.shape[1], size, like=new), new], 2)
        leading = (self.mask.cumsum(1) == 0).sum(1, keepdim=True)
        columns = torch.arange(whole.shape[2])[None]
        moved = torch.where(columns < leading + size, (columns - leading).clamp(min=0), columns)
        whole = whole.gather(2, moved[:, None].expand_as(whole))
        latest = leading + self.mask.sum(1, keepdim=True) + torch.arange(size)
        self.made[name] = whole.gather(2, latest[:, None].expand(-1, whole.shape[1], -1))
        return whole

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        return self.append(f"{layer_idx}.key", keys), self.append(f"{layer_idx}.value", values)

    def update_conv_state(
        self, conv_states: torch.Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int, **_: Any
    ) -> torch.Tensor:
        return self.window(slot(layer_idx, CONV, state_idx), conv_states, conv_kernel_size)

    def update_recurrent_state(self, state: torch.Tensor, layer_idx: int, state_idx: int = 0, **_: Any) -> torch.Tensor:
        self.made[slot(layer_idx, RECURRENT, state_idx)] = state
        return state

    def update_compressed_states(self, states: torch.Tensor, layer_idx: int, *_: Any, **more: Any) -> torch.Tensor:
        """Groups have been formed from every column already."""
        return states if "groups" in more else self.append(self.get_compression_tail(layer_idx), states[:, None])[:, 0]

    def get_compression_tail(self, layer_idx: int, name: str = "indexer") -> str:
        """The name of the state that holds every column. A model only passes it on to our stand-ins."""
        return slot(layer_idx, INDEXER if name == "indexer" else f"{INDEXER}_{name}")

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> torch.Tensor | None:
        return self.given.get(slot(layer_idx, CONV, state_idx))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> torch.Tensor | None:
        self.asked, self.scanned = self.given.get(slot(layer_idx, RECURRENT, state_idx)), 0
        return self.asked

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return bool(self.given)

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.past

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.past + query_length, 0
