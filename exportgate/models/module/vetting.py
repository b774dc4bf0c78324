"""Makes sure that a user's module can be a reference, and finds what identifies it. This runs in a worker."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from exportgate.core.arrays import Array
from exportgate.core.digests import value_digest
from exportgate.core.errors import GateError
from exportgate.inputs.arrays import read_arrays
from exportgate.models.module.eager import ModuleSession
from exportgate.sources.checkpoint import ModuleIdentity, UserModule
from exportgate.sources.module_digests import call_digest, definition_digest, weight_digests, weights_of
from exportgate.sources.module_loading import load_module, make_module
from exportgate.sources.user_code import describe_error

_FIRST_ROWS = 2
# Two calls that differ by less than this share of an output's largest value give the same answer.
_NOISE = 1e-5
_DEPEND_ON_MODE = (torch.nn.modules.dropout._DropoutNd, torch.nn.modules.batchnorm._BatchNorm)


def vet(user: UserModule, samples: Path) -> ModuleIdentity:
    """Return the module's identity. It raises a GateError unless the module answers alike each time that it is made."""
    arrays = read_arrays(samples)
    module = load_module(user)
    weights = weight_digests(module)
    definition = definition_digest(user, module)
    as_returned = make_module(user, seed=1)
    _require_same_weights(user, weights, weight_digests(as_returned))

    session = ModuleSession(module, arrays)
    feeds = first_feeds(session, arrays)
    outputs = session.run(feeds)
    if not outputs:
        raise GateError(f"The forward of {type(module).__name__} returns no tensor. Return some, in a tuple or a dict.")
    if changed := changed_output(outputs, session.run(feeds)):
        raise GateError(
            f"The module's {changed} differs between two calls with the same input, even in eval mode, so no export "
            "can be compared with it. Pass in any noise or state as an argument, and give F.dropout "
            "training=self.training."
        )

    notes = _notes_on_mode(user, as_returned, feeds, outputs)
    call = call_digest(module, lambda: session.run(feeds))
    return ModuleIdentity(value_digest(weights), definition, call, notes)


def write_weights(user: UserModule, folder: Path) -> None:
    """Write the module's weights into a folder, where the audit of an export's weights reads them."""
    weights = weights_of(load_module(user))
    copies = {name: tensor.clone().contiguous() for name, tensor in weights.items() if not tensor.is_complex()}
    save_file(copies, folder / "model.safetensors")


def first_feeds(session: ModuleSession, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return the first rows of the samples in types that the module takes: their own, or else with floats in fp32."""
    feeds = {name: arrays[name][:_FIRST_ROWS] for name in session.input_names}
    # numpy's floats are float64 by default, and a module's weights float32.
    in_fp32 = {
        name: values.astype(np.float32) if values.dtype.kind == "f" else values for name, values in feeds.items()
    }
    failure = ""
    for candidate in (in_fp32, feeds):
        try:
            session.run(candidate)
        except GateError:
            raise
        except Exception as error:
            failure = failure or describe_error(error)
        else:
            return candidate
    given = ", ".join(f"{name} {values.dtype}{list(values.shape)}" for name, values in feeds.items())
    raise GateError(
        f"The module fails on the first rows of its samples ({given}): {failure}. Save them as its forward takes them."
    )


def changed_output(first: Mapping[str, Array], second: Mapping[str, Array]) -> str | None:
    """Return the name of an output that differs between two calls by more than fp32's noise, if there is one."""
    for name, values in first.items():
        if name not in second or second[name].shape != values.shape:
            return name
        largest = np.abs(values[np.isfinite(values)], dtype=np.float64).max(initial=0)
        if not np.allclose(second[name], values, rtol=0, atol=_NOISE * largest, equal_nan=True):
            return name
    return None


def _require_same_weights(user: UserModule, first: Mapping[str, str], second: Mapping[str, str]) -> None:
    differing = [name for name in first if first[name] != second.get(name)]
    if differing:
        raise GateError(
            f"{user.function} returns other weights each time that it is called ({len(differing)} of {len(first)}, "
            f"such as {differing[0]}), so those are random. Load the trained ones with load_state_dict, or fix a seed."
        )


def _notes_on_mode(
    user: UserModule, as_returned: torch.nn.Module, feeds: Mapping[str, Array], in_eval_mode: Mapping[str, Array]
) -> tuple[str, ...]:
    """Return a note if the module is left in training mode. It raises a GateError if that changes its answers."""
    in_training = {name: layer for name, layer in as_returned.named_modules() if layer.training}
    if not in_training:
        return ()
    try:
        matters = bool(changed_output(in_eval_mode, ModuleSession(as_returned, feeds).run(feeds)))
    except Exception:
        # In training mode, a forward may want targets.
        matters = True
    if not matters:
        return ("it is left in training mode, and is checked in eval mode",)
    culprits = [name for name, layer in in_training.items() if isinstance(layer, _DEPEND_ON_MODE)]
    example = f", as through its {type(in_training[culprits[0]]).__name__} layer {culprits[0]}" if culprits else ""
    raise GateError(
        f"{user.function} returns a module in training mode, which changes its answers{example}. "
        "Call .eval() on it there, and wherever you export or serve it."
    )
