"""Reads the facts of a decoder by running it: the shape of its state, and what its answers depend on."""

from dataclasses import replace

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from exportgate.graphs.ports import is_replaced
from exportgate.models.pytorch import config_lengths
from exportgate.pipelines import calling
from exportgate.pipelines.facts import DecoderFacts, Tokens
from exportgate.samples import texts

# How far two passes in fp32 may differ, as a share of the logits' usual size.
_FP32_NOISE = 1e-4
# What a model raises for an input that it cannot take.
_REFUSALS = (IndexError, RuntimeError, ValueError)
# The lengths of the two rows that show whether logits depend only on what comes before them.
_SHORT_ROW = 4
_LONG_ROW = 8


def study_causal_decoder(model: PreTrainedModel, passage: Tokens, stop_ids: Tokens) -> DecoderFacts:
    """Return the facts of a causal language model. `passage` is some natural text in its tokens."""
    first = calling.first_step(model)
    facts = _common_facts(model, first, stop_ids, cross=False)
    is_recurrent = calling.replaces_state(model, first)
    # The reference runs each row of a recurrent model alone and unpadded, which is right whatever the model takes.
    return replace(
        facts,
        passage=passage,
        replaces_state=is_recurrent,
        ignored=() if is_recurrent else calling.ignored_inputs(model),
        takes_gaps=_takes_gaps(model, passage),
        depends_only_on_prefix=is_recurrent or _depends_only_on_prefix(model, passage),
    )


def study_decoder_after_encoder(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, states: torch.Tensor, stop_ids: Tokens
) -> DecoderFacts:
    """Return the facts of the decoder of an encoder-decoder. `states` are its encoder's output for some samples."""
    facts = _common_facts(model, calling.first_step(model, states), stop_ids, cross=True)
    return replace(facts, passage=decoder_ids(tokenizer, texts.PASSAGE, facts.vocabulary))


def decoder_ids(tokenizer: PreTrainedTokenizerBase, text: str, vocabulary: int) -> Tokens:
    """Return a text's ids with no special tokens, and with none that a decoder of this vocabulary lacks."""
    ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    return tuple(token for token in ids if token < vocabulary)


def _common_facts(model: PreTrainedModel, first: calling.Output, stop_ids: Tokens, cross: bool) -> DecoderFacts:
    """Return what any decoder's config and `first` step show. With `cross`, it attends to an encoder.

    The passage is left empty.
    """
    cache = calling.cached_tensors(first.cache, cross)
    return DecoderFacts(
        vocabulary=first.logits.shape[-1],
        passage=(),
        stop_ids=stop_ids,
        layers=config_lengths.first_size(config_lengths.text_config(model), "num_hidden_layers") or 0,
        cache={name: _shape_before_any_token(name, tensor) for name, tensor in cache.items()},
        incremental=first.cache is not None,
        boundaries=config_lengths.boundaries(model),
        recomputes_past=config_lengths.recomputed_switch(model),
    )


def _shape_before_any_token(name: str, tensor: torch.Tensor) -> tuple[int, ...]:
    """Return a cached tensor's sizes after the batch, with no columns if it is keys or values."""
    if is_replaced(name):
        return tuple(tensor.shape[1:])
    heads = tensor.shape[1]
    width = tensor.shape[3]
    return heads, 0, width


def _takes_gaps(model: PreTrainedModel, passage: Tokens) -> bool:
    """Return whether a jump to the last position changes a model's answer.

    A model may take position_ids and never read them, or have a table of them that ends before its longest length.
    """
    ids = torch.tensor([passage[:3]])
    mask = torch.ones_like(ids)
    last_position = (config_lengths.causal_max_length(model) or 3) - 1
    try:
        near = _logits(model, ids, mask, torch.tensor([[0, 1, 2]]))
        far = _logits(model, ids, mask, torch.tensor([[0, 1, last_position]]))
    except _REFUSALS:
        return False
    return not torch.equal(near, far)


def _depends_only_on_prefix(model: PreTrainedModel, passage: Tokens) -> bool:
    """Return whether a short row, padded on the left and on the right, gets the logits that begin a longer one's."""
    longer = torch.tensor([passage[:_LONG_ROW]])
    if longer.shape[1] <= _SHORT_ROW:
        return False
    mask = torch.tensor([[0, 0] + [1] * _SHORT_ROW, [1] * _SHORT_ROW + [0, 0]])
    padded = torch.zeros_like(mask).masked_scatter(mask.bool(), longer[0, :_SHORT_ROW].repeat(2))
    try:
        expected = _real_logits(model, longer, torch.ones_like(longer))[:_SHORT_ROW].repeat(2, 1)
        actual = _real_logits(model, padded, mask)
    except _REFUSALS:
        return False
    usual_size = expected.square().mean().sqrt()
    return bool((actual - expected).abs().max() <= _FP32_NOISE * usual_size)


def _real_logits(model: PreTrainedModel, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Return the logits [positions, vocabulary] of the tokens that are not padding."""
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    return _logits(model, ids, mask, positions)[mask.bool()]


def _logits(model: PreTrainedModel, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    feeds = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    return calling.decode(model, feeds, None, use_cache=False).logits
