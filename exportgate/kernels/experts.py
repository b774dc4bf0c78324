"""Mixture-of-experts layers in a form that can be traced."""

from typing import Any

import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS


def patch(module: torch.nn.Module) -> None:
    """transformers loops over the experts that a batch happens to use, which no fixed graph can do."""
    ALL_EXPERTS_FUNCTIONS.register("exportgate_dense", _dense)
    for part in module.modules():
        if hasattr(part, "has_gate") and hasattr(part, "config"):
            part.config._experts_implementation_internal = "exportgate_dense"  # type: ignore[union-attr]


def _dense(experts: Any, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Every expert sees every token, and those that were not chosen get a weight of zero."""

    def project(values: torch.Tensor, name: str) -> Any:
        matrix = getattr(experts, name)
        values = values @ (matrix if experts.is_transposed else matrix.transpose(1, 2))
        return values + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else values

    first = "gate_up_proj" if experts.has_gate else "up_proj"
    # OpenVINO 2026.5 cannot broadcast one input over a stack of weights, so each expert gets a copy.
    inner = project(hidden.repeat(len(getattr(experts, first)), 1, 1), first)
    outputs: torch.Tensor = project(
        experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner), "down_proj"
    )
    count, tokens, width = outputs.shape
    numbers = torch.arange(count)
    if experts.has_post_expert_norm:
        owners = numbers[:, None].expand(count, tokens).reshape(-1)
        outputs = experts._apply_post_expert_norm(outputs.reshape(-1, width), owners).reshape(count, tokens, width)
    shares = ((chosen[None] == numbers[:, None, None]) * weights[None]).sum(-1)
    return (outputs * shares[..., None]).sum(0)
