"""The twin: the reference with an artifact's rounding applied, which predicts how large its error should be."""

from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from exportgate.core.precision import BITS, Format, Rounding

_MANTISSA_BITS = {"fp16": 11, "bf16": 8}
_FP32_BITS = 23
_ACTIVATION_BLOCK = 32
_ROWS_AT_ONCE = 1024
_Inputs = tuple[torch.Tensor, ...]


@torch.no_grad()
def apply_rounding(model: torch.nn.Module, rounding: Rounding) -> torch.nn.Module:
    transposed = {id(module.weight) for module in model.modules() if isinstance(module, Conv1D)}
    experts = [module for module in model.modules() if hasattr(module, "has_gate")]
    transposed |= {
        id(each) for module in experts if module.is_transposed for each in module.parameters() if each.dim() == 3
    }
    kernels = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Conv1d | torch.nn.Conv2d)}
    chance = _chance(rounding.draw)
    # RoPE's frequencies are buffers. Their last bit matters at far positions, where exports may work them out anew.
    for table in (each for each in model.buffers() if chance and each.dtype == torch.float32 and each.dim() == 1):
        table.copy_(_round_float(table, _FP32_BITS, _chance(rounding.draw)))
    planned = _planned(model, rounding)
    for weight in model.parameters():
        own = planned.get(id(weight)) if rounding.weights != "fp32" else None
        name, group = (own.name, own.group) if own else (rounding.weights, rounding.group)
        if name in _MANTISSA_BITS or (name == "fp32" and chance):
            weight.copy_(_round_float(weight, _MANTISSA_BITS.get(name, _FP32_BITS), chance))
        elif name != "fp32" and weight.dim() > 1:
            view = weight.mT if id(weight) in transposed else weight.flatten(1) if id(weight) in kernels else weight
            # In pieces, since an embedding can be gigabytes.
            for piece in torch.split(view, _ROWS_AT_ONCE if view.dim() == 2 else 1):
                piece.copy_(_round_integer(piece, BITS[name], group, chance))
    for number, module in enumerate(model.modules()):
        seed = rounding.draw and rounding.draw << 20 | number
        if rounding.activations in _MANTISSA_BITS:
            module.register_forward_hook(partial(_round_output, rounding.activations, seed))
        elif rounding.activations != "fp32" and isinstance(module, torch.nn.Linear | Conv1D):
            if rounding.activations == "int8-tensor":
                module.register_forward_pre_hook(partial(_round_whole_input, seed))
            elif block := _block(module, planned):
                module.register_forward_pre_hook(partial(_round_input, block, seed))
        elif rounding.activations == "int8-block" and module in experts and (block := _block(module, planned)):
            _round_inside(module, block, seed)
    return model


def _chance(seed: int) -> torch.Generator | None:
    """Each call of a module starts anew, so an answer does not depend on which probes came before."""
    return torch.Generator().manual_seed(seed) if seed else None


def _planned(model: torch.nn.Module, rounding: Rounding) -> dict[int, Format]:
    """By the parameter's id. An adapter that is not merged has wrapped the layers that the plan names."""
    formats = dict(rounding.plan)
    named = ((name.replace(".base_layer.", "."), each) for name, each in model.named_parameters(remove_duplicate=False))
    return {id(each): formats[name] for name, each in named if name in formats}


def _block(module: torch.nn.Module, planned: dict[int, Format]) -> int:
    """A kernel rounds activations in its weights' groups, and not at all for floats. An exact twin knows its own."""
    formats = (planned[id(each)] for each in module.parameters(recurse=False) if id(each) in planned)
    own: Format | None = getattr(module, "stored_format", None) or next(formats, None)
    return _ACTIVATION_BLOCK if own is None else max(own.group, _ACTIVATION_BLOCK) * own.integer


def _round_inside(experts: Any, block: int, seed: int) -> None:
    """What goes into both of an expert's products, as QMoE rounds it."""
    experts.register_forward_pre_hook(partial(_round_input, block, seed))
    gate = experts._apply_gate
    experts._apply_gate = lambda values: _round_integer(gate(values), 8, block, _chance(seed))


def _whole(steps: torch.Tensor, chance: torch.Generator | None) -> torch.Tensor:
    return steps + (torch.rand(steps.shape, generator=chance) - 0.5) if chance else steps.round()


def _round_float(values: torch.Tensor, bits: int, chance: torch.Generator | None = None) -> torch.Tensor:
    """Only the mantissa is cut. An overflow is a fault of the export, so the twin must not excuse one."""
    mantissa, exponent = torch.frexp(values)
    return torch.ldexp(_whole(mantissa * 2.0**bits, chance) / 2.0**bits, exponent)


def _round_integer(
    values: torch.Tensor, bits: int, group: int | None, chance: torch.Generator | None = None
) -> torch.Tensor:
    """Symmetric, with a scale for each `group` along the last axis."""
    width = values.shape[-1]
    groups = torch.unflatten(torch.nn.functional.pad(values, (0, -width % (group or width))), -1, (-1, group or width))
    step: torch.Tensor = (groups.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 0.5)).clamp_min(1e-30)
    return (_whole(groups / step, chance) * step).flatten(-2)[..., :width]


def _round_output(name: str, seed: int, module: torch.nn.Module, inputs: object, output: object) -> torch.Tensor | None:
    if isinstance(output, torch.Tensor) and output.dtype == torch.float32:
        return _round_float(output, _MANTISSA_BITS[name], _chance(seed))
    return None


def _round_input(block: int, seed: int, module: torch.nn.Module, inputs: _Inputs) -> _Inputs:
    return (_round_integer(inputs[0], 8, block, _chance(seed)), *inputs[1:])


def _round_whole_input(seed: int, module: torch.nn.Module, inputs: _Inputs) -> _Inputs:
    values = inputs[0]
    step = ((values.max().clamp_min(0) - values.min().clamp_max(0)) / 255).clamp_min(1e-30)
    return (_whole(values / step, _chance(seed)) * step, *inputs[1:])
