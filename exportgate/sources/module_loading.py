"""Imports and calls the function that makes a user's own `torch.nn.Module`. This runs in a worker."""

import contextlib
import importlib
import inspect
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from exportgate.core.errors import GateError, suggest
from exportgate.sources.checkpoint import UserModule
from exportgate.sources.user_code import describe_error

_HALF_TYPES = (torch.float16, torch.bfloat16)


def load_module(user: UserModule) -> torch.nn.Module:
    """Return the module as it is checked: in eval mode, on the CPU, and with no weight narrower than fp32."""
    module = make_module(user, seed=0)
    module.eval()
    return module


def make_module(user: UserModule, seed: int) -> torch.nn.Module:
    """Return the module in the mode that its function leaves it in. The `seed` is for whatever that draws."""
    function = find_function(user)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    try:
        with contextlib.chdir(user.home):
            module = function()
    except (Exception, SystemExit) as error:
        raise GateError(f"{user.function} raised {describe_error(error)}. Mend that.") from None
    _require_eager_module(user, module)

    # In eval mode nn.TransformerEncoder takes a fused path, which zeroes padded positions and cannot be exported.
    torch.backends.mha.set_fastpath_enabled(False)
    module.cpu()
    if any(parameter.dtype in _HALF_TYPES for parameter in module.parameters()):
        module.float()
    # torch.compile's wrapper computes the same as the module inside it.
    inner: torch.nn.Module = getattr(module, "_orig_mod", module)
    return inner


def find_function(user: UserModule) -> Callable[[], Any]:
    """Import the user's file, and return the function."""
    module_name, _, function_name = user.function.partition(":")
    if str(user.home) not in sys.path:
        sys.path.insert(0, str(user.home))
    # Python trusts cached bytecode for a file of the same size that was saved within the same second.
    sys.dont_write_bytecode = True
    try:
        with contextlib.chdir(user.home):
            imported = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if f"{module_name}.".startswith(f"{error.name}."):
            file = user.home / f"{module_name.replace('.', '/')}.py"
            raise GateError(f"There is no {file}, and no installed {module_name}. Check `module`.") from None
        raise GateError(f"{module_name} imports {error.name}, which is not installed. Install it.") from None
    except (Exception, SystemExit) as error:
        raise GateError(f"Importing {module_name} raised {describe_error(error)}. Mend that.") from None

    function: Callable[[], Any] | None = getattr(imported, function_name, None)
    if function is None:
        functions = [name for name, value in vars(imported).items() if inspect.isfunction(value)]
        raise GateError(f"{imported.__file__} has no {function_name}. {suggest(function_name, functions)}")
    if isinstance(function, torch.nn.Module) or not callable(function):
        raise GateError(f"{user.function} is not a function. Name one that takes no argument and returns the module.")
    return function


def _require_eager_module(user: UserModule, module: object) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise GateError(
            f"{user.function} returns TorchScript, which is an export already. Return the module that it was made from."
        )
    if not isinstance(module, torch.nn.Module):
        raise GateError(
            f"{user.function} returns a value of type {type(module).__name__}, not a torch.nn.Module. Make the "
            "module there, load its weights into it, and return it."
        )
