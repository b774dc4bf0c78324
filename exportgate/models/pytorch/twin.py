"""The twin: the reference with an artifact's rounding applied, which predicts how large its error should be.

The first twin rounds to the nearest value. A redrawn one, whose `Rounding.draw` is not 0, adds random noise of the
same size instead, so that its error is another sample of the same kind.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from exportgate.core.precision import BITS, Format, Rounding

# These count the implicit leading bit.
_MANTISSA_BITS = {"fp16": 11, "bf16": 8}
# One fewer than the 24 that fp32 has. Noise within half of its last bit would be rounded away.
_FP32_MANTISSA_BITS = 23
_ACTIVATION_BITS = 8
# The fewest activations that share a scale in a blockwise kernel.
_SMALLEST_BLOCK = 32
# Weights are rounded in pieces of about this many values, which fit the processor's cache.
_VALUES_AT_ONCE = 2**19
# Keeps a block of zeros from being divided by zero.
_SMALLEST_SCALE = 1e-30
# A module's seed holds the module's number in this many low bits, and the draw in the bits above them.
_MODULE_NUMBER_BITS = 20

_Inputs = tuple[torch.Tensor, ...]
# The format that a quantisation plan gives to some parameters, by their ids.
_Planned = Mapping[int, Format]
# The source of a redrawn twin's noise. None is rounding to the nearest value.
_Noise = torch.Generator | None


@torch.no_grad()
def apply_rounding(model: torch.nn.Module, rounding: Rounding, kernels_by_channel: bool = False) -> torch.nn.Module:
    """Round a model's weights in place, make it round its activations, and return the same model.

    With `kernels_by_channel`, a convolution in 8 bits has one scale for each output channel, whatever the group.
    """
    planned = _planned_formats(model, rounding)
    if kernels_by_channel and rounding.weights == "int8":
        planned = {**dict.fromkeys(_kernels(model), Format(8)), **planned}
    if rounding.draw:
        _redraw_frequencies(model, rounding.draw)
    _round_weights(model, rounding, planned)
    for number, module in enumerate(model.modules()):
        seed = (rounding.draw << _MODULE_NUMBER_BITS) | number if rounding.draw else 0
        # Our hooks are put first, so that those with which transformers collects hidden states see rounded ones.
        _round_activations(module, rounding.activations, planned, seed)
        if rounding.half_gelu and is_gelu(module):
            module.register_forward_hook(partial(_gelu_from_table, seed), prepend=True)
    return model


def _planned_formats(model: torch.nn.Module, rounding: Rounding) -> _Planned:
    formats = dict(rounding.plan)
    planned = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        # An adapter that is not merged has wrapped the layers that the plan names.
        name = name.replace(".base_layer.", ".")
        if name in formats:
            planned[id(parameter)] = formats[name]
    return planned


def _is_stack_of_experts(module: torch.nn.Module) -> bool:
    """Return whether a module holds all of a layer's experts, with each of their weights as one stack."""
    return hasattr(module, "has_gate")


# Weights.


def _redraw_frequencies(model: torch.nn.Module, draw: int) -> None:
    """Move the last bit of RoPE's frequencies. It matters at far positions, where exports may work them out anew."""
    for buffer in model.buffers():
        if buffer.dtype == torch.float32 and buffer.dim() == 1:
            buffer.copy_(_round_float(buffer, _FP32_MANTISSA_BITS, _noise(draw)))


def _round_weights(model: torch.nn.Module, rounding: Rounding, planned: _Planned) -> None:
    """Round each weight in place, to its planned format or else to the rounding's. Integer formats skip vectors."""
    noise = _noise(rounding.draw)
    transposed = _transposed_weights(model)
    kernels = _kernels(model)
    for weight in model.parameters():
        precision = rounding.weights
        bits, group = BITS[precision], rounding.group
        if precision != "fp32" and id(weight) in planned:
            precision = planned[id(weight)].name
            bits = planned[id(weight)].bits
            group = planned[id(weight)].group

        if precision == "fp32":
            if noise is not None:
                weight.copy_(_round_float(weight, _FP32_MANTISSA_BITS, noise))
        elif precision in _MANTISSA_BITS:
            weight.copy_(_round_float(weight, _MANTISSA_BITS[precision], noise))
        elif weight.dim() > 1:
            # Groups lie along a matrix's inputs, so those must be the last axis of the view.
            view: torch.Tensor = weight
            if id(weight) in transposed:
                view = weight.mT
            elif id(weight) in kernels:
                view = weight.flatten(1)
            _quantise_in_place(view, bits, group, noise)


def _kernels(model: torch.nn.Module) -> set[int]:
    """Return the ids of the convolutions' weights."""
    convolutions = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
    return {id(module.weight) for module in model.modules() if isinstance(module, convolutions)}


def _transposed_weights(model: torch.nn.Module) -> set[int]:
    """Return the ids of the weights that are stored as [inputs, outputs]."""
    found = set()
    for module in model.modules():
        if isinstance(module, Conv1D):
            found.add(id(module.weight))
        if _is_stack_of_experts(module) and module.is_transposed:
            found.update(id(stack) for stack in module.parameters() if stack.dim() == 3)
    return found


def _quantise_in_place(weight: torch.Tensor, bits: int, group: int | None, noise: _Noise) -> None:
    # A stack of experts goes one expert at a time.
    piece_size = max(1, _VALUES_AT_ONCE // weight.shape[-1]) if weight.dim() == 2 else 1
    for piece in torch.split(weight, piece_size):
        piece.copy_(_round_integer(piece, bits, group, noise))


# Activations.


def _round_activations(module: torch.nn.Module, precision: str, planned: _Planned, seed: int) -> None:
    """Give a module the hooks that round what goes into it, or what comes out, as an artifact's kernels would."""
    if precision == "fp32":
        return
    if precision in _MANTISSA_BITS:
        module.register_forward_hook(partial(_round_output, _MANTISSA_BITS[precision], seed), prepend=True)
        return

    is_linear = isinstance(module, torch.nn.Linear | Conv1D)
    is_experts = not is_linear and precision == "int8-block" and _is_stack_of_experts(module)
    if is_linear and precision == "int8-tensor":
        module.register_forward_pre_hook(partial(_round_whole_input, seed))
    elif is_linear or is_experts:
        block = _block_size(module, planned)
        if block is None:
            return
        module.register_forward_pre_hook(partial(_round_input_in_blocks, block, seed))
        if is_experts:
            _round_after_gate(module, block, seed)


def _block_size(module: torch.nn.Module, planned: _Planned) -> int | None:
    """Return how many of a module's inputs share a scale, or None if they are not rounded.

    A kernel rounds activations in its weights' groups, and not at all if its weights are floats.
    """
    formats = (planned[id(weight)] for weight in module.parameters(recurse=False) if id(weight) in planned)
    # A module of an exact twin knows how its own weights were stored.
    stored: Format | None = getattr(module, "stored_format", None) or next(formats, None)
    if stored is None:
        return _SMALLEST_BLOCK
    if not stored.integer:
        return None
    return max(stored.group, _SMALLEST_BLOCK)


def _round_after_gate(experts: Any, block: int, seed: int) -> None:
    """Make experts round what goes into their second product too, as ONNX Runtime's QMoE does."""
    apply_gate = experts._apply_gate

    def apply_gate_and_round(values: torch.Tensor) -> torch.Tensor:
        return _round_integer(apply_gate(values), _ACTIVATION_BITS, block, _noise(seed))

    experts._apply_gate = apply_gate_and_round


def is_gelu(module: torch.nn.Module) -> bool:
    """Return whether a module is GELU, in any of the forms that transformers has, such as GELUTanh and BloomGelu."""
    name = type(module).__name__
    return "gelu" in name.lower() and "Quick" not in name and not any(module.children())


def _gelu_from_table(seed: int, module: torch.nn.Module, inputs: _Inputs, output: object) -> torch.Tensor:
    """Return GELU as llama.cpp has it: the approximation by tanh, from one fp16 value to another."""
    noise = _noise(seed)
    rounded = _round_float(inputs[0], _MANTISSA_BITS["fp16"], noise)
    return _round_float(torch.nn.functional.gelu(rounded, approximate="tanh"), _MANTISSA_BITS["fp16"], noise)


def _round_output(bits: int, seed: int, module: torch.nn.Module, inputs: object, output: object) -> torch.Tensor | None:
    if isinstance(output, torch.Tensor) and output.dtype == torch.float32:
        return _round_float(output, bits, _noise(seed))
    return None


def _round_input_in_blocks(block: int, seed: int, module: torch.nn.Module, inputs: _Inputs) -> _Inputs:
    return (_round_integer(inputs[0], _ACTIVATION_BITS, block, _noise(seed)), *inputs[1:])


def _round_whole_input(seed: int, module: torch.nn.Module, inputs: _Inputs) -> _Inputs:
    """Round a module's input with one scale, for a range that takes in all its values and zero."""
    values = inputs[0]
    span = values.max().clamp_min(0) - values.min().clamp_max(0)
    scale = (span / (2**_ACTIVATION_BITS - 1)).clamp_min(_SMALLEST_SCALE)
    return (_round(values / scale, _noise(seed)) * scale, *inputs[1:])


# Rounding itself.


def _noise(seed: int) -> _Noise:
    """Return a new generator. Each call of a module starts anew, so an answer does not depend on earlier probes."""
    return torch.Generator().manual_seed(seed) if seed else None


def _round(values: torch.Tensor, noise: _Noise) -> torch.Tensor:
    """Return the nearest integers, or the values with a random error of the size that rounding would give."""
    if noise is None:
        return values.round()
    return values + (torch.rand(values.shape, generator=noise, device="cpu").to(values.device) - 0.5)


def _round_float(values: torch.Tensor, bits: int, noise: _Noise) -> torch.Tensor:
    """Return the values with a mantissa of so many bits.

    The exponent is left alone. An overflow is a fault of the export, so the twin must not excuse one.
    """
    mantissa, exponent = torch.frexp(values)
    return torch.ldexp(_round(mantissa * 2.0**bits, noise) / 2.0**bits, exponent)


def _round_integer(values: torch.Tensor, bits: int, group: int | None, noise: _Noise) -> torch.Tensor:
    """Return the values quantised symmetrically, with a scale for each `group` of the last axis, or for all of it."""
    width = values.shape[-1]
    group = group or width
    padded = torch.nn.functional.pad(values, (0, -width % group))
    groups = torch.unflatten(padded, -1, (-1, group))
    largest_level = 2 ** (bits - 1) - 0.5
    scale: torch.Tensor = (groups.abs().amax(-1, keepdim=True) / largest_level).clamp_min(_SMALLEST_SCALE)
    return (_round(groups / scale, noise) * scale).flatten(-2)[..., :width]
