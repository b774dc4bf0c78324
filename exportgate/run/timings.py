"""Does the requests of `plan/measurements.py`: times an artifact as it would be served, with the machine to itself."""

import math
import statistics
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

from exportgate.core import hardware, libraries
from exportgate.core.errors import GateError, NotApplicable
from exportgate.core.limits import Limits
from exportgate.core.threads import threads
from exportgate.matrix.budget_keys import TIME_BUDGETS
from exportgate.models.artifact import Artifact
from exportgate.models.clients.base import Client, Timed
from exportgate.plan import measurements
from exportgate.plan.asks import TIMED_LOADS
from exportgate.plan.measurements import (
    BaselineUnavailable,
    Measurement,
    SameAsBaseline,
    TimedBesideBaseline,
    TimedLoad,
)
from exportgate.plan.provenance import has_same_graphs, is_same
from exportgate.plan.workloads import FEW_TOKENS, Workloads
from exportgate.run.baseline_artifact import find_baseline_artifact
from exportgate.run.serving_libraries import launcher_for, serving_of
from exportgate.run.steps import BuiltCell, Export, is_built_in
from exportgate.run.timed_models import TimedArtifact, TimedSource
from exportgate.timing.interleaving import Side, compare_on_one_core, compare_sides
from exportgate.timing.one_core import can_share
from exportgate.timing.speed_verdict import Decision
from exportgate.timing.stopwatch import RequestTimes, Stopwatch
from exportgate.timing.workload import Workload

# How many requests are timed of a size that has no budget.
_FEW_ROUNDS = 3
_MOST_DEFAULT_THREADS = 4


def cell_workloads(built: BuiltCell) -> Workloads:
    """Return the requests that a cell is timed on."""
    cell, facts = built.context.cell, built.model.source.facts
    # Budgets and a baseline's times are for a length that the user's inputs must not move.
    if set(built.budgets) & set(TIME_BUDGETS):
        fixed_length = Workload().prompt_tokens
    else:
        fixed_length = (cell.recorded or {}).get("times", {}).get("workload", {}).get("prompt_tokens")
    if not isinstance(built, Export):
        # A server chooses its own threads.
        given = {name: value for name, value in cell.model.workload.items() if name != "threads"}
        return Workloads(facts, Limits(), given, 0, fixed_length)
    default_threads = threads() or min(_MOST_DEFAULT_THREADS, hardware.cores())
    return Workloads(facts, built.artifact.limits, cell.model.workload, default_threads, fixed_length)


def timed_client(export: Export) -> Client | None:
    """Return the serving library that a cell's budgets and history are measured in, or None for our own loop."""
    task = export.model.source.task.name
    return next((client for client in export.context.cell.clients if task in client.timed), None)


class Timings:
    """Measures one cell's time and memory. A `Side` here is timing's: a model to time, with its workers' launcher."""

    def __init__(self, export: Export, unload: Callable[[], None]) -> None:
        """`unload` takes the cell's other copies of the model out of memory."""
        self.export = export
        self.workloads = cell_workloads(export)
        self._unload = unload
        self._run_config = export.context.run_config

    def measure(self, request: Measurement[Any]) -> object:
        """Return a measurement's result."""
        if self.export.artifact.runtime.stands_in_for:
            raise _cannot_be_timed(self.export)
        match request:
            case measurements.TimeLoad():
                return self._time_load()
            case measurements.TimeOtherSizes():
                return self._time_other_sizes()
            case measurements.TimeInYardsticks():
                return self._time_in_yardsticks()
            case measurements.PeakMemory():
                return self._peak_memory()
            case measurements.TimeBesidePyTorch(limit):
                return self._time_beside_pytorch(limit)
            case measurements.TimeBesideBaseline(limit):
                return self._time_beside_baseline(limit)
        raise TypeError(f"Nothing measures a {type(request).__name__}.")

    def side(self, artifact: Artifact, fresh: bool = False) -> Side:
        """Return an artifact as a side to time in our own loop. With `fresh`, it loads in a new interpreter.

        This unloads the cell's other copies of the model, and waits until it has the machine to itself.
        """
        self._unload()
        self._run_config.timing_lock.alone()
        loading = replace(artifact.loading, every_position=False)
        timed = TimedArtifact(artifact.runtime, artifact.files, loading, artifact.wiring, self.export.model.source)
        launcher = self.export.context.device_launcher
        return Side(timed, replace(launcher, fresh=fresh or launcher.fresh, threads=self.workloads.budgeted.threads))

    @property
    def fits_one_core(self) -> bool:
        """Whether it may share one core with what it is timed against, which is the steadiest way to compare.

        A user's runtime may work in another process or on a device, where the two would hold each other up.
        """
        cell = self.export.context.cell
        works_in_process = self.export.artifact.runtime.built_in and not cell.gpu
        return works_in_process and cell.model.workload.get("threads", 1) <= 1 and can_share()

    def _as_served(self, fresh: bool = False) -> Side:
        """Return the cell's artifact as a side to time: in its timed client if it has one, or else in our own loop."""
        side = self.side(self.export.artifact, fresh)
        client = timed_client(self.export)
        if client is None:
            return side
        serving = serving_of(self.export.artifact, self.export.model.source)
        return Side(Timed(client.server, serving), launcher_for(client, side.launcher))

    def _time_load(self) -> TimedLoad:
        rounds = math.ceil(self._run_config.rounds / TIMED_LOADS)
        seconds = self._run_config.seconds / TIMED_LOADS
        with closing(self._as_served().start()) as worker:
            requests = worker.call("timing", Stopwatch.requests, self.workloads.budgeted, rounds, seconds)
            return TimedLoad(worker.call("timing", Stopwatch.load_seconds), requests)

    def _time_other_sizes(self) -> dict[str, list[RequestTimes]]:
        sizes = self.workloads.other_sizes
        if not sizes:
            return {}
        with closing(self.side(self.export.artifact).start()) as worker:
            return {
                label: worker.call("timing", Stopwatch.requests, size, _FEW_ROUNDS) for label, size in sizes.items()
            }

    def _time_in_yardsticks(self) -> dict[str, float]:
        """Return its times on one thread, as multiples of a fixed piece of work. Each is a median over the loads."""
        side = self.side(self.export.artifact)
        on_one_thread = replace(side, launcher=replace(side.launcher, threads=1))
        workload = self.workloads.budgeted
        workload = replace(workload, new_tokens=min(workload.new_tokens, FEW_TOKENS))
        loads = []
        for _ in range(TIMED_LOADS):
            with closing(on_one_thread.start()) as worker:
                worker.call("warming up", Stopwatch.warm_up, workload)
                if can_share():
                    worker.call("warming up", Stopwatch.share_a_core)
                seconds = self._run_config.seconds / TIMED_LOADS
                loads.append(worker.call("timing", Stopwatch.in_yardsticks, workload, seconds))
        return {name: statistics.median(load[name] for load in loads) for name in loads[0]}

    def _peak_memory(self) -> int:
        with closing(self._as_served(fresh=True).start()) as worker:
            return worker.call("measuring memory", Stopwatch.peak_memory, self.workloads.budgeted)

    def _time_beside_pytorch(self, limit: float) -> Decision:
        workload = self.workloads.budgeted
        artifact = self.side(self.export.artifact)
        pytorch = Side(TimedSource(self.export.model.source, self.export.artifact.limits.fixed_axes), artifact.launcher)
        self.export.context.launcher.tell("timing it beside PyTorch")
        return compare_sides(
            pytorch, artifact, workload, limit, lambda request: {"request": request.whole(workload.new_tokens)}
        )

    def _time_beside_baseline(self, limit: float) -> SameAsBaseline | TimedBesideBaseline | BaselineUnavailable:
        export, artifact = self.export, self.export.artifact
        old = (export.context.cell.recorded or {})["provenance"]
        releases_now = _without_builds(libraries.versions(artifact.runtime.serving))
        releases_then = _without_builds({name: old["libraries"].get(name) for name in releases_now})
        python = None
        if releases_now != releases_then:
            python = self._run_config.baseline_python
            if not python or not self._has_runtime(python, releases_then):
                changed = [f"{name} {then}" for name, then in releases_then.items() if then != releases_now[name]]
                cure = "Name a Python that has it with --baseline-python."
                return BaselineUnavailable(f"the baseline ran on {', '.join(changed)}", cure)
        elif artifact.runtime.built_in and self._has_same_files(old):
            return SameAsBaseline("the files and the runtime are the same")

        earlier = find_baseline_artifact(export, self._unload)
        if earlier is None and self._does_same_work(old):
            if not python:
                return SameAsBaseline("the graphs and the runtime are the same, and only the weights' values differ")
            # Only the runtime has changed, so today's artifact can stand in for the old one.
            earlier = artifact
        if earlier is None:
            return BaselineUnavailable("the old artifact cannot be found or rebuilt", "Keep the store between runs.")
        if earlier.bytes + artifact.bytes > hardware.free_memory():
            return BaselineUnavailable("the two artifacts do not fit in memory together", "Use a larger machine.")
        before, after = self.side(earlier, fresh=bool(python)), self.side(artifact, fresh=bool(python))
        if python:
            before = replace(before, launcher=replace(before.launcher, python=python))
        export.context.launcher.tell("timing it beside the baseline's artifact")
        workload = replace(self.workloads, limits=earlier.limits).fit(self.workloads.budgeted)
        compare = compare_on_one_core if self.fits_one_core else compare_sides
        return TimedBesideBaseline(compare(before, after, workload, limit), self.fits_one_core)

    def _has_same_files(self, old: dict[str, Any]) -> bool:
        # A format that holds weights alone takes its graph from the config.
        parts = ["files", "config"] if self.export.artifact.is_whole_model else ["files"]
        return all(is_same(old, self.export.provenance, part) for part in parts)

    def _does_same_work(self, old: dict[str, Any]) -> bool:
        """Return whether it differs from the baseline's artifact in nothing but the values of its weights."""
        now = self.export.provenance
        shows_its_work = "structure" in now or self.export.artifact.is_whole_model
        return is_built_in(self.export.context.cell.target) and shows_its_work and has_same_graphs(old, now)

    def _has_runtime(self, python: str, releases: dict[str, str | None]) -> bool:
        """Return whether another interpreter has this runtime. If it has other releases of it, that is an error."""
        launcher = replace(self.export.context.device_launcher, python=python, fresh=True)
        found = _without_builds(launcher.run("asking --baseline-python", libraries.versions, tuple(releases)))
        if not any(found.values()):
            return False
        if found != releases:
            raise GateError(f"{python} has {found}, and the baseline ran on {releases}. Install those there.")
        return True


def _without_builds(versions: dict[str, str | None]) -> dict[str, str | None]:
    """Return the versions without a suffix such as +cpu, in which a laptop's and a runner's differ."""
    return {name: version and version.partition("+")[0] for name, version in versions.items()}


def _cannot_be_timed(export: Export) -> GateError | NotApplicable:
    """Return the error for a measurement of an artifact that does not run in the engine which will serve it."""
    why = "its weights run unpacked in PyTorch here, which says nothing of its speed or memory in an engine"
    if budgets := [key for key in export.budgets if key in TIME_BUDGETS]:
        return GateError(f"{budgets[0]} cannot be measured: {why}. Remove that budget.")
    return NotApplicable(why)
