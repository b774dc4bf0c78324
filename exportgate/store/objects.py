"""Immutable objects, keyed by everything that went into them."""

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import msgspec
from filelock import FileLock, ReadWriteLock

from exportgate.core.digests import file_digest, value_digest
from exportgate.core.errors import GateError
from exportgate.core.escaping import map_texts
from exportgate.core.files import make_ignored, replacing, write_json, write_text
from exportgate.core.private import public_path
from exportgate.core.quantisation_plan import QuantisationPlan
from exportgate.store.records import RecordType

FORMAT = 1
MANIFEST = "manifest.json"
_SHARED = ".onnx_data"


class _File(TypedDict):
    bytes: int
    sha256: str


class Manifest(TypedDict):
    files: dict[str, _File]
    needs: NotRequired[list[str]]
    plan: NotRequired[QuantisationPlan]
    verdicts: NotRequired[dict[str, dict[str, Any]]]
    card: NotRequired[dict[str, str]]


_MANIFEST = RecordType(Manifest, "manifest", FORMAT, "Run again, and it is made anew.")


@dataclass(frozen=True)
class Stored:
    key: str
    path: Path
    reused: bool
    # Each file's SHA-256, by its name.
    digests: Mapping[str, str]
    # The other entries of the store that making it, or finding it there, takes.
    needs: Sequence[str] = ()
    plan: QuantisationPlan | None = None


@dataclass(frozen=True)
class Store:
    root: Path

    def area(self, name: str) -> Path:
        """One of the store's own folders. They hide under a name that no model can have."""
        path = self.root / ".store" / name
        make_ignored(self.root)
        path.mkdir(parents=True, exist_ok=True)
        return path

    def in_use(self) -> ReadWriteLock:
        """Runs hold it for reading, and `gc` for writing."""
        return ReadWriteLock(self.area("") / "in-use.lock")

    def manifest(self, key: str) -> Manifest:
        return _MANIFEST.read(self.area("objects") / key / MANIFEST)

    def annotate(self, key: str, change: Callable[[Manifest], dict[str, Any]]) -> dict[str, Any]:
        """Add to an object's manifest. Only that and its model card may change."""
        file = self.area("objects") / key / MANIFEST
        with FileLock(self.area("locks") / key):
            manifest = _MANIFEST.read(file)
            if (changed := {**manifest, **change(manifest)}) != manifest:
                write_json(file, changed)
        return changed

    def rewrite(self, key: str, name: str, text: str) -> None:
        """A model card, with its entry in the manifest."""
        file = self.area("objects") / key / name
        with FileLock(self.area("locks") / key):
            if file.read_text(encoding="utf-8") != text:
                manifest = _MANIFEST.read(file.with_name(MANIFEST))
                write_text(file, text)
                manifest["files"][name] = {"bytes": file.stat().st_size, "sha256": file_digest(file)}
                write_json(file.with_name(MANIFEST), manifest)

    def obtain(
        self,
        recipe: Mapping[str, Any],
        build: Callable[[Path], None],
        tell: Callable[[str], None],
        about: Mapping[str, Any] | None = None,
    ) -> Stored:
        """The object that `recipe` describes, built first if need be. `about` is recorded, but not part of the key."""
        key = value_digest({"format": FORMAT, **recipe})
        path = self.area("objects") / key
        with FileLock(self.area("locks") / key):
            if path.exists():
                damaged = _damage(path)
                if damaged is None:
                    return _opened(path, reused=True)
                tell(f"{damaged} has changed in the store, so it is made again")
            # The lock is ours, so whatever has this name was left by a run that was killed.
            draft = self.area("drafts") / key
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            try:
                build(draft)
                created = datetime.now(UTC).isoformat(timespec="seconds")
                manifest = {"format": FORMAT, "key": key, "created": created, **(about or {}), "recipe": recipe}
                # An artifact's manifest is published with it, and an option may be a path.
                manifest = map_texts(manifest, public_path)
                files = _inventory(draft)
                write_json(draft / MANIFEST, {**manifest, "files": files})
                self._share_weights(draft, key, files)
                shutil.rmtree(path, ignore_errors=True)
                draft.rename(path)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        return _opened(path, reused=False)

    def _share_weights(self, draft: Path, key: str, files: Mapping[str, _File]) -> None:
        """Where another object has the same weight file, as a model's variants do, both become links to one copy."""
        for name in (name for name in files if name.endswith(_SHARED)):
            digest = files[name]["sha256"]
            note = self.area("weights") / f"{digest}.json"
            try:
                holder = self.area("objects") / json.loads(note.read_bytes())["holder"]
                if file_digest(holder) == digest:
                    with replacing(draft / name) as link:
                        link.hardlink_to(holder)
                    continue
            except (OSError, ValueError, KeyError, TypeError):
                # There is no such file yet, or this file system has no hard links.
                pass
            write_json(note, {"format": FORMAT, "holder": f"{key}/{name}"})


def _opened(path: Path, reused: bool) -> Stored:
    manifest = _MANIFEST.read(path / MANIFEST)
    digests = {name: entry["sha256"] for name, entry in manifest["files"].items()}
    plan = msgspec.convert(manifest["plan"], QuantisationPlan) if "plan" in manifest else None
    return Stored(path.name, path, reused, digests, manifest.get("needs", ()), plan)


def _inventory(folder: Path) -> dict[str, _File]:
    return {
        file.relative_to(folder).as_posix(): {"bytes": file.stat().st_size, "sha256": file_digest(file)}
        for file in sorted(folder.rglob("*"))
        if file.is_file() and file != folder / MANIFEST
    }


def _damage(folder: Path) -> str | None:
    """The name of a file that is not as its manifest says."""
    try:
        recorded = _MANIFEST.read(folder / MANIFEST)["files"]
    except GateError:
        return MANIFEST
    found = _inventory(folder)
    return next((name for name, entry in recorded.items() if found.get(name) != entry), None)
