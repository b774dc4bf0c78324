"""From a source to a checkpoint on this machine."""

from dataclasses import replace
from pathlib import Path

from exportgate.core import libraries
from exportgate.core.digests import code_digest, value_digest
from exportgate.core.errors import GateError, WorkerLost
from exportgate.matrix.locating import locate
from exportgate.matrix.schema import Source
from exportgate.run.adapters import merged
from exportgate.sources import hub, quantised
from exportgate.sources.adapter_files import adapter_settings, base_of, is_adapter, name_the_base
from exportgate.sources.checkpoint import SAME_AS, Checkpoint, digest_files, digest_parts, has_model_weights
from exportgate.sources.contents import by_contents
from exportgate.sources.hub_listing import stated_licence
from exportgate.sources.licences import licence_in
from exportgate.sources.quantised.declared import Settings, declared, method_of
from exportgate.store.objects import Store
from exportgate.tasks.unsupported import explaining
from exportgate.workers.worker import WorkerLauncher


def resolve(source: Source, task: str | None, store: Store, launcher: WorkerLauncher) -> Checkpoint:
    found = _resolve(source, task, store, launcher, notes := list[str]())
    return replace(found, notes=tuple(dict.fromkeys(notes)))


def _resolve(
    source: Source,
    task: str | None,
    store: Store,
    launcher: WorkerLauncher,
    notes: list[str],
    above: tuple[Path, ...] = (),
) -> Checkpoint:
    """`notes` is added to. `above` are the adapters that it is the base of."""
    if source.adapter:
        # What is wrong with an adapter is found before its base is downloaded.
        adapter_settings(folder := _folder(source.adapter, launcher, notes))
        base = _resolve(replace(source, adapter=None), task, store, launcher, notes)
        return merged(base, source, source.adapter, folder, store, launcher)
    if source.miniature:
        with explaining(source.miniature, task):
            return _whole(source, _miniature(source.miniature, task, store, launcher), store, launcher)
    if not is_adapter(folder := _folder(source, launcher, notes)):
        return _whole(source, folder, store, launcher)
    settings = adapter_settings(folder)
    if has_model_weights(file.name for file in folder.iterdir()):
        # As transformers loads such a folder.
        return merged(_whole(source, folder, store, launcher), source, source, folder, store, launcher)
    if folder.resolve() in above:
        raise GateError(f"{source} is its own base. {name_the_base(source)}")
    named = locate(*base_of(folder, settings), revision=settings.get("revision"))
    named = replace(named, trust_remote_code=source.trust_remote_code, model_class=source.model_class)
    try:
        base = _resolve(named, task, store, launcher, notes, (*above, folder.resolve()))
    except WorkerLost:
        raise
    except GateError as error:
        raise GateError(f"The adapter {source} names the base {named}. {error}\n{name_the_base(source)}") from None
    found = merged(base, named, source, folder, store, launcher)
    return replace(found, commit=source.hub_id and folder.name)


def stored_folders(checkpoint: Checkpoint, store: Store) -> list[str]:
    """The entries of the store that it is, or is made from."""
    own = [f"objects/{checkpoint.folder.name}"] * (checkpoint.folder.parent == store.area("objects"))
    return own + (stored_folders(checkpoint.adapter.base, store) if checkpoint.adapter else [])


def _folder(source: Source, launcher: WorkerLauncher, notes: list[str]) -> Path:
    if source.hub_id:
        return _fetch(source.hub_id, source, launcher, notes)
    assert source.folder is not None
    if not source.folder.is_dir():
        raise GateError(f"{source.folder} is not a folder. Give the folder that save_pretrained wrote, or a hub id.")
    return source.folder


def _whole(source: Source, folder: Path, store: Store, launcher: WorkerLauncher) -> Checkpoint:
    files = digest_files(folder, source.trust_remote_code, everything=bool(source.model_class))
    held = files if source.model_class else by_contents(folder, files)
    digest = value_digest(held)
    if source.model_class:
        digest = value_digest([digest, launcher.run("finding the model's class", _class_digest, source.model_class)])
    commit = source.hub_id and folder.name
    parts = (*digest_parts(files), *((SAME_AS[part], each) for part, each in digest_parts(held) if part in SAME_AS))
    found = Checkpoint(folder, digest, source.trust_remote_code, source.model_class, commit, parts=parts)
    found = replace(found, licence=(source.hub_id and stated_licence(source.hub_id, folder.name)) or licence_in(folder))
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


def _fetch(repo: str, source: Source, launcher: WorkerLauncher, notes: list[str]) -> Path:
    # A new interpreter is ready long before one that has PyTorch.
    launcher = replace(launcher, fresh=True)
    snapshot = launcher.run("asking the hub", hub.plan, repo, source.revision, source.trust_remote_code)
    notes += snapshot.notes
    for note in snapshot.notes:
        launcher.tell(note)
    done, total = 0, sum(snapshot.absent.values())
    for name, size in snapshot.absent.items():
        if size > 1e7:
            launcher.tell(f"downloading {name} of {repo} ({done / 1e6:,.0f} of {total / 1e6:,.0f} MB done)")
            launcher.run(f"downloading {name}", hub.download, snapshot, [name])
        done += size
    return launcher.run(f"downloading {repo}", hub.download, snapshot) if snapshot.absent else hub.download(snapshot)


def _miniature(model_type: str, task: str | None, store: Store, launcher: WorkerLauncher) -> Path:
    def build(folder: Path) -> None:
        launcher.tell(f"making a miniature of {model_type}")
        launcher.run("making the miniature", _write_miniature, model_type, task, folder)

    code = code_digest(Path(__file__))
    recipe = {"miniature": model_type, "task": task, "code": code, "libraries": libraries.versions(libraries.CORE)}
    return store.obtain(recipe, build, launcher.tell).path


def _write_miniature(model_type: str, task: str | None, folder: Path) -> None:
    from exportgate.miniatures.miniature import write_miniature

    write_miniature(model_type, task, folder)


def _write_dequantised(source: Path, files: list[str], settings: Settings, folder: Path) -> None:
    from exportgate.sources.quantised.copying import write_dequantised

    write_dequantised(source, files, settings, folder)


def _class_digest(path: str) -> str:
    from exportgate.sources.pretrained import class_digest

    return class_digest(path)
