"""The export patch for what hybrid models share: causal convolution, the gated delta rule, and Mamba's two scans.

At a padded position each recurrence has a decay of 1 and writes nothing, so that its state stays as it was. Mamba's B
is called `write` here, its C `read`, its dt `step`, its A `rates` and its D `skip`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from exportgate.graphs.ports import CONV, RECURRENT, slot
from exportgate.make.patches.model_parts import replace_functions
from exportgate.make.patches.tracing_cache import active_cache
from exportgate.make.rewrites.scans import DOMAIN

# The epsilon of transformers' own l2norm.
_L2_EPSILON = 1e-6


def patch(model: torch.nn.Module) -> None:
    """Replace the model's convolution and scan functions."""
    replace_functions(
        model,
        {
            "apply_mask_to_padding_states": lambda values, mask: zero_padding(values),
            "causal_conv1d_forward": causal_convolution,
            "torch_chunk_gated_delta_rule": _delta_rule,
            "chunk_kimi_delta_attention": _delta_rule,
            "mamba2_scan_forward": _mamba2_scan,
            "mamba_scan_forward": _mamba_scan,
            "mamba_selective_scan": _zamba_head_scan,
        },
    )


def zero_padding(values: Tensor) -> Tensor:
    """Return `values` [batch, length, ...] with zeros where the step is padded."""
    new_axes = (None,) * (values.dim() - 2)
    mask = active_cache().token_mask[(..., *new_axes)]
    return values * mask.to(values.dtype)


def scan(kind: str, state: Tensor, *sequences: Tensor, outputs_like: Tensor) -> tuple[Tensor, Tensor]:
    """Run a recurrence over `sequences` [batch, length, ...], and return its last state and each token's output.

    This is a placeholder: `rewrites/scans.py` defines each `kind`, and turns it into an ONNX Scan. Outside a trace,
    only the shapes of the results are right.
    """
    last_state, outputs = torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{kind}",
        [state, *sequences],
        dtypes=[state.dtype, outputs_like.dtype],
        shapes=[state.shape, outputs_like.shape],
        version=1,
    )
    return last_state, outputs


def causal_convolution(
    conv: Any, new: Tensor, cache: Any, layer_idx: int, activation: str | None = None, state_idx: int = 0, **kwargs: Any
) -> Tensor:
    """Convolve each channel of `new` [batch, channels, length], going on from the layer's state."""
    dilation = kwargs.get("dilation", 1)
    state_length = (conv.kernel_size[0] - 1) * dilation
    window = active_cache().slide_window(slot(layer_idx, CONV, state_idx), new, state_length)
    result = functional.conv1d(window, conv.weight, conv.bias, dilation=dilation, groups=new.shape[1])
    if activation:
        result = ACT2FN[activation](result)
    return result


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """Return the outputs and the last state of the gated delta rule. `g` is the logarithm of the decay."""
    if kwargs.get("use_qk_l2norm_in_kernel"):
        query = _l2_normalised(query)
        key = _l2_normalised(key)
    heads = value.shape[2]
    key_width = key.shape[3]
    query = _repeat_for_heads(query * key_width**-0.5, heads)
    key = _repeat_for_heads(key, heads)
    state = initial_state
    if state is None:
        state = value.new_zeros(value.shape[0], heads, key_width, value.shape[3])
    # Qwen3.5 has one decay for each head, and Kimi one for each channel of a key.
    if g.dim() != 4:
        g = g[..., None]
    log_decay = zero_padding(g)
    write_rate = zero_padding(beta[..., None])
    state, outputs = scan("DeltaRule", state, query, key, value, log_decay, write_rate, outputs_like=value)
    return outputs, state


def _l2_normalised(values: Tensor) -> Tensor:
    return values * (values.square().sum(-1, keepdim=True) + _L2_EPSILON).rsqrt()


def _mamba2_scan(mixer: Any, inputs: Tensor, write: Tensor, read: Tensor, step: Tensor, cache: Any, **_: Any) -> Tensor:
    """Return the outputs of Mamba-2's scan, which has one decay for each head."""
    heads = mixer.num_heads
    inputs = torch.unflatten(inputs, 2, (heads, mixer.head_dim))
    read = _repeat_for_heads(torch.unflatten(read, 2, (mixer.n_groups, -1)), heads)
    write = _repeat_for_heads(torch.unflatten(write, 2, (mixer.n_groups, -1)), heads)
    # The step is always held to its limits. transformers 5.27 leaves that out when it decodes through its cache.
    least, most = mixer.time_step_limit
    step = functional.softplus(step + mixer.dt_bias).clamp(float(least), float(most))
    step = zero_padding(step)

    name = slot(mixer.layer_idx, RECURRENT)
    state = active_cache().past_or_zeros(name, heads, mixer.head_dim, mixer.ssm_state_size, like=inputs)
    log_decay = (step * -mixer.A_log.exp())[..., None, None]
    values = inputs * step[..., None]
    state, outputs = scan("GatedSum", state, read, write, values, log_decay, outputs_like=inputs)
    active_cache().present[name] = state
    return torch.flatten(outputs + inputs * mixer.D[:, None], 2)


def _mamba_scan(
    mixer: Any, inputs: Tensor, step: Tensor, write: Tensor, read: Tensor, gate: Tensor, cache: Any, **_: Any
) -> Tensor:
    """Return the gated outputs of Mamba's selective scan."""
    name = slot(mixer.layer_idx, RECURRENT)
    rates = -mixer.A_log.exp()
    state = active_cache().past_or_zeros(name, *rates.shape, like=inputs)
    outputs, state = _selective_scan(state, inputs, step, rates, write, read, mixer.D, mixer.dt_proj.bias)
    active_cache().present[name] = state
    return outputs * functional.silu(gate)


def _zamba_head_scan(
    inputs: Tensor, step: Tensor, rates: Tensor, write: Tensor, read: Tensor, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """Return the gated outputs and the last state of the next of a Zamba layer's heads.

    Zamba asks the cache for a layer's state, and then scans its heads in turn without passing that state on.
    """
    cache = active_cache()
    if cache.requested_state is None:
        state = inputs.new_zeros(inputs.shape[0], *rates.shape)
    else:
        state = cache.requested_state[:, cache.heads_scanned]
    cache.heads_scanned += 1
    outputs, state = _selective_scan(state, inputs, step, rates, write.mT, read.mT, kwargs["D"], kwargs["delta_bias"])
    return outputs * functional.silu(kwargs["z"]), state


def _selective_scan(
    state: Tensor,
    inputs: Tensor,
    step: Tensor,
    rates: Tensor,
    write: Tensor,
    read: Tensor,
    skip: Tensor,
    step_bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the outputs and the last state. `inputs`, `step` and the outputs are [batch, channels, length]."""
    step = step.mT
    if step_bias is not None:
        step = step + step_bias
    # All the channels are one head, so each tensor gains an axis of 1.
    step = zero_padding(functional.softplus(step))[:, :, None]
    values = inputs.mT[:, :, None] * step
    read = read[:, :, None]
    write = write[:, :, None]
    state = state[:, None]
    log_decay = step[..., None] * rates
    state, outputs = scan("GatedSum", state, read, write, values, log_decay, outputs_like=values)
    return outputs[:, :, 0].mT + inputs * skip[:, None], state[:, 0]


def _repeat_for_heads(grouped: Tensor, heads: int) -> Tensor:
    """Return [batch, length, groups, width] as [batch, length, heads, width]."""
    heads_per_group = heads // grouped.shape[2]
    if heads_per_group == 1:
        return grouped
    return grouped[:, :, :, None].expand(-1, -1, -1, heads_per_group, -1).flatten(2, 3)
