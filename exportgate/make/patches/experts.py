"""Mixture-of-experts layers in a form that can be traced, in which only the chosen experts run.

Each token is repeated for each of its choices, and those rows are sorted by expert. A layer is then its own code, with
a grouped product for each linear layer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from exportgate.make.rewrites.grouped_products import PLACEHOLDER


def keep_dense(model: Any) -> None:
    """Have `patch` give the form without control flow, for runtimes that need it."""
    model.dense_experts = True


def patch(model: torch.nn.Module) -> None:
    """transformers loops over the experts that a batch happens to use, which no fixed graph can do."""
    dense = getattr(model, "dense_experts", False)
    run = _dense if dense else _sparse
    ALL_EXPERTS_FUNCTIONS.register(name := f"exportgate{run.__name__}", run)
    part: Any
    for part in model.modules():
        if hasattr(part, "has_gate") and hasattr(part, "config"):
            part.config._experts_implementation_internal = name
        elif forward := (_DENSE_FORWARDS if dense else _FORWARDS).get(type(part).__name__):
            part.forward = partial(forward, part)


@dataclass(frozen=True)
class _Routes:
    """The choices [tokens, choices], flattened and sorted by expert."""

    owners: torch.Tensor
    order: torch.Tensor
    ends: torch.Tensor
    choices: int

    @classmethod
    def of(cls, chosen: torch.Tensor, count: int) -> "_Routes":
        owners, order = chosen.flatten().sort()
        return cls(owners, order, (owners <= torch.arange(count)[:, None]).long().sum(1), chosen.shape[1])

    @property
    def tokens(self) -> torch.Tensor:
        return self.order // self.choices

    def spread(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens.index_select(0, self.tokens)

    def gathered(self, rows: torch.Tensor) -> torch.Tensor:
        """As [tokens, choices, width]."""
        places = torch.zeros_like(self.order).scatter(0, self.order, torch.arange(self.order.shape[0]))
        return rows.index_select(0, places).reshape(-1, self.choices, rows.shape[1])


def _product(rows: torch.Tensor, stack: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """`stack` is [experts, outputs, inputs]."""
    if torch.compiler.is_exporting():
        shape = rows.shape[0], stack.shape[1]
        return torch.onnx.ops.symbolic(PLACEHOLDER, (rows, stack, ends), dtype=rows.dtype, shape=shape, version=1)
    return torch.cat([part @ matrix.T for part, matrix in zip(rows.tensor_split(ends[:-1]), stack, strict=True)])


def _sparse(experts: Any, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    routes = _Routes.of(chosen, len(experts.down_proj))

    def project(rows: torch.Tensor, name: str) -> torch.Tensor:
        stack = getattr(experts, name)
        rows = _product(rows, stack.transpose(1, 2) if experts.is_transposed else stack, routes.ends)
        return rows + getattr(experts, f"{name}_bias").index_select(0, routes.owners) if experts.has_bias else rows

    inner = project(routes.spread(hidden), "gate_up_proj" if experts.has_gate else "up_proj")
    outputs = project(experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner), "down_proj")
    if experts.has_post_expert_norm:
        outputs = experts._apply_post_expert_norm(outputs, routes.owners)
    return (routes.gathered(outputs) * weights[..., None]).sum(1)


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


def _dbrx(experts: Any, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Its experts lie end to end in three matrices. The call before the trace makes those into stacks."""
    mlp, routes = experts.mlp, _Routes.of(chosen, experts.num_experts)
    if not hasattr(mlp, "stacks"):
        gate, up, down = (each.detach().unflatten(0, (experts.num_experts, -1)) for each in (mlp.w1, mlp.v1, mlp.w2))
        mlp.stacks = torch.nn.ParameterList([gate, up, down.transpose(1, 2)])
    (gate, up, down), rows = mlp.stacks, routes.spread(hidden.flatten(0, 1))
    rows = mlp.activation_fn(_product(rows, gate, routes.ends)) * _product(rows, up, routes.ends)
    return (routes.gathered(_product(rows, down, routes.ends)) * weights[..., None]).sum(1).view_as(hidden)


def _dense_dbrx(experts: Any, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Together its experts make one wide layer, in which most units weigh zero."""
    mlp, tokens = experts.mlp, hidden.flatten(0, 1)
    shares = ((chosen[..., None] == torch.arange(experts.num_experts)) * weights[..., None]).sum(1)
    inner = (mlp.activation_fn(tokens @ mlp.w1.T) * (tokens @ mlp.v1.T)).unflatten(1, (experts.num_experts, -1))
    outputs: torch.Tensor = (inner * shares[..., None]).flatten(1) @ mlp.w2
    return outputs.view_as(hidden)


def _llama4(block: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """It weighs what goes into an expert, and not what comes out."""
    hidden, experts = hidden.reshape(-1, block.hidden_dim), block.experts
    scores, logits = block.router(hidden)
    chosen = logits.topk(block.top_k).indices
    routes = _Routes.of(chosen, block.num_experts)
    rows = routes.spread(hidden) * scores.gather(1, chosen).reshape(-1, 1).index_select(0, routes.order)
    gate, up = _product(rows, experts.gate_up_proj.transpose(1, 2), routes.ends).chunk(2, -1)
    rows = _product(experts.act_fn(gate) * up, experts.down_proj.transpose(1, 2), routes.ends)
    return block.shared_expert(hidden) + routes.gathered(rows).sum(1), logits


def _jetmoe_router(router: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """It sorts its rows itself. In place of a list of sizes, its experts get the ends."""
    logits = router.layer(hidden)
    best, chosen = logits.topk(router.top_k)
    routes = _Routes.of(chosen, router.num_experts)
    return routes.order, routes.tokens, best.softmax(1).flatten()[routes.order], routes.ends, logits


def _jetmoe_experts(experts: Any, rows: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    return _product(rows, experts.weight, ends)


# For experts with code of their own.
_FORWARDS: dict[str, Callable[..., Any]] = {
    "DbrxExperts": _dbrx,
    "Llama4TextMoe": _llama4,
    "JetMoeTopKGating": _jetmoe_router,
    "JetMoeParallelExperts": _jetmoe_experts,
}
# The others can be traced as they are.
_DENSE_FORWARDS: dict[str, Callable[..., Any]] = {"DbrxExperts": _dense_dbrx}
