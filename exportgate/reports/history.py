"""`exportgate history`: each cell over time, from the runs that pytest-benchmark has saved."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

import msgspec

from exportgate.core.errors import GateError, MatrixError, disk_cure
from exportgate.core.escaping import escaped, one_line
from exportgate.core.files import write_text
from exportgate.reports.baseline import Provenance
from exportgate.reports.cell import TIMES, CellReport
from exportgate.reports.formatting import digits
from exportgate.reports.key_figures import headline_labels, megabytes
from exportgate.reports.metric_words import word_for
from exportgate.reports.page import render
from exportgate.reports.series import RunValue, Series
from exportgate.store.records import RecordType
from exportgate.verdict.roles import Role

FORMAT = 1
# The metrics against the source that a saved run keeps.
_PARITY = ("max_error", "mean_error", "mean_kl", "top1", "cer", "wer", "cosine")

# The terminal shows a character for each of the latest runs, and a line for a few of them.
_RUNS_SHOWN = 40
_RUNS_DESCRIBED = 8
_MARKS = {"passed": "+", "failed": "x", "error": "x"}
_BARS = "▁▂▃▄▅▆▇█"

# By hardware, and then by cell.
SeriesByMachine = dict[str, dict[str, list[Series]]]
# A number that can be plotted.
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e300)]


class _ExtraInfo(Provenance):
    """What `entry_info` saves with each of pytest-benchmark's entries."""

    cell: str
    hardware: str
    miniature: bool
    metric: str
    # Set for a time that is not of the cell's own workload.
    label: str | None
    workload: dict[str, Any] | None
    parity: dict[str, float]
    # A server has none.
    size_mb: NotRequired[_Amount]
    status: NotRequired[str]
    failed: NotRequired[list[str]]
    drift: NotRequired[_Amount]
    # The artifact's headline score against the user's labels, by the metric's name.
    score: NotRequired[dict[str, _Amount]]
    # The time as a multiple of that of a fixed piece of work: see timing/yardstick.py.
    yardsticks: NotRequired[_Amount]


class _Benchmark(TypedDict):
    extra_info: dict[str, Any]
    stats: dict[str, Any]


class _SavedRun(TypedDict):
    datetime: str
    benchmarks: list[_Benchmark]


_SAVED_RUN = RecordType(_SavedRun, name="saved run", newest=FORMAT, cure="Delete it.")


@dataclass(frozen=True)
class _SavedValue:
    """One value in a saved run, with the name of the series that it belongs to."""

    datetime: str
    series: str
    value: float
    info: Mapping[str, Any]


def entry_info(cell: CellReport, series: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `extra_info` of pytest-benchmark's entry for one of a cell's series of times."""
    info: dict[str, Any] = {
        "exportgate_format": FORMAT,
        "cell": cell.id,
        "status": cell.status,
        "miniature": cell.about["miniature"],
        "failed": [outcome.check for outcome in cell.first_failures],
    }
    drift = cell.metrics(Role.DRIFT).get("drift")
    if drift is not None:
        info["drift"] = drift
    if labels := headline_labels(cell):
        value = labels["sides"]["artifact"]["metrics"][labels["metric"]]
        if value is not None and math.isfinite(value):
            info["score"] = {labels["metric"]: value}
    for name in ("metric", "label", "workload", "yardsticks"):
        if name in series:
            info[name] = series[name]
    scores = cell.metrics(Role.SCORE) or cell.metrics(Role.PLAIN_INPUT) or cell.metrics(Role.SERVED_SCORE)
    info["parity"] = {name: scores[name] for name in _PARITY if name in scores and math.isfinite(scores[name])}
    if cell.about["artifact"]:
        info["size_mb"] = megabytes(cell)
    info.update(cell.about["provenance"])
    return info


def read_history(storage: Path, wanted: str = "") -> tuple[SeriesByMachine, list[str]]:
    """Return the series of each cell whose id has `wanted` in it, and a line for each file that could not be read."""
    values = []
    problems = []
    for file in sorted(storage.rglob("*.json")):
        try:
            values += _read_saved_run(file)
        except GateError as error:
            problems.append(f"Left out: {error}")
        except msgspec.ValidationError as error:
            problems.append(f"Left out: {_SAVED_RUN.damaged(file, error)}")
    machines: SeriesByMachine = {}
    for value in sorted(values, key=lambda value: value.datetime):
        if wanted.lower() in value.info["cell"].lower():
            _add_to_series(machines, value)
    return machines, problems


def _read_saved_run(file: Path) -> list[_SavedValue]:
    saved = escaped(_SAVED_RUN.read(file))
    values = []
    for entry in saved["benchmarks"]:
        info = entry["extra_info"]
        if "exportgate_format" not in info:
            # A project's own benchmarks lie among ours.
            continue
        if msgspec.convert(info["exportgate_format"], int) > FORMAT:
            raise GateError(f"{file} has format {info['exportgate_format']}. Upgrade exportgate to read it.")
        msgspec.convert(info, _ExtraInfo)
        for series, value in _values_in(entry).items():
            values.append(_SavedValue(saved["datetime"], series, value, info))
    return values


def _values_in(entry: _Benchmark) -> dict[str, float]:
    """Return what one entry adds to its cell's series, by their names."""
    info = entry["extra_info"]
    if info["metric"] not in TIMES or info["label"]:
        return {}
    seconds = msgspec.convert(entry["stats"].get("median"), _Amount)
    values = {info["metric"]: 1000 * seconds}
    # A generating model has two entries in each run. Its score, size and error are taken from the first alone.
    if info["metric"] != "decode_ms":
        values |= {word_for(metric): value for metric, value in info.get("score", {}).items()}
        if "size_mb" in info:
            values["size_mb"] = msgspec.convert(info["size_mb"], _Amount)
        if "mean_error" in info["parity"]:
            values["mean_error"] = msgspec.convert(info["parity"]["mean_error"], _Amount)
        elif "mean_kl" in info["parity"]:
            # A server shows no logits to have an error in.
            values["mean_kl"] = msgspec.convert(info["parity"]["mean_kl"], _Amount)
    return values


def _add_to_series(machines: SeriesByMachine, saved: _SavedValue) -> None:
    cell_name = saved.info["cell"]
    if saved.info["miniature"]:
        cell_name += " (miniature)"
    cells = machines.setdefault(saved.info["hardware"], {})
    cell_series = cells.setdefault(cell_name, [])
    series = next((each for each in cell_series if each.name == saved.series), None)
    if series is None:
        series = Series(saved.series)
        cell_series.append(series)
        cell_series.sort(key=lambda each: (not each.is_score, not each.is_time))
    to_the_minute = saved.datetime[: len("2000-01-01T00:00")].replace("T", " ")
    series.runs.append(RunValue(to_the_minute, saved.value, saved.info))


def history(storage: Path, wanted: str, folder: Path) -> list[str]:
    """Write the plots to history.html in `folder`, and return the lines for the terminal."""
    machines, problems = read_history(storage, wanted)
    if not machines:
        lack = f"{storage} holds no saved run"
        if wanted:
            lack += f" of a cell that matches {wanted!r}"
        raise MatrixError("\n".join([*problems, f"{lack}. Save one with `pytest --benchmark-autosave`."]))
    lines = [*problems, *_terminal_lines(machines)]
    plots = folder / "history.html"
    try:
        write_text(plots, render("history.html", machines=machines))
    except OSError as error:
        raise GateError(f"Cannot write the plots in {folder}: {error}. {disk_cure(error, '--report')}") from None
    return [*map(one_line, lines), f"Plots: {plots}"]


def _terminal_lines(machines: SeriesByMachine) -> Iterator[str]:
    for hardware, cells in machines.items():
        yield hardware
        for cell_name, cell_series in cells.items():
            yield f"  {cell_name}"
            yield from _verdict_lines(max(cell_series, key=lambda series: len(series.runs)))
            for series in cell_series:
                yield from _series_lines(series)


def _verdict_lines(series: Series) -> Iterator[str]:
    """Yield a line with a mark for each run, and a line for each of the latest that failed or drifted."""
    marks = "".join(_MARKS.get(run.info.get("status", ""), "?") for run in series.runs)
    yield f"    {'verdict':<15} {marks[-_RUNS_SHOWN:]}  {marks.count('+')} of {len(marks)} passed"
    notable = [index for index, run in enumerate(series.runs) if run.failed or run.info.get("drift")]
    for index in notable[-_RUNS_DESCRIBED:]:
        run = series.runs[index]
        line = f"      run {index + 1}, {run.when}: {run.ending}"
        changed = series.changes(index)
        if changed:
            line += f". Changed: {', '.join(changed)}"
        yield line


def _series_lines(series: Series) -> Iterator[str]:
    levels = series.levels
    yield f"    {series.name:<15} {_sparkline(levels)}  {digits(levels[0])} -> {digits(levels[-1])}"
    for line in series.step_lines():
        yield f"      {line}"


def _sparkline(levels: Sequence[float]) -> str:
    highest = max(levels) or 1
    tallest_bar = len(_BARS) - 1
    return "".join(_BARS[round(tallest_bar * level / highest)] for level in levels[-_RUNS_SHOWN:])
