"""`exportgate merge`: one report from those of the shards."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from exportgate.core.errors import MatrixError
from exportgate.reports.results import FORMAT, cell_id


def read_report(file: Path) -> dict[str, Any]:
    try:
        report: dict[str, Any] = json.loads(file.read_bytes())
        if report["format"] > FORMAT:
            raise MatrixError(f"{file} has format {report['format']}. Upgrade exportgate to read it.")
        for cell in report["cells"]:
            cell_id(cell)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise MatrixError(f"{file} is not a whole report ({error}). Run that shard again.") from None
    return report


def merge(paths: Sequence[Path], output: Path) -> dict[str, Any]:
    """A path that is not there is a shard that is missing. A folder is searched, but not for the merged report."""
    files = {file.resolve() for path in paths for file in ([path] if path.is_file() else path.rglob("report.json"))}
    reports = {file: read_report(file) for file in sorted(files)}
    reports = {file: report for file, report in reports.items() if "merged" not in report}
    if not reports:
        raise MatrixError(f"There is no shard's report.json in {', '.join(map(str, paths))}. Name the shards' folders.")
    if output.resolve() in reports:
        raise MatrixError(f"{output} is a shard's report, and would be lost. Choose another --report.")
    shards: dict[int, dict[str, Any]] = {}
    for file, report in reports.items():
        if "shard" not in report:
            raise MatrixError(f"{file} is not from a shard. Make each with --shard=I/N.")
        if shards.setdefault(report["shard"]["index"], report) is not report:
            raise MatrixError(f"{file} is a second report of shard {report['shard']['index']}. Remove one.")
    first = next(iter(shards.values()))
    if any({**report["shard"], "index": 0} != {**first["shard"], "index": 0} for report in shards.values()):
        raise MatrixError("These shards did not split the same cells. Give each the same matrix, options and N.")
    order = {id: index for index, id in enumerate(first["shard"]["cells"])}
    cells = sorted((cell for report in shards.values() for cell in report["cells"]), key=lambda c: order[cell_id(c)])
    left_out = {id: why for report in shards.values() for id, why in report["left_out"].items()}
    problems = list(_problems(shards, {*map(cell_id, cells), *left_out}))
    # A shard that got no model has nothing to prove.
    codes = {report["exit_code"] for report in shards.values() if report["cells"] or report["exit_code"] != 5}
    code = 1 if problems or codes - {0, 5} else max(codes, default=5)
    about = {name: value for name, value in first.items() if name != "shard"}
    return about | {
        "exit_code": code,
        "cells": cells,
        "left_out": left_out,
        "merged": len(shards),
        "problems": problems,
    }


def _problems(shards: Mapping[int, Mapping[str, Any]], reported: set[str]) -> Iterator[str]:
    plan = next(iter(shards.values()))["shard"]
    yield from (f"Shard {n}/{plan['count']} is missing." for n in range(1, plan["count"] + 1) if n not in shards)
    for number, report in shards.items():
        if report["exit_code"] not in (0, 5):
            yield f"Shard {number}/{plan['count']} ended with exit code {report['exit_code']}."
    if unchecked := [id for id in plan["cells"] if id not in reported]:
        yield f"Not checked: {', '.join(unchecked)}"
