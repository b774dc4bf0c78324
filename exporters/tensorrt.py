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
from exportgate.graphs.ports import PAST, is_cross
from exportgate.graphs.signature import Port
from exportgate.make.target import Job, Option, Target
from exportgate.models.source import SourceModel
from exportgate.pipelines.facts import BATCH, LENGTH
from exportgate.pipelines.items import size_of, texts_of
from exportgate.pipelines.probe import Probe
from exportgate.runtimes import cuda
from exportgate.runtimes.tensorrt import DISTRIBUTIONS, TensorRt, import_tensorrt, write_signature
from exportgate.tasks import WITHOUT_SIGHT

from ._qdq import QDQ
from .onnx import ONNX
from .onnx_fp16 import FP16

Shape = tuple[int, ...]
# The most texts that an image may be held against, unless the user has more.
_TEXTS = 128


def profile(
    inputs: Mapping[str, Port],
    options: Mapping[str, Any],
    source_length: int | None = None,
    ranges: Mapping[tuple[str, int], Shape] | None = None,
) -> dict[str, tuple[Shape, Shape, Shape]]:
    """The least, usual and largest shape of each input that has a free axis. `ranges` are by input and axis."""
    lengths = [options[name] for name in ("min_length", "opt_length", "max_length")]
    lengths[1] = min(max(lengths[:2]), lengths[2])
    cached = any(name.startswith(PAST) and not is_cross(name) for name in inputs)
    if not 1 <= lengths[0] <= lengths[2] or options["max_batch"] < 1:
        raise GateError("min_length must be from 1 to max_length, and max_batch at least 1.")
    if cached and lengths[0] > 1:
        raise GateError("a graph with a cache decodes one token at a time. Set min_length = 1, or cache = false.")
    pasts = [0, lengths[1], lengths[2] - 1] if cached else [0, 0, 0]
    # TensorRT does not check that the mask can cover past and new tokens together; it fails only when run.
    totals = [past + length for past, length in zip(pasts, lengths, strict=True)]
    # An encoder of images or sound has a length of its own.
    sources = [1, source_length, source_length] if source_length else lengths
    shapes, batches = {}, (1, 1, options["max_batch"])
    for name, port in inputs.items():
        free = pasts if name.startswith(PAST) else totals if name == "attention_mask" else lengths
        free = sources if is_cross(name) or name.startswith("encoder_") else free
        if None in port.shape:
            axes = (
                (size,) * 3 if size else (ranges or {}).get((name, axis)) or (free if axis else batches)
                for axis, size in enumerate(port.shape)
            )
            least, usual, largest = zip(*axes, strict=True)
            shapes[name] = least, usual, largest
    return shapes


def _media_ranges(source: SourceModel) -> dict[tuple[str, int], Shape]:
    """Of the axes that count no tokens and no rows: an image's sides, a recording's length, and the labels."""
    encoder, samples = source.facts.encoder, source.facts.samples
    if not encoder or not (size_of(first := samples.builtin[0]) or texts_of(first)):
        return {}
    longest = max([samples.largest, *(side for item in samples.own for side in size_of(item))])
    texts = max(_TEXTS, *(len(texts_of(item)) for item in (first, *samples.own)))
    least = first.with_size([0] * len(size_of(first))).with_texts(texts_of(first)[:1])
    largest = first.with_size([longest] * len(size_of(first))).with_texts(texts_of(first)[:1] * texts)
    feeds = [
        source.task.modality.feeds(Probe("", (item,)), source.checkpoint, None, 0) for item in (least, first, largest)
    ]
    return {
        (name, axis): tuple(each[name].shape[axis] for each in feeds)
        for name in encoder.shapes
        for axis, label in encoder.free(name).items()
        if label not in (BATCH, LENGTH)
    }


def export(job: Job) -> None:
    from exportgate.graphs.onnx_reader import read_graph

    build = _build if libraries.version(DISTRIBUTIONS) else _build_with_trtexec
    graphs = {role: read_graph(file) for role, file in job.parent_graphs(".onnx").items()}
    encoded = next(iter(graphs["encoder"].outputs.values())).shape[1] if "encoder" in graphs else None
    # A table of positions that is shorter than the profile would fail the build.
    longest = min(job.options["max_length"], job.source.facts.max_length or job.options["max_length"])
    for graph in graphs.values():
        engine = job.folder / graph.files[0].with_suffix(".engine").name
        shapes = profile(graph.inputs, {**job.options, "max_length": longest}, encoded, _media_ranges(job.source))
        with tempfile.TemporaryDirectory(dir=job.folder) as scratch:
            build(_with_fp32_sums(graph.files[0], Path(scratch)), engine, shapes, job.options["workspace_mb"])
        write_signature(engine, graph, job.options["min_length"])


def _with_fp32_sums(source: Path, folder: Path) -> Path:
    """TensorRT may add up an fp16 product in fp16, which the twin does not allow for. Casts around it rule that out."""
    import onnx_ir as ir

    from exportgate.graphs.editing import append, take_over, tidy
    from exportgate.make.rewrites.saving import load, save

    model = load(source)
    products = [node for node in model.graph if node.op_type in ("MatMul", "Gemm")]
    if not (halves := [node for node in products if node.outputs[0].dtype == ir.DataType.FLOAT16]):
        return source
    for node in halves:
        inputs = (append(model.graph, "Cast", value, to=ir.DataType.FLOAT) for value in node.inputs if value)
        wide = append(model.graph, node.op_type, *inputs, **node.attributes)
        take_over(node.outputs[0], append(model.graph, "Cast", wide, to=ir.DataType.FLOAT16))
    tidy(model)
    save({source.name: model}, folder)
    return folder / source.name


def _build(source: Path, engine: Path, shapes: Mapping[str, tuple[Shape, ...]], workspace_mb: int | None) -> None:
    trt = import_tensorrt()
    errors: list[str] = []

    class Logger(trt.ILogger):  # type: ignore[name-defined,misc]
        def log(self, severity: Any, message: str) -> None:
            if severity.value <= trt.ILogger.Severity.WARNING.value:
                print(message)
            if severity.value <= trt.ILogger.Severity.ERROR.value:
                errors.append(message)

    if not hasattr(trt, "ComputeCapability") and (obstacle := cuda.driver_obstacle()):
        raise GateError(f"standard TensorRT builds only on a GPU, and {obstacle}")
    logger = Logger()
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(source)):
        raise GateError(f"TensorRT cannot read the graph: {parser.get_error(0) if parser.num_errors else errors[-1:]}")
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    if workspace_mb:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_mb << 20)
    if hasattr(trt, "ComputeCapability") and cuda.compute_capability() == "SM75":
        # TensorRT for RTX leaves Turing out unless it is asked for.
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM75, 0)
    if shapes:
        ranges = builder.create_optimization_profile()
        for name in (network.get_input(index).name for index in range(network.num_inputs)):
            if name in shapes:
                ranges.set_shape(name, *shapes[name])
        config.add_optimization_profile(ranges)
    built = builder.build_serialized_network(network, config)
    if built is None:
        reason = errors[-1][:400] if errors else "it gave no reason"
        more = ", or more workspace_mb" * bool(workspace_mb)
        raise GateError(f"TensorRT built no engine: {reason}. Try a smaller max_length or max_batch{more}.")
    engine.write_bytes(memoryview(built))


def _build_with_trtexec(
    source: Path, engine: Path, shapes: Mapping[str, tuple[Shape, ...]], workspace_mb: int | None
) -> None:
    words = ["trtexec", f"--onnx={source}", f"--saveEngine={engine}"]
    words += [f"--memPoolSize=workspace:{workspace_mb}"] * bool(workspace_mb)
    words += ["--stronglyTyped", "--noTF32", "--skipInference"]
    for index, flag in enumerate(("minShapes", "optShapes", "maxShapes") if shapes else ()):
        words.append(
            f"--{flag}=" + ",".join(f"{name}:{'x'.join(map(str, sizes[index]))}" for name, sizes in shapes.items())
        )
    if (code := subprocess.run(words, check=False).returncode) or not engine.is_file():
        raise GateError(f"trtexec built no engine (exit code {code}).")


def _environment(options: Mapping[str, Any]) -> dict[str, Any]:
    """An engine suits one release of TensorRT and one kind of GPU."""
    release = libraries.version(DISTRIBUTIONS) or f"trtexec {file_digest(Path(str(shutil.which('trtexec'))))[:12]}"
    return {"tensorrt": release, "gpu": cuda.device_name()}


def _limits(options: Mapping[str, Any]) -> Limits:
    return Limits() if options.get("static_shape") else Limits("any", options["max_batch"], options["max_length"])


_SIZES = {"workspace_mb": None, "max_batch": 2, "min_length": 1, "opt_length": 32, "max_length": 2048}
TARGETS = [
    Target(
        name,
        export,
        TensorRt(),
        # An engine is built for shapes that follow from its inputs', and not from a router's choices.
        parent.with_options(dense_experts=True),
        options={key: Option(value, int) for key, value in _SIZES.items()},
        precision=parent.precision,
        # What its chain may lack is ONNX Runtime, to calibrate with, which the tensorrt extras leave out.
        extra="tensorrt" if parent is ONNX else "onnx",
        environment=_environment,
        limits=_limits,
        tasks=WITHOUT_SIGHT,
    )
    for name, parent in (("tensorrt", ONNX), ("tensorrt-fp16", FP16), ("tensorrt-int8", QDQ))
]
