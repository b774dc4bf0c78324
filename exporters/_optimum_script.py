"""Runs in optimum's own interpreter, where exportgate is not installed. The last line that it prints is its reply."""

import json
import sys
import traceback
from importlib import metadata
from pathlib import Path
from typing import Any


def versions() -> dict[str, Any]:
    return {name: metadata.version(name) for name in ("optimum", "optimum-onnx", "transformers", "torch", "onnx")}


def export(source: str, folder: str, task: str, **options: Any) -> dict[str, Any]:
    from optimum.exporters.onnx import main_export
    from optimum.exporters.tasks import TasksManager

    model_type = json.loads(Path(source, "config.json").read_bytes()).get("model_type")
    try:
        TasksManager.get_exporter_config_constructor(
            "onnx", model_type=model_type, task=task, library_name="transformers"
        )
    except (KeyError, ValueError):
        release = metadata.version("optimum-onnx")
        return {"error": f"optimum-onnx {release} does not support {model_type} for {task}. Use the target onnx."}
    # Its validation can only warn, and the suites follow.
    main_export(source, folder, task=task, library_name="transformers", do_validation=False, **options)
    return {}


def _weightless_products(graph: Path) -> list[str]:
    """Left to itself, optimum 2.1 also rounds positions and attention weights to 8 bits, which ruins long input."""
    import onnx

    graphs = [onnx.load(graph, load_external_data=False).graph]
    for inner in graphs:
        # A merged decoder has its two branches inside.
        graphs.extend(field.g for node in inner.node for field in node.attribute if field.HasField("g"))
    nodes = [node for inner in graphs for node in inner.node]
    weights = {tensor.name for inner in graphs for tensor in inner.initializer}
    weights |= {n.output[0] for n in nodes if n.op_type in ("Identity", "Transpose") and n.input[0] in weights}
    return [node.name for node in nodes if node.op_type == "MatMul" and node.input[1] not in weights]


def quantise(source: str, folder: str, cpu: str) -> dict[str, Any]:
    from optimum.onnxruntime import AutoQuantizationConfig, ORTQuantizer

    configure = getattr(AutoQuantizationConfig, "avx512_vnni" if cpu == "vnni" else cpu)
    # ORTQuantizer refuses a folder of several graphs unless it is given one by name.
    for graph in sorted(Path(source).glob("*.onnx")):
        settings = configure(is_static=False, per_channel=False, nodes_to_exclude=_weightless_products(graph))
        large = any(Path(source).glob(f"{graph.name}?data"))
        quantiser = ORTQuantizer.from_pretrained(source, file_name=graph.name)
        quantiser.quantize(settings, folder, file_suffix="", use_external_data_format=large)
    return {}


if __name__ == "__main__":
    try:
        reply = globals()[sys.argv[1]](**json.loads(sys.argv[2]))
    except Exception as error:
        traceback.print_exc()
        reply = {"error": f"optimum raised {type(error).__name__}: {' '.join(str(error).split())[:400]}"}
    print("\n" + json.dumps(reply))
