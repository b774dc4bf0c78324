"""A model's artifacts that passed, and PyTorch, timed in turns once its last cell is done."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from exportgate.core import hardware
from exportgate.core.errors import GateError, Refused
from exportgate.run.run import CellRun
from exportgate.run.serving import Original
from exportgate.timing.one_core import can_share
from exportgate.timing.pairing import Side
from exportgate.timing.race import race
from exportgate.timing.workload import Workload

_PYTORCH = "PyTorch itself"
# A loaded artifact takes about this many times its files.
_ROOM = 1.5


@dataclass(frozen=True)
class Runners:
    runs: Sequence[CellRun]

    def race(self) -> dict[str, dict[str, object]]:
        """What the report says of it, by target. No verdict rests on it."""
        try:
            return self._race()
        except (GateError, Refused) as error:
            return {run.cell.target.name: {"problem": str(error)} for run in self.runs}

    def _race(self) -> dict[str, dict[str, object]]:
        first, source = self.runs[0], self.runs[0].model.source
        workload, threads = self._workload(), first.timings.workload.threads
        # As in the upgrade gate: a device, or a user's runtime, may work outside the process that is timed.
        in_process = all(run.artifact.runtime.built_in and not run.cell.gpu for run in self.runs)
        one_core = in_process and first.cell.model.workload.get("threads", 1) <= 1 and can_share()
        workload = replace(workload, threads=1 if one_core else threads)
        room = hardware.free_memory() - _ROOM * sum(run.artifact.bytes for run in self.runs)
        if room < 0:
            raise GateError("they do not fit in memory together")

        def side(run: CellRun) -> Side:
            found = run.timings.side(run.artifact)
            return replace(found, launcher=replace(found.launcher, threads=workload.threads, spent=[]))

        sides = {run.cell.target.name: side(run) for run in self.runs}
        original = Side(Original(source), replace(side(first).launcher, fresh=False))
        beside = {_PYTORCH: original} if room > _ROOM * 4 * source.facts.parameters.needed else {}
        first.run_config.tell(f"{first.cell.model.name}: timing {', '.join([*sides, *beside])} in turns")
        times = {name: [1000 * s for s in each] for name, each in race(sides, beside, workload, one_core).items()}
        shared = {"workload": asdict(workload), "request": first.timings.in_words(workload)}
        return {name: {**shared, "ms": times[name], "pytorch_ms": times.get(_PYTORCH)} for name in sides}

    def _workload(self) -> Workload:
        """What all of them take. An artifact with no cache is held to as many new tokens as the others."""
        each = [run.timings.typical for run in self.runs]
        workload = replace(each[0], new_tokens=max(found.new_tokens for found in each))
        for run in self.runs:
            workload = run.timings.fit(workload)
        return workload
