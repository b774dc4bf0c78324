"""Each module's output in PyTorch, for a diagnosis."""

from functools import partial
from typing import Any

import torch

from exportgate.core.arrays import Array


def tap_modules(model: Any, tapped: dict[str, Array]) -> None:
    """Each call then adds its modules' outputs to `tapped`, in the order in which they are computed."""
    for name, module in model.named_modules():
        if name:
            module.register_forward_hook(partial(_tap, tapped, f"module {name}"))


def _tap(tapped: dict[str, Array], name: str, module: Any, inputs: Any, output: Any) -> None:
    # An attention module also returns its weights. Where both results are alike (cos, sin), the last is tapped.
    results = [item for item in (output if isinstance(output, tuple) else [output]) if torch.is_tensor(item)]
    if results and results[0].is_floating_point():
        tapped[name] = [item for item in results if item.shape == results[0].shape][-1].clone().numpy()
