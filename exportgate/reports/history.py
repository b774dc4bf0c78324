"""`exportgate history`: each cell over time, from what pytest-benchmark has saved."""

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

import msgspec

from exportgate.core.errors import GateError, MatrixError, disk_cure
from exportgate.core.escaping import escaped, one_line
from exportgate.core.files import write_text
from exportgate.reports.baseline import Provenance, changes
from exportgate.reports.cell import TIMES, CellReport
from exportgate.reports.charts import Chart, Point, chart
from exportgate.reports.measures import digits
from exportgate.reports.page import render
from exportgate.store.records import RecordType

FORMAT = 1
_PARITY = ("max_error", "mean_error", "mean_kl", "top1", "cer", "wer", "cosine")
# The least ratio that is a step, and the value under which differences are rounding noise.
_STEPS = {"size_mb": (1.02, 1e-9), "mean_error": (2.0, 2e-4), **dict.fromkeys(TIMES, (1.1, 1e-9))}
_WINDOW, _MOST_LINES = 3, 8
_MARKS = {"passed": "+", "failed": "x", "error": "x"}
_BARS = "▁▂▃▄▅▆▇█"


_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e300)]


class _Info(Provenance):
    cell: str
    hardware: str
    miniature: bool
    metric: str
    label: str | None
    workload: dict[str, Any] | None
    parity: dict[str, float]
    size_mb: _Amount
    status: NotRequired[str]
    failed: NotRequired[list[str]]
    drift: NotRequired[_Amount]
    yardsticks: NotRequired[_Amount]


class _Benchmark(TypedDict):
    extra_info: dict[str, Any]
    stats: dict[str, Any]


class _Run(TypedDict):
    datetime: str
    benchmarks: list[_Benchmark]


_RUN = RecordType(_Run, "saved run", FORMAT, "Delete it.")


def entry_info(cell: CellReport, series: Mapping[str, Any]) -> dict[str, Any]:
    """The `extra_info` of one of pytest-benchmark's entries."""
    scores = cell.metrics("test_within_budget") or cell.metrics("test_prompt")
    return {
        "exportgate_format": FORMAT,
        "cell": cell.id,
        "status": cell.status,
        "miniature": cell.about["miniature"],
        "failed": [outcome.check for outcome in cell.first_failures],
        **{name: value for name, value in cell.metrics("test_drift").items() if name == "drift"},
        **{name: series[name] for name in ("metric", "label", "workload", "yardsticks") if name in series},
        "parity": {name: scores[name] for name in _PARITY if name in scores and math.isfinite(scores[name])},
        "size_mb": cell.about["artifact"]["bytes"] / 1e6,
        **cell.about["provenance"],
    }


@dataclass
class Series:
    name: str
    # For each run: when it was, the value, and its `extra_info`.
    runs: list[tuple[str, float, Mapping[str, Any]]] = field(default_factory=list)

    @property
    def values(self) -> list[float]:
        return [value for _, value, _ in self.runs]

    @property
    def levels(self) -> list[float]:
        """What steps are looked for in. A time in yardsticks is scaled to the milliseconds of the quietest run."""
        steady = [info.get("yardsticks") if self.name in TIMES else None for _, _, info in self.runs]
        unit = min((value / each for value, each in zip(self.values, steady, strict=True) if each), default=0)
        return [unit * each if each else value for value, each in zip(self.values, steady, strict=True)]

    def steps(self) -> list[int]:
        """Runs with a yardstick are not compared with those that have none."""
        (least, floor), found = _STEPS[self.name], []
        levels = [max(level, floor) for level in self.levels]
        for _, group in itertools.groupby(range(len(levels)), self._is_raw):
            run = list(group)
            changed = {index - run[0] for index in run[1:] if self.changes(index)}
            found += [run[n] for n in find_steps(levels[run[0] : run[-1] + 1], least, changed, self.name in TIMES)]
        return found

    def step_lines(self) -> Iterator[str]:
        for index in self.steps():
            before, after = self.levels[index - 1 : index + 1]
            why = ", ".join(self.changes(index)) or "nothing that is recorded"
            raw = " (plain times, which a busy machine moves)" * self._is_raw(index)
            moved = f"{digits(before)} -> {digits(after)}{raw}"
            yield f"step at run {index + 1}, {self.runs[index][0]}: {moved}. Changed: {why}"

    def chart(self) -> Chart:
        steps = self.steps()
        points = [
            Point(n + 1, level, f"{when}: {digits(level)}, {verdict(info)}", size=0.1 * (n in steps), marked=failed)
            for n, ((when, _, info), level) in enumerate(zip(self.runs, self.levels, strict=True))
            for failed in [info.get("status") in ("failed", "error")]
        ]
        return chart(self.name, f"run, {self.runs[0][0]} to {self.runs[-1][0]}", points, log=self.name == "mean_error")

    def changes(self, index: int) -> list[str]:
        old, new = self.runs[index - 1][2], self.runs[index][2]
        return changes(old, new) + ["the workload"] * (old["workload"] != new["workload"]) if index else []

    def _is_raw(self, index: int) -> bool:
        return self.name in TIMES and "yardsticks" not in self.runs[index][2]


def verdict(info: Mapping[str, Any]) -> str:
    """Of one run, with its drift from the baseline that it was gated on."""
    status = "not judged" if info.get("status", "skipped") == "skipped" else str(info["status"])
    failed = f" ({', '.join(info['failed'])})" if info.get("failed") else ""
    return status + failed + (f", drift {info['drift']:.2g}" if "drift" in info else "")


def find_steps(values: Sequence[float], least: float, changed: set[int], noisy: bool = True) -> list[int]:
    """Where the level moves by more than the ratio `least` and the usual noise, and stays.

    A value that is not `noisy` needs no later run to confirm it, if something has changed there.
    """
    logs = list(map(math.log, values))
    jumps = [
        abs(after - before) for index, (before, after) in enumerate(itertools.pairwise(logs), 1) if index not in changed
    ]
    limit = max(math.log(least), 3 * statistics.median_low(jumps) if len(jumps) >= _WINDOW else 0)
    steps: list[int] = []
    for index in range(1, len(logs)):
        before = statistics.median(logs[max([0, index - _WINDOW, *steps]) : index])
        # What follows a later change says nothing of this one, but one run must.
        end = min([index + _WINDOW, *(max(later, index + 1 + noisy) for later in changed if later > index)])
        after = logs[index:end]
        stays = min(after) - before > limit or before - max(after) > limit
        confirmed = len(after) > 1 or (index in changed and not noisy)
        if stays and confirmed and abs(logs[index] - logs[index - 1]) > limit / 2:
            steps.append(index)
    return steps


def read_history(storage: Path, wanted: str = "") -> tuple[dict[str, dict[str, list[Series]]], list[str]]:
    """By hardware, then by cell; and what could not be read."""
    runs, problems = [], []
    for file in sorted(storage.rglob("*.json")):
        try:
            saved = escaped(_RUN.read(file))
            runs.append((saved["datetime"], list(_values(file, saved["benchmarks"]))))
        except (GateError, msgspec.ValidationError) as error:
            problems.append(f"Left out: {error if isinstance(error, GateError) else _RUN.damaged(file, error)}")
    found: dict[str, dict[str, dict[str, Series]]] = {}
    for when, values in sorted(runs, key=lambda run: run[0]):
        for name, value, info in (each for each in values if wanted.lower() in each[2]["cell"].lower()):
            cell = found.setdefault(info["hardware"], {}).setdefault(
                info["cell"] + " (miniature)" * info["miniature"], {}
            )
            cell.setdefault(name, Series(name)).runs.append((when[:16].replace("T", " "), value, info))
    machines = {name: {id: list(cell.values()) for id, cell in cells.items()} for name, cells in found.items()}
    return machines, problems


def _values(file: Path, entries: Sequence[_Benchmark]) -> Iterator[tuple[str, float, Mapping[str, Any]]]:
    """A project's own benchmarks lie among ours."""
    for entry in (entry for entry in entries if "exportgate_format" in entry["extra_info"]):
        info = entry["extra_info"]
        if msgspec.convert(info["exportgate_format"], int) > FORMAT:
            raise GateError(f"{file} has format {info['exportgate_format']}. Upgrade exportgate to read it.")
        if msgspec.convert(info, _Info)["metric"] in TIMES and not info["label"]:
            yield info["metric"], 1000 * msgspec.convert(entry["stats"].get("median"), _Amount), info
            if info["metric"] != "decode_ms":
                others = {"size_mb": info["size_mb"], **info["parity"]}
                kept = [name for name in ("size_mb", "mean_error") if name in others]
                yield from ((name, msgspec.convert(others[name], _Amount), info) for name in kept)


def _verdict_lines(series: Series) -> Iterator[str]:
    """A mark for each run, and a line for each of the latest that failed or drifted."""
    marks = "".join(_MARKS.get(info.get("status", ""), "?") for _, _, info in series.runs)
    yield f"    {'verdict':<15} {marks[-40:]}  {marks.count('+')} of {len(marks)} passed"
    notable = [n for n, (_, _, info) in enumerate(series.runs) if marks[n] == "x" or info.get("drift")]
    for index in notable[-_MOST_LINES:]:
        (when, _, info), why = series.runs[index], ", ".join(series.changes(index))
        yield f"      run {index + 1}, {when}: {verdict(info)}" + f". Changed: {why}" * bool(why)


def history(storage: Path, wanted: str, folder: Path) -> list[str]:
    """The lines for the terminal. The plots go to history.html."""
    machines, lines = read_history(storage, wanted)
    if not machines:
        lack = f"{storage} holds no saved run" + f" of a cell that matches {wanted!r}" * bool(wanted)
        raise MatrixError("\n".join([*lines, f"{lack}. Save one with `pytest --benchmark-autosave`."]))
    for hardware, cells in machines.items():
        lines.append(hardware)
        for id, cell in cells.items():
            lines.append(f"  {id}")
            lines += _verdict_lines(cell[0])
            for series in sorted(cell, key=lambda series: series.name not in TIMES):
                values = series.levels
                bars = "".join(_BARS[round(7 * value / (max(values) or 1))] for value in values[-40:])
                lines.append(f"    {series.name:<15} {bars}  {digits(values[0])} -> {digits(values[-1])}")
                lines += [f"      {line}" for line in series.step_lines()]
    try:
        write_text(folder / "history.html", render("history.html", machines=machines, verdict=verdict))
    except OSError as error:
        raise GateError(f"Cannot write the plots in {folder}: {error}. {disk_cure(error, '--report')}") from None
    return [*map(one_line, lines), f"Plots: {folder / 'history.html'}"]
