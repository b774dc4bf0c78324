"""A user's module behind the interface of a loaded graph. This runs in a worker."""

from collections.abc import Collection, Mapping
from functools import partial

import numpy as np
import torch

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError
from exportgate.models.graph.loaded_graphs import MODULE_PREFIX
from exportgate.pipelines.module_calling import ModuleCaller
from exportgate.runtimes.base import Session


class ModuleSession(Session):
    """The module in eager PyTorch."""

    def __init__(self, module: torch.nn.Module, input_names: Collection[str], taps: bool = False) -> None:
        """With `taps`, each call also returns its layers' outputs, in the order in which they are computed."""
        self._module = module
        self._call = ModuleCaller(module, input_names)
        self._layer_outputs: dict[str, Array] = {}
        if taps:
            for name, layer in module.named_modules():
                if layer is not module:
                    layer.register_forward_hook(partial(self._record_output, MODULE_PREFIX + name))

    @property
    def input_names(self) -> list[str]:
        """The names of its inputs, in the order of its forward's arguments."""
        return self._call.names

    @torch.no_grad()
    def run(self, feeds: Mapping[str, Array]) -> Mapping[str, Array]:
        """Call the module, and return its outputs by name."""
        self._layer_outputs.clear()
        # These are copies, since a forward may change its arguments in place.
        inputs = {name: torch.from_numpy(np.array(values)) for name, values in feeds.items()}
        outputs = {name: _as_array(name, tensor) for name, tensor in self._call(self._module, inputs).items()}
        return outputs | self._layer_outputs

    def settings(self) -> Mapping[str, str]:
        """Return the device and the precision, which are always the same."""
        return {"device": "cpu", "arithmetic": "fp32"}

    def _record_output(self, name: str, layer: torch.nn.Module, inputs: object, output: object) -> None:
        # Of several results, such as an LSTM's, a graph does not show which one it has computed last.
        if isinstance(output, torch.Tensor) and output.is_floating_point():
            # A layer that is called again moves to the end, since a graph shows its last call too.
            self._layer_outputs.pop(name, None)
            self._layer_outputs[name] = output.float().numpy().copy()


def _as_array(name: str, tensor: torch.Tensor) -> Array:
    if tensor.is_complex():
        raise GateError(f"The output {name} is complex, which no runtime here returns. Use torch.view_as_real on it.")
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    return tensor.detach().numpy().copy()
