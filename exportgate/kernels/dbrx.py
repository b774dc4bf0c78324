"""DBRX's experts, which have a loop of their own over those that a batch happens to use."""

from types import MethodType
from typing import Any

import torch


def patch(model: torch.nn.Module) -> None:
    for part in model.modules():
        if type(part).__name__ == "DbrxExperts":
            part.forward = MethodType(_dense, part)


def _dense(experts: Any, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Its experts lie end to end in three matrices, so they make one wide layer in which most units weigh zero."""
    mlp, tokens = experts.mlp, hidden.flatten(0, 1)
    shares = ((chosen[..., None] == torch.arange(experts.num_experts)) * weights[..., None]).sum(1)
    inner = (mlp.activation_fn(tokens @ mlp.w1.T) * (tokens @ mlp.v1.T)).unflatten(1, (experts.num_experts, -1))
    outputs: torch.Tensor = (inner * shares[..., None]).flatten(1) @ mlp.w2
    return outputs.view_as(hidden)
