"""Time to a verdict on SmolLM2, beside `optimum-cli export onnx`."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import EXPORTGATE, SMOLLM2, Cost, fetched, measure
from exportgate.core.libraries import optimum_python

_VERDICT, _SECONDS = ["-m", "not latency"], 4


def export_with_optimum(work: Path) -> Cost:
    shutil.rmtree(work / "optimum", ignore_errors=True)
    arguments = ["export", "onnx", "--model", fetched(SMOLLM2), "--task", "text-generation-with-past", "optimum"]
    return measure([optimum_python().with_name("optimum-cli"), *arguments], work, every=_SECONDS)


def _tuned(source: Path, folder: Path) -> Path:
    from safetensors.torch import load_file, save_file

    weights = load_file(shutil.copytree(source, folder) / "model.safetensors")
    save_file({name: value * 1.01 for name, value in weights.items()}, folder / "model.safetensors", {"format": "pt"})
    return folder


def rows(work: Path) -> Iterator[str]:
    source, folder = fetched(SMOLLM2), work / "verdict"
    shutil.rmtree(folder, ignore_errors=True)
    # The first run reads its libraries from a cold disk, which would flatter ours.
    export_with_optimum(work)
    peer = export_with_optimum(work)

    def row(name: str, cost: Cost) -> str:
        ratios = f"{cost.seconds / peer.seconds:.2f} | {cost.gigabytes:.1f} GB | {cost.gigabytes / peer.gigabytes:.2f}"
        return f"| {name} | {cost.seconds:.1f} s | {ratios} |"

    def ours(model: Path, *arguments: str) -> Cost:
        return measure([*EXPORTGATE, f"--model={model}", *arguments], folder, every=_SECONDS)

    yield "| Work | Time | Of the peer's | Peak memory | Of the peer's |\n|---|---|---|---|---|"
    yield row("`optimum-cli export onnx`", peer)
    yield row("Cold export (`-m artifact`)", ours(source, "-m", "artifact", "--store=first"))
    yield row("Cold export and verdict", ours(source, *_VERDICT))
    yield row("Unchanged rerun", ours(source, *_VERDICT))
    yield row("Nothing changed, with `--reuse-verdicts`", ours(source, *_VERDICT, "--reuse-verdicts"))
    stored = sum(file.stat().st_size for file in (folder / "artifacts/.store/answers").rglob("*.npz"))
    yield row("New weights, export and verdict", ours(_tuned(source, folder / "tuned"), *_VERDICT))
    matrix = Path(__file__).parent.parent / "models.toml"
    yield row("`exportgate --help`", measure([*EXPORTGATE[:3], "--help"], folder))
    yield row("Collecting this repository's matrix", measure([*EXPORTGATE, f"--matrix={matrix}", "--co"], folder))
    yield f"\nThe reference's stored answers take {stored / 1e6:.0f} MB."
