"""Calls a user's own module with named tensors, and names what it returns. The reference and the tracer both do so."""

import dataclasses
import inspect
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from exportgate.core.errors import GateError

Tensors = Mapping[str, torch.Tensor]

# What numpy.savez calls the arrays that it is given without names.
_UNNAMED = re.compile(r"arr_\d+")
_NAME_THE_ARRAYS = "Name each array after its argument, and leave out any other, such as the labels."


class ModuleCaller:
    """Knows which argument of a module's forward each array of its samples is for.

    An array has the name of its argument. "state.0" and "state.1" make a tuple for the argument `state`, and
    "batch.x" and "batch.y" a dict for `batch`. Arrays with no names go in order, and so does a lone one.
    """

    def __init__(self, module: torch.nn.Module, names: Collection[str]) -> None:
        """It raises a GateError if the arrays with these names do not fit the forward."""
        signature = inspect.signature(module.forward)
        arguments = list(dict.fromkeys(_argument_of(name) for name in names))
        takes_any_in_order = any(each.kind is each.VAR_POSITIONAL for each in signature.parameters.values())
        are_unknown = not any(argument in signature.parameters for argument in arguments)
        are_unnamed = all(_UNNAMED.fullmatch(argument) for argument in arguments)
        self._in_order = are_unknown and (are_unnamed or takes_any_in_order or _is_lone(signature, arguments))
        self._require_fit(module, signature, arguments)

        if not self._in_order:
            order = [*signature.parameters, *arguments]
            arguments.sort(key=order.index)
        # The arrays' names in the order of their arguments, which is the order of an export's inputs.
        self.names = sorted(names, key=lambda name: arguments.index(_argument_of(name)))

    def __call__(self, module: torch.nn.Module, inputs: Tensors) -> Tensors:
        """Run the module, and return each tensor that it returns by name."""
        arguments = _nested({name: inputs[name] for name in self.names})
        returned = module(*arguments.values()) if self._in_order else module(**arguments)
        outputs: dict[str, torch.Tensor] = {}
        for path, tensor in _tensors_in(returned):
            outputs[_output_name(path, taken=[*inputs, *outputs])] = tensor
        return outputs

    def _require_fit(self, module: torch.nn.Module, signature: inspect.Signature, arguments: Sequence[str]) -> None:
        try:
            if self._in_order:
                signature.bind(*arguments)
            else:
                signature.bind(**dict.fromkeys(arguments))
        except TypeError as error:
            raise GateError(
                f"The samples have {', '.join(arguments)}, and the forward of {type(module).__name__} takes "
                f"{', '.join(signature.parameters) or 'nothing'} ({error}). {_NAME_THE_ARRAYS}"
            ) from None


def _argument_of(name: str) -> str:
    return name.partition(".")[0]


def _is_lone(signature: inspect.Signature, arguments: Sequence[str]) -> bool:
    """Return whether there is one array, and a first argument that it can only be for."""
    first = next(iter(signature.parameters.values()), None)
    return len(arguments) == 1 and first is not None and first.kind is not first.VAR_KEYWORD


def _nested(by_path: Tensors) -> dict[str, Any]:
    """Return the tensors by the first part of each name, with those that share one in a tuple or a dict."""
    parts: dict[str, dict[str, torch.Tensor]] = {}
    for path, tensor in by_path.items():
        first, _, rest = path.partition(".")
        parts.setdefault(first, {})[rest] = tensor

    nested: dict[str, Any] = {}
    for name, inner in parts.items():
        if "" in inner:
            nested[name] = inner[""]
            continue
        members = _nested(inner)
        is_tuple = all(key.isdecimal() for key in members)
        nested[name] = tuple(members[key] for key in sorted(members, key=int)) if is_tuple else members
    return nested


def _tensors_in(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], torch.Tensor]]:
    """Yield each tensor in tuples, lists, dicts and dataclasses, with the keys and indices that lead to it."""
    members: Mapping[Any, object] = {}
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Mapping):
        members = value
    elif isinstance(value, tuple | list):
        members = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif dataclasses.is_dataclass(value):
        members = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    for key, member in members.items():
        yield from _tensors_in(member, (*path, str(key)))


def _output_name(path: Sequence[str], taken: Collection[str]) -> str:
    """Return "output" for a lone tensor, "output_0" in a tuple, and the key in a dict. No two ports share a name."""
    is_named = bool(path) and not path[0].isdecimal()
    name = "_".join(path if is_named else ["output", *path])
    while name in taken:
        name += "_out"
    return name
