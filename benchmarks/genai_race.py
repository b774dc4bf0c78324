"""The genai targets beside the exports of onnxruntime-genai's own builder, all inside that engine, in turns.

It needs `exportgate setup onnxruntime-genai`.
"""

import argparse
import json
import random
import statistics
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.decoding import bandwidth
from benchmarks.measuring import SMOLLM2, fetched, measure
from benchmarks.serving import judged, open_cells
from exportgate.core import hardware
from exportgate.metrics.measure import MEAN_KL
from exportgate.models.clients import CLIENTS
from exportgate.models.clients.base import Timed
from exportgate.models.clients.interpreters import interpreter
from exportgate.run.serving_libraries import launcher_for, serving_of
from exportgate.timing.interleaving import Side
from exportgate.timing.stopwatch import Stopwatch
from exportgate.timing.workload import Workload

_CLIENT = CLIENTS["onnxruntime-genai"]
_OURS = {"fp32": ["genai", "genai-last"], "int8": ["genai-int8", "genai-int8-last"]}
_OURS["int4"] = ["genai-int4", "genai-int4-last"]
_SHORT, _LONG = Workload(prompt_tokens=128, new_tokens=9), Workload(prompt_tokens=1024, new_tokens=25)
_TIMES = [f"{kind} {length}" for kind in ("prompt", "decode") for length in (128, 1024)]


def _in_turns(sides: dict[str, Side], loads: int) -> dict[str, dict[str, list[float]]]:
    """Request by request, and each time in another order."""
    times, chance = {name: {key: [] for key in _TIMES} for name in sides}, random.Random(0)
    for _ in range(loads):
        with ExitStack() as stack:
            workers = {name: stack.enter_context(closing(side.start())) for name, side in sides.items()}
            for workload in (_SHORT,) * 6 + (_LONG,):
                for name in chance.sample(list(workers), len(workers)):
                    (request,) = workers[name].call("timing", Stopwatch.requests, workload, 1)
                    times[name][f"prompt {workload.prompt_tokens}"].append(request.prompt)
                    times[name][f"decode {workload.prompt_tokens}"].append(statistics.median(request.steps))
    return times


def race(work: Path, precision: str, loads: int, score: bool) -> None:
    peer = f"builder-{precision}"
    if not (work / peer).exists():
        builder = [interpreter(_CLIENT), "-m", "onnxruntime_genai.models.builder"]
        measure([*builder, "-i", fetched(SMOLLM2), "-p", precision, "-e", "cpu", "-o", work / peer], work)
    text = f'[targets.{_OURS[precision][0]}-last]\nbase = "{_OURS[precision][0]}"\nlast_logits = true\n'
    text += f'[models.smollm2]\nsource = "{SMOLLM2}"\ntargets = {json.dumps(_OURS[precision])}\n'
    cells = open_cells(work, f'{text}artifacts.{peer} = {{ path = "{peer}", limits.padding = "right" }}\n')
    sides, kl = {}, {}
    for name, (run, side) in cells.items():
        kl[name] = f"{judged(run).values[MEAN_KL]:.2g}" if score else "-"
        timed = Timed(_CLIENT.server, serving_of(run.artifact, run.model.source))
        sides[name] = Side(timed, launcher_for(_CLIENT, side.launcher))
    times = _in_turns(sides, loads)
    limit = bandwidth()
    for name, found in times.items():
        shown = []
        for key in _TIMES:
            ratio = statistics.median(a / b for a, b in zip(times[peer][key], found[key], strict=True))
            shown.append(f"{1000 * statistics.median(found[key]):,.1f}" + f" ({ratio:.2f}x)" * (name != peer))
        # Each step reads every weight of ours once. The builder may keep an embedding that it does not read.
        share = cells[name][0].artifact.bytes / limit / statistics.median(found["decode 128"])
        shown.append(f"{share:.0%} of {limit / 1e9:.0f} GB/s" * (name != peer))
        print(
            f"| `{name}` | {cells[name][0].artifact.bytes / 1e6:.1f} | {kl[name]} | {' | '.join(shown)} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precisions", nargs="*", default=list(_OURS), metavar="PRECISION")
    parser.add_argument("--loads", type=int, default=3)
    parser.add_argument("--no-score", action="store_true")
    parser.add_argument("--work", type=Path, default=Path("build/genai"))
    options = parser.parse_args()
    print(hardware.describe_cpu())
    print("| Artifact | MB | KL | First token at 128, ms | At 1,024 | Later at 128 | At 1,024 | Of the limit |")
    print("|---" * 8 + "|")
    for precision in options.precisions:
        race(options.work.resolve(), precision, options.loads, not options.no_score)


if __name__ == "__main__":
    main()
