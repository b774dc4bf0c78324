"""The export patch for recurrent layers that only one model has: MiniMax, RWKV, RecurrentGemma, xLSTM and Zaya.

They are written with the scans of `recurrence.py`, and keep their state in the `TracingCache`.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from exportgate.graphs.ports import CONV, RECURRENT, slot
from exportgate.make.patches.model_parts import find_modules, find_modules_with_layers, replace_functions
from exportgate.make.patches.recurrence import causal_convolution, scan, zero_padding
from exportgate.make.patches.tracing_cache import TracingCache, active_cache

# An exponent whose term adds nothing to a sum.
_NEGLIGIBLE_EXPONENT = -1e30


def patch(model: torch.nn.Module) -> None:
    """Replace the recurrent layers of whichever of these models it is."""
    _patch_minimax(model)
    _patch_rwkv(model)
    _patch_recurrent_gemma(model)
    _patch_xlstm(model)
    _patch_zaya(model)


def _patch_minimax(model: torch.nn.Module) -> None:
    # MiniMax refuses a cache that is not of its own class.
    replace_functions(model, {"MiniMaxCache": TracingCache})
    for attention in find_modules(model, "MiniMaxLightningAttention"):
        attention.forward = partial(_lightning_attention, attention)


def _patch_rwkv(model: torch.nn.Module) -> None:
    for backbone in find_modules(model, "RwkvModel"):
        backbone.register_forward_pre_hook(_turn_off_own_cache, with_kwargs=True)
    for layer, block in find_modules_with_layers(model, "RwkvBlock"):
        block.attention.forward = partial(_rwkv_attention, block.attention)
        block.attention.time_shift.forward = partial(_previous_tokens, slot(layer, CONV, 0))
        block.feed_forward.time_shift.forward = partial(_previous_tokens, slot(layer, CONV, 1))


def _patch_recurrent_gemma(model: torch.nn.Module) -> None:
    for layer, block in find_modules_with_layers(model, "RecurrentGemmaRecurrentBlock"):
        block.forward = partial(_recurrent_gemma_block, block, layer)
        block.rg_lru._rnn_scan = partial(_recurrent_gemma_scan, slot(layer, RECURRENT))


def _patch_xlstm(model: torch.nn.Module) -> None:
    for backbone in find_modules(model, "xLSTMModel"):
        backbone.register_forward_pre_hook(_turn_off_own_cache, with_kwargs=True)
    for layer, block in find_modules_with_layers(model, "xLSTMLayer"):
        block.mlstm_backend.forward = partial(_mlstm, layer, block.config.eps)


def _patch_zaya(model: torch.nn.Module) -> None:
    for layer, projection in find_modules_with_layers(model, "ZayaCCAProjection"):
        projection.register_forward_hook(partial(_zaya_delayed_values, layer))


def _turn_off_own_cache(model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Call a model that has its own kind of state with none, since its patched layers use the tracing cache."""
    kept = {name: value for name, value in kwargs.items() if name not in ("cache", "state")}
    kept["use_cache"] = False
    return args, kept


def _previous_tokens(state_name: str, values: Tensor) -> Tensor:
    """Return, for each token of [batch, length, channels], the one before it."""
    window = active_cache().slide_window(state_name, values.mT, 1)
    return window[..., :-1].mT


def _states_before(first: Tensor, states_after: Tensor) -> Tensor:
    """Return the state before each token, from the first state and the state after each token."""
    return torch.cat([first[:, None], states_after], 1)[:, :-1]


@dataclass(frozen=True)
class _Stabiliser:
    """What keeps a decaying sum of exponentials finite: it is stored divided by exp(its largest exponent)."""

    # That largest exponent, or *peak*, after the step and after each token.
    last_peak: Tensor
    peaks: Tensor
    # For each token: the logarithm of the stored sum's decay, and the factor of the token's own term.
    log_decay: Tensor
    gain: Tensor


def _stabilise(first_peak: Tensor, exponents: Tensor, log_decay: Tensor) -> _Stabiliser:
    """Follow the largest exponent of a sum that decays at each token, and then gains a term of exp(exponent)."""
    is_token = active_cache().token_mask[..., None] > 0
    exponents = torch.where(is_token, exponents, _NEGLIGIBLE_EXPONENT)
    log_decay = zero_padding(log_decay)
    last_peak, peaks = scan("RunningPeak", first_peak, exponents, log_decay, outputs_like=exponents)
    stored_log_decay = _states_before(first_peak, peaks) + log_decay - peaks
    gain = zero_padding((exponents - peaks).exp())
    return _Stabiliser(last_peak, peaks, stored_log_decay, gain)


def _rwkv_attention(attention: Any, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
    """Run RWKV's attention, a decaying mean of the values in which each weighs exp(its key).

    The state is [batch, 3, channels]: the weighted sum of the values, the sum of the weights, and their peak exponent.
    """
    receptance, key, value, _state = attention.extract_key_value(hidden)
    name = slot(attention.layer_id, RECURRENT)
    state = active_cache().past_or_zeros(name, 3, key.shape[2], like=key)
    # A state of zeros is empty, so it has no peak yet.
    first_peak = torch.where(state[:, 1] == 0, _NEGLIGIBLE_EXPONENT, state[:, 2])
    stabiliser = _stabilise(first_peak, key, -attention.time_decay.exp().expand_as(key))

    terms = torch.stack([value * stabiliser.gain, stabiliser.gain], 2)
    first_sums = state[:, :2]
    decay = stabiliser.log_decay.exp()[:, :, None]
    last_sums, sums = scan("DecayingSum", first_sums, terms, decay, outputs_like=terms)
    last_peak = torch.where(last_sums[:, 1] == 0, 0, stabiliser.last_peak)
    active_cache().present[name] = torch.cat([last_sums, last_peak[:, None]], 1)

    # Each token reads the sums from before it, and its own value with a bonus.
    sums_before = _states_before(state[:, :2], sums)
    peaks_before = _states_before(first_peak, stabiliser.peaks)
    own_exponent = key + attention.time_first
    past_weight = (peaks_before - torch.maximum(peaks_before, own_exponent)).exp()
    own_weight = (own_exponent - torch.maximum(peaks_before, own_exponent)).exp()
    numerator = receptance * (past_weight * sums_before[:, :, 0] + own_weight * value)
    denominator = past_weight * sums_before[:, :, 1] + own_weight
    return attention.output(numerator / denominator), None


def _recurrent_gemma_block(
    block: Any, layer: int, inputs: Tensor, position_ids: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, None]:
    """Run RecurrentGemma's recurrent block: a convolution and a linear recurrence, times a gate."""
    convolved = causal_convolution(block.conv_1d, block.linear_x(inputs).mT, None, layer).mT
    recurrent = block.rg_lru(convolved, position_ids)
    gate = block.act_fn(block.linear_y(inputs))
    return block.linear_out(recurrent * gate), None


def _recurrent_gemma_scan(
    state_name: str, hidden_states: Tensor, recurrent_gate: Tensor, reset: Tensor, **_: Any
) -> tuple[Tensor, None]:
    """Run RecurrentGemma's linear recurrence, which starts afresh wherever `reset` is true."""
    cache = active_cache()
    state = cache.past_or_zeros(state_name, hidden_states.shape[2], like=hidden_states)
    is_token = cache.token_mask[..., None] > 0
    decay = torch.where(reset, 0, recurrent_gate)
    decay = torch.where(is_token, decay, 1)
    state, outputs = scan("DecayingSum", state, zero_padding(hidden_states), decay, outputs_like=hidden_states)
    cache.present[state_name] = state
    return outputs, None


def _lightning_attention(attention: Any, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
    """Run MiniMax's linear attention, which has a fixed decay for each head."""
    cache = active_cache()
    heads = attention.num_attention_heads
    width = attention.head_dim
    projected = zero_padding(attention.act_fn(attention.qkv_proj(hidden_states)))
    query, key, value = torch.split(torch.unflatten(projected, 2, (heads, 3 * width)), width, 3)
    log_decay = -attention.slope_rate * cache.token_mask[..., None, None, None].to(value.dtype)

    name = slot(attention.layer_idx, RECURRENT)
    state = cache.past_or_zeros(name, heads, width, width, like=value)
    state, outputs = scan("GatedSum", state, query, key, value, log_decay, outputs_like=value)
    cache.present[name] = state

    outputs = attention.norm(outputs.flatten(2))
    gate = attention.output_gate(hidden_states).sigmoid()
    return attention.out_proj(outputs * gate), None


def _mlstm(layer: int, epsilon: float, query: Tensor, key: Tensor, value: Tensor, **gates: Any) -> tuple[Tensor, None]:
    """Run xLSTM's matrix memory, on inputs [batch, heads, length, width].

    Its normaliser is kept as one more row of the memory, which is written with a value of 1.
    """
    cache = active_cache()
    query = (query * query.shape[3] ** -0.5).transpose(1, 2)
    key = key.transpose(1, 2)
    value = value.transpose(1, 2)

    peak_name = slot(layer, RECURRENT, 1)
    first_peak = cache.past_or_zeros(peak_name, key.shape[2], like=key)
    input_gate = gates["igate"].mT
    log_forget_gate = -functional.softplus(-gates["fgate"].mT)
    stabiliser = _stabilise(first_peak, input_gate, log_forget_gate)
    cache.present[peak_name] = stabiliser.last_peak

    memory_name = slot(layer, RECURRENT)
    terms = torch.cat([value * stabiliser.gain[..., None], stabiliser.gain[..., None]], 3)
    memory = cache.past_or_zeros(memory_name, *terms.shape[2:], key.shape[3], like=key)
    log_decay = stabiliser.log_decay[..., None, None]
    memory, read = scan("GatedSum", memory, query, key, terms, log_decay, outputs_like=terms)
    cache.present[memory_name] = memory

    normaliser = read[..., -1:].abs()
    least_normaliser = (-stabiliser.peaks[..., None]).exp()
    divisor = torch.maximum(normaliser, least_normaliser) + epsilon
    return (read[..., :-1] / divisor).transpose(1, 2), None


def _zaya_delayed_values(layer: int, projection: Any, args: Any, output: tuple[Tensor, Tensor, Tensor]) -> Any:
    """Replace the values of Zaya's projection, half of which come from the token before.

    Zaya's own state for that is the step's last column, whether it is padding or not, so that state is dropped.
    """
    del active_cache().present[slot(layer, RECURRENT)]
    hidden = args[0]
    query, key, value = output
    current_half = projection.v_proj_current(hidden)
    delayed_half = projection.v_proj_delayed(_previous_tokens(slot(layer, CONV, 1), hidden))
    return query, key, torch.cat([current_half, delayed_half], 2).view_as(value)
