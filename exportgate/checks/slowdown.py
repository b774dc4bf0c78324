"""Whether a cell has become slower since the baseline, by the strongest comparison that can be made here."""

from dataclasses import asdict, replace
from pathlib import Path

from exportgate.checks.timer import require_decided
from exportgate.core import hardware, libraries
from exportgate.core.errors import GateError, WorkerLost
from exportgate.judge.evidence import Evidence
from exportgate.make.target import Target
from exportgate.matrix.schema import Foreign
from exportgate.metrics.measure import Measure, Metric
from exportgate.reports.baseline import is_same
from exportgate.run.artifact import Artifact, open_foreign, open_own
from exportgate.run.building import build
from exportgate.run.prepared_model import prepare
from exportgate.run.run import CellRun
from exportgate.sources.hub_exports import Address
from exportgate.store.objects import Stored
from exportgate.timing.one_core import can_share
from exportgate.timing.pairing import compare_on_one_core, compare_sides

SLOWDOWN = 0.05
# Times from separate moments differ by this much on a shared machine, with nothing changed.
STORED_SLOWDOWN = 0.25


class SpeedComparison:
    def __init__(self, run: CellRun, evidence: Evidence) -> None:
        self._run, self._evidence, self._timings = run, evidence, run.timings
        self._old = run.cell.recorded or {}
        self._allowed = run.budgets.get("max_slowdown", SLOWDOWN)

    def assert_no_slower(self) -> None:
        run, old = self._run, self._old["provenance"]
        now = libraries.versions(run.artifact.runtime.serving)
        then = {name: old["libraries"].get(name) for name in now}
        python = run.run_config.baseline_python if now != then else None
        # A format that holds weights alone takes its graph from the config.
        parts = ["files", *["config"] * any(graph.whole_model for graph in run.artifact.graphs.values())]
        if now != then and not python:
            upgraded = ", ".join(f"{name} {version}" for name, version in then.items() if version != now[name])
            self._against_stored(f"the baseline ran on {upgraded}", "Name a Python that has it with --baseline-python.")
        elif now == then and all(is_same(old, run.provenance, p) for p in parts) and run.artifact.runtime.built_in:
            self._conclude("same", "the files and the runtime are the same, so there is nothing to time", {})
        elif (earlier := self._earlier()) is None:
            self._against_stored("the old artifact cannot be found or rebuilt", "Keep the store between runs.")
        elif earlier.bytes + run.artifact.bytes > hardware.free_memory():
            self._against_stored("the two artifacts do not fit in memory together", "Use a larger machine.")
        else:
            self._side_by_side(earlier, python, then)

    def _side_by_side(self, earlier: Artifact, python: str | None, then: dict[str, str | None]) -> None:
        old, new = (self._timings.side(each, fresh=bool(python)) for each in (earlier, self._run.artifact))
        if python:
            old = replace(old, launcher=replace(old.launcher, python=python))
            if (
                found := old.launcher.run("asking --baseline-python", libraries.versions, earlier.runtime.serving)
            ) != then:
                raise GateError(f"{python} has {found}, and the baseline ran on {then}. Install those there.")
        self._run.launcher.tell("timing it beside the baseline's artifact")
        # A user's runtime may work in another process or on a device, where the two would hold each other up.
        in_process = self._run.artifact.runtime.built_in and not self._run.cell.gpu
        one_core = in_process and self._run.cell.model.workload.get("threads", 1) <= 1 and can_share()
        compare = compare_on_one_core if one_core else compare_sides
        decision = compare(old, new, self._timings.fit(self._timings.workload, earlier), 1 + self._allowed)
        changes = {name: each.ratio - 1 for name, each in decision.intervals.items()}
        self._conclude(decision.verdict, str(decision), changes)
        require_decided(decision)
        if decision.verdict == "slower":
            hint = " To judge it only on as many threads as serve it, set `threads` in the workload." * one_core
            raise AssertionError(f"It is slower by more than {self._allowed:.0%}: {decision}.{hint}")

    def _against_stored(self, why: str, cure: str) -> None:
        stored, run = self._old.get("times"), self._run
        if not stored:
            lack = "has no times"
        elif stored["hardware"] != run.provenance["hardware"]:
            lack = f"was timed on other hardware, {stored['hardware']}"
        else:
            lack = "" if stored["workload"] == asdict(self._timings.workload) else "was timed on another workload"
        if lack or not stored:
            raise GateError(f"Speed cannot be compared: {why}, and the baseline {lack}. {cure}")
        allowed = max(STORED_SLOWDOWN, self._allowed)
        _, times = self._timings.within({name: time * (1 + allowed) for name, time in stored["ms"].items()})
        changes = {name: time / stored["ms"][name] - 1 for name, time in times.items() if name in stored["ms"]}
        worst = max(changes.values())
        found = ", ".join(f"{name.removesuffix('_ms')} {change:+.0%}" for name, change in changes.items())
        how = f"{found}, against stored times, which is weaker and allows {allowed:.0%}, since {why}"
        self._conclude("slower" if worst > allowed else "faster" if worst < -allowed else "same", how, changes, allowed)
        if worst > allowed:
            raise AssertionError(f"It is slower: {how}. {cure}")

    def _conclude(self, verdict: str, how: str, changes: dict[str, float], allowed: float | None = None) -> None:
        metrics = {Metric(f"{name.removesuffix('_ms')}_slowdown"): change for name, change in changes.items()}
        self._evidence.add(
            len(metrics) or len(self._run.artifact.graph_files),
            metrics,
            [Measure(*pair, allowed or self._allowed) for pair in metrics.items()],
        )
        self._evidence.details["speed"] = {"verdict": verdict, "how": how}

    def _earlier(self) -> Artifact | None:
        """From the store, or from where it was, if its files are still as recorded. Otherwise it is made again."""
        run, recorded, target = self._run, self._old["artifact"], self._run.cell.target
        # A baseline from another machine has other keys for the same files.
        keys = (
            [
                recorded["key"],
                *[key for key in run.ledger.outcomes() if not run.stored or key != run.stored.key][:-4:-1],
            ]
            if recorded["key"]
            else []
        )
        places = [run.run_config.store.area("objects") / Path(key).name for key in dict.fromkeys(keys)]
        places += filter(None, [run.ledger.foreign_path(self._old["provenance"]["files"])])
        # An export from the hub is fetched again at its commit, wherever it was kept.
        on_hub = "export" in self._old["provenance"]
        for path in (path for path in [*places, run.run_config.home / recorded["path"]] if on_hub or path.exists()):
            if (artifact := self._opened(path)) and artifact.digest() == self._old["provenance"]["files"]:
                return artifact
        rebuilt = self._rebuilt(target) if isinstance(target, Target) and recorded["key"] else None
        return self._opened(rebuilt.path) if rebuilt else None

    def _opened(self, path: Path) -> Artifact | None:
        run, target = self._run, self._run.cell.target
        try:
            if isinstance(target, Foreign):
                hub = Address.parse(export) if (export := self._old["provenance"].get("export")) else None
                graphs = target.graphs if path.is_dir() and not hub else ()
                old = replace(target, path=path, hub=hub, listing=None, graphs=graphs)
                return open_foreign(old, run.model.source, run.run_config.store, run.launcher)
            return open_own(target, path, run.model.source, run.launcher)
        except WorkerLost:
            raise
        except GateError as error:
            run.launcher.tell(f"the baseline's artifact cannot be opened: {error}")
            return None

    def _rebuilt(self, target: Target) -> Stored | None:
        run, old = self._run, self._old["provenance"]
        same_source = all(is_same(old, run.provenance, part) for part in ("weights", "config"))
        # Today's exporter on today's source would only make the new artifact again.
        if same_source and old["options"] == run.provenance["options"]:
            return None
        if old["chain"] != run.provenance["chain"] or not (same_source or old["revision"]):
            return None
        run.unload()
        run.launcher.tell("rebuilding the baseline's artifact")
        try:
            source = replace(run.cell.model.source, hub_id=old["source"], folder=None, revision=old["revision"])
            model = replace(run.cell.model, source=source)
            prepared = run.model if same_source else prepare(model, run.run_config.store, run.launcher)
            # A baseline has only the last part of a path, so an option that looks the same keeps today's value.
            now = run.provenance["options"]
            earlier = target.with_options(**{k: value for k, value in old["options"].items() if now.get(k) != value})
            return build(earlier, prepared, run.run_config.store, run.launcher, run.budgets)
        except WorkerLost:
            raise
        except GateError as error:
            run.launcher.tell(f"the baseline's artifact cannot be rebuilt: {error}")
            return None
