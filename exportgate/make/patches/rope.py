"""RoPE that is written with complex numbers, which ONNX does not have, as arithmetic on pairs of real ones."""

import inspect
import sys
from dataclasses import dataclass
from typing import Any

import torch


def patch(model: torch.nn.Module) -> None:
    """The model's own code still runs, so its layout of heads and its scaling need not be known here."""
    for kind in {type(part) for part in model.modules()}:
        code = getattr(inspect.unwrap(kind.forward), "__code__", None)
        if code and "polar" in code.co_names:
            vars(sys.modules[kind.__module__])["torch"] = _RealTorch()
    for part in model.modules():
        for name, table in [each for each in part.named_buffers(recurse=False) if each[1].is_complex()]:
            delattr(part, name)
            setattr(part, name, _Complex(table.real.clone(), table.imag.clone()))


@dataclass(frozen=True)
class _Complex:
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
        return _Complex(real, self.real * other.imag + self.imag * other.real)

    def __getitem__(self, index: Any) -> "_Complex":
        return _Complex(self.real[index], self.imag[index])

    def unsqueeze(self, axis: int) -> "_Complex":
        return _Complex(self.real.unsqueeze(axis), self.imag.unsqueeze(axis))

    def to(self, device: torch.device) -> "_Complex":
        return _Complex(self.real.to(device), self.imag.to(device))


class _RealTorch:
    """torch, as the model's file sees it."""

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
