"""Whether a cell still has the checks and the ports that it had in the baseline."""

from collections.abc import Collection, Mapping, Sequence

from exportgate.core.findings import Findings
from exportgate.judge.evidence import Evidence
from exportgate.matrix.schema import Cell
from exportgate.reports import snapshot
from exportgate.run.run import CellRun

_ACCEPT = "If that is meant, save the baseline again from a run of the whole matrix."


class BaselineCoverage:
    def __init__(self, cell: Cell, checks: Collection[str], evidence: Evidence) -> None:
        """`checks` are those that the cell has now."""
        self._cell, self._checks, self._evidence = cell, checks, evidence

    def assert_all_present(self) -> None:
        passed = (self._cell.recorded or {})["checks"]
        self._evidence.add(1 + len(passed), {})
        if self._cell.gone:
            raise AssertionError(f"{self._cell.id} is in the baseline, and has gone from the matrix. {_ACCEPT}")
        if gone := sorted(set(passed) - set(self._checks)):
            raise AssertionError(f"{', '.join(gone)} passed in the baseline, and has gone from the matrix. {_ACCEPT}")
        for known in self._cell.model.known_failures:
            if known.target == self._cell.target.name and known.check in passed:
                raise AssertionError(f"{known.check} passed in the baseline, and is now a known failure. {_ACCEPT}")


def signature_changes(run: CellRun) -> Findings:
    """Return how the artifact's graphs, ports, labels and limits differ from those in the baseline."""
    recorded = run.cell.recorded or {}
    old: Mapping[str, Sequence[str]] = recorded["signature"]
    new = snapshot.signature(run)
    problems = [f"It has a new limit: {note}." for note in new["limits"] if not _was_limited(note, old["limits"])]
    for side in {**old, **new}:
        if side == "limits":
            continue
        before, after = old.get(side, []), new.get(side, [])
        problems += [f"The {side} have lost {line}." for line in before if line not in after]
        for line in after:
            port = line.partition(" ")[0]
            if line not in before and port not in recorded.get("may_gain", ()):
                problems.append(f"The {side} have gained {line}.")
    return Findings(sum(map(len, old.values())), problems)


def _was_limited(note: str, earlier: Sequence[str]) -> bool:
    """A limit that has been raised is no new limit."""
    kind, _, size = note.partition(" up to ")
    return note in earlier or any(
        size and each.startswith(kind) and int(each.split()[-1]) < int(size) for each in earlier
    )
