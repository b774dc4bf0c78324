"""Sees each use of a weight matrix while a PyTorch model runs, whether a layer, an expert or a table makes it."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# The last two arguments of each are the factors.
_MATRIX_PRODUCTS = (torch.matmul, torch.mm, torch.addmm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)


@dataclass(frozen=True, eq=False)
class ParameterMatrix:
    """A matrix of a PyTorch model: a parameter, or one expert's part of a parameter."""

    # The parameter's name.
    name: str
    # [outputs, inputs]
    rows: Tensor
    is_part: bool


@dataclass(frozen=True)
class MatrixUse:
    """One call that applies a matrix: as a factor of a product, as a table of rows, or as a convolution's kernel."""

    matrix: ParameterMatrix
    kind: Literal["product", "table", "kernel"]
    # What it is applied to, and the axis of that, and of the result, along which one vector lies.
    inputs: Tensor
    axis: int = -1

    def vectors(self, values: Tensor) -> Tensor:
        """Return the use's inputs, its result or that result's gradient as [vectors, width]."""
        return values.detach().movedim(self.axis, -1).reshape(-1, values.shape[self.axis])


class MatrixFinder:
    """Knows a model's matrices by where they lie in memory, so that a view of a parameter is known too."""

    def __init__(self, model: torch.nn.Module) -> None:
        parameters = [(name, parameter) for name, parameter in model.named_parameters() if parameter.dim() > 1]
        self._parameters = sorted(parameters, key=lambda named: named[1].data_ptr())
        self._addresses = [parameter.data_ptr() for _, parameter in self._parameters]
        self._matrices: dict[tuple[object, ...], ParameterMatrix] = {}

    def use_in(self, function: Callable[..., Any], args: Sequence[Any]) -> MatrixUse | None:
        """Return the use that a call makes of one of the model's matrices, if it makes any."""
        if len(args) < 2:
            return None
        if function is functional.linear:
            return self._use(args[1], "product", args[0])
        if function is functional.embedding:
            return self._use(args[1], "table", args[0])
        if function in (torch.conv1d, torch.conv2d):
            return self._use(args[1].flatten(1), "kernel", args[0], axis=1)
        if function in _MATRIX_PRODUCTS:
            return self._use_in_product(args[-2], args[-1])
        return None

    def _use_in_product(self, left: Tensor, right: Tensor) -> MatrixUse | None:
        use = None
        if right.dim() == 2:
            use = self._use(right.T, "product", left)
        if use is None and right.dim() > 1:
            use = self._use(left, "product", right, axis=-2)
        return use

    def _use(
        self, rows: Tensor, kind: Literal["product", "table", "kernel"], inputs: Tensor, axis: int = -1
    ) -> MatrixUse | None:
        matrix = self._find(rows)
        if matrix is None:
            return None
        return MatrixUse(matrix, kind, inputs, axis)

    def _find(self, rows: Tensor) -> ParameterMatrix | None:
        """Return the matrix that `rows` is, which is the same object each time. None if it lies in no parameter."""
        if rows.dim() != 2:
            return None
        address = rows.data_ptr()
        index = bisect.bisect(self._addresses, address) - 1
        if index < 0:
            return None
        name, parameter = self._parameters[index]
        if address >= parameter.data_ptr() + parameter.nbytes:
            return None
        key = address, rows.shape, rows.stride()
        if key not in self._matrices:
            self._matrices[key] = ParameterMatrix(name, rows.detach(), is_part=rows.numel() < parameter.numel())
        return self._matrices[key]


class MatrixWatcher(TorchFunctionMode):
    """A context in which each call that uses one of a model's matrices goes through `on_use`.

    `on_use` gets the use and a function that makes the call, and returns the call's result.
    """

    def __init__(self, finder: MatrixFinder, on_use: Callable[[MatrixUse, Callable[[], Tensor]], Tensor]) -> None:
        super().__init__()
        self._finder = finder
        self._on_use = on_use

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        call = partial(func, *args, **(kwargs or {}))
        use = self._finder.use_in(func, args)
        if use is None:
            return call()
        return self._on_use(use, call)
