"""Sees each use of a weight while a PyTorch model runs, whichever module makes it: a layer, an expert or a table."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_PRODUCTS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix [outputs, inputs]: a parameter, or one expert's part of it."""

    name: str
    rows: Tensor
    is_part: bool


@dataclass(frozen=True)
class Use:
    weight: Weight
    kind: Literal["product", "table", "kernel"]
    # What it is applied to, and the axis of that, and of the result, along which one vector lies.
    inputs: Tensor
    axis: int = -1

    def vectors(self, values: Tensor) -> Tensor:
        return values.detach().movedim(self.axis, -1).reshape(-1, values.shape[self.axis])


class Weights:
    """A model's, known by where they lie in memory."""

    def __init__(self, model: torch.nn.Module) -> None:
        named = ((name, each) for name, each in model.named_parameters() if each.dim() > 1)
        self._parameters = sorted(named, key=lambda pair: pair[1].data_ptr())
        self._starts = [each.data_ptr() for _, each in self._parameters]
        self._known: dict[tuple[object, ...], Weight] = {}

    def find(self, rows: Tensor) -> Weight | None:
        if rows.dim() != 2 or not (after := bisect.bisect(self._starts, address := rows.data_ptr())):
            return None
        name, parameter = self._parameters[after - 1]
        if address >= parameter.data_ptr() + parameter.nbytes:
            return None
        key = address, rows.shape, rows.stride()
        return self._known.setdefault(key, Weight(name, rows.detach(), rows.numel() < parameter.numel()))

    def use(self, function: Callable[..., Any], given: Sequence[Any]) -> Use | None:
        if function is functional.linear and (weight := self.find(given[1])):
            return Use(weight, "product", given[0])
        if function is functional.embedding and (weight := self.find(given[1])):
            return Use(weight, "table", given[0])
        if function in (torch.conv1d, torch.conv2d) and (weight := self.find(given[1].flatten(1))):
            return Use(weight, "kernel", given[0], 1)
        if function is torch.addmm or function in _PRODUCTS:
            left, right = given[-2:]
            if right.dim() == 2 and (weight := self.find(right.T)):
                return Use(weight, "product", left)
            if right.dim() > 1 and (weight := self.find(left)):
                return Use(weight, "product", right, -2)
        return None


class Watching(TorchFunctionMode):
    """Within it, `seen` gets each use and a function that makes its result, and returns the result."""

    def __init__(self, weights: Weights, seen: Callable[[Use, Callable[[], Tensor]], Tensor]) -> None:
        super().__init__()
        self._weights, self._seen = weights, seen

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if len(args) > 1 and (use := self._weights.use(func, args)):
            return self._seen(use, lambda: func(*args, **kwargs or {}))
        return func(*args, **kwargs or {})
