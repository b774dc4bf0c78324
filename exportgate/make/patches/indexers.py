"""The export patch for indexed attention, in which each query attends to the best few keys, or groups of keys.

It differs from transformers' code in two ways. The cache holds what each column gave to the indexer, and groups are
formed anew from that in each step. And a choice of keys is a mask, where transformers has indices.

Throughout, `counts` [batch, 1 + columns] is how many tokens a row has before each column, and at the end.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from exportgate.core.errors import GateError
from exportgate.make.patches.model_parts import find_modules, replace_functions
from exportgate.make.patches.tracing_cache import active_cache

# How many groups are added to those that the columns fill. With fewer, the total could be 1, a size that torch.export
# takes as fixed.
_SPARE_GROUPS = 2


def patch(model: torch.nn.Module) -> None:
    """Replace the functions with which the model's indexers choose keys."""
    untraceable = find_modules(model, "Kolibri1_1Indexer", "MiniMaxM3VLIndexer")
    if untraceable:
        class_name = type(untraceable[0]).__name__
        raise GateError(f"{class_name} chooses keys in a way that cannot be traced for every length.")
    # DeepSeek-V4 attends to the groups themselves, and the others to the tokens in them.
    attends_to_groups = bool(find_modules(model, "DeepseekV4Compressor"))
    replace_functions(
        model,
        {
            "prepare_indexer_keys": _unchanged,
            "select_indexer_tokens": _select_tokens,
            "prepare_compression_groups": _form_groups,
            "select_compression_indices": _select_groups if attends_to_groups else _select_tokens_by_group,
            "compress_kv": _pool_groups,
            "build_selection_mask": _unchanged,
            "build_attention_mask_from_topk": _additive_mask,
        },
    )


def top_k_mask(scores: Tensor, visible: Tensor, budget: int) -> Tensor:
    """Return a mask of the `budget` best visible scores along the last axis.

    A tie for the last place goes to the earliest, however a runtime's own TopK would break it.
    """
    lowest = torch.finfo(scores.dtype).min
    scores = torch.where(visible, scores, lowest)
    # The padding lets a row be shorter than the budget.
    threshold = functional.pad(scores, (0, budget), value=lowest).topk(budget).values[..., -1:]
    above = scores > threshold
    tied = scores == threshold
    rank_if_tied = tied.long().cumsum(-1) + above.long().sum(-1, keepdim=True)
    wins_tie = tied & (rank_if_tied <= budget)
    return visible & (above | wins_tie)


def _unchanged(value: Tensor, *_: Any, **__: Any) -> Tensor:
    return value


def _visible_counts(counts: Tensor, queries: int) -> Tensor:
    """Return how many tokens each query can see, as [batch, queries, 1]."""
    query_ends = torch.arange(queries) + (counts.shape[1] - queries)
    return counts.index_select(1, query_ends)[..., None]


def _visible_columns(counts: Tensor, queries: int) -> Tensor:
    """Return which columns are tokens that each query can see, as [batch, queries, columns]."""
    before = counts[:, None, :-1]
    after = counts[:, None, 1:]
    is_token = after > before
    return is_token & (after <= _visible_counts(counts, queries))


def _select_tokens(scores: Tensor, counts: Tensor, budget: int, **_: Any) -> Tensor:
    """Return a mask of each query's best tokens, from `scores` [batch, queries, columns]."""
    visible = _visible_columns(counts, scores.shape[1])
    return top_k_mask(scores, visible, budget)


def _select_groups(scores: Tensor, counts: Tensor, budget: int, group_size: int, **_: Any) -> Tensor:
    """Return a mask of each query's best complete groups, from `scores` [batch, queries, groups]."""
    group_ends = (torch.arange(scores.shape[2]) + 1) * group_size
    visible = group_ends <= _visible_counts(counts, scores.shape[1])
    return top_k_mask(scores, visible, budget)


def _select_tokens_by_group(
    scores: Tensor, counts: Tensor, budget: int, group_size: int, include_tail: bool = True, **_: Any
) -> Tensor:
    """Return a mask of the tokens in each query's best groups. The tail is the group that is not complete yet."""
    queries = scores.shape[1]
    column_groups = counts[:, None, :-1] // group_size
    chosen_groups = _select_groups(scores, counts, budget // group_size, group_size)
    chosen = chosen_groups.gather(2, column_groups.expand(-1, queries, -1))
    if include_tail:
        in_tail = (column_groups + 1) * group_size > _visible_counts(counts, queries)
        chosen = chosen | in_tail
    return chosen & _visible_columns(counts, queries)


def _form_groups(
    states: Tensor, counts: Tensor, group_size: int, overlap_groups: int = 0, tail: str | None = None, **_: Any
) -> tuple[Tensor, None]:
    """Return every group so far, as [batch, groups, tokens, width]. One that is not complete holds nothing of use.

    `tail` names the state that holds the earlier columns. A token's rank is how many tokens come before it in its row.
    """
    if tail:
        states = active_cache().append(tail, states[:, None])[:, 0]
    before = counts[:, :-1]
    after = counts[:, 1:]
    group_starts = torch.arange(before.shape[1] // group_size + _SPARE_GROUPS) * group_size

    columns = torch.arange(before.shape[1]).expand_as(before)
    column_of_rank = before.new_zeros(before.shape[0], before.shape[1] + _SPARE_GROUPS * group_size)
    # Padding goes to the last rank, which is in a spare group.
    rank_of_column = torch.where(after > before, before, column_of_rank.shape[1] - 1)
    column_of_rank = column_of_rank.scatter(1, rank_of_column, columns)

    group_ranks = group_starts[:, None] + torch.arange(-overlap_groups * group_size, group_size)
    group_ranks = group_ranks.clamp(min=0)
    row_offsets = torch.arange(states.shape[0])[:, None, None] * states.shape[1]
    flat_states = states.flatten(0, 1)
    return flat_states[column_of_rank[:, group_ranks] + row_offsets], None


def _pool_groups(
    values: Tensor, gates: Tensor, bias: Tensor, counts: Tensor, tail: str | None, overlap_groups: int = 0, **_: Any
) -> tuple[Tensor, Tensor, None, Tensor]:
    """Return each group's mean weighted by its gates, each group's position, no tail, and the groups."""
    group_size = len(bias)
    groups, _tail = _form_groups(torch.cat([values, gates], 2), counts, group_size, overlap_groups, tail)
    values, gates = groups.chunk(2, 3)
    positions = torch.arange(groups.shape[1]) * group_size
    gates = gates + bias.repeat(1 + overlap_groups, 1)
    if overlap_groups:
        half_width = bias.shape[1] // 2
        values = _overlapping_halves(values, group_size, half_width)
        gates = _overlapping_halves(gates, group_size, half_width)
        before_first_token = positions[:, None] + torch.arange(-group_size, group_size) < 0
        gates = torch.where(before_first_token[..., None], torch.finfo(gates.dtype).min, gates)
    means = (values * gates.softmax(2)).sum(2)
    return means, positions.expand(groups.shape[0], -1), None, groups


def _overlapping_halves(groups: Tensor, group_size: int, half_width: int) -> Tensor:
    """Keep the first half of each token of the group before, and the second half of each of the group's own."""
    from_group_before = groups[:, :, :group_size, :half_width]
    from_own_group = groups[:, :, group_size:, half_width:]
    return torch.cat([from_group_before, from_own_group], 2)


def _additive_mask(config: Any, topk_indices: Tensor, query_states: Tensor, **_: Any) -> Tensor:
    """Return the mask that is added to attention's scores. `topk_indices` is a mask here, despite its name."""
    return torch.where(topk_indices[:, None], 0.0, torch.finfo(query_states.dtype).min)
