"""Recurrent layers that share no kernel with other models, written with the same scans."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from exportgate.graphs.ports import CONV, RECURRENT, slot
from exportgate.make.patches.carried import Carried, current
from exportgate.make.patches.recurrence import convolution, masked, scan
from exportgate.make.patches.replacing import numbered, replace_functions

# An exponent that adds nothing to a sum.
_NOTHING = -1e30


def patch(model: torch.nn.Module) -> None:
    replace_functions(model, {"MiniMaxCache": Carried})
    for _, part in numbered(model, "MiniMaxLightningAttention"):
        part.forward = partial(_lightning, part)
    for _, part in numbered(model, "RwkvModel", "xLSTMModel"):
        part.register_forward_pre_hook(_without_own_state, with_kwargs=True)
    for layer, block in numbered(model, "RwkvBlock"):
        block.attention.forward = partial(_rwkv, block.attention)
        for index, part in enumerate((block.attention, block.feed_forward)):
            part.time_shift.forward = partial(_previous, slot(layer, CONV, index))
    for layer, block in numbered(model, "RecurrentGemmaRecurrentBlock"):
        block.forward = partial(_griffin, block, layer)
        block.rg_lru._rnn_scan = partial(_linear_recurrence, slot(layer, RECURRENT))
    for layer, block in numbered(model, "xLSTMLayer"):
        block.mlstm_backend.forward = partial(_mlstm, layer, block.config.eps)
    for layer, block in numbered(model, "ZayaCCAProjection"):
        block.register_forward_hook(partial(_delayed_values, layer))


def _without_own_state(model: Any, args: Any, options: dict[str, Any]) -> Any:
    return args, {name: value for name, value in options.items() if name not in ("cache", "state")} | {
        "use_cache": False
    }


def _previous(name: str, values: Tensor) -> Tensor:
    """For each token of [batch, length, channels], the one before it."""
    return current().window(name, values.mT, 1)[..., :-1].mT


def _earlier(first: Tensor, states: Tensor) -> Tensor:
    return torch.cat([first[:, None], states], 1)[:, :-1]


def _running_peak(first: Tensor, exponents: Tensor, decay: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For sums that are kept over their largest exponent: the last peak, each peak, each decay's log, each gain."""
    exponents, decay = torch.where(current().mask[..., None] > 0, exponents, _NOTHING), masked(decay)
    last, peaks = scan("RunningPeak", first, exponents, exponents, decay)
    return last, peaks, _earlier(first, peaks) + decay - peaks, masked((exponents - peaks).exp())


def _rwkv(attention: Any, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
    """The state is a weighted sum of values, the sum of those weights, and the exponent that both are kept over."""
    receptance, key, value, _state = attention.extract_key_value(hidden)
    name = slot(attention.layer_id, RECURRENT)
    state = current().held(name, 3, key.shape[2], like=key)
    first = torch.where(state[:, 1] == 0, _NOTHING, state[:, 2])
    last, peaks, decay, gain = _running_peak(first, key, -attention.time_decay.exp().expand_as(key))
    terms = torch.stack([value * gain, gain], 2)
    sums, each = scan("DecayingSum", state[:, :2], terms, terms, decay.exp()[:, :, None])
    current().made[name] = torch.cat([sums, torch.where(sums[:, 1] == 0, 0, last)[:, None]], 1)
    before, peaks, own = _earlier(state[:, :2], each), _earlier(first, peaks), key + attention.time_first
    old, new = ((exponent - torch.maximum(peaks, own)).exp() for exponent in (peaks, own))
    return attention.output(receptance * (old * before[:, :, 0] + new * value) / (old * before[:, :, 1] + new)), None


def _griffin(block: Any, layer: int, inputs: Tensor, position_ids: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    mixed = convolution(block.conv_1d, block.linear_x(inputs).mT, None, layer).mT
    return block.linear_out(block.rg_lru(mixed, position_ids) * block.act_fn(block.linear_y(inputs))), None


def _linear_recurrence(name: str, hidden_states: Tensor, recurrent_gate: Tensor, reset: Tensor, **_: Any) -> Any:
    state = current().held(name, hidden_states.shape[2], like=hidden_states)
    factors = torch.where(current().mask[..., None] > 0, torch.where(reset, 0, recurrent_gate), 1)
    current().made[name], outputs = scan("DecayingSum", state, hidden_states, masked(hidden_states), factors)
    return outputs, None


def _lightning(attention: Any, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
    heads, width, name = attention.num_attention_heads, attention.head_dim, slot(attention.layer_idx, RECURRENT)
    projected = masked(attention.act_fn(attention.qkv_proj(hidden_states)))
    query, key, value = torch.split(torch.unflatten(projected, 2, (heads, 3 * width)), width, 3)
    decay = -attention.slope_rate * current().mask[..., None, None, None].to(value.dtype)
    state = current().held(name, heads, width, width, like=value)
    current().made[name], outputs = scan("GatedSum", state, value, query, key, value, decay)
    return attention.out_proj(attention.norm(outputs.flatten(2)) * attention.output_gate(hidden_states).sigmoid()), None


def _mlstm(layer: int, epsilon: float, query: Tensor, key: Tensor, value: Tensor, **gates: Any) -> tuple[Tensor, None]:
    """The normaliser is one more row of the memory, written with a value of 1."""
    query, key, value = (each.transpose(1, 2) for each in (query * query.shape[3] ** -0.5, key, value))
    carried, memory, exponent = current(), slot(layer, RECURRENT), slot(layer, RECURRENT, 1)
    first = carried.held(exponent, key.shape[2], like=key)
    carried.made[exponent], peaks, decay, gain = _running_peak(
        first, gates["igate"].mT, -functional.softplus(-gates["fgate"].mT)
    )
    terms = torch.cat([value * gain[..., None], gain[..., None]], 3)
    state = carried.held(memory, *terms.shape[2:], key.shape[3], like=key)
    carried.made[memory], read = scan("GatedSum", state, terms, query, key, terms, decay[..., None, None])
    divisor = torch.maximum(read[..., -1:].abs(), (-peaks[..., None]).exp()) + epsilon
    return (read[..., :-1] / divisor).transpose(1, 2), None


def _delayed_values(layer: int, projection: Any, args: Any, output: tuple[Tensor, Tensor, Tensor]) -> Any:
    """Half of Zaya's values are the last token's. It keeps the step's last column for that, padding or not."""
    del current().made[slot(layer, RECURRENT)]
    halves = projection.v_proj_current(args[0]), projection.v_proj_delayed(_previous(slot(layer, CONV, 1), args[0]))
    return *output[:2], torch.cat(halves, 2).view_as(output[2])
