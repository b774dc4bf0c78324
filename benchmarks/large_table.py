"""Whether each runtime can look rows up in a table of more than 2**31 numbers, as Gemma 4's per-layer embedding is.

The table has E2B's shape, in fp16, and is zeros but for a few rows. It needs 10 GB of disk and 16 GB of memory.
TensorRT's engine is built, and not run.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
from exportgate.exporters.tensorrt import build_engine

from exportgate.core.errors import GateError
from exportgate.runtimes.base import Loading, Runtime
from exportgate.runtimes.onnxruntime import OnnxRuntime
from exportgate.runtimes.openvino import OpenVino

ROWS, WIDTH = 262_144, 8_960
# The first row, those around element 2**31, and the last.
PROBED = np.array([[0, 2**31 // WIDTH, 2**31 // WIDTH + 1, ROWS - 1]])
VALUES = np.random.default_rng(0).normal(size=(*PROBED.shape, WIDTH)).astype(np.float16)


def write_graph(folder: Path) -> Path:
    """Write a graph of one Gather, and return its file."""
    stored = np.memmap(folder / "model.onnx_data", np.float16, "w+", shape=(ROWS, WIDTH))
    stored[PROBED] = VALUES
    stored.flush()

    half = onnx.TensorProto.FLOAT16
    table = onnx.TensorProto(name="table", data_type=half, dims=stored.shape, data_location=onnx.TensorProto.EXTERNAL)
    for key, value in {"location": "model.onnx_data", "offset": 0, "length": stored.nbytes}.items():
        table.external_data.add(key=key, value=str(value))
    ids = onnx.helper.make_tensor_value_info("input_ids", onnx.TensorProto.INT64, PROBED.shape)
    rows = onnx.helper.make_tensor_value_info("rows", half, VALUES.shape)
    gather = onnx.helper.make_node("Gather", ["table", "input_ids"], ["rows"])
    graph = onnx.helper.make_graph([gather], "lookup", [ids], [rows], [table])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=10)
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def as_openvino(file: Path) -> Path:
    """Convert the graph to OpenVINO's IR, and return that file."""
    import openvino

    openvino.save_model(openvino.Core().read_model(file), file.with_suffix(".xml"), compress_to_fp16=False)
    return file.with_suffix(".xml")


def looked_up(runtime: Runtime, file: Path) -> str:
    """Return which of the probed rows a runtime gets wrong, in words."""
    rows = runtime.load(file, Loading("")).run({"input_ids": PROBED})["rows"]
    wrong = PROBED[(np.asarray(rows) != VALUES).any(axis=-1)]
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
