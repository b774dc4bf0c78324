"""Whether each runtime can look rows up in a table of more than 2**31 numbers, as Gemma 4's per-layer embedding is.

The table has E2B's shape, in fp16 or quantised, and is zeros but for a few rows. It needs 10 GB of disk and 16 GB of
memory. TensorRT's engine is built, and not run.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
from exportgate.exporters.tensorrt import build_engine

from exportgate.core.errors import GateError
from exportgate.make.rewrites.blockwise import quantise_blockwise
from exportgate.runtimes.base import Loading, Runtime
from exportgate.runtimes.onnxruntime import OnnxRuntime
from exportgate.runtimes.openvino import OpenVino

ROWS, WIDTH = 262_144, 8_960
# The first row, those around element 2**31, and the last.
PROBED = np.array([[0, 2**31 // WIDTH, 2**31 // WIDTH + 1, ROWS - 1]])
VALUES = np.random.default_rng(0).normal(size=(*PROBED.shape, WIDTH)).astype(np.float16)


def write_graph(folder: Path, dtype: type = np.float16) -> Path:
    """Write a graph of one Gather, and return its file."""
    stored = np.memmap(folder / "model.onnx_data", dtype, "w+", shape=(ROWS, WIDTH))
    stored[PROBED] = VALUES
    stored.flush()

    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    table = onnx.TensorProto(name="table", data_type=kind, dims=stored.shape, data_location=onnx.TensorProto.EXTERNAL)
    for key, value in {"location": "model.onnx_data", "offset": 0, "length": stored.nbytes}.items():
        table.external_data.add(key=key, value=str(value))
    ids = onnx.helper.make_tensor_value_info("input_ids", onnx.TensorProto.INT64, PROBED.shape)
    rows = onnx.helper.make_tensor_value_info("rows", kind, VALUES.shape)
    gather = onnx.helper.make_node("Gather", ["table", "input_ids"], ["rows"])
    graph = onnx.helper.make_graph([gather], "lookup", [ids], [rows], [table])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=10)
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def quantised(folder: Path, bits: int) -> Path:
    """Write the same table as `onnx-int4` or `onnx-int8` would store it, and return its file."""
    folder.mkdir()
    model = onnx_ir.load(write_graph(folder, np.float32))
    quantise_blockwise(model, bits)
    assert "GatherBlockQuantized" in [node.op_type for node in model.graph]
    onnx_ir.save(model, folder / "quantised.onnx", external_data="quantised.onnx_data")
    return folder / "quantised.onnx"


def as_openvino(file: Path) -> Path:
    """Convert the graph to OpenVINO's IR, and return that file."""
    import openvino

    openvino.save_model(openvino.Core().read_model(file), file.with_suffix(".xml"), compress_to_fp16=False)
    return file.with_suffix(".xml")


def looked_up(runtime: Runtime, file: Path, bits: int | None = None) -> str:
    """Return which of the probed rows a runtime gets wrong, in words. With `bits`, each value may be a step off."""
    step = 2 * np.abs(VALUES).max() / 2**bits if bits else 0
    rows = runtime.load(file, Loading("")).run({"input_ids": PROBED})["rows"]
    wrong = PROBED[~(np.abs(np.asarray(rows) - VALUES) <= step).all(axis=-1)]
    return f"WRONG at rows {wrong.tolist()}" if wrong.size else "right"


def built(file: Path) -> str:
    """Return whether TensorRT builds an engine of the graph, in words."""
    try:
        build_engine(file, file.with_suffix(".engine"), {}, None)
    except GateError as error:
        return f"FAILED: {error}"
    return "built"


def main() -> int:
    trials = {
        "onnxruntime": lambda file: looked_up(OnnxRuntime(), file),
        "onnxruntime-int8": lambda file: looked_up(OnnxRuntime(), quantised(file.parent / "int8", 8), 8),
        "onnxruntime-int4": lambda file: looked_up(OnnxRuntime(), quantised(file.parent / "int4", 4), 4),
        "openvino": lambda file: looked_up(OpenVino(), as_openvino(file)),
        "tensorrt": built,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtimes", nargs="*", default=list(trials), help=f"default: {', '.join(trials)}")
    options = parser.parse_args()

    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        file = write_graph(Path(folder))
        for name in options.runtimes:
            result = trials[name](file)
            print(f"{name}: {result}", flush=True)
            failures += result not in ("right", "built")
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
