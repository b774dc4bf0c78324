"""Puts an artifact's own dequantised weights into the reference, so that only activations' rounding parts the two."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from exportgate.audit.weights.comparing import Pairing
from exportgate.audit.weights.matrix import Matrix, matrices
from exportgate.audit.weights.reading import read_artifact, torch_tensors
from exportgate.audit.weights.search import match
from exportgate.core.arrays import Array
from exportgate.core.precision import Activations, Format


@dataclass(frozen=True)
class TwinLoad:
    # Of the artifact's integer weights, those that the model now holds. Exactly 1 for all, and 0 if it has none.
    share: float
    # The artifact's names for the rest.
    unplaced: tuple[str, ...]
    # How the artifact rounds activations, which the model does not do yet. None where a twin cannot follow it.
    activations: Activations | None
    half: bool


def load_exact_weights(model: Any, graphs: Sequence[Path]) -> TwinLoad:
    """Changes `model`, which is in fp32 on the CPU, even where it then returns a share under 1."""
    artifact = read_artifact(graphs)
    owners = [
        (module, name, tensor)
        for module in model.modules()
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        if tensor.dim() > 1 and tensor.dtype == torch.float32
    ]
    names = {id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    views = {id(tensor): _views(names[id(tensor)], tensor) for _, _, tensor in owners}
    pairings: dict[Matrix, list[Pairing]] = {}
    for comparison in match([view for stack in views.values() for view in stack], artifact.matrices):
        pairings.setdefault(comparison.pairing.source, []).append(comparison.pairing)
    versions: dict[int, dict[tuple[Pairing, ...], Any]] = {}
    for module, name, tensor in owners:
        found = [pairing for view in views[id(tensor)] for pairing in pairings.get(view, ())]
        # A tied embedding and head may be rounded differently, and then each needs a tensor of its own.
        own = tuple([p for p in found if p.stored.lookup == isinstance(module, torch.nn.Embedding)] or found)
        if own and name in dict(module.named_parameters(recurse=False)):
            module.stored_format = min(_format(pairing.stored) for pairing in own)
        copies = versions.setdefault(id(tensor), {})
        if own not in copies:
            copies[own] = torch.nn.Parameter(tensor.detach().clone(), requires_grad=False) if copies else tensor
        if copies[own] is not tensor:
            setattr(module, name, copies[own])
    placed = {matrix: [np.zeros(size, bool) for size in matrix.shape] for matrix in artifact.matrices}
    for own, tensor in (version for copies in versions.values() for version in copies.items()):
        targets = {view.layer: view.data for view in _views("", tensor)}
        rounded = [(p, targets[p.source.layer]) for p in own if p.stored.precision != "fp32" and _is_exact(p)]
        for pairing, target in rounded:
            _write(pairing, target)
        for pairing, target in rounded:
            # Two graphs may round one weight differently, and the model can hold only the last.
            if len(rounded) == len(targets) or _holds(pairing, target):
                placed[pairing.stored][pairing.axis][pairing.lines] = True
    quantised = [matrix for matrix in artifact.matrices if matrix.scale]
    missing = [*((matrix.name, _missing(matrix, *placed[matrix])) for matrix in quantised), *artifact.unread]
    total = sum(matrix.size for matrix in quantised) + sum(count for _, count in artifact.unread)
    share = 1 - sum(count for _, count in missing) / total if total else 0.0
    return TwinLoad(
        share, tuple(dict.fromkeys(name for name, count in missing if count)), artifact.activations, artifact.half
    )


def _views(name: str, tensor: torch.Tensor) -> list[Matrix]:
    tensor.data = tensor.data.contiguous()
    return [matrix for view in torch_tensors({name: tensor}) for matrix in matrices(view)]


def _format(stored: Matrix) -> Format:
    """A group is one that a kernel may also round activations in."""
    group = max(stored.scale.group) if stored.scale else 0
    return Format(stored.bits, group if group in (64, 128, 256) else 0)


def _is_exact(pairing: Pairing) -> bool:
    """One folded factor can be fitted closely enough to be undone. One for each row or column cannot."""
    fold = pairing.fold
    return not fold or not (fold.per_line or np.ndim(fold.factor) or np.ndim(fold.shift))


def _values(pairing: Pairing, index: slice | Array) -> Array:
    values = pairing.stored.lines(pairing.axis, index)
    return values / pairing.fold.factor if pairing.fold else values


def _write(pairing: Pairing, target: Array) -> None:
    for source_index, index in pairing.blocks():
        (target.T if pairing.source_axis else target)[source_index] = _values(pairing, index)


def _holds(pairing: Pairing, target: Array) -> bool:
    held = target.T if pairing.source_axis else target
    return all(np.allclose(held[mine], _values(pairing, theirs), 1e-5, 0) for mine, theirs in pairing.blocks())


def _missing(matrix: Matrix, rows: Array, columns: Array) -> int:
    """Lines of zeros are padding, and need no place."""
    axis = int(columns.any())
    left = np.flatnonzero(~(columns if axis else rows))
    lines = sum(int(matrix.lines(axis, left[n : n + 1024]).any(1).sum()) for n in range(0, len(left), 1024))
    return lines * matrix.shape[1 - axis]
