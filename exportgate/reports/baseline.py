"""The file that `--save-baseline` writes and `--baseline` reads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from filelock import FileLock

from exportgate.core.digests import value_digest
from exportgate.core.errors import MatrixError
from exportgate.core.files import write_json
from exportgate.matrix.schema import Cell, Foreign, Matrix, ModelEntry, Source
from exportgate.reports.baseline_migration import from_format_1
from exportgate.sources.checkpoint import SAME_AS
from exportgate.store.objects import Store
from exportgate.store.records import RecordType

FORMAT = 2
_PIN_FORMAT = 1
# The digests in a provenance that stand for the source.
_SOURCE_PARTS = ("weights", "adapter", "config", "tokenizer", "modules")
# By cell. In memory each has its model's `answers`; in the file, the cells of one checkpoint share them.
Entries = dict[str, dict[str, Any]]


class _Artifact(TypedDict):
    key: str | None
    path: str
    bytes: NotRequired[int]


class Provenance(TypedDict, total=False):
    libraries: dict[str, str | None]
    options: dict[str, Any]
    chain: list[str]
    export: str


class _Times(TypedDict):
    hardware: str
    workload: dict[str, int]
    ms: dict[str, float]


class _Score(TypedDict):
    kind: Literal["single", "pairs", "mixed"]
    values: dict[str, float]
    # For the user's inputs: the id of each, with spaces between them.
    inputs: NotRequired[str]


class _Entry(TypedDict):
    listed: bool
    provenance: Provenance
    artifact: _Artifact
    signature: dict[str, list[str]]
    scores: dict[str, _Score]
    checks: list[str]
    answers: str
    times: NotRequired[_Times]
    # Ports that are no change of signature if they appear.
    may_gain: NotRequired[list[str]]
    # Whether its files were written by exporters that have changed since.
    by_other_exporters: NotRequired[bool]


class _Answer(TypedDict):
    id: str
    input: str
    says: str
    odds: NotRequired[str]
    vector: NotRequired[str]
    logits: NotRequired[str]
    query: NotRequired[str]
    score: NotRequired[str]


class _Baseline(TypedDict):
    format: int
    cells: dict[str, _Entry]
    answers: dict[str, list[_Answer]]


class _Pin(TypedDict):
    baseline: str
    keys: list[str]


_CURE = "Make one with --save-baseline=FILE, or restore it from version control."
_BASELINE = RecordType(_Baseline, "baseline", FORMAT, _CURE, MatrixError, {1: from_format_1})
PIN = RecordType(_Pin, "note of a baseline", _PIN_FORMAT, "Delete it, and name that baseline with --baseline=FILE.")


def read_baseline(file: Path) -> Entries:
    stored = _BASELINE.read(file)
    for id, cell in stored["cells"].items():
        if id.count("/") != 1 or cell["answers"] not in stored["answers"]:
            raise _BASELINE.damaged(file, f"the entry {id!r} is damaged")
    return {id: {**cell, "answers": stored["answers"][cell["answers"]]} for id, cell in stored["cells"].items()}


def existing_entries(file: Path) -> Entries:
    return {} if not file.exists() or (file.is_file() and not file.stat().st_size) else read_baseline(file)


def save_baseline(file: Path, measured: Entries, store: Store, matrix: Matrix | None) -> list[str]:
    """What this run did not measure stays. Returns the cells that go, since the whole `matrix` no longer has them."""
    with FileLock(store.area("locks") / value_digest(str(file.resolve()))):
        entries = before = existing_entries(file)
        dropped = sorted(set(entries) - {*_still_there(entries, matrix)}) if matrix else []
        entries = {id: entry for id, entry in entries.items() if id not in dropped}
        for id, entry in measured.items():
            earlier = entries.get(id, {})
            if any(
                earlier.get("provenance", {}).get(part) != entry["provenance"][part] for part in ("files", "libraries")
            ):
                # Those times were of something else.
                earlier.pop("times", None)
            for allowance in ("may_gain", "by_other_exporters"):
                earlier.pop(allowance, None)
            kept = [name for name in earlier.get("checks", []) if name in entry["unselected"]]
            entries[id] = {**earlier, **entry, "checks": sorted({*kept, *entry["checks"]})}
            del entries[id]["unselected"]
        answers, cells = {}, {}
        for id, entry in sorted(entries.items()):
            name = f"{id.partition('/')[0]} {value_digest(entry['answers'])[:6]}"
            answers[name], cells[id] = entry["answers"], {**entry, "answers": name}
        write_json(
            file, {**(_BASELINE.read(file) if before else {}), "format": FORMAT, "cells": cells, "answers": answers}
        )
    pin(file, entries, store)
    return dropped


def build_keys(entries: Entries) -> list[str]:
    return sorted({key for entry in entries.values() if (key := entry["artifact"].get("key"))})


def pin(file: Path, entries: Entries, store: Store) -> None:
    """Tell `gc` which builds the baseline refers to."""
    note = {"format": _PIN_FORMAT, "baseline": str(file.resolve()), "keys": build_keys(entries)}
    write_json(store.area("baselines") / f"{value_digest(note['baseline'])}.json", note)


def _still_there(entries: Entries, matrix: Matrix) -> Iterator[str]:
    """The baseline's cells that the matrix has, whether or not this run selects them."""
    listed = {model.name: [target.name for target in model.targets] for model in matrix.models}
    for id, entry in entries.items():
        model, target = id.split("/")
        # A cell that only --target made was never in the model's list.
        if model in listed and (target in listed[model] or (not entry["listed"] and target in matrix.targets)):
            yield id


def with_baseline(cells: Sequence[Cell], entries: Entries, matrix: Matrix | None) -> list[Cell]:
    """Each cell with its entry, then those that have gone. With no matrix file, nothing can have gone from it."""
    found = [replace(cell, recorded=entries.get(cell.id)) for cell in cells]
    there = {*(cell.id for cell in cells), *_still_there(entries, matrix)} if matrix else set(entries)
    for name, target in (id.split("/") for id in entries if id not in there):
        model = ModelEntry(name, Source(hub_id=str(entries[f"{name}/{target}"]["provenance"].get("source"))), ())
        found.append(Cell(model, Foreign(target, Path()), recorded=entries[f"{name}/{target}"], gone=True))
    if not any(cell.recorded for cell in found):
        raise MatrixError(nothing_in_common(entries))
    return found


def nothing_in_common(entries: Entries) -> str:
    held = ", ".join(list(entries)[:4]) + ", ..." * (len(entries) > 4) or "none"
    cure = "Use the same names, or add these cells to it with --save-baseline and no --baseline."
    return f"The baseline has none of this run's cells (it has {held}). {cure}"


def is_same(old: Mapping[str, Any], new: Mapping[str, Any], part: str) -> bool:
    """Return whether a part of two provenances has the same bytes, or failing that, the same contents."""
    held = SAME_AS.get(part, part)
    return bool(old.get(part) == new.get(part) or (held in old and old[held] == new.get(held)))


def is_same_source(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Return whether two provenances are of the same weights, settings and tokenizer."""
    return all(is_same(old, new, part) for part in _SOURCE_PARTS)


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Return what differs between two provenances, in words."""
    found = [name for name in (*_SOURCE_PARTS, "inputs") if not is_same(old, new, name)]
    pairs = {name: (old.get(name), new.get(name)) for name in ("source", "revision", "hardware")}
    for group in ("libraries", "options"):
        before, after = old.get(group, {}), new.get(group, {})
        pairs |= {name: (before.get(name), after.get(name)) for name in {**before, **after}}
    for name, values in pairs.items():
        before, after = (str(value)[:10] if name == "revision" else value for value in values)
        found += [f"{name} {before} -> {after}"] if values[0] != values[1] else []
    return found or (["the artifact's files"] if old.get("files") != new.get("files") else [])
