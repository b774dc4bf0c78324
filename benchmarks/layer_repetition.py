"""Shows, for each architecture whose layers are repeated, that this gives what tracing the whole model gives.

A miniature has one layer of each kind, which leaves nothing to repeat, so these have more.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from benchmarks.serving import open_cells
from exportgate.plan.probe_requests import Feed
from exportgate.plan.sides import ARTIFACT
from exportgate.run.drawing import draw_probes
from exportgate.run.executor import ArtifactExecutor
from exportgate.tasks import MINIATURE_TASKS
from exportgate.workers.worker import WorkerLauncher

# Enough for each kind of layer to come again after the traced ones.
_LAYERS = {"gemma2": 5, "gemma3": 12, "gemma3_text": 12}
_USUAL_LAYERS = 3


def _types() -> list[str]:
    from exportgate.make.tracing.exporting import REPEATABLE_TYPES

    return sorted(name.rpartition("+")[2] for name in REPEATABLE_TYPES)


def _write(model_type: str, folder: Path) -> None:
    from exportgate.miniatures.miniature import write_miniature

    write_miniature(model_type, MINIATURE_TASKS.get(model_type), folder, _LAYERS.get(model_type, _USUAL_LAYERS))


def difference(model_type: str, work: Path) -> float:
    """The largest, over the probes of the kvcache and shapes suites."""
    WorkerLauncher(work / "writing.log", 600, print).run("writing", _write, model_type, work / model_type)
    text = f'[models.m]\nsource = "{model_type}"\ntargets = ["onnx", "whole"]\n'
    cells = open_cells(work, text + '[targets.whole]\nbase = "onnx"\ntrace_whole = true\n')
    short, whole = (run for run, _ in cells.values())
    if not short.stored.needs:
        raise SystemExit(f"{model_type} was traced whole. See {short.context.launcher.log}.")
    groups = ["decode", "chunks", "windows", "padded_decode", "reordered", "edges", "padded", "drawn"]
    sides = ArtifactExecutor(short), ArtifactExecutor(whole)
    largest = 0.0
    for probe in draw_probes(short.context, short.model, short.artifact.limits, short.artifact.traits).among(groups):
        repeated, traced = (side.fetch_once(Feed(ARTIFACT, probe)).sketch for side in sides)
        largest = max(largest, float(np.nan_to_num(np.abs(repeated - traced), nan=np.inf).max()))
    for side in sides:
        side.unload()
    return largest


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="default: all whose layers are repeated")
    parser.add_argument("--work", type=Path, default=Path("build/layer-repetition"))
    options = parser.parse_args()
    work, found = options.work.resolve(), []
    for model_type in options.types or WorkerLauncher(work / "writing.log", 600, print).run("listing", _types):
        found.append(difference(model_type, work))
        print(f"{model_type:12} {found[-1]:.2g}", flush=True)
    # ONNX Runtime may fuse the two graphs differently, which changes the last bits.
    return int(not all(each < 2e-5 for each in found))


if __name__ == "__main__":
    # Workers find functions by the name of their module.
    from benchmarks import layer_repetition

    sys.exit(layer_repetition.main())
