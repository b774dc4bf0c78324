"""Finds the matrices of a loaded model that an artifact lacks, and whether the task needs them."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from exportgate.audit.weights.matrix import matrices
from exportgate.audit.weights.reading import read_artifact, torch_tensors
from exportgate.audit.weights.search import match
from exportgate.audit.weights.weight_audit import Unmatched, WeightCoverage, matched_values
from exportgate.core.arrays import Array

# Runs the model on a few inputs, and returns every output that the task reads.
Run = Callable[[], Sequence[Array]]
# An expert, or a scorer of which keys to attend to, may matter only for other inputs than those that are run.
_SELECTIVE = re.compile(r"expert|indexer")
_COPIES = ("clone", "_to_copy")


def weight_coverage(model: Any, run: Run, graphs: Sequence[Path]) -> WeightCoverage:
    """Account for each matrix of a model, which is in fp32 on the CPU. It is left as it was."""
    parameters = dict(model.named_parameters())
    views = [view for tensor in torch_tensors(parameters) for view in matrices(tensor)]
    # A matrix of zeros has no direction to be recognised by, and an exporter may drop what it is added to.
    views = [view for view in views if view.data.any()]
    comparisons = match(views, read_artifact(graphs).matrices)
    matched = matched_values([each for each in comparisons if not each.wrong_share])
    sizes, lacking = dict[str, int](), dict[str, int]()
    for view in views:
        sizes[view.name] = sizes.get(view.name, 0) + view.size
        if count := view.size - matched.get(view, 0):
            lacking[view.name] = lacking.get(view.name, 0) + count

    with _Uses(model) as uses:
        outputs = run()
    unused = _unused({name: parameters[name] for name in lacking}, uses, run, outputs)
    needed = [name for name in sizes if name not in unused]
    return WeightCoverage(
        matrices=len(needed),
        values=sum(sizes[name] for name in needed),
        unmatched=tuple(
            Unmatched(name, lacking[name], uses.is_foldable(parameters[name])) for name in needed if name in lacking
        ),
    )


def _unused(parameters: Mapping[str, torch.Tensor], uses: "_Uses", run: Run, outputs: Sequence[Array]) -> set[str]:
    """Return the names of the parameters that are never read, or whose results reach no output.

    The same parameter of every layer is tried at once, which keeps the number of runs small.
    """
    unused, families = set[str](), dict[str, list[str]]()
    for name, parameter in parameters.items():
        if _SELECTIVE.search(name) and uses.is_any_read(_family(name)):
            continue
        if uses.is_read(parameter):
            families.setdefault(_family(name), []).append(name)
        else:
            unused.add(name)
    for names in families.values():
        if not _reach_the_outputs([parameters[name] for name in names], run, outputs):
            unused.update(names)
    return unused


def _family(name: str) -> str:
    return re.sub(r"\d+(?=\.)", "*", name)


def _reach_the_outputs(parameters: Sequence[torch.Tensor], run: Run, outputs: Sequence[Array]) -> bool:
    """Return whether any output changes while these parameters hold NaN."""
    kept = [parameter.data for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.data = torch.full_like(parameter, torch.nan)
        return not all(
            np.allclose(now, before, rtol=1e-4, atol=1e-5) for now, before in zip(run(), outputs, strict=True)
        )
    except Exception:
        # The model read the NaN, as an index or in an assertion.
        return True
    finally:
        for parameter, data in zip(parameters, kept, strict=True):
            parameter.data = data


def _address(tensor: torch.Tensor) -> int:
    """Return a number that is the same for every view of one tensor."""
    return tensor.untyped_storage().data_ptr()


class _Uses(TorchDispatchMode):
    """Records which of a model's tensors PyTorch's operators read, and whether together with the model's input."""

    def __init__(self, model: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names = {_address(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
        self._read = set[int]()
        self._met_input = set[int]()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        addresses = {_address(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        self._read |= addresses
        # A copy is not followed, so it is taken to meet the input.
        if not addresses <= self._names.keys() or operator.overloadpacket.__name__ in _COPIES:
            self._met_input |= addresses
        return operator(*args, **(kwargs or {}))

    def is_read(self, tensor: torch.Tensor) -> bool:
        return _address(tensor) in self._read

    def is_any_read(self, family: str) -> bool:
        return any(_family(name) == family for address, name in self._names.items() if address in self._read)

    def is_foldable(self, tensor: torch.Tensor) -> bool:
        """Return whether it only goes into a constant, as a table of positions that is resized does."""
        return self.is_read(tensor) and _address(tensor) not in self._met_input
