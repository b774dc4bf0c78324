"""Runs in optimum's own interpreter, where exportgate is not installed. The last line that it prints is its reply."""

import json
import sys
import traceback
from importlib import metadata
from pathlib import Path
from typing import Any

# The longest part of an exception's text that goes into the reply. The whole traceback goes to the log.
_LONGEST_ERROR = 400


def versions() -> dict[str, Any]:
    """Return the releases of the libraries that decide what optimum writes."""
    return {name: metadata.version(name) for name in ("optimum", "optimum-onnx", "transformers", "torch", "onnx")}


def export(source: str, folder: str, task: str, **options: Any) -> dict[str, Any]:
    """Export the checkpoint in `source` into `folder`. The reply is empty, or has an "error"."""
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
    # optimum's own validation can only warn, and the suites check the export anyway.
    main_export(source, folder, task=task, library_name="transformers", do_validation=False, **options)
    return {}


def _weightless_products(file: Path) -> list[str]:
    """Return the names of the matrix products that have no weight, which are not to be quantised.

    Left to itself, optimum 2.1 also rounds positions and attention weights to 8 bits, which ruins long input.
    """
    import onnx

    graphs = [onnx.load(file, load_external_data=False).graph]
    nodes = []
    weights: set[str] = set()
    # The list grows as it is walked, since a merged decoder has its two branches inside.
    for graph in graphs:
        nodes.extend(graph.node)
        weights.update(tensor.name for tensor in graph.initializer)
        for node in graph.node:
            graphs.extend(attribute.g for attribute in node.attribute if attribute.HasField("g"))
    moves = [node for node in nodes if node.op_type in ("Identity", "Transpose") and node.input[0] in weights]
    weights.update(node.output[0] for node in moves)
    return [node.name for node in nodes if node.op_type == "MatMul" and node.input[1] not in weights]


def quantise(source: str, folder: str, cpu: str) -> dict[str, Any]:
    """Quantise each graph in `source` dynamically, for this kind of CPU, into `folder`."""
    from optimum.onnxruntime import AutoQuantizationConfig, ORTQuantizer

    configure = getattr(AutoQuantizationConfig, "avx512_vnni" if cpu == "vnni" else cpu)
    # ORTQuantizer refuses a folder of several graphs unless it is given one by name.
    for graph in sorted(Path(source).glob("*.onnx")):
        settings = configure(is_static=False, per_channel=False, nodes_to_exclude=_weightless_products(graph))
        has_weight_file = any(Path(source).glob(f"{graph.name}?data"))
        quantiser = ORTQuantizer.from_pretrained(source, file_name=graph.name)
        quantiser.quantize(settings, folder, file_suffix="", use_external_data_format=has_weight_file)
    return {}


def main(command: str, arguments: str) -> None:
    """Call the function above that `command` names, with keyword arguments in JSON, and print its reply."""
    try:
        reply = globals()[command](**json.loads(arguments))
    except Exception as error:
        traceback.print_exc()
        on_one_line = " ".join(str(error).split())
        reply = {"error": f"optimum raised {type(error).__name__}: {on_one_line[:_LONGEST_ERROR]}"}
    print("\n" + json.dumps(reply))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2])
