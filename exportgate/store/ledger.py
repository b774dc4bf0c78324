"""What the checks found on each of a cell's builds, and the link artifacts/MODEL/TARGET to the best of them."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from exportgate.core.errors import GateError
from exportgate.core.files import replacing
from exportgate.store.ledger_file import Build, CellRecord, read_ledger, write_ledger
from exportgate.store.objects import Store
from exportgate.verdict.decision import Verdict, decide
from exportgate.verdict.linking import accumulate, choose_link, timing_aside
from exportgate.verdict.outcome import Outcome, Status

# What an export made elsewhere has in place of a key.
FOREIGN = "elsewhere"
# The outcome that marks a build whose first run was interrupted, until a run on it ends. It is of no real check.
_INTERRUPTED = Outcome("the run", "artifact", Status.ERROR)


@dataclass(frozen=True)
class RunSummary:
    """What one run found on a build."""

    # One for each check that the cell has, whether it ran or not.
    outcomes: Sequence[Outcome]
    # The entries of the store that checking it took.
    needs: Sequence[str] = ()
    # False while the run goes on, and if it was interrupted.
    finished: bool = True
    # Whether an outcome from an earlier run no longer counts.
    outdated: Callable[[Outcome], bool] = lambda outcome: False


@dataclass(frozen=True)
class Ledger:
    """The record of one cell's builds. Each method reads its file afresh, under a lock."""

    store: Store
    model: str
    target: str

    @property
    def link(self) -> Path:
        """The path artifacts/MODEL/TARGET, whether or not there is a link yet."""
        return self.store.root / self.model / self.target

    def require_free_link(self) -> None:
        """Raise GateError if something of the user's lies where the link would go."""
        if self.link.exists() and not self.link.is_symlink():
            raise GateError(f"{self.link} exists and exportgate did not make it. Move it, or choose another --store.")

    def linked_key(self) -> str | None:
        """Return the key of the build that the link leads to, or None if there is no link."""
        return self.link.readlink().name if self.link.is_symlink() else None

    def record(self, key: str, run: RunSummary) -> None:
        """Add a run's outcomes to a build's, write the verdict into its manifest, and move the link if that is due."""
        with self._open() as record:
            # The build that was checked last is the last in the file.
            earlier = record.builds.pop(key, None)
            needs = {*run.needs, *(earlier.needs if earlier else ())}
            record.builds[key] = Build(_outcomes_after(run, earlier), sorted(needs))
            self._write_manifest(key, decide(record.builds[key].outcomes))
        # The ledger is on disk before the link moves, so a run that is killed here loses no failure.
        with self._open() as record:
            self._point_at(choose_link(self._in_store(record), self.linked_key()))

    def record_foreign(self, needs: Sequence[str], paths: Mapping[str, Path]) -> None:
        """Note what checking a server or an export made elsewhere took, and where any files lie, by their digest."""
        with self._open() as record:
            record.foreign_needs = sorted(needs)
            record.foreign_paths.update({digest: str(path) for digest, path in paths.items()})

    def foreign_path(self, digest: str) -> Path | None:
        """Return where an export made elsewhere was last seen. A baseline holds no absolute path to find it by."""
        with self._open() as record:
            return Path(record.foreign_paths[digest]) if digest in record.foreign_paths else None

    def outcomes(self) -> dict[str, list[Outcome]]:
        """Return each build's outcomes over all the runs on it, by its key. The newest build is last."""
        with self._open() as record:
            return {key: build.outcomes for key, build in record.builds.items()}

    def needs(self) -> dict[str, list[str]]:
        """Return the entries of the store that checking a build again would take, by its key."""
        with self._open() as record:
            needs_of_builds = {key: build.needs for key, build in record.builds.items()}
            return {FOREIGN: record.foreign_needs, **needs_of_builds}

    def kept_builds(self) -> dict[str, str]:
        """Return the builds that `gc` keeps beside the linked one, each with a phrase that says what it is."""
        with self._open() as record:
            builds = self._in_store(record)
        if not builds:
            return {}
        kept = {}
        newest = list(builds)[-1]
        # Deleting the link is how a user lets go of a cell's builds. A cell that has only failed never had one.
        is_wanted = self.linked_key() is not None
        if is_wanted or decide(builds[newest]).failed:
            kept[newest] = "the newest, unproven build"
        proven = [key for key, outcomes in builds.items() if timing_aside(outcomes).proven]
        if is_wanted and proven:
            kept[proven[-1]] = "the last proven build"
        return kept

    def _in_store(self, record: CellRecord) -> dict[str, list[Outcome]]:
        """Return the outcomes of each build that `gc` has not removed."""
        objects = self.store.area("objects")
        return {key: build.outcomes for key, build in record.builds.items() if (objects / key).is_dir()}

    @contextmanager
    def _open(self) -> Iterator[CellRecord]:
        """Yield the record, and write it back if the block changes it."""
        file = self.store.area("verdicts") / self.model / f"{self.target}.json"
        file.parent.mkdir(exist_ok=True)
        with FileLock(file.with_suffix(".lock")):
            record = read_ledger(file, self.store) if file.exists() else CellRecord()
            before = deepcopy(record)
            yield record
            # Dicts are equal in any order, and here the order says which build is the newest.
            is_reordered = list(record.builds) != list(before.builds)
            if record != before or is_reordered:
                write_ledger(file, record)

    def _write_manifest(self, key: str, verdict: Verdict) -> None:
        entry = {
            "verdict": verdict.result.value,
            "passed": verdict.passed,
            "proven": verdict.proven,
            "complete": not verdict.not_run,
            "not_run": list(verdict.not_run),
            "not_checked": list(verdict.not_checked),
        }

        def change(manifest: Mapping[str, Any]) -> dict[str, Any]:
            # Several cells may share one build.
            verdicts = dict(manifest.get("verdicts", {}))
            verdicts[f"{self.model}/{self.target}"] = entry
            return {"verdicts": verdicts}

        self.store.annotate(key, change)

    def _point_at(self, key: str | None) -> None:
        if key is None:
            self.link.unlink(missing_ok=True)
            return
        build = self.store.area("objects") / key
        with replacing(self.link) as temporary:
            temporary.symlink_to(os.path.relpath(build, self.link.parent), target_is_directory=True)


def _outcomes_after(run: RunSummary, earlier: Build | None) -> list[Outcome]:
    """Return a build's outcomes, with those of one more run added."""
    if earlier is None:
        outcomes = accumulate([], run.outcomes)
        return outcomes if run.finished else [*outcomes, _INTERRUPTED]
    standing = [outcome for outcome in earlier.outcomes if not run.outdated(outcome)]
    if run.finished:
        standing = [outcome for outcome in standing if outcome.check != _INTERRUPTED.check]
    return accumulate(standing, run.outcomes)
