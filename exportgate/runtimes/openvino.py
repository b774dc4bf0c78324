"""OpenVINO on the CPU."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.engines import EXACT_IN_OPENVINO
from exportgate.core.errors import GateError, summarise
from exportgate.core.threads import threads
from exportgate.graphs.openvino_dataflow import openvino_dataflow
from exportgate.graphs.signature import Graph, Port, Weight, structure_digest
from exportgate.graphs.size_thresholds import find_thresholds
from exportgate.runtimes.base import Loading, Runtime, Session

_PRECISIONS = {"f32": "fp32", "f16": "fp16", "bf16": "bf16", "i8": "int8", "u8": "int8", "i4": "int4", "u4": "int4"}
_RANDOM_OPERATORS = ("RandomUniform", "Multinomial")
# The operators that lie between a compressed weight and its product.
_DECOMPRESSING = ("Convert", "Subtract", "Multiply", "Reshape")
# The bytes of the .bin file that are allowed for aligning each constant.
_PADDING_PER_CONSTANT = 64
# Of a tensor's several names, one that starts like this is preferred.
_USUAL_NAMES = ("logits", "present", "past")


class OpenVino(Runtime):
    """Runs OpenVINO's IR, which is an .xml file with its weights in a .bin file beside it."""

    suffix = ".xml"
    requires = ("openvino",)
    extra = "openvino"
    modules = ("openvino",)
    rounds_by_default = True
    defaults_cure = (
        "Set KV_CACHE_PRECISION and DYNAMIC_QUANTIZATION_GROUP_SIZE under runtime_options in the model's rt_info, and "
        "INFERENCE_PRECISION_HINT when you load it."
    )

    def inspect(self, file: Path, loading: Loading) -> Graph:
        model = _read(file)
        weights_file = file.with_suffix(".bin")
        constants = [op for op in model.get_ops() if op.get_type_name() == "Constant"]
        distinct = _distinct(constants)
        used_bytes = sum(op.get_byte_size() for op in distinct) + _PADDING_PER_CONSTANT * len(constants)
        random_ops = [op for op in model.get_ordered_ops() if op.get_type_name() in _RANDOM_OPERATORS]
        operators = [op.get_type_name() for op in model.get_ops()]
        weights = tuple(_weights(distinct))
        return Graph(
            inputs={_name(port): _port(port) for port in model.inputs},
            outputs={_name(port): _port(port) for port in model.outputs},
            files=(file, weights_file),
            weights=weights,
            stray_bytes=max(0, weights_file.stat().st_size - used_bytes),
            operators=frozenset(operators),
            stateful=bool(model.get_variables()),
            random_nodes=tuple(f"{op.get_type_name()} {op.get_friendly_name()}" for op in random_ops),
            size_thresholds=find_thresholds(openvino_dataflow(file)),
            structure=structure_digest(operators, weights),
        )

    def load(self, file: Path, loading: Loading) -> Session:
        import openvino

        model = _read(file)
        if loading.taps:
            names = _tensor_names(model)
            model.add_outputs([name for name in loading.taps if name in names])
        return OpenVinoSession(openvino.Core().compile_model(model, "CPU", _compile_settings(loading)))


def _compile_settings(loading: Loading) -> dict[str, Any]:
    settings: dict[str, Any] = {"INFERENCE_NUM_THREADS": threads()}
    if threads() == 1:
        # Left alone, OpenVINO would move a single thread to a core of its own choice, which others may be using.
        settings["ENABLE_CPU_PINNING"] = False
    if not loading.defaults:
        settings.update(EXACT_IN_OPENVINO)
    return settings


def _read(file: Path) -> Any:
    import openvino

    if not file.with_suffix(".bin").is_file():
        raise GateError(f"{file.with_suffix('.bin')} is missing. It holds the weights; copy it beside {file.name}.")
    try:
        return openvino.Core().read_model(file)
    except RuntimeError as error:
        raise GateError(f"OpenVINO cannot read {file} ({summarise(error)}). Export it again.") from None


def _tensor_names(model: Any) -> set[str]:
    names = set()
    for op in model.get_ops():
        for port in op.outputs():
            names.update(port.get_names())
    return names


def _name(port: Any) -> str:
    """Return the best of a tensor's names. Those that a converter made up are numbers or paths."""
    names: list[str] = sorted(port.get_names(), key=lambda name: (not name.startswith(_USUAL_NAMES), name))
    for name in names:
        if name[0].isalpha() and "/" not in name:
            return name
    if names:
        return names[0]
    return str(port.get_node().get_friendly_name())


def _port(port: Any) -> Port:
    dtype = np.dtype(port.get_element_type().to_dtype()).name
    shape = port.get_partial_shape()
    if not shape.rank.is_static:
        return Port(dtype, ())
    return Port(dtype, tuple(dimension.get_length() if dimension.is_static else None for dimension in shape))


def _distinct(constants: list[Any]) -> list[Any]:
    """Return one of each constant that has bytes. Equal ones share theirs in the file, and so an address in memory."""
    by_address = {op.get_tensor_view().data.ctypes.data: op for op in constants if op.get_byte_size()}
    return list(by_address.values())


def _weights(constants: list[Any]) -> Iterator[Weight]:
    """Yield the constants that are matrices, or stacks of them."""
    for op in constants:
        shape = list(op.get_output_shape(0))
        precision = _PRECISIONS.get(op.get_element_type().get_type_name())
        long_axes = sum(size > 1 for size in shape)
        # The scales and zero points of compressed weights end in an axis of 1.
        if precision and long_axes > 1 and shape[-1] > 1:
            is_stack = len(shape) > 2 and _is_multiplied_as_stack(op)
            yield Weight(precision, math.prod(shape), is_stack)


def _is_multiplied_as_stack(op: Any) -> bool:
    """Return whether a value reaches a product as a stack of matrices, as experts do, and not as one in groups."""
    port = next(iter(op.output(0).get_target_inputs()), None)
    if port is None:
        return False
    consumer = port.get_node()
    if consumer.get_type_name() in _DECOMPRESSING:
        return _is_multiplied_as_stack(consumer)
    return consumer.get_type_name() in ("MatMul", "GroupedMatMul") and len(port.get_partial_shape()) == 3


class OpenVinoSession(Session):
    """A compiled model with one inference request, which holds the cache if the graph is stateful."""

    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled
        self._request = compiled.create_infer_request()
        # Each output is returned under every name that it has.
        self._output_names = [{_name(port), *port.get_names()} for port in compiled.outputs]

    def run(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        values = self._request.infer(dict(feeds), share_inputs=True).to_tuple()
        outputs: dict[str, Any] = {}
        for names, value in zip(self._output_names, values, strict=True):
            outputs.update(dict.fromkeys(names, value))
        return outputs

    def reset(self) -> None:
        self._request.reset_state()

    def state(self) -> Mapping[str, Array]:
        return {state.name: np.array(state.state.data) for state in self._request.query_state()}

    def state_names(self) -> Sequence[str]:
        return [state.name for state in self._request.query_state()]

    def set_state(self, values: Mapping[str, Any]) -> None:
        import openvino

        for state in self._request.query_state():
            state.state = openvino.Tensor(values[state.name])

    def settings(self) -> Mapping[str, str]:
        def precision(key: str) -> str:
            return _PRECISIONS[self._compiled.get_property(key).get_type_name()]

        return {
            "device": "cpu",
            "arithmetic": precision("INFERENCE_PRECISION_HINT"),
            "cache": precision("KV_CACHE_PRECISION"),
            "activation_group": str(self._compiled.get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE")),
        }
