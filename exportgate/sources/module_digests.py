"""Digests of all that decides what a user's module computes, so that no stored export or answer outlives a change."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from exportgate.core.digests import code_digest, value_digest
from exportgate.sources.checkpoint import UserModule
from exportgate.sources.module_loading import find_function
from exportgate.sources.user_code import is_users_file

_PLAIN_TYPES = (bool, int, float, str, type(None))


def weights_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return a module's parameters and buffers by name. One that is tied to another is there once."""
    named = (*module.named_parameters(), *module.named_buffers())
    return {name: tensor.detach() for name, tensor in named if tensor.layout == torch.strided}


def tensor_digest(tensor: torch.Tensor) -> str:
    """Return a digest of a tensor's type, shape and values."""
    data = tensor.detach().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()
    return value_digest([str(tensor.dtype), list(tensor.shape), hashlib.sha256(data.data).hexdigest()])


def weight_digests(module: torch.nn.Module) -> dict[str, str]:
    """Return the digest of each parameter and buffer, by name."""
    return {name: tensor_digest(tensor) for name, tensor in weights_of(module).items()}


def definition_digest(user: UserModule, module: torch.nn.Module) -> str:
    """Return a digest of the module's code, with what that imports from beside itself, and of its layers' settings."""
    find_function(user)
    files = {str(sys.modules[user.function.partition(":")[0]].__file__)}
    layers = {}
    for name, layer in module.named_modules():
        # The mode is set before the module is used, and PyTorch's own bookkeeping starts with an underscore.
        settings = {key: value for key, value in vars(layer).items() if key != "training" and key[0] != "_"}
        layers[name] = [type(layer).__qualname__, _described(settings)]
        files.update(_files_of_classes(type(layer).__mro__))
    code = code_digest(*(Path(file) for file in files if file.endswith(".py") and is_users_file(file)))
    return value_digest([code, layers])


def _files_of_classes(classes: Iterable[type]) -> list[str]:
    modules = [inspect.getmodule(each) for each in classes]
    return [str(getattr(module, "__file__", "")) for module in modules]


def _described(value: object) -> object:
    """Return a value as JSON that is the same in every process. Of an unknown object, that is only its class's name."""
    if isinstance(value, _PLAIN_TYPES):
        return repr(value)
    if isinstance(value, torch.Tensor):
        return tensor_digest(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, Mapping):
        return [[_described(key), _described(each)] for key, each in value.items()]
    if isinstance(value, list | tuple):
        return [_described(each) for each in value]
    return type(value).__qualname__


def call_digest(module: torch.nn.Module, call: Callable[[], object]) -> str:
    """Return a digest of the operators that a call runs, and of the constants that they get.

    A forward may read a global, or an object that was filled from a file. Neither its code nor its weights show those.
    """
    with _CallRecorder(weights_of(module).values()) as recorder:
        call()
    return value_digest(recorder.steps)


class _CallRecorder(TorchDispatchMode):
    """Records each operator with its arguments. A tensor counts by its values unless it is a weight or a result."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[object] = []
        # These are kept alive, so that no later tensor takes the address of one.
        self._known = {_address(weight): weight for weight in weights}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = tree_leaves((args, kwargs))
        constants = [each for each in arguments if not (torch.is_tensor(each) and _address(each) in self._known)]
        self.steps.append([str(operator), _described(constants)])
        result = operator(*args, **(kwargs or {}))
        self._known.update({_address(each): each for each in tree_leaves(result) if torch.is_tensor(each)})
        return result


def _address(tensor: torch.Tensor) -> int:
    """Return a number that is the same for every view of one tensor."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)
