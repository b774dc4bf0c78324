"""How steady the recommendation is beside a busy process, and how many false steps history finds in unchanged runs.

All three targets run in the first half, always beside that process. In the second, `onnx` runs alone, and the process
comes and goes every three runs.
"""

import argparse
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

from benchmarks.noise import beside
from exportgate.core import hardware
from exportgate.reports.history import read_history
from exportgate.reports.recommendation import ranked
from exportgate.reports.report_json import cell_from_json
from exportgate.reports.series import find_steps
from tests import gate

_MATRIX = """targets = ["onnx", "onnx-int8", "openvino"]
[models.minilm]
source = "sentence-transformers/all-MiniLM-L6-v2"
"""
_CHECKS = "test_latency[ or test_within_budget"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--work", type=Path, default=Path("build/choosing"))
    options = parser.parse_args()
    work, named = gate.write_matrix(options.work.resolve(), _MATRIX), Counter[str]()
    shutil.rmtree(work / ".benchmarks", ignore_errors=True)
    print(hardware.describe_cpu())
    # It spares each run the import of PyTorch.
    command = [sys.executable, Path(gate.__file__).with_name("warm.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as warm:
        gate.WARM.append(warm)
        assert not gate.run(work, "-k", "test_within_budget").code
        for number in range(options.runs):
            first = number < options.runs // 2
            with beside(first or bool((number - options.runs // 2) // 3 % 2)):
                selection = ["-k", _CHECKS] if first else ["--target=onnx", "-k", "test_latency["]
                outcome = gate.run(work, "--benchmark-autosave", *selection, timed=True)
            assert not outcome.code, outcome.output
            if first:
                order = ranked([cell_from_json(cell) for cell in outcome.cells.values()])
                named[" > ".join(cell.target for cell in order)] += 1
    print(*(f"{count} of {named.total()} runs: {order}" for order, count in named.most_common()), sep="\n")
    (cells,) = read_history(work / ".benchmarks")[0].values()
    (series,) = (series for series in cells["minilm/onnx"] if series.name == "latency_ms")
    for name, values in (("plain times", series.values), ("yardsticks", series.levels)):
        steps = len(find_steps(values, 1.1, set()))
        print(f"In {name}: {steps} false steps in {len(values)} runs, from {min(values):.1f} to {max(values):.1f} ms")


if __name__ == "__main__":
    main()
