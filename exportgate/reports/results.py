"""Gathers what test reports carry into cells, and writes report.json."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exportgate import libraries
from exportgate.content import write_json

FORMAT = 1
# How the message of a check that was skipped by design begins.
NOT_APPLICABLE = "does not apply: "
_LIBRARIES = ("exportgate", *libraries.CORE, "onnx", "onnxruntime|onnxruntime-gpu", "openvino")


class Results:
    def __init__(self) -> None:
        self._cells: dict[tuple[str, str], dict[str, Any]] = {}

    def add(self, carried: Mapping[str, Any]) -> None:
        cell = self._cells.setdefault((carried["model"], carried["target"]), {"checks": [], "artifact": None})
        if "check" in carried:
            cell["checks"].append(carried["check"])
        earlier = cell["artifact"]
        cell |= {key: value for key, value in carried.get("cell", {}).items() if value or key not in cell}
        # Under xdist, one worker builds an artifact and the others find it in the store.
        if earlier and not earlier["reused"]:
            cell["artifact"] = {**cell["artifact"], "reused": False}

    def cells(self) -> list[dict[str, Any]]:
        ordered = sorted(self._cells.items(), key=lambda pair: pair[1].get("order", math.inf))
        return [_finished(model, target, cell) for (model, target), cell in ordered if cell.get("ended") != "left out"]

    def ended(self, how: str) -> list[str]:
        return [f"{model}/{target}" for (model, target), cell in self._cells.items() if cell.get("ended") == how]


def _finished(model: str, target: str, cell: Mapping[str, Any]) -> dict[str, Any]:
    expected = cell.get("expected", [])
    places = {name: index for index, name in enumerate(expected)}
    checks = sorted(cell["checks"], key=lambda check: places.get(check_name(check), len(places)))
    statuses = {check["status"] for check in checks}
    built = cell.get("ended") == "built"
    ranked = ["failed", "error", *([] if built else ["passed"])]
    status = next((status for status in ranked if status in statuses), "built" if built else "skipped")
    ran = {check_name(check) for check in checks if check["suite"] != "user"}
    about = {key: value for key, value in cell.items() if key not in ("checks", "order", "expected", "ended")}
    complete = bool(expected) and ran >= set(expected)
    return {"model": model, "target": target, "status": status, "complete": complete, **about, "checks": checks}


def check_name(check: Mapping[str, Any]) -> str:
    return str(check["id"].partition("[")[0].rpartition("::")[2])


def metrics_of(cell: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    """Those of one of a cell's checks; none if it did not run."""
    return next((check["metrics"] for check in cell["checks"] if check_name(check) == name), {})


def write_report(file: Path, cells: list[dict[str, Any]], left_out: Mapping[str, str]) -> None:
    report = {"format": FORMAT, "libraries": libraries.versions(_LIBRARIES), "cells": cells, "left_out": left_out}
    write_json(file, _finite(report))


def _finite(value: Any) -> Any:
    """JSON has no infinity, so a metric that is not finite is null."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
