"""The export patch for mixture-of-experts layers.

transformers loops over the experts that a batch happens to use, which no fixed graph can do. There are two other forms:

- In the sparse form only the chosen experts run. Each token is repeated for each of its choices, and those rows are
  sorted by expert. A layer is then its own code, with a grouped product for each linear layer.
- In the dense form every expert sees every token. It is slow, and needs no control flow in the graph.

Throughout, `hidden` is [tokens, width]. The router's `chosen` experts and their `weights` are [tokens, choices].
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from exportgate.make.rewrites.grouped_products import PLACEHOLDER


def keep_dense(model: Any) -> None:
    """Mark the model so that `patch` gives it the dense form, for runtimes that cannot take control flow."""
    model.dense_experts = True


def patch(model: torch.nn.Module) -> None:
    """Give the model's experts the sparse form, or the dense one if `keep_dense` has marked it."""
    if getattr(model, "dense_experts", False):
        _install(model, "exportgate_dense", _dense_experts, _DENSE_FORWARDS)
    else:
        _install(model, "exportgate_sparse", _sparse_experts, _SPARSE_FORWARDS)


def _install(
    model: Any, name: str, implementation: Callable[..., Tensor], own_forwards: dict[str, Callable[..., Any]]
) -> None:
    """Select `implementation` in experts that let transformers choose one, and replace the `forward` of the others."""
    ALL_EXPERTS_FUNCTIONS.register(name, implementation)
    for module in model.modules():
        class_name = type(module).__name__
        if hasattr(module, "has_gate") and hasattr(module, "config"):
            module.config._experts_implementation_internal = name
        elif class_name in own_forwards:
            module.forward = partial(own_forwards[class_name], module)


@dataclass(frozen=True)
class _Routing:
    """A router's choices as rows, one for each choice of each token, sorted by expert."""

    # For each row: its expert, and its place among the flattened [tokens, choices].
    row_experts: Tensor
    order: Tensor
    # For each expert, where its rows end.
    ends: Tensor
    choices: int

    @classmethod
    def of(cls, chosen: Tensor, expert_count: int) -> "_Routing":
        """Sort the `chosen` experts into rows."""
        row_experts, order = chosen.flatten().sort()
        ends = (row_experts <= torch.arange(expert_count)[:, None]).long().sum(1)
        return cls(row_experts, order, ends, choices=chosen.shape[1])

    def row_tokens(self) -> Tensor:
        """Return each row's token."""
        return self.order // self.choices

    def to_rows(self, hidden: Tensor) -> Tensor:
        """Return each row's vector, from the tokens' [tokens, width]."""
        return hidden.index_select(0, self.row_tokens())

    def to_tokens(self, rows: Tensor) -> Tensor:
        """Return the rows in their tokens' order again, as [tokens, choices, width]."""
        inverse_order = torch.zeros_like(self.order).scatter(0, self.order, torch.arange(self.order.shape[0]))
        return rows.index_select(0, inverse_order).reshape(-1, self.choices, rows.shape[1])


def _grouped_product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiply each row by its own expert's matrix, of `matrices` [experts, outputs, inputs].

    A trace holds a placeholder, which `rewrites/grouped_products.py` turns into ONNX's operators.
    """
    if torch.compiler.is_exporting():
        shape = rows.shape[0], matrices.shape[1]
        return torch.onnx.ops.symbolic(PLACEHOLDER, (rows, matrices, ends), dtype=rows.dtype, shape=shape, version=1)
    groups = rows.tensor_split(ends[:-1])
    return torch.cat([group @ matrix.T for group, matrix in zip(groups, matrices, strict=True)])


def _first_projection(experts: Any) -> str:
    """Return the name of the parameter that holds the experts' first linear layer."""
    return "gate_up_proj" if experts.has_gate else "up_proj"


def _activate(experts: Any, values: Tensor) -> Any:
    if experts.has_gate:
        return experts._apply_gate(values)
    return experts.act_fn(values)


def _sparse_experts(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Run each token through the experts that were chosen for it, and return the weighted sum."""
    routing = _Routing.of(chosen, len(experts.down_proj))
    rows = routing.to_rows(hidden)
    rows = _project_rows(experts, _first_projection(experts), rows, routing)
    rows = _activate(experts, rows)
    rows = _project_rows(experts, "down_proj", rows, routing)
    if experts.has_post_expert_norm:
        rows = experts._apply_post_expert_norm(rows, routing.row_experts)
    return (routing.to_tokens(rows) * weights[..., None]).sum(1)


def _project_rows(experts: Any, projection: str, rows: Tensor, routing: _Routing) -> Tensor:
    """Apply to each row the linear layer of its own expert."""
    matrices = getattr(experts, projection)
    if experts.is_transposed:
        matrices = matrices.transpose(1, 2)
    rows = _grouped_product(rows, matrices, routing.ends)
    if experts.has_bias:
        biases = getattr(experts, f"{projection}_bias")
        rows = rows + biases.index_select(0, routing.row_experts)
    return rows


def _dense_experts(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Run each token through every expert, and return a sum in which those that were not chosen weigh zero."""
    first = _first_projection(experts)
    # OpenVINO 2026.5 cannot broadcast one input over a stack of weights, so each expert gets a copy.
    values = hidden.repeat(len(getattr(experts, first)), 1, 1)
    values = _project_copies(experts, first, values)
    values = _activate(experts, values)
    values = _project_copies(experts, "down_proj", values)

    expert_count, tokens, width = values.shape
    expert_numbers = torch.arange(expert_count)
    if experts.has_post_expert_norm:
        row_experts = expert_numbers[:, None].expand(expert_count, tokens).reshape(-1)
        rows = experts._apply_post_expert_norm(values.reshape(-1, width), row_experts)
        values = rows.reshape(expert_count, tokens, width)
    is_chosen = chosen[None] == expert_numbers[:, None, None]
    expert_weights = (is_chosen * weights[None]).sum(-1)
    outputs: Tensor = (values * expert_weights[..., None]).sum(0)
    return outputs


def _project_copies(experts: Any, projection: str, values: Tensor) -> Tensor:
    """Apply each expert's linear layer to its own part of `values` [experts, tokens, width]."""
    matrices = getattr(experts, projection)
    if not experts.is_transposed:
        matrices = matrices.transpose(1, 2)
    projected: Tensor = values @ matrices
    if experts.has_bias:
        projected = projected + getattr(experts, f"{projection}_bias")[:, None]
    return projected


def _sparse_dbrx(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Run DBRX's chosen experts. Its `hidden` is [batch, length, width]."""
    mlp = experts.mlp
    routing = _Routing.of(chosen, experts.num_experts)
    # The model is called once before it is traced, so the trace finds these as parameters.
    if not hasattr(mlp, "stacks"):
        mlp.stacks = _dbrx_matrices(mlp, experts.num_experts)
    gate_matrices, up_matrices, down_matrices = mlp.stacks

    rows = routing.to_rows(hidden.flatten(0, 1))
    gate = mlp.activation_fn(_grouped_product(rows, gate_matrices, routing.ends))
    up = _grouped_product(rows, up_matrices, routing.ends)
    rows = _grouped_product(gate * up, down_matrices, routing.ends)
    return (routing.to_tokens(rows) * weights[..., None]).sum(1).view_as(hidden)


def _dbrx_matrices(mlp: Any, expert_count: int) -> torch.nn.ParameterList:
    """Return DBRX's three matrices, in which the experts lie end to end, as [experts, outputs, inputs]."""
    gate = mlp.w1.detach().unflatten(0, (expert_count, -1))
    up = mlp.v1.detach().unflatten(0, (expert_count, -1))
    down = mlp.w2.detach().unflatten(0, (expert_count, -1))
    return torch.nn.ParameterList([gate, up, down.transpose(1, 2)])


def _dense_dbrx(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Run all of DBRX's experts as one wide layer, in which most units weigh zero."""
    mlp = experts.mlp
    tokens = hidden.flatten(0, 1)
    is_chosen = chosen[..., None] == torch.arange(experts.num_experts)
    expert_weights = (is_chosen * weights[..., None]).sum(1)
    gate = mlp.activation_fn(tokens @ mlp.w1.T)
    up = tokens @ mlp.v1.T
    by_expert = (gate * up).unflatten(1, (experts.num_experts, -1))
    outputs: Tensor = (by_expert * expert_weights[..., None]).flatten(1) @ mlp.w2
    return outputs.view_as(hidden)


def _sparse_llama4(block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Run Llama 4's whole block, whose router weighs what goes into an expert, and not what comes out."""
    experts = block.experts
    hidden = hidden.reshape(-1, block.hidden_dim)
    scores, logits = block.router(hidden)
    chosen = logits.topk(block.top_k).indices
    routing = _Routing.of(chosen, block.num_experts)

    rows = routing.to_rows(hidden)
    row_weights = scores.gather(1, chosen).reshape(-1, 1).index_select(0, routing.order)
    rows = _grouped_product(rows * row_weights, experts.gate_up_proj.transpose(1, 2), routing.ends)
    gate, up = rows.chunk(2, -1)
    rows = _grouped_product(experts.act_fn(gate) * up, experts.down_proj.transpose(1, 2), routing.ends)
    return block.shared_expert(hidden) + routing.to_tokens(rows).sum(1), logits


def _sparse_jetmoe_router(router: Any, hidden: Tensor) -> tuple[Tensor, ...]:
    """Run JetMoE's router, which sorts the rows itself. It returns the experts' ends in place of their sizes."""
    logits = router.layer(hidden)
    best_logits, chosen = logits.topk(router.top_k)
    routing = _Routing.of(chosen, router.num_experts)
    row_tokens = routing.row_tokens()
    row_weights = best_logits.softmax(1).flatten()[routing.order]
    return routing.order, row_tokens, row_weights, routing.ends, logits


def _sparse_jetmoe_experts(experts: Any, rows: Tensor, ends: Tensor) -> Tensor:
    return _grouped_product(rows, experts.weight, ends)


# By class name, for experts that have code of their own.
_SPARSE_FORWARDS: dict[str, Callable[..., Any]] = {
    "DbrxExperts": _sparse_dbrx,
    "Llama4TextMoe": _sparse_llama4,
    "JetMoeTopKGating": _sparse_jetmoe_router,
    "JetMoeParallelExperts": _sparse_jetmoe_experts,
}
# In the dense form, the others are traced as they are.
_DENSE_FORWARDS: dict[str, Callable[..., Any]] = {"DbrxExperts": _dense_dbrx}
