"""The export patch for RoPE that is written with complex numbers, which ONNX does not have.

The model's own code still runs, on pairs of real tensors, so its layout of heads and its scaling need not be known.
"""

import inspect
import sys
from dataclasses import dataclass
from typing import Any

import torch


def patch(model: torch.nn.Module) -> None:
    """Make the model's complex tensors pairs of real ones, whether it computes them or keeps them as buffers."""
    for module_class in {type(module) for module in model.modules()}:
        if _calls_polar(module_class):
            file = sys.modules[module_class.__module__]
            vars(file)["torch"] = _RealTorch()
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_complex():
                # PyTorch would refuse to set a buffer to anything but a tensor.
                delattr(module, name)
                setattr(module, name, _Complex(buffer.real.clone(), buffer.imag.clone()))


def _calls_polar(module_class: type[torch.nn.Module]) -> bool:
    """Return whether the class's `forward` makes complex numbers with `torch.polar`."""
    code = getattr(inspect.unwrap(module_class.forward), "__code__", None)
    return code is not None and "polar" in code.co_names


@dataclass(frozen=True)
class _Complex:
    """A complex tensor as two real ones. It has only those of a tensor's methods that RoPE's code calls."""

    real: torch.Tensor
    imag: torch.Tensor

    @property
    def device(self) -> torch.device:
        return self.real.device

    @property
    def shape(self) -> torch.Size:
        return self.real.shape

    @property
    def ndim(self) -> int:
        return self.real.ndim

    def view(self, *shape: int) -> "_Complex":
        return _Complex(self.real.view(*shape), self.imag.view(*shape))

    def __mul__(self, other: "_Complex | torch.Tensor | float") -> "_Complex":
        if not isinstance(other, _Complex):
            return _Complex(self.real * other, self.imag * other)
        real = self.real * other.real - self.imag * other.imag
        imag = self.real * other.imag + self.imag * other.real
        return _Complex(real, imag)

    def __getitem__(self, index: Any) -> "_Complex":
        return _Complex(self.real[index], self.imag[index])

    def unsqueeze(self, axis: int) -> "_Complex":
        return _Complex(self.real.unsqueeze(axis), self.imag.unsqueeze(axis))

    def to(self, device: torch.device) -> "_Complex":
        return _Complex(self.real.to(device), self.imag.to(device))


class _RealTorch:
    """What the model's file gets as `torch`: the same module, but for the functions of complex numbers."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    @staticmethod
    def polar(size: torch.Tensor, angle: torch.Tensor) -> _Complex:
        return _Complex(size * angle.cos(), size * angle.sin())

    @staticmethod
    def view_as_complex(pairs: torch.Tensor) -> _Complex:
        return _Complex(pairs[..., 0], pairs[..., 1])

    @staticmethod
    def view_as_real(values: _Complex) -> torch.Tensor:
        return torch.stack([values.real, values.imag], -1)
