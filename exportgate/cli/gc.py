"""`exportgate gc`: removes what the store made and no longer needs, and nothing else."""

import contextlib
import re
import shutil
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping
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


def prune(store: Store, baselines: list[Path], dry_run: bool) -> list[str]:
    """Lines that say what went. `baselines` keep their builds, as do those that were saved or used with this store."""
    if not (store.root / ".store").is_dir():
        raise MatrixError(f"{store.root} is not a store. Name one with --store=DIR.")
    try:
        with mended(store.in_use()).write_lock(timeout=2):
            needed = _needed(store, baselines)
            entries = [path for area in ("objects", "answers", "drafts") for path in store.area(area).iterdir()]
            # A draft is left by a run that was killed, and a name that is no key is not ours.
            ours = [path for path in entries if _KEY.fullmatch(path.name) or path.parent.name == "drafts"]
            spare = [path for path in ours if f"{path.parent.name}/{path.name}" not in needed]
            freed = _bytes(ours, set()) - _bytes([path for path in ours if path not in spare], set())
            lines = list(_breakdown(ours, needed)) if dry_run else []
            for path in spare if not dry_run else ():
                # Out of sight first, so that an interruption leaves no part of an object under its name.
                doomed = path.replace(store.area("drafts") / f"{path.parent.name}-{path.name}")
                shutil.rmtree(doomed) if doomed.is_dir() else doomed.unlink()
    except Timeout:
        raise GateError(f"A run is using {store.root}. Try again when it has ended.") from None
    except (OSError, sqlite3.Error) as error:
        raise GateError(f"Cannot prune {store.root}: {error}. {disk_cure(error, '--store')}") from None
    verb = "Would remove" if dry_run else "Removed"
    return [*lines, f"{verb} {len(spare)} of the store's {len(ours)} entries, {freed / 1e6:,.1f} MB."]


def _needed(store: Store, baselines: list[Path]) -> dict[str, str]:
    """The entries that stay, each with the first reason."""
    builds = {
        link.readlink().name: f"the build behind {link.relative_to(store.root).as_posix()}"
        for link in sorted(store.root.glob("*/*"))
        if link.is_symlink()
    }
    named = ((key, file) for file in baselines for key in build_keys(read_baseline(file)))
    for key, file in (*_pinned(store), *named):
        builds.setdefault(key, f"a build in the baseline {file}")
    needed = {f"objects/{key}": why for key, why in builds.items()}
    ledgers = [Ledger(store, f.parent.name, f.stem) for f in sorted(store.area("verdicts").glob("*/[!.]*.json"))]
    for ledger in ledgers:
        for key, what in ledger.kept_builds().items():
            needed.setdefault(f"objects/{key}", f"{what} of {ledger.model}/{ledger.target}")
    for ledger in ledgers:
        kept = {*builds, *ledger.kept_builds(), FOREIGN}
        for entry in (entry for key, entries in ledger.needs().items() if key in kept for entry in entries):
            needed.setdefault(entry, f"{_kind(store.root / '.store' / entry)} that a rerun of {ledger.model} reuses")
    return needed


def _kind(entry: Path) -> str:
    if entry.parent.name != "objects":
        return "the reference's answers" if entry.parent.name == "answers" else "what a killed run left"
    return (
        "exports"
        if (entry / README).exists() or any(entry.glob("*.onnx_data"))
        else "checkpoints, traces and calibrations"
    )


def _breakdown(ours: list[Path], needed: Mapping[str, str]) -> Iterator[str]:
    """A file that several entries share counts where it stays."""
    groups, seen = defaultdict[tuple[str, str], list[Path]](list), set[int]()
    for path in ours:
        why = needed.get(f"{path.parent.name}/{path.name}")
        groups[("stays", why) if why else ("goes", f"{_kind(path)}, which nothing needs now")].append(path)
    sizes = {key: _bytes(groups[key], seen) for key in sorted(groups, key=_precedence)}
    for fate, why in sorted(sizes, key=lambda key: (key[0] == "goes", -sizes[key])):
        yield f"{sizes[fate, why] / 1e6:>10,.1f} MB  {fate:<5}  {one_line(why)}"


def _precedence(group: tuple[str, str]) -> tuple[bool, ...]:
    fate, why = group
    return fate == "goes", "rerun" in why, "behind" not in why


def _pinned(store: Store) -> Iterator[tuple[str, Path]]:
    for file in store.area("baselines").glob("[!.]*.json"):
        note = PIN.read(file)
        if (baseline := Path(note["baseline"])).exists():
            yield from ((key, baseline) for key in note["keys"])
            with contextlib.suppress(MatrixError):
                yield from ((key, baseline) for key in build_keys(read_baseline(baseline)))


def _bytes(paths: list[Path], seen: set[int]) -> int:
    """Return the size of the files that are not `seen` yet, and add them to it. Links to one copy count once."""
    stats = (file.stat() for path in paths for file in (path, *path.rglob("*")) if file.is_file())
    sizes = {stat.st_ino: stat.st_size for stat in stats if stat.st_ino not in seen}
    seen.update(sizes)
    return sum(sizes.values())
