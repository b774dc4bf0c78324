"""How often a decision on speed is wrong, on distilgpt2, quiet and beside a busy process.

The peer is the rule of `--benchmark-compare-fail=median:5%`: the medians of two runs at separate moments.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.measuring import EXPORTGATE, measure
from benchmarks.serving import open_cells
from exportgate import Loading, Session
from exportgate.core import hardware
from exportgate.runtimes.onnxruntime import OnnxRuntime
from exportgate.timing.interleaving import Side, compare_on_one_core
from exportgate.timing.speed_verdict import Decision
from exportgate.timing.stopwatch import Stopwatch
from exportgate.timing.workload import Workload
from tests import gate

_MODEL = 'source = "distilbert/distilgpt2"\n'


class _Burdened(Session):
    def __init__(self, session: Session) -> None:
        self._session = session

    def run(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        started = time.thread_time()
        outputs = self._session.run(feeds)
        stop = started + 1.1 * (time.thread_time() - started)
        while time.thread_time() < stop:
            pass
        return outputs


class Burdened(OnnxRuntime):
    """After each call, it keeps the core at work for a tenth of the time that the call took."""

    def load(self, file: Path, loading: Loading) -> Session:
        return _Burdened(super().load(file, loading))


@contextmanager
def beside(busy: bool) -> Iterator[None]:
    """The busy process works on memory in bursts of random length."""
    script = "import numpy, random, time\na = numpy.ones(2**24)\nwhile True:\n"
    script += "  for _ in range(random.randint(10, 200)): a += 1\n  time.sleep(random.random())"
    with subprocess.Popen([sys.executable, "-c", script if busy else ""]) as process:
        try:
            yield
        finally:
            process.kill()


def peer_median(side: Side, busy: bool) -> float:
    """pytest-benchmark's defaults: at least five rounds, and a second."""
    with beside(busy), closing(side.start()) as worker:
        requests = worker.call("timing", Stopwatch.requests, Workload(new_tokens=7), 5, 1)
    return statistics.median(request.whole(7) for request in requests)


def decided(old: Side, new: Side, busy: bool) -> tuple[Decision, float]:
    with beside(busy):
        started = time.monotonic()
        return compare_on_one_core(old, new, Workload(), 1.05), time.monotonic() - started


def trials(work: Path, count: int, peers: int, busy: bool) -> Iterator[str]:
    _, plain = open_cells(work, f"[models.m]\n{_MODEL}")["onnx"]
    sides = {"itself": plain, "10% more work": replace(plain, source=replace(plain.source, runtime=Burdened()))}
    found: dict[str, list[tuple[str, float]]] = {name: [] for name in sides}
    alarms, saved = Counter[str](), peer_median(plain, busy)
    for trial in range(count):
        if trial < peers:
            medians = {name: peer_median(side, busy) for name, side in sides.items()}
            alarms.update(name for name in sides if medians[name] > 1.05 * saved)
            saved = medians["itself"]
        for name, side in sides.items():
            decision, took = decided(plain, side, busy)
            found[name].append((decision.verdict, took))
            print(name, decision.verdict, f"{took:.0f}", alarms[name], decision, sep=" | ", file=sys.stderr, flush=True)
    for name, results in found.items():
        verdicts, seconds = zip(*results, strict=True)
        counts = [verdicts.count("same") + verdicts.count("faster"), *map(verdicts.count, ("slower", "too noisy"))]
        cells = ["busy" if busy else "quiet", name, count, *counts, f"{statistics.median(seconds):.0f} s"]
        yield f"| {' | '.join(map(str, cells))} | {alarms[name]} of {min(peers, count)} |"


def matrix(work: Path, count: int) -> str:
    gate.write_matrix(work, "".join(f"[models.m{number}]\n{_MODEL}" for number in range(10)))
    (work / "base.json").unlink(missing_ok=True)
    measure([*EXPORTGATE, "--save-baseline=base.json", "-k", "test_signature"], work)
    green = sum(gate.run(work, "--baseline=base.json", "-k", "test_no_slowdown").code == 0 for _ in range(count))
    return f"Ten unchanged cells were green in {green} of {count} runs."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--peer-trials", type=int, default=20, help="in how many of them the peer is run too")
    parser.add_argument("--only", choices=["quiet", "busy", "matrix"])
    parser.add_argument("--work", type=Path, default=Path("build/noise"))
    options = parser.parse_args()
    work = options.work.resolve()
    print(hardware.describe_cpu())
    print("| Machine | Against | Trials | Same or faster | Slower | Too noisy | Median time | The peer fails |")
    print("|---" * 8 + "|")
    for part in [options.only] if options.only else ["quiet", "busy", "matrix"]:
        counts = options.trials, options.peer_trials
        for row in [matrix(work, 10)] if part == "matrix" else trials(work, *counts, part == "busy"):
            print(row, flush=True)


if __name__ == "__main__":
    # Workers find Burdened by the name of its module.
    from benchmarks import noise

    noise.main()
