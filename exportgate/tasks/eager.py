"""What every task's PyTorch model shares when it stands in for a stateful graph."""

from collections.abc import Mapping
from typing import Any

import torch

from exportgate.core.arrays import Array
from exportgate.runtimes.base import Session
from exportgate.tasks.tapping import tap_modules
from exportgate.tasks.text_generation.calling import cached_tensors


class EagerSession(Session):
    """It uses the cache that the model makes for itself, not the plain one that exports are traced with."""

    def __init__(self, model: Any, taps: bool) -> None:
        self._model = model
        self._cache: Any = None
        self._tapped: dict[str, Array] = {}
        if taps:
            tap_modules(model, self._tapped)

    def reset(self) -> None:
        self._cache = None

    def state(self) -> Mapping[str, Array]:
        return {name: tensor.numpy() for name, tensor in cached_tensors(self._cache).items()}

    def settings(self) -> Mapping[str, str]:
        return {"device": "cpu", "arithmetic": "fp32"}

    def _follow(self, beams: torch.Tensor) -> None:
        if self._cache is not None and not torch.equal(beams, torch.arange(len(beams))):
            self._cache.reorder_cache(beams)
