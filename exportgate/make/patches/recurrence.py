"""The kernels that hybrids share: causal convolution, the gated delta rule, and Mamba's two scans.

At a padded position each has a decay of 1 and writes nothing, so that its state stays as it was.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from exportgate.graphs.ports import CONV, RECURRENT, slot
from exportgate.make.patches.carried import current
from exportgate.make.patches.replacing import replace_functions
from exportgate.make.rewrites.scans import DOMAIN


def patch(model: torch.nn.Module) -> None:
    stand_ins: dict[str, Any] = {
        "apply_mask_to_padding_states": lambda values, mask: masked(values),
        "causal_conv1d_forward": convolution,
        "torch_chunk_gated_delta_rule": _delta_rule,
        "chunk_kimi_delta_attention": _delta_rule,
        "mamba2_scan_forward": _mamba2,
        "mamba_scan_forward": _mamba,
        "mamba_selective_scan": _mamba_head,
    }
    replace_functions(model, stand_ins)


def masked(values: Tensor) -> Tensor:
    """Zeros at the padding of a tensor [batch, length, ...]."""
    return values * current().mask[(..., *[None] * (values.dim() - 2))].to(values.dtype)


def scan(kind: str, state: Tensor, like: Tensor, *sequences: Tensor) -> tuple[Tensor, Tensor]:
    """The last state, and outputs of the shape of `like`. Outside a trace, only those shapes are right."""
    results = {"dtypes": [state.dtype, like.dtype], "shapes": [state.shape, like.shape], "version": 1}
    last, outputs = torch.onnx.ops.symbolic_multi_out(f"{DOMAIN}::{kind}", [state, *sequences], **results)  # type: ignore[arg-type]
    return last, outputs


def convolution(
    conv: Any, new: Tensor, cache: Any, layer_idx: int, activation: str | None = None, state_idx: int = 0, **more: Any
) -> Tensor:
    dilation = more.get("dilation", 1)
    window = current().window(slot(layer_idx, CONV, state_idx), new, (conv.kernel_size[0] - 1) * dilation)
    result = functional.conv1d(window, conv.weight, conv.bias, dilation=dilation, groups=new.shape[1])
    return ACT2FN[activation](result) if activation else result


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None = None, **more: Any
) -> tuple[Tensor, Tensor]:
    """Qwen3.5's has one decay for each head, and Kimi's one for each key."""
    if more.get("use_qk_l2norm_in_kernel"):
        query, key = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (query, key))
    heads, width = value.shape[2], key.shape[3]
    query, key = (_for_each_head(each, heads) for each in (query * width**-0.5, key))
    state = value.new_zeros(value.shape[0], heads, width, value.shape[3]) if initial_state is None else initial_state
    decay = masked(g if g.dim() == 4 else g[..., None])
    state, outputs = scan("DeltaRule", state, value, query, key, value, decay, masked(beta[..., None]))
    return outputs, state


def _mamba2(mixer: Any, inputs: Tensor, write: Tensor, read: Tensor, step: Tensor, cache: Any, **_: Any) -> Tensor:
    """The step is always held to its limits. transformers leaves that out when it decodes through its cache."""
    heads, name = mixer.num_heads, slot(mixer.layer_idx, RECURRENT)
    inputs = torch.unflatten(inputs, 2, (heads, mixer.head_dim))
    read, write = (_for_each_head(torch.unflatten(each, 2, (mixer.n_groups, -1)), heads) for each in (read, write))
    least, most = mixer.time_step_limit
    step = masked(functional.softplus(step + mixer.dt_bias).clamp(float(least), float(most)))
    state = current().held(name, heads, mixer.head_dim, mixer.ssm_state_size, like=inputs)
    decay = (step * -mixer.A_log.exp())[..., None, None]
    current().made[name], outputs = scan("GatedSum", state, inputs, read, write, inputs * step[..., None], decay)
    return torch.flatten(outputs + inputs * mixer.D[:, None], 2)


def _mamba(
    mixer: Any, inputs: Tensor, step: Tensor, write: Tensor, read: Tensor, gate: Tensor, cache: Any, **_: Any
) -> Tensor:
    name, rates = slot(mixer.layer_idx, RECURRENT), -mixer.A_log.exp()
    state = current().held(name, *rates.shape, like=inputs)
    outputs, current().made[name] = _selective(state, inputs, step, rates, write, read, mixer.D, mixer.dt_proj.bias)
    return outputs * functional.silu(gate)


def _mamba_head(
    inputs: Tensor, step: Tensor, rates: Tensor, write: Tensor, read: Tensor, **more: Any
) -> tuple[Tensor, Tensor]:
    """Zamba asks for a layer's state, and then scans its heads in turn without passing it on."""
    carried = current()
    state = (
        inputs.new_zeros(inputs.shape[0], *rates.shape) if carried.asked is None else carried.asked[:, carried.scanned]
    )
    carried.scanned += 1
    outputs, state = _selective(state, inputs, step, rates, write.mT, read.mT, more["D"], more["delta_bias"])
    return outputs * functional.silu(more["z"]), state


def _selective(
    state: Tensor,
    inputs: Tensor,
    step: Tensor,
    rates: Tensor,
    write: Tensor,
    read: Tensor,
    skip: Tensor,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`inputs`, `step` and the outputs are [batch, channels, length]. All the channels are one head."""
    step = masked(functional.softplus(step.mT if bias is None else step.mT + bias))[:, :, None]
    values, keys = inputs.mT[:, :, None] * step, (read[:, :, None], write[:, :, None])
    state, outputs = scan("GatedSum", state[:, None], values, *keys, values, step[..., None] * rates)
    return outputs[:, :, 0].mT + inputs * skip[:, None], state[:, 0]


def _for_each_head(grouped: Tensor, heads: int) -> Tensor:
    if (share := heads // grouped.shape[2]) == 1:
        return grouped
    return grouped[:, :, :, None].expand(-1, -1, -1, share, -1).flatten(2, 3)
