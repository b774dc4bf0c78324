"""OpenVINO on the CPU."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.engines import EXACT_IN_OPENVINO
from exportgate.core.errors import GateError, summarise
from exportgate.graphs.openvino_dataflow import openvino_dataflow
from exportgate.graphs.signature import Graph, Port, Weight
from exportgate.graphs.size_thresholds import find_thresholds
from exportgate.runtimes.base import Loading, Runtime, Session, threads

_PRECISIONS = {"f32": "fp32", "f16": "fp16", "bf16": "bf16", "i8": "int8", "u8": "int8", "i4": "int4", "u4": "int4"}


class OpenVino(Runtime):
    suffix = ".xml"
    requires = ("openvino",)
    extra = "openvino"
    modules = ("openvino",)
    rounds_by_default = True

    def inspect(self, file: Path, loading: Loading) -> Graph:
        model = _read(file)
        weights = file.with_suffix(".bin")
        constants = [op for op in model.get_ops() if op.get_type_name() == "Constant"]
        # Equal constants share their bytes in the file, and so an address in memory.
        distinct = {op.get_tensor_view().data.ctypes.data: op for op in constants if op.get_byte_size()}
        used = sum(op.get_byte_size() for op in distinct.values())
        return Graph(
            inputs={_name(port): _port(port) for port in model.inputs},
            outputs={_name(port): _port(port) for port in model.outputs},
            files=(file, weights),
            weights=tuple(_weights(list(distinct.values()))),
            stray_bytes=max(0, weights.stat().st_size - used - 64 * len(constants)),
            operators=frozenset(op.get_type_name() for op in model.get_ops()),
            stateful=bool(model.get_variables()),
            random_nodes=tuple(
                f"{op.get_type_name()} {op.get_friendly_name()}"
                for op in model.get_ordered_ops()
                if op.get_type_name() in ("RandomUniform", "Multinomial")
            ),
            size_thresholds=find_thresholds(openvino_dataflow(file)),
        )

    def load(self, file: Path, loading: Loading) -> Session:
        import openvino

        model = _read(file)
        if loading.taps:
            inner = {name for op in model.get_ops() for port in op.outputs() for name in port.get_names()}
            model.add_outputs([name for name in loading.taps if name in inner])
        # Left alone, it would move a single thread to a core of its own choice, which others may be using.
        settings: dict[str, Any] = {
            "INFERENCE_NUM_THREADS": threads(),
            **({"ENABLE_CPU_PINNING": False} if threads() == 1 else {}),
        }
        settings |= {} if loading.defaults else EXACT_IN_OPENVINO
        return OpenVinoSession(openvino.Core().compile_model(model, "CPU", settings))


def _read(file: Path) -> Any:
    import openvino

    if not file.with_suffix(".bin").is_file():
        raise GateError(f"{file.with_suffix('.bin')} is missing. It holds the weights; copy it beside {file.name}.")
    try:
        return openvino.Core().read_model(file)
    except RuntimeError as error:
        raise GateError(f"OpenVINO cannot read {file} ({summarise(error)}). Export it again.") from None


def _name(port: Any) -> str:
    """A tensor can have several names. Those that a converter made up are numbers or paths."""
    names = sorted(port.get_names(), key=lambda name: (not name.startswith(("logits", "present", "past")), name))
    chosen = next((name for name in names if name[0].isalpha() and "/" not in name), None)
    return str(chosen or next(iter(names), port.get_node().get_friendly_name()))


def _port(port: Any) -> Port:
    shape = port.get_partial_shape()
    sizes = [dim.get_length() if dim.is_static else None for dim in shape] if shape.rank.is_static else []
    return Port(np.dtype(port.get_element_type().to_dtype()).name, tuple(sizes))


def _weights(constants: list[Any]) -> Iterator[Weight]:
    for op in constants:
        shape = list(op.get_output_shape(0))
        precision = _PRECISIONS.get(op.get_element_type().get_type_name())
        # The scales and zero points of compressed weights end in an axis of 1.
        if precision and sum(size > 1 for size in shape) > 1 and shape[-1] > 1:
            yield Weight(precision, math.prod(shape), len(shape) > 2 and _is_stack(op))


def _is_stack(op: Any) -> bool:
    for port in op.output(0).get_target_inputs():
        if (reader := port.get_node()).get_type_name() in ("Convert", "Subtract", "Multiply", "Reshape"):
            return _is_stack(reader)
        return reader.get_type_name() in ("MatMul", "GroupedMatMul") and len(port.get_partial_shape()) == 3
    return False


class OpenVinoSession(Session):
    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled
        self._request = compiled.create_infer_request()
        self._names = [{_name(port), *port.get_names()} for port in compiled.outputs]

    def run(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        values = self._request.infer(dict(feeds), share_inputs=True).to_tuple()
        return {name: value for names, value in zip(self._names, values, strict=True) for name in names}

    def reset(self) -> None:
        self._request.reset_state()

    def state(self) -> Mapping[str, Array]:
        return {state.name: np.array(state.state.data) for state in self._request.query_state()}

    def settings(self) -> Mapping[str, str]:
        def precision(key: str) -> str:
            return _PRECISIONS[self._compiled.get_property(key).get_type_name()]

        return {
            "device": "cpu",
            "arithmetic": precision("INFERENCE_PRECISION_HINT"),
            "cache": precision("KV_CACHE_PRECISION"),
            "activation_group": str(self._compiled.get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE")),
        }
