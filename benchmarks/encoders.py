"""Encoders' artifacts at 128 tokens, beside optimum's O3 and its int8, in turns.

python -m benchmarks.encoders minilm bert
"""

import argparse
import json
import statistics
from pathlib import Path

from benchmarks.measuring import fetched, measure
from benchmarks.serving import in_turns, judged, open_cells
from exportgate.core import hardware
from exportgate.core.libraries import optimum_python
from exportgate.tasks.heads.embedding import COSINE
from exportgate.timing.workload import Workload

_MODELS = {"minilm": "sentence-transformers/all-MiniLM-L6-v2", "bert": "google-bert/bert-base-uncased"}
_TARGETS = ["onnx", "onnx-fused", "onnx-int8", "onnx-int8-dynamic", "optimum-int8"]
# By batch size.
_TURNS = {1: 40, 32: 8}


def table(name: str, work: Path) -> None:
    if not (folder := work / f"{name}-O3").exists():
        options = ["--task", "feature-extraction", "--library-name", "transformers", "--optimize", "O3"]
        command = [optimum_python().with_name("optimum-cli"), "export", "onnx", "--model", fetched(_MODELS[name])]
        measure([*command, *options, folder], work)
    text = f'[models.{name}]\nsource = "{_MODELS[name]}"\ntask = "feature-extraction"\n'
    text += f'targets = {json.dumps(_TARGETS)}\nartifacts.optimum-O3.path = "{folder.name}"\n'
    cells, cosines = open_cells(work, text), {}
    for target, (run, _) in cells.items():
        cosines[target] = judged(run).values[COSINE]
    sides = {target: side for target, (_, side) in cells.items()}
    times = [in_turns(sides, [Workload(batch, new_tokens=1)] * turns, 1) for batch, turns in _TURNS.items()]
    print(f"| {name} | MB | Cosine | Batch 1, ms | Batch 32, ms |\n" + "|---" * 5 + "|")
    for target, (run, _) in cells.items():
        shown = " | ".join(f"{1000 * statistics.median(each[target]['encode 128']):,.1f}" for each in times)
        print(f"| `{target}` | {run.artifact.bytes / 1e6:.1f} | {cosines[target]:.6f} | {shown} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(_MODELS))
    parser.add_argument("--work", type=Path, default=Path("build/encoders"))
    options = parser.parse_args()
    print(hardware.describe_cpu())
    for name in options.models:
        table(name, options.work.resolve())


if __name__ == "__main__":
    main()
