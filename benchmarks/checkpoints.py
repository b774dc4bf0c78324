"""The verdict on real checkpoints of models.toml, with each task's scores, the time and the memory.

python -m benchmarks.checkpoints bert-ner detr-resnet-50
"""

import argparse
import contextlib
import json
import threading
import time
from pathlib import Path

import psutil

from benchmarks.measuring import EXPORTGATE, measure
from exportgate.tasks import TASKS

_MATRIX = Path(__file__).parent.parent / "models.toml"


def _watch(seconds: dict[psutil.Process, float]) -> None:
    """Workers are not this process's own children, so their time is sampled. Each one's last moment is missed."""
    while True:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                seconds[process] = sum(process.cpu_times()[:2])
        time.sleep(0.25)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--targets", nargs="+", default=["onnx", "onnx-int8"])
    parser.add_argument("--work", type=Path, default=Path("build/checkpoints"))
    options, seconds = parser.parse_args(), dict[psutil.Process, float]()
    threading.Thread(target=_watch, args=(seconds,), daemon=True).start()
    print("| Model | Target | Verdict | Scores | Wall | CPU | Peak memory |\n|---|---|---|---|---|---|---|")
    for model, target in ((model, target) for model in options.models for target in options.targets):
        folder, before = options.work.resolve() / model, sum(list(seconds.values()))
        selection = [f"--target={target}", "-k", f"{model}/", "-m", "not latency", f"--store={folder / 'store'}"]
        command = [*EXPORTGATE, f"--matrix={_MATRIX}", f"--report={folder / target}", "--large", *selection]
        cost = measure(command, folder, range(6))
        (cell,) = json.loads((folder / target / "report.json").read_bytes())["cells"]
        found = next(check for check in cell["checks"] if "::test_within_budget" in check["id"])["metrics"]
        names = [metric.name for metric in TASKS[cell["task"]].head.metrics] if cell.get("task") else []
        scores = ", ".join(f"`{name}` {found[name]:.4g}" for name in names if name in found)
        times = f"{cost.seconds:.0f} s | {sum(list(seconds.values())) - before:.0f} s | {cost.gigabytes:.1f} GB"
        print(f"| {model} | `{target}` | {cell['status']} | {scores} | {times} |", flush=True)


if __name__ == "__main__":
    main()
