"""Plants the catalogue's fp32 graph faults, quantises them with ONNX Runtime's tools, and checks them as foreign files.

The files under --work are made once and then kept, so that another --python checks the very same ones. Only a failed
check catches a fault, and never a budget. Exits 1 on a false alarm; a fault may be smaller than a recipe's rounding.
"""

import argparse
import hashlib
import json
import logging
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from exportgate.workers import telemetry  # noqa: F401
from tests import gate
from tests.catalogue import surgery, trial
from tests.catalogue.backends import CATALOGUE
from tests.catalogue.registry import Fault

GRAPH, CONTROL = "model.onnx", "control"


def weight_only(bits: int, source: Path, result: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(str(source), bits=bits, block_size=32, is_symmetric=True)
    quantiser.process()
    quantiser.model.save_model_to_file(str(result), use_external_data_format=True)


def dynamic(source: Path, result: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, result, use_external_data_format=True)


# Each recipe's name begins with the precision that the gate must find in its files.
RECIPES: dict[str, Callable[[Path, Path], None]] = {
    "int8": partial(weight_only, 8),
    "int4": partial(weight_only, 4),
    "int8-dynamic": dynamic,
}


def graph_faults(model: str) -> dict[str, Fault]:
    """A fault in the files around a graph is no harder to see for quantising it."""
    return {
        fault.name: fault
        for fault in CATALOGUE
        if model in fault.models
        and fault.base == "onnx"
        and getattr(fault.plant, "__qualname__", "").startswith("graph.")
    }


def sound_export(model: str, work: Path) -> Path:
    folder = gate.write_matrix(work / "sound", trial.entry(model, ["onnx"]))
    outcome = gate.run(folder, "-k", "test_signature")
    assert outcome.code == 0, outcome.output
    return Path(folder, outcome.cells[f"{model}/onnx"]["artifact"]["path"])


def make_files(model: str, names: list[str], recipes: list[str], work: Path) -> None:
    missing = [(name, recipe) for name in names for recipe in recipes if not (work / model / recipe / name).exists()]
    if not missing:
        return
    sound = sound_export(model, work)
    for name, recipe in missing:
        with TemporaryDirectory(dir=work) as scratch:
            planted, result = Path(scratch, "planted"), Path(scratch, "result")
            (shutil.copytree if name == CONTROL else graph_faults(model)[name].plant)(sound, planted)
            surgery.copy_companions(planted, result)
            RECIPES[recipe](planted / GRAPH, result / GRAPH)
            (work / model / recipe).mkdir(parents=True, exist_ok=True)
            result.rename(work / model / recipe / name)


def row(outcome: gate.Outcome, model: str, recipe: str, faults: list[str]) -> tuple[str, set[str]]:
    """A line of the table, and the control's false alarms."""

    def having(name: str, *statuses: str) -> set[str]:
        cell = outcome.cells[f"{model}/{recipe}-{name}"]
        assert cell.get("precision") in (None, recipe.partition("-")[0]), f"{name} is not {recipe}"
        return {gate.name_of(check) for check in cell["checks"] if check["status"] in statuses}

    alarms = having(CONTROL, "failed", "error")
    assert alarms or having(CONTROL, "passed"), outcome.output
    # A check that fails the sound file too has told nothing apart.
    missed = [name + " (error)" * bool(having(name, "error")) for name in faults if having(name, "failed") <= alarms]
    counts = f"{len(faults)} | {len(faults) - len(missed)}"
    return f"| {model} | {recipe} | {counts} | {', '.join(missed)} | {', '.join(sorted(alarms)) or 0} |", alarms


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["llama", "bert"], help="default: llama bert")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--faults", nargs="+", metavar="NAME", help="default: all that the model has")
    parser.add_argument("--python", default=sys.executable, help="the interpreter that runs the gate")
    parser.add_argument("--work", type=Path, default=Path("build/quantised_faults"))
    options = parser.parse_args()
    known = {model: graph_faults(model) for model in options.models}
    planted = {model: [name for name in known[model] if name in (options.faults or known[model])] for model in known}
    if unknown := {*(options.faults or ())}.difference(*known.values()) | {m for m in planted if not planted[m]}:
        parser.error(f"the catalogue has no such fp32 graph fault for: {', '.join(sorted(unknown))}")
    if not (python := shutil.which(options.python)):
        parser.error(f"--python={options.python} is not a program")
    # The quantisers log every node.
    logging.disable(logging.WARNING)
    work, matrix = options.work.resolve(), ""
    for model, faults in planted.items():
        make_files(model, [CONTROL, *faults], options.recipes, work)
        matrix += trial.entry(model, []) + "".join(
            f"artifacts.{recipe}-{name}.path = {json.dumps(str(work / model / recipe / name))}\n"
            for recipe in options.recipes
            for name in (CONTROL, *faults)
        )
    # Each interpreter has a store and reports of its own.
    python = str(Path(python).absolute())
    folder = gate.write_matrix(work / f"gate-{hashlib.sha256(python.encode()).hexdigest()[:8]}", matrix)
    outcome = gate.run(folder, "--no-diagnosis", "-k", "not within_budget and not test_size", python=python)
    assert outcome.code in (0, 1, 5), outcome.output
    assert outcome.cells, outcome.output
    rows = [row(outcome, model, recipe, planted[model]) for model in planted for recipe in options.recipes]
    print("| Model | Recipe | Planted | Caught | Missed | False alarms on the control |", "|---" * 6 + "|", sep="\n")
    print(*(line for line, _ in rows), f"\nReports: {folder / 'reports'}", sep="\n")
    return int(any(alarms for _, alarms in rows))


if __name__ == "__main__":
    raise SystemExit(main())
