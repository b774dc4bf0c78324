"""TensorRT engines, built from an ONNX graph that carries the precision."""

import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exportgate.core import libraries
from exportgate.core.digests import file_digest
from exportgate.core.errors import GateError
from exportgate.core.limits import Limits
from exportgate.make.target import Job, Option, Target
from exportgate.runtimes import cuda
from exportgate.runtimes.tensorrt import DISTRIBUTIONS, TensorRt, import_tensorrt, write_signature
from exportgate.runtimes.tensorrt_rtx import is_for_rtx

from ._qdq import QDQ
from ._tensorrt_profile import ShapeProfile, profiles_of
from .onnx import ONNX
from .onnx_fp16 import FP16

_MEGABYTE = 1 << 20
# The longest part of TensorRT's own error that a message quotes. All of it goes to the log.
_LONGEST_ERROR = 400


def export(job: Job) -> None:
    """Build an engine from each of the parent's graphs."""
    from exportgate.graphs.onnx_reader import read_graph

    graphs = {role: read_graph(file) for role, file in job.parent_graphs(".onnx").items()}
    profiles = profiles_of(graphs, job.source, job.options)
    for role, graph in graphs.items():
        file = graph.files[0]
        engine = job.folder / file.with_suffix(".engine").name
        build_engine(file, engine, profiles[role], job.options["workspace_mb"])
        write_signature(engine, graph, job.options["min_length"])


def build_engine(source: Path, engine: Path, shapes: ShapeProfile, workspace_mb: int | None) -> None:
    """Build the ONNX graph in `source` into the file `engine`, with TensorRT's Python package or else with trtexec."""
    build = _build if libraries.version(DISTRIBUTIONS) else _build_with_trtexec
    with tempfile.TemporaryDirectory(dir=engine.parent) as scratch:
        build(_with_fp32_sums(source, Path(scratch)), engine, shapes, workspace_mb)


def _with_fp32_sums(source: Path, folder: Path) -> Path:
    """Return the graph to build from, which is a copy in `folder` if it needs Casts around its fp16 products.

    Without them TensorRT may add up such a product in fp16, which the twin does not allow for.
    """
    import onnx_ir as ir

    from exportgate.graphs.editing import append, take_over, tidy
    from exportgate.make.rewrites.saving import load, save

    model = load(source)
    products = [node for node in model.graph if node.op_type in ("MatMul", "Gemm")]
    fp16_products = [node for node in products if node.outputs[0].dtype == ir.DataType.FLOAT16]
    if not fp16_products:
        return source
    for node in fp16_products:
        inputs = [append(model.graph, "Cast", value, to=ir.DataType.FLOAT) for value in node.inputs if value]
        in_fp32 = append(model.graph, node.op_type, *inputs, **node.attributes)
        take_over(node.outputs[0], append(model.graph, "Cast", in_fp32, to=ir.DataType.FLOAT16))
    tidy(model)
    save({source.name: model}, folder)
    return folder / source.name


def _build(source: Path, engine: Path, shapes: ShapeProfile, workspace_mb: int | None) -> None:
    """Build the ONNX graph in `source` into the file `engine`, with TensorRT's Python package."""
    trt = import_tensorrt()
    if not is_for_rtx(trt) and (obstacle := cuda.driver_obstacle()):
        raise GateError(f"standard TensorRT builds only on a GPU, and {obstacle}")
    errors: list[str] = []
    logger = _logger(trt, errors)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(source)):
        raise GateError(f"TensorRT cannot read the graph: {parser.get_error(0) if parser.num_errors else errors[-1:]}")

    config = _builder_config(trt, builder, workspace_mb)
    if shapes:
        config.add_optimization_profile(_optimization_profile(builder, network, shapes))
    built = builder.build_serialized_network(network, config)
    if built is None:
        reason = errors[-1][:_LONGEST_ERROR] if errors else "it gave no reason"
        more = ", or more workspace_mb" if workspace_mb else ""
        raise GateError(f"TensorRT built no engine: {reason}. Try a smaller max_length or max_batch{more}.")
    engine.write_bytes(memoryview(built))


def _logger(trt: Any, errors: list[str]) -> Any:
    """Return a logger that prints TensorRT's warnings and errors, and appends the errors to a list."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if severity.value <= trt.ILogger.Severity.WARNING.value:
                print(message)
            if severity.value <= trt.ILogger.Severity.ERROR.value:
                errors.append(message)

    return Logger()


def _builder_config(trt: Any, builder: Any, workspace_mb: int | None) -> Any:
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    if workspace_mb:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_mb * _MEGABYTE)
    if is_for_rtx(trt) and cuda.compute_capability() == "SM75":
        # TensorRT for RTX leaves Turing out unless it is asked for.
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM75, 0)
    return config


def _optimization_profile(builder: Any, network: Any, shapes: ShapeProfile) -> Any:
    optimization_profile = builder.create_optimization_profile()
    for index in range(network.num_inputs):
        name = network.get_input(index).name
        if name in shapes:
            optimization_profile.set_shape(name, *shapes[name])
    return optimization_profile


def _build_with_trtexec(source: Path, engine: Path, shapes: ShapeProfile, workspace_mb: int | None) -> None:
    command = ["trtexec", f"--onnx={source}", f"--saveEngine={engine}"]
    if workspace_mb:
        command.append(f"--memPoolSize=workspace:{workspace_mb}")
    command += ["--stronglyTyped", "--noTF32", "--skipInference"]
    if shapes:
        for index, flag in enumerate(("minShapes", "optShapes", "maxShapes")):
            entries = [f"{name}:{'x'.join(map(str, sizes[index]))}" for name, sizes in shapes.items()]
            command.append(f"--{flag}={','.join(entries)}")
    code = subprocess.run(command, check=False).returncode
    if code != 0 or not engine.is_file():
        raise GateError(f"trtexec built no engine (exit code {code}).")


def _environment(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return TensorRT's release and the kind of GPU, for the artifact's key. An engine suits only one of each."""
    release = libraries.version(DISTRIBUTIONS)
    if not release:
        program = Path(str(shutil.which("trtexec")))
        release = f"trtexec {file_digest(program)[:12]}"
    return {"tensorrt": release, "gpu": cuda.device_name()}


def _limits(options: Mapping[str, Any]) -> Limits:
    """Return the largest batch and length that the engine's profile allows. A static shape needs no profile."""
    if options.get("static_shape"):
        return Limits()
    return Limits(max_batch=options["max_batch"], max_length=options["max_length"])


def _engine_target(name: str, parent: Target, extra: str) -> Target:
    return Target(
        name=name,
        export=export,
        runtime=TensorRt(),
        # An engine's inner shapes must follow from those of its inputs. Sparse experts' follow from the router,
        # and the number of Gemma 4's image features from the values of its positions.
        parent=parent.with_options(dense_experts=True, pad_image_features=True),
        options={
            "workspace_mb": Option(None, int),
            "max_batch": Option(2, int),
            "min_length": Option(1, int),
            "opt_length": Option(32, int),
            "max_length": Option(2048, int),
        },
        precision=parent.precision,
        extra=extra,
        environment=_environment,
        limits=_limits,
    )


TARGETS = [
    _engine_target("tensorrt", ONNX, extra="tensorrt"),
    # These two are calibrated in ONNX Runtime, which only the onnx extra installs.
    _engine_target("tensorrt-fp16", FP16, extra="onnx"),
    _engine_target("tensorrt-int8", QDQ, extra="onnx"),
]
