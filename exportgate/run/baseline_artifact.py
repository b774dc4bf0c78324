"""Finds the artifact that a baseline was saved from, so that it can be timed beside the new one."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from exportgate.core.errors import GateError, WorkerLost
from exportgate.make.target import Target
from exportgate.matrix.schema import Foreign
from exportgate.models.artifact import Artifact
from exportgate.plan.provenance import is_same
from exportgate.run.building import build
from exportgate.run.opening import open_foreign, open_own
from exportgate.run.prepared_model import prepare
from exportgate.run.steps import Export
from exportgate.sources.hub_exports import Address
from exportgate.store.objects import Stored

# How many of the cell's other builds are looked at.
_LATEST_BUILDS = 3


def find_baseline_artifact(export: Export, unload: Callable[[], None]) -> Artifact | None:
    """Return the artifact that the cell's baseline was saved from, or None if it cannot be found or rebuilt.

    `unload` takes the cell's loaded models out of memory, and is called before a rebuild.
    """
    entry = export.context.cell.recorded or {}
    old = entry["provenance"]
    for path in _places(export, entry):
        # An export from the hub is fetched again at its commit, wherever it was kept.
        if "export" in old or path.exists():
            artifact = _opened(export, path, old)
            if artifact and artifact.digest() == old["files"]:
                return artifact

    target = export.context.cell.target
    if not isinstance(target, Target) or not entry["artifact"]["key"] or not _can_rebuild(export, old):
        return None
    unload()
    rebuilt = _rebuilt(export, target, old)
    return _opened(export, rebuilt.path, old) if rebuilt else None


def _places(export: Export, entry: Mapping[str, Any]) -> Iterator[Path]:
    """Yield the paths at which the artifact of a baseline's entry may lie, the likeliest first."""
    context = export.context
    if recorded_key := entry["artifact"]["key"]:
        # A baseline from another machine has other keys for the same files.
        own_key = export.stored.key if export.stored else None
        others = [key for key in context.ledger.outcomes() if key != own_key]
        for key in dict.fromkeys([recorded_key, *reversed(others[-_LATEST_BUILDS:])]):
            yield context.store.area("objects") / Path(key).name
    if foreign_path := context.ledger.foreign_path(entry["provenance"]["files"]):
        yield foreign_path
    yield context.run_config.home / entry["artifact"]["path"]


def _opened(export: Export, path: Path, old: Mapping[str, Any]) -> Artifact | None:
    """Return the artifact at a path, or None if it cannot be opened. `old` is the baseline's provenance."""
    context, source = export.context, export.model.source
    target = context.cell.target
    try:
        if isinstance(target, Target):
            return open_own(target, path, source, context.launcher)
        assert isinstance(target, Foreign)
        hub = Address.parse(old["export"]) if old.get("export") else None
        graphs = target.graphs if path.is_dir() and not hub else ()
        earlier = replace(target, path=path, hub=hub, listing=None, graphs=graphs)
        return open_foreign(earlier, source, context.store, context.launcher)
    except WorkerLost:
        raise
    except GateError as error:
        context.launcher.tell(f"the baseline's artifact cannot be opened: {error}")
        return None


def _has_same_source(export: Export, old: Mapping[str, Any]) -> bool:
    return is_same(old, export.provenance, "weights") and is_same(old, export.provenance, "config")


def _can_rebuild(export: Export, old: Mapping[str, Any]) -> bool:
    """Return whether exporting from the baseline's source, with its options, could give its artifact again."""
    if old["chain"] != export.provenance["chain"]:
        return False
    if _has_same_source(export, old):
        # With the same options too, today's exporter would only make the new artifact again.
        return bool(old["options"] != export.provenance["options"])
    return bool(old["revision"])


def _rebuilt(export: Export, target: Target, old: Mapping[str, Any]) -> Stored | None:
    """Return a build from the baseline's source and options, or None if that fails."""
    context, model = export.context, export.model
    context.launcher.tell("rebuilding the baseline's artifact")
    try:
        if not _has_same_source(export, old):
            source = replace(model.entry.source, hub_id=old["source"], folder=None, revision=old["revision"])
            model = prepare(replace(model.entry, source=source), context.store, context.launcher)
        # A baseline has only the last part of a path, so an option that looks the same keeps today's value.
        now = export.provenance["options"]
        changed = {name: value for name, value in old["options"].items() if now.get(name) != value}
        return build(target.with_options(**changed), model, context.store, context.launcher, export.budgets)
    except WorkerLost:
        raise
    except GateError as error:
        context.launcher.tell(f"the baseline's artifact cannot be rebuilt: {error}")
        return None
