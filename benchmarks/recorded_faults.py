"""How many of the planted faults are caught against a recording of their miniature, in place of the miniature.

A fault counts as caught if any check but a budget fails. Those that are planted in an exporter or in a serving library
need the source itself, and are left out.
"""

import argparse
import re
from pathlib import Path

from tests import gate
from tests.catalogue import trial
from tests.catalogue.backends import CATALOGUE, is_foreign

_NOT_BUDGETS = "not within_budget and not latency"


def record(model: str, folder: Path, store: Path) -> Path:
    """Record a miniature, and return the file."""
    gate.write_matrix(folder, trial.entry(model, ["safetensors"]))
    (folder / "inputs.txt").write_text("A rule follows: " + "~" * 12)
    built = gate.run(folder, f"--store={store}", "-k", "test_signature")
    options = [f"--model={built.cells[f'{model}/safetensors']['artifact']['path']}", f"--task={trial.task_of(model)}"]
    if model.endswith("+inputs"):
        options.append("--inputs=inputs.txt")
    outcome = gate.run(folder, *options, "--output=model.zip", command=("exportgate", "record"))
    assert outcome.code == 0, outcome.output
    return folder / "model.zip"


def missed(model: str, work: Path, store: Path) -> tuple[int, list[str], list[str]]:
    """Return how many faults the model has, those that are not caught, and the clean exports that do not pass."""
    faults = [fault for fault in CATALOGUE if model in fault.models and is_foreign(fault)]
    faults = [fault for fault in faults if not fault.check.startswith("test_client")]
    if not faults:
        return 0, [], []
    folder = work / re.sub(r"\W", "-", model)
    trial.prepare(folder, store, [(model, fault) for fault in faults])
    bases = sorted({fault.base for fault in faults})
    text = f"[models.m]\nreference = '{record(model, folder / 'recorded', store)}'\n"
    text += "".join(f"artifacts.clean-{base}.path = '{store / model / base}'\n" for base in bases)
    text += "".join(f"artifacts.{fault.name}.path = 'planted/{model}/{fault.name}'\n" for fault in faults)
    gate.write_matrix(folder, text)

    def run(selection: str) -> gate.Outcome:
        return gate.run(folder, f"--store={store}", "--no-diagnosis", "-k", selection)

    first = run(" or ".join(f"{fault.check}[m/{fault.name}]" for fault in faults))
    left = [
        fault.name for fault in faults if f"m/{fault.name}" not in first.cells or not first.failed(f"m/{fault.name}")
    ]
    second = run(f"({' or '.join(['m/clean-', *(f'm/{name}]' for name in left)])}) and {_NOT_BUDGETS}")
    verdicts = {name.removeprefix("m/"): cell["verdict"] for name, cell in second.cells.items()}
    alarms = [f"{base} ({verdicts[f'clean-{base}']})" for base in bases if verdicts[f"clean-{base}"] != "passed"]
    return len(faults), [f"{name} ({verdicts[name]})" for name in left if verdicts[name] != "failed"], alarms


def main() -> int:
    every = dict.fromkeys(model for fault in CATALOGUE for model in fault.models if model not in trial.REAL)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(every), help="default: every miniature")
    parser.add_argument("--work", type=Path, default=Path("build/recorded"))
    parser.add_argument("--store", type=Path, default=Path("build/faults/store"))
    options = parser.parse_args()

    planted = caught = 0
    for model in options.models:
        count, misses, alarms = missed(model, options.work.resolve(), options.store.resolve())
        planted, caught = planted + count, caught + count - len(misses)
        print(
            f"{model}: {count - len(misses)} of {count}. Missed: {misses}. Clean and not passed: {alarms}", flush=True
        )
    print(f"Caught: {caught} of {planted}.")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
