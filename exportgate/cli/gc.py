"""`exportgate gc`: removes what the store made and no longer needs, and nothing else.

An entry is a folder or file in one of the store's areas. It is named as a ledger names it, such as "objects/KEY".
"""

import contextlib
import re
import shutil
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from filelock import Timeout

from exportgate.core.errors import GateError, MatrixError, disk_cure
from exportgate.core.escaping import one_line
from exportgate.core.locks import mended
from exportgate.make.folders.readme import README
from exportgate.reports.baseline import PIN, build_keys, read_baseline
from exportgate.store.ledger import FOREIGN, Ledger
from exportgate.store.objects import Store

_KEY = re.compile(r"[0-9a-f]{24}")
_LOCK_WAIT_SECONDS = 2


class _Need(IntEnum):
    """How strongly an entry is needed. A file that several entries share counts under the strongest."""

    LINKED = 0
    KEPT = 1
    REUSED = 2
    NONE = 3


@dataclass(frozen=True)
class _Fate:
    """Whether an entry stays, with the reason in words."""

    need: _Need
    reason: str

    @property
    def goes(self) -> bool:
        return self.need is _Need.NONE


def prune(store: Store, baselines: list[Path], dry_run: bool) -> list[str]:
    """Remove the entries that nothing needs, and return the lines that say what went.

    `baselines` keep their builds, as do the baselines that were saved or used with this store.
    """
    if not (store.root / ".store").is_dir():
        raise MatrixError(f"{store.root} is not a store. Name one with --store=DIR.")
    try:
        with mended(store.in_use()).write_lock(timeout=_LOCK_WAIT_SECONDS):
            return _prune_while_locked(store, baselines, dry_run)
    except Timeout:
        raise GateError(f"A run is using {store.root}. Try again when it has ended.") from None
    except (OSError, sqlite3.Error) as error:
        raise GateError(f"Cannot prune {store.root}: {error}. {disk_cure(error, '--store')}") from None


def _prune_while_locked(store: Store, baselines: Sequence[Path], dry_run: bool) -> list[str]:
    needed = _needed_entries(store, baselines)
    entries = _our_entries(store)
    staying = [entry for entry in entries if _name(entry) in needed]
    going = [entry for entry in entries if _name(entry) not in needed]
    freed = _new_bytes(entries, set()) - _new_bytes(staying, set())
    total = f"{len(going)} of the store's {len(entries)} entries, {freed / 1e6:,.1f} MB."
    if dry_run:
        return [*_breakdown(entries, needed), f"Would remove {total}"]
    for entry in going:
        _remove(entry, store)
    return [f"Removed {total}"]


def _our_entries(store: Store) -> list[Path]:
    entries = []
    for area in ("objects", "answers", "kernels"):
        # A name that is no key is not ours.
        entries += [path for path in store.area(area).iterdir() if _KEY.fullmatch(path.name)]
    # A draft is left by a run that was killed.
    entries += store.area("drafts").iterdir()
    return entries


def _name(entry: Path) -> str:
    return f"{entry.parent.name}/{entry.name}"


def _remove(entry: Path, store: Store) -> None:
    # It is moved out of sight first, so that an interruption leaves no part of an object under its name.
    moved = entry.replace(store.area("drafts") / f"{entry.parent.name}-{entry.name}")
    if moved.is_dir():
        shutil.rmtree(moved)
    else:
        moved.unlink()


def _needed_entries(store: Store, baselines: Sequence[Path]) -> dict[str, _Fate]:
    """Return the entries that stay, by name, each with the first reason."""
    builds = _linked_and_baseline_builds(store, baselines)
    needed = {f"objects/{key}": fate for key, fate in builds.items()}
    ledgers = _ledgers(store)
    for ledger in ledgers:
        for key, what in ledger.kept_builds().items():
            needed.setdefault(f"objects/{key}", _Fate(_Need.KEPT, f"{what} of {ledger.model}/{ledger.target}"))
    for ledger in ledgers:
        kept_keys = {*builds, *ledger.kept_builds(), FOREIGN}
        for key, names in ledger.needs().items():
            if key not in kept_keys:
                continue
            for name in names:
                kind = _kind_in_words(store.root / ".store" / name)
                needed.setdefault(name, _Fate(_Need.REUSED, f"{kind} that a rerun of {ledger.model} reuses"))
    return needed


def _linked_and_baseline_builds(store: Store, baselines: Sequence[Path]) -> dict[str, _Fate]:
    """Return the builds that a link or a baseline refers to, by key."""
    builds = {}
    for link in sorted(store.root.glob("*/*")):
        if link.is_symlink():
            cell_id = link.relative_to(store.root).as_posix()
            builds[link.readlink().name] = _Fate(_Need.LINKED, f"the build behind {cell_id}")
    keys_by_baseline = _pinned_baselines(store)
    keys_by_baseline += [(file, build_keys(read_baseline(file))) for file in baselines]
    for file, keys in keys_by_baseline:
        for key in keys:
            builds.setdefault(key, _Fate(_Need.KEPT, f"a build in the baseline {file}"))
    return builds


def _pinned_baselines(store: Store) -> list[tuple[Path, list[str]]]:
    """Return each baseline that was used with this store and still exists, with the keys of its builds."""
    pinned = []
    # A name that starts with a dot is that of a file which is still being written.
    for file in store.area("baselines").glob("[!.]*.json"):
        note = PIN.read(file)
        baseline = Path(note["baseline"])
        if not baseline.exists():
            continue
        keys = list(note["keys"])
        # The baseline may have changed since the note was made, as on another branch.
        with contextlib.suppress(MatrixError):
            keys += build_keys(read_baseline(baseline))
        pinned.append((baseline, keys))
    return pinned


def _ledgers(store: Store) -> list[Ledger]:
    files = sorted(store.area("verdicts").glob("*/[!.]*.json"))
    return [Ledger(store, model=file.parent.name, target=file.stem) for file in files]


def _kind_in_words(entry: Path) -> str:
    area = entry.parent.name
    if area == "answers":
        return "the reference's answers"
    if area == "kernels":
        return "kernels that TensorRT compiled"
    if area != "objects":
        return "what a killed run left"
    if (entry / README).exists() or any(entry.glob("*.onnx_data")):
        return "exports"
    return "checkpoints, traces and calibrations"


def _breakdown(entries: Sequence[Path], needed: Mapping[str, _Fate]) -> Iterator[str]:
    """Yield the size of the entries that stay or go for each reason: those that stay first, and the largest first."""
    groups = defaultdict[_Fate, list[Path]](list)
    for entry in entries:
        fate = needed.get(_name(entry)) or _Fate(_Need.NONE, f"{_kind_in_words(entry)}, which nothing needs now")
        groups[fate].append(entry)
    sizes = {}
    counted_inodes = set[int]()
    for fate in sorted(groups, key=lambda fate: fate.need):
        sizes[fate] = _new_bytes(groups[fate], counted_inodes)
    for fate in sorted(sizes, key=lambda fate: (fate.goes, -sizes[fate])):
        verb = "goes" if fate.goes else "stays"
        yield f"{sizes[fate] / 1e6:>10,.1f} MB  {verb:<5}  {one_line(fate.reason)}"


def _new_bytes(entries: Sequence[Path], counted_inodes: set[int]) -> int:
    """Return the size of the files that are not counted yet, and mark them counted. Links to one copy count once."""
    total = 0
    for entry in entries:
        for file in (entry, *entry.rglob("*")):
            if not file.is_file():
                continue
            status = file.stat()
            if status.st_ino not in counted_inodes:
                counted_inodes.add(status.st_ino)
                total += status.st_size
    return total
