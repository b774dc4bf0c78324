"""A base and an adapter as one checkpoint, which is merged into the store."""

import os
from dataclasses import replace
from pathlib import Path

from exportgate.core import libraries
from exportgate.core.digests import code_digest, value_digest
from exportgate.matrix.schema import Source
from exportgate.sources import adapter_files
from exportgate.sources.checkpoint import Adapter, Checkpoint, digest_files, digest_parts
from exportgate.sources.free_space import require_memory
from exportgate.store.objects import Store
from exportgate.workers.worker import WorkerLauncher


def merged(
    base: Checkpoint, base_source: Source, source: Source, folder: Path, store: Store, launcher: WorkerLauncher
) -> Checkpoint:
    """Return the base with an adapter merged into it. `folder` holds the adapter, which came from `source`."""
    trained_on = adapter_files.adapter_settings(folder).get("base_model_name_or_path")
    has_same_base = Path(str(trained_on)).name == Path(base_source.name).name
    adapter = Adapter(folder, base, _shown(source), _shown(base_source), None if has_same_base else trained_on)

    def build(into: Path) -> None:
        require_memory(base)
        launcher.tell(f"merging the adapter {adapter.name}")
        launcher.run("merging the adapter", _write_merged, adapter, into)

    files = digest_files(folder, base.trust_remote_code, everything=False)
    code = code_digest(Path(adapter_files.__file__).with_name("adapter_merging.py"))
    recipe = {"merged": [base.digest, files], "code": code, "libraries": libraries.versions((*libraries.CORE, "peft"))}
    copy = store.obtain({**recipe, "trust_remote_code": base.trust_remote_code}, build, launcher.tell)

    # A baseline compares these parts. Those named here follow the base and the adapter, not the merged files.
    inherited = dict(base.parts)
    own = dict(digest_parts(files))
    parts = {
        **dict(digest_parts(copy.digests)),
        "weights": value_digest([inherited["weights"], own["weights"]])[:12],
        "config": inherited["config"],
        "tensors": value_digest([inherited["tensors"], own["weights"]])[:12],
        "settings": inherited["settings"],
        "adapter": value_digest([inherited.get("adapter"), own])[:12],
    }
    digest = value_digest([recipe, copy.digests])
    return replace(base, folder=copy.path, digest=digest, parts=tuple(parts.items()), adapter=adapter)


def _shown(source: Source) -> str:
    """Return a source's name for messages. A folder under the working folder gets its relative path."""
    is_under_working_folder = source.folder and source.folder.is_relative_to(Path.cwd())
    return os.path.relpath(source.name) if is_under_working_folder else source.name


def _write_merged(adapter: Adapter, folder: Path) -> None:
    from exportgate.sources.adapter_merging import write_merged

    write_merged(adapter, folder)
