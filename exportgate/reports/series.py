"""One measurement of a cell over its saved runs, and the steps at which its level moved."""

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from exportgate.reports.baseline import changes
from exportgate.reports.cell import TIMES
from exportgate.reports.charts import Chart, Point, chart
from exportgate.reports.formatting import digits

# How many runs on each side of a step give its level.
_WINDOW = 3
# A step is more than this many times the usual difference between neighbouring runs.
_NOISE_MARGIN = 3
# The size of the dot that marks a step.
_STEP_DOT = 0.1


class _StepRule(NamedTuple):
    # The least ratio that is a step.
    least_ratio: float
    # The value under which differences are rounding noise.
    floor: float


_STEP_RULES = {
    "size_mb": _StepRule(least_ratio=1.02, floor=1e-9),
    "mean_error": _StepRule(least_ratio=2.0, floor=2e-4),
    "mean_kl": _StepRule(least_ratio=2.0, floor=1e-4),
    **dict.fromkeys(TIMES, _StepRule(least_ratio=1.1, floor=1e-9)),
}
# For a score against the user's labels, whose name depends on the task.
_SCORE_RULE = _StepRule(least_ratio=1.01, floor=1e-3)


@dataclass(frozen=True)
class RunValue:
    """The value that one saved run measured."""

    when: str
    value: float
    # The `extra_info` of the run's entry: its provenance, its workload and how it ended.
    info: Mapping[str, Any]

    @property
    def failed(self) -> bool:
        """Whether the cell failed in that run."""
        return self.info.get("status") in ("failed", "error")

    @property
    def ending(self) -> str:
        """How the cell ended in that run, with its drift from the baseline that it was gated on."""
        status = self.info.get("status", "skipped")
        text = "not judged" if status == "skipped" else str(status)
        if self.info.get("failed"):
            text += f" ({', '.join(self.info['failed'])})"
        if "drift" in self.info:
            text += f", drift {self.info['drift']:.2g}"
        return text


@dataclass
class Series:
    """One score, time, size or error of a cell, with a value for each run, oldest first."""

    name: str
    runs: list[RunValue] = field(default_factory=list)

    @property
    def is_time(self) -> bool:
        """Whether it is a time, which varies from run to run even if nothing changes."""
        return self.name in TIMES

    @property
    def is_score(self) -> bool:
        """Whether it is a score against the user's labels."""
        return self.name not in _STEP_RULES

    @property
    def values(self) -> list[float]:
        """The values as they were measured."""
        return [run.value for run in self.runs]

    @property
    def levels(self) -> list[float]:
        """The values in which steps are looked for.

        They are the measured values, corrected for how busy the machine was. A time that was also measured in
        yardsticks (see timing/yardstick.py) is that count, times the least that a yardstick took in any run.
        """
        if not self.is_time:
            return self.values
        steady_runs = [run for run in self.runs if run.info.get("yardsticks")]
        ms_per_yardstick = min((run.value / run.info["yardsticks"] for run in steady_runs), default=0)
        levels = []
        for run in self.runs:
            yardsticks = run.info.get("yardsticks")
            levels.append(ms_per_yardstick * yardsticks if yardsticks else run.value)
        return levels

    def steps(self) -> list[int]:
        """Return the index of each run at which the level moved and stayed."""
        rule = _STEP_RULES.get(self.name, _SCORE_RULE)
        levels = [max(level, rule.floor) for level in self.levels]
        steps = []
        # Runs with a yardstick are not compared with those that have none.
        for _, group in itertools.groupby(range(len(levels)), self._is_plain_time):
            indices = list(group)
            start = indices[0]
            changed = {index - start for index in indices[1:] if self.changes(index)}
            group_levels = [levels[index] for index in indices]
            for step in find_steps(group_levels, rule.least_ratio, changed, noisy=self.is_time):
                steps.append(start + step)
        return steps

    def step_lines(self) -> Iterator[str]:
        """Yield a line for each step, which says what changed there."""
        levels = self.levels
        for index in self.steps():
            moved = f"{digits(levels[index - 1])} -> {digits(levels[index])}"
            if self._is_plain_time(index):
                moved += " (plain times, which a busy machine moves)"
            why = ", ".join(self.changes(index)) or "nothing that is recorded"
            yield f"step at run {index + 1}, {self.runs[index].when}: {moved}. Changed: {why}"

    def chart(self) -> Chart:
        """Return the plot of the levels, with steps and failures marked."""
        steps = self.steps()
        points = []
        for index, (run, level) in enumerate(zip(self.runs, self.levels, strict=True)):
            title = f"{run.when}: {digits(level)}, {run.ending}"
            size = _STEP_DOT if index in steps else 0
            points.append(Point(index + 1, level, title, size=size, marked=run.failed))
        x_name = f"run, {self.runs[0].when} to {self.runs[-1].when}"
        return chart(self.name, x_name, points, log=self.name in ("mean_error", "mean_kl"))

    def changes(self, index: int) -> list[str]:
        """Return what differs between a run and the one before it, in words."""
        if index == 0:
            return []
        old = self.runs[index - 1].info
        new = self.runs[index].info
        differences = changes(old, new)
        if old["workload"] != new["workload"]:
            differences.append("the workload")
        return differences

    def _is_plain_time(self, index: int) -> bool:
        """Return whether a run's value is a time with no yardstick to correct it by."""
        return self.is_time and "yardsticks" not in self.runs[index].info


def find_steps(values: Sequence[float], least: float, changed: set[int], noisy: bool = True) -> list[int]:
    """Return the indices at which the level moves by more than the ratio `least` and the usual noise, and stays.

    `changed` has the indices at which something is known to have changed. There, a value that is not `noisy` needs no
    later run to confirm it.
    """
    logs = [math.log(value) for value in values]
    threshold = max(math.log(least), _NOISE_MARGIN * _usual_jump(logs, changed))
    steps: list[int] = []
    for index in range(1, len(logs)):
        last_step = steps[-1] if steps else 0
        before = statistics.median(logs[max(last_step, index - _WINDOW) : index])
        after = logs[index : _end_of_window(index, changed, noisy)]
        stays = min(after) - before > threshold or before - max(after) > threshold
        is_confirmed = len(after) > 1 or (index in changed and not noisy)
        is_sudden = abs(logs[index] - logs[index - 1]) > threshold / 2
        if stays and is_confirmed and is_sudden:
            steps.append(index)
    return steps


def _usual_jump(logs: Sequence[float], changed: set[int]) -> float:
    """Return the median difference between neighbours where nothing changed, or 0 if there are too few to tell."""
    jumps = [abs(logs[index] - logs[index - 1]) for index in range(1, len(logs)) if index not in changed]
    return statistics.median_low(jumps) if len(jumps) >= _WINDOW else 0


def _end_of_window(index: int, changed: set[int], noisy: bool) -> int:
    """Return the end of the runs that show the level after `index`."""
    # What follows a later change says nothing of this one, but a noisy value needs one more run all the same.
    next_change = min((later for later in changed if later > index), default=index + _WINDOW)
    fewest_runs = 2 if noisy else 1
    return min(index + _WINDOW, max(next_change, index + fewest_runs))
