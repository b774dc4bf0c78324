"""Turns a source into a checkpoint on this machine: it downloads it, makes its miniature, dequantises or merges it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from exportgate.core import libraries
from exportgate.core.digests import code_digest, value_digest
from exportgate.core.errors import GateError, WorkerLost
from exportgate.core.quantities import size_in_words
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

# A file of more bytes than this is downloaded by itself, with a line of progress.
_LARGE_FILE_BYTES = 10_000_000

# Is told how many parameters a model has before it is downloaded, and raises if it should not be.
VetDownload = Callable[[int], None]


def resolve(
    source: Source, task: str | None, store: Store, launcher: WorkerLauncher, vet: VetDownload | None = None
) -> Checkpoint:
    """Return the checkpoint that a source names, in a folder that transformers can load as it is."""
    resolver = _Resolver(task, store, launcher, vet)
    checkpoint = resolver.resolve(source)
    return replace(checkpoint, notes=tuple(dict.fromkeys(resolver.notes)))


def stored_folders(checkpoint: Checkpoint, store: Store) -> list[str]:
    """Return the entries of the store that a checkpoint is, or is made from."""
    entries = []
    if checkpoint.folder.parent == store.area("objects"):
        entries.append(f"objects/{checkpoint.folder.name}")
    if checkpoint.adapter:
        entries.extend(stored_folders(checkpoint.adapter.base, store))
    return entries


@dataclass(frozen=True)
class _Resolver:
    """Resolves one source, and the base of each adapter that it leads to."""

    task: str | None
    store: Store
    launcher: WorkerLauncher
    vet: VetDownload | None
    # What the report must say of the downloads so far, such as that a cached copy is unconfirmed.
    notes: list[str] = field(default_factory=list)

    def resolve(self, source: Source, adapters_above: tuple[Path, ...] = ()) -> Checkpoint:
        """Return a source's checkpoint. `adapters_above` are the folders of the adapters that it is the base of."""
        if source.adapter:
            return self._with_named_adapter(source, source.adapter)
        if source.miniature:
            with explaining(source.miniature, self.task):
                folder = _miniature(source.miniature, self.task, self.store, self.launcher)
                return self._full_model(source, folder)
        folder = self._folder(source)
        if is_adapter(folder):
            return self._adapter_on_its_own_base(source, folder, adapters_above)
        return self._full_model(source, folder)

    def _folder(self, source: Source) -> Path:
        if source.hub_id:
            return fetch_checkpoint(source, self.launcher, self.notes, self.vet)
        assert source.folder is not None
        if not source.folder.exists():
            raise GateError(
                f"There is no folder {source.folder}. Check the path; in CI, commit the folder or fetch it in an "
                "earlier step. If it is a model on the hub, write hf://OWNER/NAME."
            )
        if not source.folder.is_dir():
            raise GateError(
                f"{source.folder} is not a folder. Give the folder that save_pretrained wrote, or a hub id."
            )
        return source.folder

    def _with_named_adapter(self, source: Source, adapter: Source) -> Checkpoint:
        """Return a base model, merged with the adapter that the user has named beside it."""
        folder = self._folder(adapter)
        # This raises for what is wrong with the adapter, before its base is downloaded.
        adapter_settings(folder)
        base = self.resolve(replace(source, adapter=None))
        return merged(base, source, adapter, folder, self.store, self.launcher)

    def _adapter_on_its_own_base(self, source: Source, folder: Path, adapters_above: tuple[Path, ...]) -> Checkpoint:
        """Return a source that is itself an adapter, merged with the base that it holds or names."""
        settings = adapter_settings(folder)
        if has_model_weights(file.name for file in folder.iterdir()):
            # transformers takes the weights beside an adapter for its base.
            base = self._full_model(source, folder)
            return merged(base, source, source, folder, self.store, self.launcher)
        if folder.resolve() in adapters_above:
            raise GateError(f"{source} is its own base. {name_the_base(source)}")

        base_source = locate(*base_of(folder, settings), revision=settings.get("revision"))
        base_source = replace(base_source, trust_remote_code=source.trust_remote_code, model_class=source.model_class)
        try:
            base = self.resolve(base_source, (*adapters_above, folder.resolve()))
        except WorkerLost:
            raise
        except GateError as error:
            message = f"The adapter {source} names the base {base_source}. {error}\n{name_the_base(source)}"
            raise GateError(message) from None
        checkpoint = merged(base, base_source, source, folder, self.store, self.launcher)
        return replace(checkpoint, commit=_commit(source, folder))

    def _full_model(self, source: Source, folder: Path) -> Checkpoint:
        """Return the checkpoint in a folder that holds all of a model's weights, dequantised if they are quantised."""
        file_digests = digest_files(folder, source.trust_remote_code, everything=bool(source.model_class))
        if source.model_class:
            # A class of the user's own may read any file in any way, so every byte counts, and so does its code.
            content_digests = file_digests
            class_digest = self.launcher.run("finding the model's class", _class_digest, source.model_class)
            digest = value_digest([value_digest(content_digests), class_digest])
        else:
            content_digests = by_contents(folder, file_digests)
            digest = value_digest(content_digests)

        checkpoint = Checkpoint(
            folder=folder,
            digest=digest,
            trust_remote_code=source.trust_remote_code,
            model_class=source.model_class,
            commit=_commit(source, folder),
            parts=_parts(file_digests, content_digests),
            licence=_licence(source, folder),
        )
        if quantisation := declared(folder):
            return _dequantised(checkpoint, list(file_digests), quantisation, self.store, self.launcher)
        return checkpoint


def _commit(source: Source, folder: Path) -> str | None:
    """Return the commit of a source on the hub, whose cache names each snapshot's folder by it."""
    return folder.name if source.hub_id else None


def _parts(file_digests: dict[str, str], content_digests: dict[str, str]) -> tuple[tuple[str, str], ...]:
    """Return a digest of the bytes of each part of a checkpoint, and for some parts one of their contents too."""
    parts = list(digest_parts(file_digests))
    for part, digest in digest_parts(content_digests):
        if part in SAME_AS:
            parts.append((SAME_AS[part], digest))
    return tuple(parts)


def _licence(source: Source, folder: Path) -> str | None:
    """Return the licence that the hub states for a source, or else the one in its folder."""
    on_hub = stated_licence(source.hub_id, folder.name) if source.hub_id else None
    return on_hub or licence_in(folder)


def _dequantised(
    source: Checkpoint, files: list[str], settings: Settings, store: Store, launcher: WorkerLauncher
) -> Checkpoint:
    """Return a copy of a quantised checkpoint with floating-point weights, which is kept in the store."""

    def build(folder: Path) -> None:
        launcher.tell(f"dequantising from {method_of(settings)}")
        launcher.run("dequantising the checkpoint", _write_dequantised, source.folder, files, settings, folder)

    code = code_digest(Path(quantised.__file__).with_name("copying.py"))
    recipe = {"dequantised": source.digest, "code": code, "libraries": libraries.versions(libraries.CORE)}
    copy = store.obtain(recipe, build, launcher.tell)
    digest = value_digest([source.digest, copy.digests])
    return replace(source, folder=copy.path, digest=digest, dequantised=method_of(settings))


def fetch_checkpoint(
    source: Source, launcher: WorkerLauncher, notes: list[str], vet: VetDownload | None = None
) -> Path:
    """Return a repository's folder in the hub's cache, having downloaded what it lacks. It adds to `notes`."""
    repo = source.hub_id
    assert repo
    # A new interpreter is ready long before one that has PyTorch.
    launcher = replace(launcher, fresh=True)
    snapshot = launcher.run("asking the hub", hub.plan, repo, source.revision, source.trust_remote_code)
    for note in snapshot.notes:
        notes.append(note)
        launcher.tell(note)
    if not snapshot.absent:
        # Nothing is left to download, so it needs no worker.
        return hub.download(snapshot)

    if vet:
        vet(snapshot.parameters)
    total_bytes = sum(snapshot.absent.values())
    done_bytes = 0
    for name, size in snapshot.absent.items():
        if size > _LARGE_FILE_BYTES:
            done = f"{size_in_words(done_bytes)} of {size_in_words(total_bytes)}"
            launcher.tell(f"downloading {name} of {repo} ({done} done)")
            launcher.run(f"downloading {name}", hub.download, snapshot, [name])
        done_bytes += size
    return launcher.run(f"downloading {repo}", hub.download, snapshot)


def _miniature(model_type: str, task: str | None, store: Store, launcher: WorkerLauncher) -> Path:
    """Return the folder of an architecture's miniature, which is kept in the store."""

    def build(folder: Path) -> None:
        launcher.tell(f"making a miniature of {model_type}")
        launcher.run("making the miniature", _write_miniature, model_type, task, folder)

    # The digest follows imports, so it covers `miniatures/` as long as `_write_miniature` is in this file.
    code = code_digest(Path(__file__))
    recipe = {"miniature": model_type, "task": task, "code": code, "libraries": libraries.versions(libraries.CORE)}
    return store.obtain(recipe, build, launcher.tell).path


# These run in workers. They import inside, so that pytest's own process never imports PyTorch.


def _write_miniature(model_type: str, task: str | None, folder: Path) -> None:
    from exportgate.miniatures.miniature import write_miniature

    write_miniature(model_type, task, folder)


def _write_dequantised(source: Path, files: list[str], settings: Settings, folder: Path) -> None:
    from exportgate.sources.quantised.copying import write_dequantised

    write_dequantised(source, files, settings, folder)


def _class_digest(path: str) -> str:
    from exportgate.sources.pretrained import class_digest

    return class_digest(path)
