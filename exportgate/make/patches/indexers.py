"""Indexed attention, in which each query attends to the best few keys, or groups of keys.

The cache holds what each column gave to the indexer, and groups are formed anew from that in each step. A choice is a
mask, where transformers has indices. `counts` [batch, 1 + columns] is how many tokens a row has before each column.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from exportgate.core.errors import GateError
from exportgate.make.patches.carried import current
from exportgate.make.patches.replacing import numbered, replace_functions


def patch(model: torch.nn.Module) -> None:
    for _, part in numbered(model, "Kolibri1_1Indexer", "MiniMaxM3VLIndexer"):
        raise GateError(f"{type(part).__name__} chooses keys in a way that cannot be traced for every length.")
    # DeepSeek-V4 attends to the groups themselves, and the others to the tokens in them.
    pools = any(numbered(model, "DeepseekV4Compressor"))
    stand_ins: dict[str, Any] = {
        "prepare_indexer_keys": lambda keys, *_, **__: keys,
        "select_indexer_tokens": _best_tokens,
        "prepare_compression_groups": _groups,
        "select_compression_indices": _best_groups if pools else _tokens_of_best_groups,
        "compress_kv": _pooled,
        "build_selection_mask": lambda chosen, _: chosen,
        "build_attention_mask_from_topk": _additive,
    }
    replace_functions(model, stand_ins)


def best(scores: Tensor, visible: Tensor, budget: int) -> Tensor:
    """A tie for the last place goes to the earliest, however a runtime's own TopK would break it."""
    scores = torch.where(visible, scores, least := torch.finfo(scores.dtype).min)
    last = functional.pad(scores, (0, budget), value=least).topk(budget).values[..., -1:]
    above, level = scores > last, scores == last
    return visible & (above | (level & (level.long().cumsum(-1) + above.long().sum(-1, keepdim=True) <= budget)))


def _seen(counts: Tensor, queries: int) -> Tensor:
    """How many tokens each query can see, as [batch, queries, 1]."""
    return counts.index_select(1, torch.arange(queries) + (counts.shape[1] - queries))[..., None]


def _visible(counts: Tensor, queries: int) -> Tensor:
    before, after = counts[:, None, :-1], counts[:, None, 1:]
    return (after > before) & (after <= _seen(counts, queries))


def _best_tokens(scores: Tensor, counts: Tensor, budget: int, **_: Any) -> Tensor:
    return best(scores, _visible(counts, scores.shape[1]), budget)


def _best_groups(scores: Tensor, counts: Tensor, budget: int, group_size: int, **_: Any) -> Tensor:
    ends = (torch.arange(scores.shape[2]) + 1) * group_size
    return best(scores, ends <= _seen(counts, scores.shape[1]), budget)


def _tokens_of_best_groups(
    scores: Tensor, counts: Tensor, budget: int, group_size: int, include_tail: bool = True, **_: Any
) -> Tensor:
    queries, groups = scores.shape[1], counts[:, None, :-1] // group_size
    chosen = _best_groups(scores, counts, budget // group_size, group_size).gather(2, groups.expand(-1, queries, -1))
    if include_tail:
        chosen = chosen | ((groups + 1) * group_size > _seen(counts, queries))
    return chosen & _visible(counts, queries)


def _groups(
    states: Tensor, counts: Tensor, group_size: int, overlap_groups: int = 0, tail: str | None = None, **_: Any
) -> tuple[Tensor, None]:
    """Every group so far, as [batch, groups, tokens, width]. Those that are not complete hold nothing of use."""
    states = current().append(tail, states[:, None])[:, 0] if tail else states
    before, after = counts[:, :-1], counts[:, 1:]
    # Two are spare, since the tracer takes a size of 1 to be fixed. Padding goes to the last.
    starts = torch.arange(before.shape[1] // group_size + 2) * group_size
    columns = torch.arange(before.shape[1]).expand_as(before)
    by_rank = before.new_zeros(before.shape[0], before.shape[1] + 2 * group_size)
    by_rank = by_rank.scatter(1, torch.where(after > before, before, by_rank.shape[1] - 1), columns)
    ranks = (starts[:, None] + torch.arange(-overlap_groups * group_size, group_size)).clamp(min=0)
    rows = torch.arange(states.shape[0])[:, None, None] * states.shape[1]
    return states.flatten(0, 1)[by_rank[:, ranks] + rows], None


def _pooled(
    values: Tensor, gates: Tensor, bias: Tensor, counts: Tensor, tail: str | None, overlap_groups: int = 0, **_: Any
) -> tuple[Tensor, Tensor, None, Tensor]:
    """Each group's weighted mean and its position. With overlap, a token's first half goes to the next group."""
    size = len(bias)
    groups, _tail = _groups(torch.cat([values, gates], 2), counts, size, overlap_groups, tail)
    values, gates = groups.chunk(2, 3)
    positions, gates = torch.arange(groups.shape[1]) * size, gates + bias.repeat(1 + overlap_groups, 1)
    if overlap_groups:
        half = bias.shape[1] // 2
        values, gates = (torch.cat([x[:, :, :size, :half], x[:, :, size:, half:]], 2) for x in (values, gates))
        missing = positions[:, None] + torch.arange(-size, size) < 0
        gates = torch.where(missing[..., None], torch.finfo(gates.dtype).min, gates)
    return (values * gates.softmax(2)).sum(2), positions.expand(groups.shape[0], -1), None, groups


def _additive(config: Any, topk_indices: Tensor, query_states: Tensor, **_: Any) -> Tensor:
    return torch.where(topk_indices[:, None], 0.0, torch.finfo(query_states.dtype).min)
