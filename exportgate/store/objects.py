"""Immutable objects, such as exports and miniatures. Each is a folder, keyed by everything that went into it."""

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
# Objects that have equal files with this suffix keep one copy between them.
_WEIGHTS_SUFFIX = ".onnx_data"


class _FileEntry(TypedDict):
    bytes: int
    sha256: str


class Manifest(TypedDict):
    """The keys of an object's manifest.json whose types we rely on."""

    files: dict[str, _FileEntry]
    needs: NotRequired[list[str]]
    plan: NotRequired[QuantisationPlan]
    # By cell id.
    verdicts: NotRequired[dict[str, dict[str, Any]]]
    card: NotRequired[dict[str, str]]


_MANIFEST_RECORD = RecordType(Manifest, name="manifest", newest=FORMAT, cure="Run again, and it is made anew.")


@dataclass(frozen=True)
class Stored:
    """An object in the store."""

    key: str
    path: Path
    # Whether it was there already.
    reused: bool
    # Each file's SHA-256, by its name.
    digests: Mapping[str, str]
    # The other entries of the store that making it, or finding it there, takes. `gc` keeps them with it.
    needs: Sequence[str] = ()
    plan: QuantisationPlan | None = None


@dataclass(frozen=True)
class Store:
    """The folder that `--store` names. Several processes and runs may use it at once."""

    root: Path

    def area(self, name: str) -> Path:
        """Return one of the store's own folders, having made it. They hide under a name that no model can have."""
        path = self.root / ".store" / name
        make_ignored(self.root)
        path.mkdir(parents=True, exist_ok=True)
        return path

    def in_use(self) -> ReadWriteLock:
        """Return the lock that runs hold for reading, and `gc` for writing."""
        return ReadWriteLock(self.area("") / "in-use.lock")

    def manifest(self, key: str) -> Manifest:
        """Return an object's manifest."""
        return _MANIFEST_RECORD.read(self._folder(key) / MANIFEST)

    def annotate(self, key: str, change: Callable[[Manifest], dict[str, Any]]) -> dict[str, Any]:
        """Set the keys that `change` returns in an object's manifest, and return the whole.

        Only an object's manifest and its model card may change.
        """
        with self._lock(key):
            manifest = self.manifest(key)
            changed = {**manifest, **change(manifest)}
            if changed != manifest:
                write_json(self._folder(key) / MANIFEST, changed)
        return changed

    def rewrite(self, key: str, name: str, text: str) -> None:
        """Replace an object's model card, and its entry in the manifest."""
        file = self._folder(key) / name
        with self._lock(key):
            if file.read_text(encoding="utf-8") == text:
                return
            manifest = self.manifest(key)
            write_text(file, text)
            manifest["files"][name] = _file_entry(file)
            write_json(self._folder(key) / MANIFEST, manifest)

    def obtain(
        self,
        recipe: Mapping[str, Any],
        build: Callable[[Path], None],
        tell: Callable[[str], None],
        about: Mapping[str, Any] | None = None,
    ) -> Stored:
        """Return the object that `recipe` describes. If it is absent or damaged, `build` first fills a folder with it.

        `about` goes into the manifest, but is not part of the key. It is read after `build`, which may add to it.
        """
        key = value_digest({"format": FORMAT, **recipe})
        folder = self._folder(key)
        with self._lock(key):
            if folder.exists():
                damaged = _damaged_file(folder)
                if damaged is None:
                    return _open_object(folder, reused=True)
                tell(f"{damaged} has changed in the store, so it is made again")
            self._make(key, recipe, build, about)
        return _open_object(folder, reused=False)

    def _folder(self, key: str) -> Path:
        return self.area("objects") / key

    def _lock(self, key: str) -> FileLock:
        return FileLock(self.area("locks") / key)

    def _make(
        self, key: str, recipe: Mapping[str, Any], build: Callable[[Path], None], about: Mapping[str, Any] | None
    ) -> None:
        """Build an object in a draft folder and then rename that, so that it is whole or absent."""
        draft = self.area("drafts") / key
        # The lock is ours, so whatever has this name was left by a run that was killed.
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
            shutil.rmtree(self._folder(key), ignore_errors=True)
            draft.rename(self._folder(key))
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _share_weights(self, draft: Path, key: str, files: Mapping[str, _FileEntry]) -> None:
        """Where another object has the same weight file, as a model's variants do, make both links to one copy."""
        for name, entry in files.items():
            if not name.endswith(_WEIGHTS_SUFFIX):
                continue
            note = self.area("weights") / f"{entry['sha256']}.json"
            if not self._link_to_holder(draft / name, entry["sha256"], note):
                write_json(note, {"format": FORMAT, "holder": f"{key}/{name}"})

    def _link_to_holder(self, file: Path, digest: str, note: Path) -> bool:
        """Replace a file with a hard link to the equal one that `note` names. Return whether that could be done."""
        try:
            holder = self.area("objects") / json.loads(note.read_bytes())["holder"]
            if file_digest(holder) != digest:
                return False
            with replacing(file) as link:
                link.hardlink_to(holder)
        except (OSError, ValueError, KeyError, TypeError):
            # There is no such file yet, or this file system has no hard links.
            return False
        return True


def _open_object(folder: Path, reused: bool) -> Stored:
    manifest = _MANIFEST_RECORD.read(folder / MANIFEST)
    return Stored(
        key=folder.name,
        path=folder,
        reused=reused,
        digests={name: entry["sha256"] for name, entry in manifest["files"].items()},
        needs=manifest.get("needs", ()),
        plan=msgspec.convert(manifest["plan"], QuantisationPlan) if "plan" in manifest else None,
    )


def _file_entry(file: Path) -> _FileEntry:
    return {"bytes": file.stat().st_size, "sha256": file_digest(file)}


def _inventory(folder: Path) -> dict[str, _FileEntry]:
    """Return the entry for each file in a folder, at any depth, but for the manifest itself."""
    entries = {}
    for file in sorted(folder.rglob("*")):
        if file.is_file() and file != folder / MANIFEST:
            entries[file.relative_to(folder).as_posix()] = _file_entry(file)
    return entries


def _damaged_file(folder: Path) -> str | None:
    """Return the name of the first file that is not as the object's manifest says, if there is one."""
    try:
        recorded = _MANIFEST_RECORD.read(folder / MANIFEST)["files"]
    except GateError:
        return MANIFEST
    actual = _inventory(folder)
    for name, entry in recorded.items():
        if actual.get(name) != entry:
            return name
    return None
