"""Whether a cell still has the checks and the ports that it had in the baseline."""

from collections.abc import Collection, Mapping, Sequence

from exportgate.judge.evidence import Evidence
from exportgate.judge.upgrade import snapshot
from exportgate.matrix.schema import Cell
from exportgate.plan.answers import Answers
from exportgate.plan.setup import ArtifactSetup

_ACCEPT = "If that is meant, save the baseline again from a run of the whole matrix."


def nothing_gone(cell: Cell, checks: Collection[str]) -> Evidence:
    """The matrix still has the cell, with each check that it passed. `checks` are those that it has now."""
    passed = (cell.recorded or {})["checks"]
    problems = []
    if cell.gone:
        problems.append(f"{cell.id} is in the baseline, and has gone from the matrix. {_ACCEPT}")
    if gone := sorted(set(passed) - set(checks)):
        problems.append(f"{', '.join(gone)} passed in the baseline, and has gone from the matrix. {_ACCEPT}")
    for known in cell.model.known_failures:
        if known.target == cell.target.name and known.check in passed:
            problems.append(f"{known.check} passed in the baseline, and is now a known failure. {_ACCEPT}")
    return Evidence(1 + len(passed), problems[:1])


def same_signature(setup: ArtifactSetup, answers: Answers) -> Evidence:
    """The artifact has the graphs, ports and labels that it had, and no new limit."""
    old: Mapping[str, Sequence[str]] = setup.baseline["signature"]
    new = snapshot.signature(setup)
    may_gain = setup.baseline.get("may_gain", ())
    problems = [f"It has a new limit: {note}." for note in new["limits"] if not _was_limited(note, old["limits"])]
    for part in {**old, **new}:
        if part == "limits":
            continue
        before, after = old.get(part, []), new.get(part, [])
        problems += [f"The {part} have lost {line}." for line in before if line not in after]
        for line in after:
            port = line.partition(" ")[0]
            if line not in before and port not in may_gain:
                problems.append(f"The {part} have gained {line}.")
    return Evidence.of_problems(sum(len(lines) for lines in old.values()), problems)


def _was_limited(note: str, earlier: Sequence[str]) -> bool:
    """Return whether the baseline had the same limit, or a lower one of its kind."""
    if note in earlier:
        return True
    kind, _, size = note.partition(" up to ")
    return bool(size) and any(each.startswith(kind) and int(each.split()[-1]) < int(size) for each in earlier)
