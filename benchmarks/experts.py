"""How much faster a model with 32 experts, of which 2 are chosen, is than its dense form, in which they all run.

The targets take their steps in turns, so none finds its weights in the processor's cache. Times are CPU time.
"""

import argparse
import json
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.serving import open_cells
from exportgate.models.graph.model import GraphModel
from exportgate.run.steps import Export
from exportgate.timing.workload import Workload
from exportgate.workers.worker import WorkerLauncher

_LEAST_SPEEDUP = 4
# Each target, and the dense one that it is held against.
_AGAINST = dict.fromkeys(["onnx", "onnx-fused", "onnx-int8", "onnx-int4"], "onnx-dense")
_AGAINST |= dict.fromkeys(["openvino", "openvino-int8", "openvino-int4"], "openvino-dense")
_DENSE = "".join(f'[targets.{base}-dense]\nbase = "{base}"\ndense_experts = true\n' for base in ("onnx", "openvino"))


def _write(folder: Path) -> None:
    """Two layers of a narrow Mixtral. As in a real one, nearly all its weights are experts."""
    import torch
    import transformers

    from exportgate.miniatures.tokenizer import make_tokenizer

    torch.manual_seed(0)
    sizes = {"vocab_size": 384, "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(**sizes, **heads, num_local_experts=32, num_experts_per_tok=2)
    transformers.MixtralForCausalLM(config).save_pretrained(folder)
    make_tokenizer(pairs=False).save_pretrained(folder)


def _driver(run: Export) -> GraphModel:
    artifact = run.artifact
    sessions = {role: artifact.runtime.load(file, artifact.loading) for role, file in artifact.files.items()}
    return run.model.source.graph_model(sessions, artifact.wiring)


def times(drivers: dict[str, GraphModel], workload: Workload, rounds: int) -> dict[tuple[str, str], float]:
    """The median for each target and kind of step, in milliseconds."""
    found = defaultdict(list)
    for _ in range(rounds):
        requests = {name: driver.serve(workload) for name, driver in drivers.items()}
        for _ in range(workload.new_tokens):
            for name, request in requests.items():
                started = time.process_time()
                kind = next(request)
                found[name, kind].append(1000 * (time.process_time() - started))
    return {key: statistics.median(values) for key, values in found.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/experts"))
    parser.add_argument("--prompt", type=int, default=128, help="its length in tokens")
    options = parser.parse_args()
    work, targets = options.work.resolve(), [*dict.fromkeys(_AGAINST.values()), *_AGAINST]
    if not (work / "model").exists():
        WorkerLauncher(work / "writing.log", 600, print).run("writing", _write, work / "model")
    cells = open_cells(work, f'[models.m]\nsource = "model"\ntargets = {json.dumps(targets)}\n{_DENSE}')
    drivers = {name: _driver(run) for name, (run, _) in cells.items()}
    found = times(drivers, Workload(prompt_tokens=options.prompt, new_tokens=17), rounds=3)
    print(f"| Target | Size | Decode step | Speed-up | Prompt of {options.prompt:,} | Speed-up |\n" + "|---" * 6 + "|")
    for name, (run, _) in cells.items():
        dense = _AGAINST.get(name, name)
        shown = [f"{found[name, k]:,.1f} ms | {found[dense, k] / found[name, k]:.1f}" for k in ("decode", "prompt")]
        print(f"| `{name}` | {run.artifact.bytes / 1e6:.0f} MB | {' | '.join(shown)} |")
    return int(any(found[dense, "decode"] < _LEAST_SPEEDUP * found[name, "decode"] for name, dense in _AGAINST.items()))


if __name__ == "__main__":
    # Workers find functions by the name of their module.
    from benchmarks import experts

    sys.exit(experts.main())
