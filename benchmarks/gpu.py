"""Runs what this machine's libraries allow on its GPU, offline and on miniatures, and says what it lacked.

The reference and its twins need only PyTorch, and the code that moves an engine's buffers needs only NVIDIA's driver.
Each GPU target is then run through the whole gate, if its runtime finds the GPU. With `--device lazy`, the first part
runs on PyTorch's lazy device, which needs no GPU.
"""

import argparse
import os
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.growth import write_checkpoint
from exportgate import builtin_target
from exportgate.core.errors import GateError, Refused, summarise
from exportgate.core.limits import Limits
from exportgate.core.precision import Rounding
from exportgate.metrics.comparison import compare
from exportgate.models.source import SourceModel
from exportgate.pipelines.pipeline import ExportTraits
from exportgate.plan.sides import REFERENCE, ReferenceSide
from exportgate.probes.groups import make_probes
from exportgate.run.loaded_models import load_reference, load_reference_on_gpu
from exportgate.runtimes import cuda
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks import TASKS
from tests import gate

MINIATURES = {
    "gemma4": "text-generation",
    "gemma3": "image-text-to-text",
    "t5": "text2text-generation",
    "bert": "feature-extraction",
}
SIDES = {
    "reference": REFERENCE,
    "fp16 twin": ReferenceSide(Rounding(weights="fp16", activations="fp16")),
    "int8 twin, redrawn": ReferenceSide(Rounding(weights="int8", activations="int8-block", draw=1)),
}
TARGETS = ("onnx-cuda", "onnx-cuda-fp16", "tensorrt", "tensorrt-fp16")
# How far a side may be from itself on the CPU. A twin's rounding magnifies the last bit.
_LIMITS = {"reference": 1e-4, "fp16 twin": 0.1, "int8 twin, redrawn": 0.5}


def errors_on(device: str, model_type: str, task: str) -> dict[str, float | str]:
    """Return each side's largest error against itself on the CPU, or why it did not run. It changes its process."""
    import torch

    from exportgate.miniatures.miniature import write_miniature
    from exportgate.models.pytorch.study import study

    if device == "lazy":
        import torch._lazy.ts_backend

        torch._lazy.ts_backend.init()
    errors: dict[str, float | str] = {}
    with tempfile.TemporaryDirectory() as folder:
        write_miniature(model_type, task, Path(folder))
        checkpoint = Checkpoint(Path(folder), "")
        source = SourceModel(TASKS[task], checkpoint, study(TASKS[task], checkpoint, None))
        probes = make_probes(source.facts, Limits(), ExportTraits(), 64, 0)
        fed = [probes.smallest, probes.padded[0], *probes.among(["reordered"])[:1]]
        for name, side in SIDES.items():
            torch.set_default_device("cpu")
            on_cpu = list(map(load_reference(source, side, ()).answer, fed))
            try:
                on_device = map(load_reference_on_gpu(source, side, (), device).answer, fed)
                errors[name] = max(float(compare(*pair).errors.max()) for pair in zip(on_device, on_cpu, strict=True))
            except (GateError, Refused, RuntimeError) as error:
                errors[name] = summarise(error, width=200)
    return errors


def reference_lines(device: str, model_types: list[str]) -> list[tuple[str, str]]:
    """Return "verified", "failed" or "lacked" with a description, for each side of each miniature."""
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        return [("lacked", f"the reference and its twins: PyTorch {torch.__version__} finds no GPU")]
    lines = []
    for model_type in model_types:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            errors = process.submit(errors_on, device, model_type, MINIATURES[model_type]).result()
        for name, error in errors.items():
            if isinstance(error, str):
                lines.append(("failed", f"{model_type}'s {name} on {device}: {error}"))
            else:
                result = "verified" if error <= _LIMITS[name] else "failed"
                lines.append((result, f"{model_type}'s {name} on {device}, off the CPU's by {error:.2g}"))
    return lines


def gate_line(what: str, folder: Path, matrix: str, *arguments: str, says: str = "") -> tuple[str, str]:
    """Return the same for a run of the gate under --gpu, which must pass, and must print what it `says`."""
    gate.use_backends(gate.write_matrix(folder, matrix), "tests.stand_ins")
    outcome = gate.run(folder, "--gpu", "--no-diagnosis", *arguments)
    (folder / "output.log").write_text(outcome.output)
    if outcome.code or says not in outcome.output:
        return "failed", f"{what}: exit code {outcome.code}. See {folder / 'output.log'}"
    return "verified", what


def target_line(name: str, work: Path) -> tuple[str, str]:
    """Return the same for one target, which is run on Gemma 4's miniature."""
    target = builtin_target(name)
    if obstacle := target.obstacle() or target.runtime.device_obstacle():
        return "lacked", f"{name}: {obstacle}"
    matrix = f'[models.gemma4]\nminiature = "gemma4"\ntargets = ["{name}"]\n'
    return gate_line(f"{name}, through every suite but latency", work / name, matrix)


def buffers_line(work: Path) -> tuple[str, str]:
    """Return the same for TensorRT's session, with its buffers on the GPU and a stand-in for the engine."""
    what = "TensorRT's session around a stand-in engine"
    if obstacle := cuda.driver_obstacle():
        return "lacked", f"{what}: {obstacle}"
    matrix = '[models.gemma4]\nminiature = "gemma4"\ntargets = ["stand-in-on-gpu"]\n'
    return gate_line(f"{what}, on {cuda.device_name()}", work / "buffers", matrix)


def verdict_line(work: Path) -> tuple[str, str]:
    """Return the same for a CPU target's verdict, on a random model that is large enough to be moved to the GPU."""
    what = "onnx-int8 of 135 million parameters, judged by a reference and twins on the GPU"
    if obstacle := cuda.pytorch_obstacle():
        return "lacked", f"{what}: {obstacle}"
    folder = work / "verdict"
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        process.submit(write_checkpoint, "135m", folder / "source").result()
    # Random weights have near-ties everywhere.
    matrix = '[models.m]\nsource = "source"\nbudgets.onnx-int8.min_top1 = 0\n'
    # The note says "on the CPU and the GPU" if any answer came from the CPU.
    return gate_line(what, folder, matrix, "--target=onnx-int8", says="the reference ran on the GPU")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MINIATURES), help="default: all")
    parser.add_argument("--device", choices=["cuda", "lazy"], default="cuda")
    parser.add_argument("--work", type=Path, default=Path("build/gpu"))
    options = parser.parse_args()
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

    work = options.work.resolve()
    shutil.rmtree(work / "verdict", ignore_errors=True)
    lines = reference_lines(options.device, options.models)
    lines += [buffers_line(work), verdict_line(work)]
    lines += [target_line(name, work) for name in TARGETS]
    for result, what in lines:
        print(f"{result:<9} {what}")
    results = {result for result, _ in lines}
    return int("failed" in results or "verified" not in results)


if __name__ == "__main__":
    raise SystemExit(main())
