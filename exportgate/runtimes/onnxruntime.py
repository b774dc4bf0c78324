"""ONNX Runtime on the CPU."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from exportgate.core.threads import threads
from exportgate.graphs.last_position import with_every_position
from exportgate.graphs.signature import Graph
from exportgate.runtimes.base import Loading, Runtime, Session

# The operators whose results are watched for overflow.
_PRODUCTS = ("MatMul", "Gemm", "Conv")
_ELEMENTWISE = ("Add", "Mul", "Pow", "Exp")
# Starts the name of an added output that holds a result's largest value.
_PEAK_PREFIX = "peak of "


class OnnxRuntime(Runtime):
    """Runs .onnx files with ONNX Runtime's CPU provider."""

    suffix = ".onnx"
    requires: tuple[str, ...] = ("onnx", "onnxruntime|onnxruntime-gpu")
    extra = "onnx"
    modules: tuple[str, ...] = ("onnxruntime",)
    optimisation_is_optional = True
    hides_overflow = True
    rounding_is_optional = True

    def inspect(self, file: Path, loading: Loading) -> Graph:
        from exportgate.graphs.onnx_reader import read_graph

        return read_graph(file)

    def load(self, file: Path, loading: Loading) -> Session:
        return OnnxSession(open_session(file, loading, ["CPUExecutionProvider"]))


def open_session(file: Path, loading: Loading, providers: list[Any]) -> Any:
    """Return an InferenceSession on a file, or on a copy of its graph if `loading` needs that to be edited."""
    import onnxruntime

    options = _session_options(loading)
    needs_edits = loading.taps or loading.watch_range or loading.every_position or not loading.round_activations
    if not needs_edits:
        return onnxruntime.InferenceSession(file, options, providers=providers)
    import onnx

    model = onnx.load(file, load_external_data=False)
    _add_outputs(model.graph, loading.taps)
    if not loading.round_activations:
        _keep_activations_in_floats(model.graph, options)
    if loading.every_position:
        with_every_position(model.graph)
    if loading.watch_range:
        _add_peaks(model.graph)
    # A graph that is given as bytes has no folder of its own in which to find its weights.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(file.parent))
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=providers)


def _session_options(loading: Loading) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads()
    # Idle threads that spin take the cores from the reference, and from other cells.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # This records which provider runs each node, which shows a fall back from the GPU.
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if loading.frugal:
        options.enable_cpu_mem_arena = False
        # Products then read their weights from the mapped file. Quantised ones have no quick kernel for that.
        options.add_session_config_entry("session.disable_prepacking", "1" if loading.precision == "fp32" else "0")
    if not loading.optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def _add_outputs(graph: Any, names: Sequence[str]) -> None:
    """Make outputs of those of the named values that the graph has inside it."""
    import onnx

    computed = {name for node in graph.node for name in node.output}
    inner = computed - {output.name for output in graph.output}
    for name in names:
        if name in inner:
            graph.output.append(onnx.ValueInfoProto(name=name))


def _keep_activations_in_floats(graph: Any, options: Any) -> None:
    """Stop products with quantised weights from rounding their other input."""
    _clear_accuracy_levels(graph)
    # This is the level of the MatMulNBits that the runtime fuses from a DequantizeLinear and a MatMul. 1 is fp32.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    if _has_8_bit_experts(graph):
        # Once the runtime has packed those, it rounds their activations at every accuracy level.
        options.add_session_config_entry("session.disable_prepacking", "1")


def _clear_accuracy_levels(graph: Any) -> None:
    """Unset every `accuracy_level` in a graph and its subgraphs. That is what lets a kernel round activations."""
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
            elif attribute.HasField("g"):
                _clear_accuracy_levels(attribute.g)


def _has_8_bit_experts(graph: Any) -> bool:
    attributes = (attribute for node in graph.node for attribute in node.attribute)
    return any(attribute.name == "expert_weight_bits" and attribute.i == 8 for attribute in attributes)


def _add_peaks(graph: Any) -> None:
    """Add an output for the largest value of each product and elementwise result, in that value's own type.

    Nodes inside subgraphs are not watched.
    """
    import onnx

    watched = [node for node in graph.node if node.op_type in (*_PRODUCTS, *_ELEMENTWISE)]
    for node in watched:
        result = node.output[0]
        measured = result
        # Only a product is watched in both directions, since adding a mask may rightly reach minus infinity.
        if node.op_type in _PRODUCTS:
            measured = f"size of {result}"
            graph.node.append(onnx.helper.make_node("Abs", [result], [measured]))
        peak = _PEAK_PREFIX + result
        graph.node.append(onnx.helper.make_node("ReduceMax", [measured], [peak], keepdims=0))
        graph.output.append(onnx.ValueInfoProto(name=peak))


class OnnxSession(Session):
    """An InferenceSession on the CPU. If its range is watched, `run` raises OverflowError where fp16 overflows."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._outputs = [output.name for output in session.get_outputs()]
        self._peaks = [name for name in self._outputs if name.startswith(_PEAK_PREFIX)]

    def run(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        values = self._session.run(None, dict(feeds))
        outputs = dict(zip(self._outputs, values, strict=True))
        for name in self._peaks:
            if outputs[name].dtype == np.float16 and outputs[name] == np.inf:
                raise OverflowError(f"{name.removeprefix(_PEAK_PREFIX)} is too large for fp16")
        return outputs

    def settings(self) -> Mapping[str, str]:
        level = self._session.get_session_options().graph_optimization_level
        return {"device": "cpu", "provider": self._session.get_providers()[0], "optimisation": level.name}
