"""Runs each planted fault's check, and the whole gate on clean exports. Prints what was caught, and by what margin.

A margin is a metric over its limit: above 1 fails. Exits 1 on a missed fault or a false alarm.
"""

import argparse
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from exportgate.workers import telemetry  # noqa: F401
from tests import gate
from tests.catalogue import trial
from tests.catalogue.backends import CATALOGUE

FP32 = ("onnx", "openvino")
ROUNDED = (
    "onnx-fp16",
    "onnx-int8",
    "onnx-int4",
    "onnx-int8-dynamic",
    "openvino-fp16",
    "openvino-int8",
    "openvino-int4",
)
CLEAN = {
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma4", "qwen2", "qwen3", "mistral", "phi3", "gpt2"), FP32),
    "llama": FP32 + ROUNDED,
    "qwen3_5_text": (*FP32, "onnx-fused", "onnx-int8", "onnx-int4"),
    "distilgpt2": ("onnx",),
    **dict.fromkeys(("trocr", "t5", "whisper", "bert", "distilbert", "vit"), ("onnx",)),
}
# Budgets are a matter of taste, not of right and wrong, so they neither catch a fault here nor raise an alarm.
_NOT_BUDGETS = "not within_budget and not latency"


def _load(check: dict[str, Any]) -> float | None:
    """None where the check compares no number. The report writes infinity as null."""
    return None if "worst" not in check else math.inf if check["worst"]["load"] is None else check["worst"]["load"]


def _alarm(check: dict[str, Any]) -> bool:
    return check["outcome"] in ("failed", "error", "inconclusive")


def planted(models: list[str], folder: Path, store: Path) -> list[dict[str, Any]]:
    pairs = [(model, fault) for model in models for fault in CATALOGUE if model in fault.models]
    if not pairs:
        return []
    trial.prepare(folder, store, pairs)
    outcome = gate.run(folder, f"--store={store}", "--no-diagnosis", "-k", trial.only_expected(pairs))
    rows = []
    for model, fault in pairs:
        cell = f"{model}/{fault.name}"
        check, failed = outcome.check(cell, fault.check), outcome.failed(cell)
        margin = _load(check) if (_load(check) or 0) > 1 else None
        rows.append(
            {
                "fault": fault.name,
                "model": model,
                "caught": fault.check in failed,
                "margin": margin,
            }
        )
    return rows


def clean(models: list[str], seed: int, folder: Path, store: Path) -> list[dict[str, Any]]:
    """Only the drawn shapes depend on the seed, so the other checks run with the first seed alone."""
    models = [model for model in models if model in CLEAN]
    gate.write_matrix(folder, "".join(trial.entry(model, CLEAN[model]) for model in models))
    selection = "test_drawn_shapes" if seed else _NOT_BUDGETS
    outcome = gate.run(folder, f"--store={store}", f"--hypothesis-seed={seed}", "--no-diagnosis", "-k", selection)
    assert len(outcome.cells) == sum(len(CLEAN[model]) for model in models), outcome.output
    return [
        {"cell": name, "precision": cell.get("precision"), "seed": seed, **check}
        for name, cell in outcome.cells.items()
        for check in cell["checks"]
        if check["status"] != "skipped" or _alarm(check)
    ]


def fault_table(rows: list[dict[str, Any]]) -> list[str]:
    lines = ["| Kind | Planted fault | Caught by | Margin |", "|---|---|---|---|"]
    for fault in CATALOGUE:
        if found := [row for row in rows if row["fault"] == fault.name]:
            margins = ", ".join(f"{row['model']} {_margin(row)}" for row in found)
            lines.append(f"| {fault.kind} | {fault.summary} | `{fault.check}` | {margins} |")
    return [*lines, "", f"Caught: {sum(row['caught'] for row in rows)} of {len(rows)}."]


def _margin(row: dict[str, Any]) -> str:
    if not row["caught"]:
        return "MISSED"
    return "outright" if row["margin"] in (None, math.inf) else f"{row['margin']:,.{1 if row['margin'] < 10 else 0}f}"


def clean_table(rows: list[dict[str, Any]]) -> list[str]:
    groups = defaultdict(list)
    for row in rows:
        if "worst" in row and row["suite"] != "artifact":
            groups[row["precision"], "real" if row["cell"].split("/")[0] in trial.REAL else "miniature"].append(row)
    lines = ["| Clean exports | Cells | Largest margin | Where |", "|---|---|---|---|"]
    for (precision, kind), group in groups.items():
        worst = max(group, key=lambda row: _load(row) or 0)
        where = f"{worst['cell']}, `{gate.name_of(worst)}`, {worst['worst']['name']} {worst['worst']['value']:.2g}"
        lines.append(f"| {precision}, {kind} | {len({row['cell'] for row in group})} | {_load(worst):.2f} | {where} |")
    alarms = [f"- {row['id']}, seed {row['seed']}: {row['message']}" for row in rows if _alarm(row)]
    seeds = len({row["seed"] for row in rows})
    return [*lines, "", f"False alarms: {len(alarms)} in {len(rows):,} checks over {seeds} seeds.", *alarms]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models",
        nargs="*",
        default=list(dict.fromkeys([*CLEAN, *(model for fault in CATALOGUE for model in fault.models)])),
        help="default: all",
    )
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--only", choices=["planted", "clean"])
    parser.add_argument("--work", type=Path, default=Path("build/faults"))
    parser.add_argument("--store", type=Path, default=Path("build/faults/store"))
    options = parser.parse_args()
    work, store = options.work.resolve(), options.store.resolve()
    faults = planted(options.models, work / "planted", store) if options.only != "clean" else []
    print(*fault_table(faults) if faults else (), sep="\n", end="\n\n", flush=True)
    seeds = range(options.seeds if options.only != "planted" else 0)
    checks = [row for seed in seeds for row in clean(options.models, seed, work / "clean", store)]
    print(*clean_table(checks) if checks else (), sep="\n")
    (work / "results.json").write_text(json.dumps({"planted": faults, "clean": checks}))
    return int(not all(row["caught"] for row in faults) or any(map(_alarm, checks)))


if __name__ == "__main__":
    raise SystemExit(main())
