"""From a source to a checkpoint on this machine."""

from dataclasses import replace
from pathlib import Path

from exportgate.core import libraries
from exportgate.core.digests import code_digest, value_digest
from exportgate.core.errors import GateError
from exportgate.matrix.schema import Source
from exportgate.sources import hub, quantised
from exportgate.sources.checkpoint import Checkpoint, digest_files, digest_parts
from exportgate.sources.quantised.declared import Settings, declared, method_of
from exportgate.store.objects import Store
from exportgate.tasks.unsupported import explaining
from exportgate.workers.worker import WorkerLauncher


def resolve(source: Source, task: str | None, store: Store, launcher: WorkerLauncher) -> Checkpoint:
    if source.miniature:
        with explaining(source.miniature, task):
            folder = _miniature(source.miniature, task, store, launcher)
    elif source.hub_id:
        folder = _fetch(source.hub_id, source, launcher)
    else:
        assert source.folder is not None
        folder = source.folder
    files = digest_files(folder, source.trust_remote_code, everything=bool(source.model_class))
    digest = value_digest(files)
    if source.model_class:
        digest = value_digest([digest, launcher.run("finding the model's class", _class_digest, source.model_class)])
    commit = source.hub_id and folder.name
    found = Checkpoint(folder, digest, source.trust_remote_code, source.model_class, commit, parts=digest_parts(files))
    settings = declared(folder)
    return _dequantised(found, list(files), settings, store, launcher) if settings else found


def _dequantised(
    source: Checkpoint, files: list[str], settings: Settings, store: Store, launcher: WorkerLauncher
) -> Checkpoint:
    def build(folder: Path) -> None:
        launcher.tell(f"dequantising from {method_of(settings)}")
        launcher.run("dequantising the checkpoint", _write_dequantised, source.folder, files, settings, folder)

    code = code_digest(Path(quantised.__file__).with_name("copying.py"))
    recipe = {"dequantised": source.digest, "code": code, "libraries": libraries.versions(libraries.CORE)}
    copy = store.obtain(recipe, build, launcher.tell)
    digest = value_digest([source.digest, copy.digests])
    return replace(source, folder=copy.path, digest=digest, dequantised=method_of(settings))


def _fetch(repo: str, source: Source, launcher: WorkerLauncher) -> Path:
    snapshot = launcher.run("asking the hub", hub.plan, repo, source.revision, source.trust_remote_code)
    if isinstance(snapshot, Path):
        launcher.tell(f"the hub was not reached, so {repo} is the cached commit {snapshot.name[:10]}")
        return snapshot
    if not snapshot.files:
        raise GateError(f"{repo} holds no weights and no config. Give the id of a transformers checkpoint.")
    done, total = 0, sum(snapshot.absent.values())
    for name, size in snapshot.absent.items():
        if size > 1e7:
            launcher.tell(f"downloading {name} of {repo} ({done / 1e6:,.0f} of {total / 1e6:,.0f} MB done)")
            launcher.run(f"downloading {name}", hub.download, repo, source.revision, (name,))
        done += size
    return launcher.run(f"downloading {repo}", hub.download, repo, source.revision, snapshot.files)


def _miniature(model_type: str, task: str | None, store: Store, launcher: WorkerLauncher) -> Path:
    def build(folder: Path) -> None:
        launcher.tell(f"making a miniature of {model_type}")
        launcher.run("making the miniature", _write_miniature, model_type, task, folder)

    code = code_digest(Path(__file__))
    recipe = {"miniature": model_type, "task": task, "code": code, "libraries": libraries.versions(libraries.CORE)}
    return store.obtain(recipe, build, launcher.tell).path


def _write_miniature(model_type: str, task: str | None, folder: Path) -> None:
    from exportgate.tasks.miniatures.weights import write_miniature

    write_miniature(model_type, task, folder)


def _write_dequantised(source: Path, files: list[str], settings: Settings, folder: Path) -> None:
    from exportgate.sources.quantised.copying import write_dequantised

    write_dequantised(source, files, settings, folder)


def _class_digest(path: str) -> str:
    from exportgate.sources.loading import class_digest

    return class_digest(path)
