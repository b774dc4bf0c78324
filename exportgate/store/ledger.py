"""The verdicts on a cell's builds, and the link that leads to the newest build that is proven."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from filelock import FileLock

from exportgate.core.errors import GateError
from exportgate.core.files import replacing, write_json
from exportgate.store.objects import Store
from exportgate.store.records import RecordType

FORMAT = 1
# What an export made elsewhere has in place of a key.
FOREIGN = "elsewhere"
_INTERRUPTED = "the run"


class _Verdicts(TypedDict, total=False):
    format: int
    builds: dict[str, dict[str, str]]
    needs: dict[str, list[str]]


_VERDICTS = RecordType(_Verdicts, "ledger", FORMAT, "Delete it, and run all of this cell's checks again.")


@dataclass(frozen=True)
class RunSummary:
    """What a run knows of a build, beside its verdicts."""

    # The checks that make it complete, and the entries of the store that checking it took.
    expected: Sequence[str] = ()
    needs: Sequence[str] = ()
    finished: bool = True
    # Whether an earlier verdict no longer counts.
    outdated: Callable[[str], bool] = lambda name: False


@dataclass(frozen=True)
class Ledger:
    store: Store
    model: str
    target: str

    @property
    def link(self) -> Path:
        return self.store.root / self.model / self.target

    def require_free_link(self) -> None:
        if self.link.exists() and not self.link.is_symlink():
            raise GateError(f"{self.link} exists and exportgate did not make it. Move it, or choose another --store.")

    def record(self, key: str, statuses: Mapping[str, str], round: RunSummary) -> None:
        """Add verdicts to a build. Checks that did not run keep their last one, so a partial run erases no failure."""
        with self._open() as ledger:
            builds, needs = ledger["builds"], ledger["needs"]
            new = key not in builds
            checks = {name: status for name, status in builds.pop(key, {}).items() if not round.outdated(name)}
            # A check that could not run this time says nothing new about the same bytes.
            settled = not new and is_sound(checks) and not _not_run(checks, round.expected)
            for name, status in statuses.items():
                unknown = status == "error" and (settled or name in checks)
                if not unknown and (status, checks.get(name)) != ("inconclusive", "failed"):
                    checks[name] = status
            if round.finished:
                checks.pop(_INTERRUPTED, None)
            elif new:
                checks[_INTERRUPTED] = "error"
            builds[key], needs[key] = checks, sorted({*needs.get(key, ()), *round.needs})
            self._tell_manifest(key, checks, round.expected)
        with self._open() as ledger:
            builds, objects = ledger["builds"], self.store.area("objects")
            ranked = [name for good in (_is_proven, is_sound) for name in reversed(builds) if good(builds[name])]
            self._point_at(next((objects / name for name in ranked if (objects / name).is_dir()), None))

    def record_foreign(self, needs: Sequence[str]) -> None:
        with self._open() as ledger:
            ledger["needs"][FOREIGN] = sorted(needs)

    def builds(self) -> dict[str, dict[str, str]]:
        """The verdicts on each, the newest build last."""
        with self._open() as ledger:
            return dict(ledger["builds"])

    def needs(self) -> dict[str, list[str]]:
        """By build: the entries of the store that checking it again would take."""
        with self._open() as ledger:
            return dict(ledger["needs"])

    def current(self) -> list[str]:
        """The build that the link leads to, and the newest if that is another, since a report points at it."""
        linked = [self.link.readlink().name] if self.link.is_symlink() else []
        newest = [key for key, checks in list(self.builds().items())[-1:] if linked or not is_sound(checks)]
        return [*linked, *newest, FOREIGN]

    @contextmanager
    def _open(self) -> Iterator[_Verdicts]:
        file = self.store.area("verdicts") / self.model / f"{self.target}.json"
        file.parent.mkdir(exist_ok=True)
        with FileLock(file.with_suffix(".lock")):
            ledger: _Verdicts = {"format": FORMAT, "builds": {}, "needs": {}}
            ledger |= _VERDICTS.read(file) if file.exists() else {}
            before = json.dumps(ledger)
            yield ledger
            if json.dumps(ledger) != before:
                write_json(file, ledger)

    def _tell_manifest(self, key: str, checks: Mapping[str, str], expected: Sequence[str]) -> None:
        missing = _not_run(checks, expected)
        verdict = {"complete": bool(expected) and not missing, "passed": _is_proven(checks), "not_run": missing}

        def change(manifest: Mapping[str, Any]) -> dict[str, Any]:
            return {"verdicts": {**manifest.get("verdicts", {}), f"{self.model}/{self.target}": verdict}}

        self.store.annotate(key, change)

    def _point_at(self, build: Path | None) -> None:
        if build is None:
            self.link.unlink(missing_ok=True)
            return
        with replacing(self.link) as temporary:
            temporary.symlink_to(os.path.relpath(build, self.link.parent), target_is_directory=True)


def is_sound(checks: Mapping[str, str]) -> bool:
    return not {"failed", "error"} & set(checks.values())


def _is_proven(checks: Mapping[str, str]) -> bool:
    return is_sound(checks) and "passed" in checks.values()


def _not_run(checks: Mapping[str, str], expected: Sequence[str]) -> list[str]:
    ran = {name.partition(" ")[0] for name, status in checks.items() if status != "error"}
    return [name for name in expected if name not in ran]
