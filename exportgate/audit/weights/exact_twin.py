"""Puts an artifact's own dequantised weights into the PyTorch model, which makes that model the exact twin.

Only the rounding of activations then parts the two, so a fault in the graph cannot hide in the rounding of weights.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from exportgate.audit.weights.line_pairing import LinePairing
from exportgate.audit.weights.matrix import WeightInventory, WeightMatrix, consecutive_slices, matrices
from exportgate.audit.weights.reading import read_artifact, torch_tensors
from exportgate.audit.weights.scale_grid import Selection
from exportgate.audit.weights.search import match_matrices
from exportgate.core.arrays import Array
from exportgate.core.precision import Activations, Format
from exportgate.core.threads import map_in_threads

# The sizes of a weight's groups in which a kernel may also round activations.
_ACTIVATION_GROUPS = (64, 128, 256)
_LINES_PER_BLOCK = 1024
# Two graphs hold the same rounding of a weight if their values agree to this share.
_SAME_ROUNDING_TOLERANCE = 1e-5


@dataclass(frozen=True)
class TwinLoad:
    """How far an artifact's weights could be put into the model."""

    # The share of the artifact's integer weights that the model holds. It is exactly 1 for all, and 0 if it has none.
    share: float
    # The artifact's names for the weights that the model does not hold.
    unplaced: tuple[str, ...]
    # How the artifact rounds activations, which the caller must add to the model. None where a twin cannot do the same.
    activations: Activations | None
    # Whether the artifact computes with any floats of 16 bits.
    half: bool


@dataclass(frozen=True)
class _TensorSlot:
    """A module's attribute that holds a tensor with matrices. Tied weights are two slots with one tensor."""

    module: Any
    name: str
    tensor: torch.Tensor


@dataclass(frozen=True)
class _PendingWrite:
    """One of the model's tensors, with the places in the artifact that its new values come from."""

    tensor: torch.Tensor
    pairings: tuple[LinePairing, ...]


def load_exact_weights(model: Any, graphs: Sequence[Path]) -> TwinLoad:
    """Overwrite the weights of a model, which is in fp32 on the CPU, with the rounded ones in these graphs.

    The model is changed even where some of them find no place in it.
    """
    artifact = read_artifact(graphs)
    slots = _matrix_slots(model)
    pairings_by_tensor = _pairings_by_tensor(model, slots, artifact)
    # Every tie is undone before anything is written, so that each copy starts from the checkpoint's values.
    writes = _assign_pairings(slots, pairings_by_tensor)
    placed = [pairing for written in map_in_threads(_write_tensor, writes) for pairing in written]

    unplaced = [(matrix.name, count) for matrix, count in _unplaced_value_counts(artifact.matrices, placed).items()]
    unplaced += [(unread.name, unread.size) for unread in artifact.unread]
    total = sum(matrix.size for matrix in _rounded(artifact.matrices))
    total += sum(unread.size for unread in artifact.unread)
    share = 1 - sum(count for _, count in unplaced) / total if total else 0.0
    unplaced_names = tuple(dict.fromkeys(name for name, count in unplaced if count))
    return TwinLoad(share, unplaced_names, artifact.activations, artifact.has_half_floats)


def _matrix_slots(model: Any) -> list[_TensorSlot]:
    slots = []
    for module in model.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if tensor.dim() > 1 and tensor.dtype == torch.float32:
                slots.append(_TensorSlot(module, name, tensor))
    return slots


def _matrix_views(name: str, tensor: torch.Tensor) -> list[WeightMatrix]:
    """Return the matrices of a tensor. They share its memory, so writing to their data changes the model."""
    tensor.data = tensor.data.contiguous()
    return [matrix for raw in torch_tensors({name: tensor}) for matrix in matrices(raw)]


def _pairings_by_tensor(
    model: Any, slots: Sequence[_TensorSlot], artifact: WeightInventory
) -> dict[int, list[LinePairing]]:
    """Return where in the artifact each of the model's tensors lies, by the tensor's `id`."""
    names = {id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    views = {id(slot.tensor): _matrix_views(names[id(slot.tensor)], slot.tensor) for slot in slots}
    sources = [view for views_of_tensor in views.values() for view in views_of_tensor]
    by_source: dict[WeightMatrix, list[LinePairing]] = {source: [] for source in sources}
    for comparison in match_matrices(sources, artifact.matrices):
        by_source[comparison.pairing.source].append(comparison.pairing)
    by_tensor = {}
    for tensor_id, views_of_tensor in views.items():
        by_tensor[tensor_id] = [pairing for view in views_of_tensor for pairing in by_source[view]]
    return by_tensor


def _assign_pairings(
    slots: Sequence[_TensorSlot], pairings_by_tensor: dict[int, list[LinePairing]]
) -> list[_PendingWrite]:
    """Return what is to be written into each tensor, and note on each module the format that its weight is stored in.

    A tied embedding and head may be rounded differently. The second of them is then given a tensor of its own.
    """
    writes: dict[tuple[int, tuple[LinePairing, ...]], _PendingWrite] = {}
    claimed_tensors = set[int]()
    for slot in slots:
        tensor_id = id(slot.tensor)
        pairings = _pairings_for_module(slot.module, pairings_by_tensor[tensor_id])
        is_parameter = slot.name in dict(slot.module.named_parameters(recurse=False))
        if pairings and is_parameter:
            slot.module.stored_format = min(_format_of(pairing.stored) for pairing in pairings)
        key = (tensor_id, pairings)
        if key not in writes:
            tensor = slot.tensor
            if tensor_id in claimed_tensors:
                tensor = torch.nn.Parameter(tensor.detach().clone(), requires_grad=False)
            claimed_tensors.add(tensor_id)
            writes[key] = _PendingWrite(tensor, pairings)
        if writes[key].tensor is not slot.tensor:
            setattr(slot.module, slot.name, writes[key].tensor)
    return list(writes.values())


def _pairings_for_module(module: Any, pairings: Sequence[LinePairing]) -> tuple[LinePairing, ...]:
    """Return the lookup tables for an embedding and the other matrices for any other module, or else all of them."""
    is_embedding = isinstance(module, torch.nn.Embedding)
    used_alike = [pairing for pairing in pairings if pairing.stored.is_lookup_table == is_embedding]
    return tuple(used_alike or pairings)


def _format_of(stored: WeightMatrix) -> Format:
    """Return a matrix's bits, with its group size if a kernel may round activations in such groups, or else 0."""
    group = stored.activation_block
    return Format(stored.bits, group if group in _ACTIVATION_GROUPS else 0)


def _write_tensor(write: _PendingWrite) -> list[LinePairing]:
    """Write the rounded values into a tensor, and return the pairings whose values it holds afterwards."""
    data_by_layer = {view.layer: view.data for view in _matrix_views("", write.tensor)}
    rounded = [each for each in write.pairings if each.stored.precision != "fp32" and _can_unfold(each)]
    for pairing in rounded:
        target = _lines_of(data_by_layer[pairing.source.layer], pairing.source_axis)
        for source_lines, stored_lines in pairing.blocks():
            target[source_lines] = _unfolded_values(pairing, stored_lines)
    # With as many pairings as matrices, none is taken to have overwritten another.
    if len(rounded) == len(data_by_layer):
        return rounded
    # Two graphs may round one weight differently, and the model can hold only the last.
    return [pairing for pairing in rounded if _holds_values(data_by_layer[pairing.source.layer], pairing)]


def _lines_of(data: Array, axis: int) -> Array:
    """Return a view of a matrix's data that has one line in each row."""
    return data.T if axis else data


def _can_unfold(pairing: LinePairing) -> bool:
    """Return whether a pairing has no fold, or one of a single factor. Only that is fitted closely enough to undo."""
    fold = pairing.fold
    if fold is None:
        return True
    return not fold.per_line and np.ndim(fold.factor) == 0 and np.ndim(fold.shift) == 0


def _unfolded_values(pairing: LinePairing, stored_lines: Selection) -> Array:
    values = pairing.stored.lines(pairing.stored_axis, stored_lines)
    return values / pairing.fold.factor if pairing.fold else values


def _holds_values(data: Array, pairing: LinePairing) -> bool:
    held = _lines_of(data, pairing.source_axis)
    for source_lines, stored_lines in pairing.blocks():
        wanted = _unfolded_values(pairing, stored_lines)
        if not np.allclose(held[source_lines], wanted, rtol=_SAME_ROUNDING_TOLERANCE, atol=0):
            return False
    return True


def _unplaced_value_counts(
    stored_matrices: Sequence[WeightMatrix], placed: Iterable[LinePairing]
) -> dict[WeightMatrix, int]:
    """Return for each quantised matrix how many of its values the model does not hold."""
    placed_by_matrix: dict[WeightMatrix, list[LinePairing]] = {}
    for pairing in placed:
        placed_by_matrix.setdefault(pairing.stored, []).append(pairing)
    return {stored: _count_unplaced(stored, placed_by_matrix.get(stored, [])) for stored in _rounded(stored_matrices)}


def _rounded(stored_matrices: Sequence[WeightMatrix]) -> list[WeightMatrix]:
    """Return the matrices that an exact twin must hold: the quantised ones, or if there are none, those of 16 bits."""
    quantised = [stored for stored in stored_matrices if stored.scale]
    return quantised or [stored for stored in stored_matrices if stored.bits == 16]


def _count_unplaced(stored: WeightMatrix, placed: Sequence[LinePairing]) -> int:
    """Return the number of values in the lines that found no place. Lines of zeros are padding, and need none."""
    axis = 1 if any(pairing.stored_axis == 1 for pairing in placed) else 0
    is_placed = np.zeros(stored.shape[axis], bool)
    for pairing in placed:
        if pairing.stored_axis == axis:
            is_placed[pairing.stored_lines] = True
    unplaced_lines = np.flatnonzero(~is_placed)
    nonzero_count = 0
    for block in consecutive_slices(len(unplaced_lines), _LINES_PER_BLOCK):
        nonzero_count += int(stored.lines(axis, unplaced_lines[block]).any(axis=1).sum())
    return nonzero_count * stored.line_length(axis)
