"""Finds the matrices of a loaded model that an artifact lacks, and whether the task needs them."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from exportgate.audit.weights.matrix import WeightMatrix, matrices
from exportgate.audit.weights.reading import read_artifact, torch_tensors
from exportgate.audit.weights.search import match_matrices
from exportgate.audit.weights.weight_audit import Unmatched, WeightCoverage, compared_value_counts
from exportgate.core.arrays import Array

# Runs the model on a few inputs, and returns every output that the task reads.
RunModel = Callable[[], Sequence[Array]]
# An expert, or a scorer of which keys to attend to, may matter only for other inputs than those that are run.
_INPUT_DEPENDENT = re.compile(r"expert|indexer")
_COPYING_OPERATORS = ("clone", "_to_copy")


class _ReadRecorder(TorchDispatchMode):
    """Records which of a model's tensors PyTorch's operators read, and whether together with the model's input."""

    def __init__(self, model: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        named_tensors = (*model.named_parameters(), *model.named_buffers())
        self._names = {_storage_address(tensor): name for name, tensor in named_tensors}
        self._read = set[int]()
        self._read_with_input = set[int]()
        # Results that come from the model's tensors alone. They are kept alive, so that none's address is used again.
        self._constants: dict[int, torch.Tensor] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        addresses = {_storage_address(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        self._read |= addresses
        reads_only_model_tensors = all(address in self._names or address in self._constants for address in addresses)
        # What becomes of a copy is not tracked, so a tensor that is copied counts as read together with the input.
        is_copy = operator.overloadpacket.__name__ in _COPYING_OPERATORS
        if is_copy or not reads_only_model_tensors:
            self._read_with_input |= addresses
        result = operator(*args, **(kwargs or {}))
        results = {_storage_address(leaf): leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)}
        if addresses and reads_only_model_tensors:
            self._constants |= results
        else:
            # An operator may write the input into what was a constant.
            for address in results:
                self._constants.pop(address, None)
        return result

    def was_read(self, tensor: torch.Tensor) -> bool:
        """Return whether any operator read this tensor, or a view of it."""
        return _storage_address(tensor) in self._read

    def was_any_read(self, pattern: str) -> bool:
        """Return whether any tensor was read whose name has this `_name_pattern`."""
        read_names = [name for address, name in self._names.items() if address in self._read]
        return any(_name_pattern(name) == pattern for name in read_names)

    def is_foldable(self, tensor: torch.Tensor) -> bool:
        """Return whether this tensor only goes into a constant, as a table of positions that is resized does."""
        return self.was_read(tensor) and _storage_address(tensor) not in self._read_with_input


def weight_coverage(model: Any, run: RunModel, graphs: Sequence[Path]) -> WeightCoverage:
    """Return which of the matrices that the task needs are not, whole and right, in these graphs.

    The model is in fp32 on the CPU, and is left as it was.
    """
    parameters = dict(model.named_parameters())
    sources = _nonzero_matrices(parameters)
    stored_matrices = read_artifact(graphs).matrices
    comparisons = match_matrices(sources, stored_matrices)
    matched = {comparison.pairing.stored for comparison in comparisons}
    unexplained_values = sum(stored.size for stored in stored_matrices if stored not in matched)
    found = {comparison.pairing.source.name for comparison in comparisons}
    right_values = compared_value_counts([comparison for comparison in comparisons if not comparison.wrong_share])
    sizes = Counter[str]()
    lacking_values = Counter[str]()
    for source in sources:
        sizes[source.name] += source.size
        lacking_values[source.name] += source.size - right_values.get(source, 0)
    lacking = {name: parameters[name] for name, count in lacking_values.items() if count}

    with _ReadRecorder(model) as recorder:
        outputs = run()
    unneeded = _unneeded_parameters(lacking, recorder, run, outputs)
    needed = [name for name in sizes if name not in unneeded]
    unmatched = []
    for name in needed:
        if name in lacking:
            is_absent = name not in found and sizes[name] > unexplained_values
            unmatched.append(Unmatched(name, lacking_values[name], recorder.is_foldable(parameters[name]), is_absent))
    return WeightCoverage(matrices=len(needed), values=sum(sizes[name] for name in needed), unmatched=tuple(unmatched))


def _nonzero_matrices(parameters: Mapping[str, torch.Tensor]) -> list[WeightMatrix]:
    """Return the parameters' matrices. One of zeros cannot be recognised, and an exporter may drop its addition."""
    found = []
    for tensor in torch_tensors(parameters):
        found += [matrix for matrix in matrices(tensor) if matrix.data.any()]
    return found


def _unneeded_parameters(
    parameters: Mapping[str, torch.Tensor], recorder: _ReadRecorder, run: RunModel, outputs: Sequence[Array]
) -> set[str]:
    """Return the names of the parameters that are never read, or whose results reach no output.

    The same parameter of every layer is tried at once, which keeps the number of runs small.
    """
    unneeded = set[str]()
    read_by_pattern: dict[str, list[str]] = {}
    for name, parameter in parameters.items():
        pattern = _name_pattern(name)
        if _INPUT_DEPENDENT.search(name) and recorder.was_any_read(pattern):
            continue
        if recorder.was_read(parameter):
            read_by_pattern.setdefault(pattern, []).append(name)
        else:
            unneeded.add(name)
    for names in read_by_pattern.values():
        if not _affect_outputs([parameters[name] for name in names], run, outputs):
            unneeded.update(names)
    return unneeded


def _affect_outputs(parameters: Sequence[torch.Tensor], run: RunModel, outputs: Sequence[Array]) -> bool:
    """Return whether any output changes while these parameters hold NaN."""
    originals = [parameter.data for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.data = torch.full_like(parameter, torch.nan)
        for changed, original in zip(run(), outputs, strict=True):
            # The tolerances allow for kernels that do not sum in the same order each time.
            if not np.allclose(changed, original, rtol=1e-4, atol=1e-5):
                return True
        return False
    except Exception:
        # The model read the NaN, as an index or in an assertion.
        return True
    finally:
        for parameter, data in zip(parameters, originals, strict=True):
            parameter.data = data


def _name_pattern(name: str) -> str:
    """Return a parameter's name with `*` for the numbers of its layer and its expert."""
    return re.sub(r"\d+(?=\.)", "*", name)


def _storage_address(tensor: torch.Tensor) -> int:
    """Return a number that is the same for every view of one tensor."""
    return tensor.untyped_storage().data_ptr()
