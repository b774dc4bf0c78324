"""The file that `--save-baseline` writes and `--baseline` reads.

A baseline has an entry for each cell: what it was made from (its provenance), its signature, scores and times, and
fingerprints of its model's answers. `judge/upgrade/` makes an entry, and compares a run with it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import msgspec
from filelock import FileLock

from exportgate.core.digests import value_digest
from exportgate.core.errors import MatrixError
from exportgate.core.files import write_json
from exportgate.matrix.schema import Cell, Foreign, Matrix, ModelEntry, Source
from exportgate.plan.provenance import SOURCE_PARTS, is_same
from exportgate.reports.baseline_answers import packed, unpacked
from exportgate.reports.baseline_migration import from_format_1
from exportgate.store.objects import Store
from exportgate.store.records import RecordType

FORMAT = 2
_PIN_FORMAT = 1
# The keys by which a migration excuses an old entry from some comparisons. Saving the cell again removes them.
_ALLOWANCES = ("may_gain", "by_other_exporters")
# How many of a baseline's cells a message names, and how much of a commit's hash.
_CELLS_NAMED = 4
_REVISION_LENGTH = 10

# A model's answers are packed into one line if there are more than this, so that the file's diff can be reviewed.
_MOST_LISTED_ANSWERS = 64
# Stands in the file for the ids of a score's inputs, where those are the ids of the model's answers.
_AS_ANSWERED = "as in its answers"

# By cell id. In memory each has its model's `answers`; in the file, the cells of one checkpoint share them.
Entries = dict[str, dict[str, Any]]


class Provenance(TypedDict, total=False):
    """What an artifact was made from. These are the keys whose types we rely on; the others are only compared."""

    libraries: dict[str, str | None]
    options: dict[str, Any]
    # The names of its target and of the targets that it was made from.
    chain: list[str]
    export: str


class _StoredArtifact(TypedDict):
    key: str | None
    path: str
    bytes: NotRequired[int]


class _StoredTimes(TypedDict):
    hardware: str
    workload: dict[str, int]
    ms: dict[str, float]
    # The times on one thread, as multiples of a fixed piece of work. See timing/yardstick.py.
    yardsticks: NotRequired[dict[str, float]]


class _StoredScore(TypedDict):
    kind: Literal["single", "pairs", "mixed"]
    values: dict[str, float]
    # For the user's inputs: the id of each, with spaces between them.
    inputs: NotRequired[str]


class _StoredLabels(TypedDict, total=False):
    """The source's score against the user's labels. Its metrics are here too, by name, and are only for people."""

    # The name of the grader that made the predictions among the model's answers.
    graded_by: str
    # By class, such as "38 of 40".
    recall: dict[str, Annotated[str, msgspec.Meta(pattern=r"^\d+ of \d+$")]]


class _BaselineEntry(TypedDict):
    # Whether models.toml lists the target for its model, as opposed to --target having added it.
    listed: bool
    provenance: Provenance
    artifact: _StoredArtifact
    signature: dict[str, list[str]]
    scores: dict[str, _StoredScore]
    labels: NotRequired[_StoredLabels]
    # The checks that passed.
    checks: list[str]
    # The name of its model's list among the file's `answers`.
    answers: str
    times: NotRequired[_StoredTimes]
    # Ports that are no change of signature if they appear.
    may_gain: NotRequired[list[str]]
    # Whether its files were written by exporters that have changed since.
    by_other_exporters: NotRequired[bool]


class _StoredFingerprint(TypedDict):
    """A model's answer to one input. `OutputFingerprint` in metrics/fingerprint.py explains the keys."""

    id: str
    input: str
    says: str
    odds: NotRequired[str]
    vector: NotRequired[str]
    logits: NotRequired[str]
    query: NotRequired[str]
    score: NotRequired[str]
    prediction: NotRequired[str]


class _BaselineFile(TypedDict):
    format: int
    cells: dict[str, _BaselineEntry]
    # A text is a packed list.
    answers: dict[str, list[_StoredFingerprint] | str]


class _PinFile(TypedDict):
    """A note in the store that keeps a baseline's builds from `gc`."""

    baseline: str
    keys: list[str]


_BASELINE = RecordType(
    _BaselineFile,
    name="baseline",
    newest=FORMAT,
    cure="Make one with --save-baseline=FILE, or restore it from version control.",
    error=MatrixError,
    migrations={1: from_format_1},
)
PIN = RecordType(
    _PinFile,
    name="note of a baseline",
    newest=_PIN_FORMAT,
    cure="Delete it, and name that baseline with --baseline=FILE.",
)


def read_baseline(file: Path) -> Entries:
    """Return a baseline's entries. Raise MatrixError if the file is absent or damaged."""
    stored = _BASELINE.read(file)
    with _BASELINE.using(file):
        answers = {name: _listed(answers) for name, answers in stored["answers"].items()}
    entries: Entries = {}
    for cell_id, entry in stored["cells"].items():
        if cell_id.count("/") != 1 or entry["answers"] not in answers:
            raise _BASELINE.damaged(file, f"the entry {cell_id!r} is damaged")
        its_answers = answers[entry["answers"]]
        scores = _with_inputs(entry["scores"], _AS_ANSWERED, _ids_of(its_answers))
        entries[cell_id] = {**entry, "scores": scores, "answers": its_answers}
    return entries


def _listed(answers: Sequence[Mapping[str, Any]] | str) -> Sequence[Mapping[str, Any]]:
    """Return a model's answers as a list, whether or not the file has them packed."""
    if not isinstance(answers, str):
        return answers
    listed = unpacked(answers)
    msgspec.convert(listed, list[_StoredFingerprint])
    return listed


def _ids_of(answers: Sequence[Mapping[str, Any]]) -> str:
    """Return the ids of some answers as a score has those of its inputs."""
    return " ".join(dict.fromkeys(answer["id"] for answer in answers))


def _with_inputs(scores: Mapping[str, Any], old: str, new: str) -> dict[str, Any]:
    """Return an entry's scores, with `inputs` that are the text `old` replaced by the text `new`."""
    return {group: {**score, "inputs": new} if score.get("inputs") == old else score for group, score in scores.items()}


def existing_entries(file: Path) -> Entries:
    """Return the entries of a baseline that is about to be saved. An absent or empty file has none."""
    if not file.exists():
        return {}
    if file.is_file() and file.stat().st_size == 0:
        return {}
    return read_baseline(file)


def save_baseline(file: Path, measured: Entries, store: Store, matrix: Matrix | None) -> list[str]:
    """Add a run's entries to a baseline, and return the cells that were dropped because `matrix` lacks them.

    Whatever else the run did not measure stays. With no matrix, nothing is dropped.
    """
    with FileLock(store.area("locks") / value_digest(str(file.resolve()))):
        existing = existing_entries(file)
        dropped = sorted(_gone_from(matrix, existing))
        entries = {cell_id: entry for cell_id, entry in existing.items() if cell_id not in dropped}
        for cell_id, entry in measured.items():
            entries[cell_id] = _updated_entry(entries.get(cell_id, {}), entry)
        # A later release may have added keys of its own, which are kept.
        earlier_file: Mapping[str, Any] = _BASELINE.read(file) if existing else {}
        write_json(file, {**earlier_file, **_with_shared_answers(entries)})
    pin(file, entries, store)
    return dropped


def _updated_entry(earlier: Mapping[str, Any], measured: Mapping[str, Any]) -> dict[str, Any]:
    """Return a cell's earlier entry, overwritten with what this run measured."""
    entry = {key: value for key, value in earlier.items() if key not in _ALLOWANCES}
    earlier_provenance = earlier.get("provenance", {})
    if any(earlier_provenance.get(part) != measured["provenance"][part] for part in ("files", "libraries")):
        # The earlier times were of other files, or of other releases of the libraries.
        entry.pop("times", None)
    entry.update(measured)
    # A check that passed before, and that this run did not select, is still required of later runs.
    unselected = entry.pop("unselected")
    still_required = [check for check in earlier.get("checks", []) if check in unselected]
    entry["checks"] = sorted({*still_required, *measured["checks"]})
    return entry


def _with_shared_answers(entries: Entries) -> dict[str, Any]:
    """Return entries as the file holds them, with each distinct list of answers written once."""
    cells = {}
    answers: dict[str, Any] = {}
    for cell_id, entry in sorted(entries.items()):
        model = cell_id.partition("/")[0]
        name = f"{model} {value_digest(entry['answers'])[:6]}"
        if len(entry["answers"]) > _MOST_LISTED_ANSWERS:
            answers[name] = answers.get(name) or packed(entry["answers"])
            entry = {**entry, "scores": _with_inputs(entry["scores"], _ids_of(entry["answers"]), _AS_ANSWERED)}
        else:
            answers[name] = entry["answers"]
        cells[cell_id] = {**entry, "answers": name}
    return {"format": FORMAT, "cells": cells, "answers": answers}


def build_keys(entries: Entries) -> list[str]:
    """Return the store's keys of a baseline's builds. An export made elsewhere has none."""
    keys = {entry["artifact"].get("key") for entry in entries.values()}
    return sorted(key for key in keys if key)


def pin(file: Path, entries: Entries, store: Store) -> None:
    """Tell `gc` which builds the baseline refers to."""
    path = str(file.resolve())
    note = {"format": _PIN_FORMAT, "baseline": path, "keys": build_keys(entries)}
    write_json(store.area("baselines") / f"{value_digest(path)}.json", note)


def _gone_from(matrix: Matrix | None, entries: Entries) -> list[str]:
    """Return the baseline's cells that the whole matrix lacks. With no matrix file, nothing can have gone from it."""
    if matrix is None:
        return []
    listed_targets = {model.name: [target.name for target in model.targets] for model in matrix.models}
    gone = []
    for cell_id, entry in entries.items():
        model, target = cell_id.split("/")
        # A cell that only --target made was never in the model's list.
        can_be_named = not entry["listed"] and target in matrix.targets
        is_there = model in listed_targets and (target in listed_targets[model] or can_be_named)
        if not is_there:
            gone.append(cell_id)
    return gone


def with_baseline(cells: Sequence[Cell], entries: Entries, matrix: Matrix | None) -> list[Cell]:
    """Return each cell with its entry in the baseline, followed by a cell for each entry that has gone."""
    result = [replace(cell, recorded=entries.get(cell.id)) for cell in cells]
    present = {cell.id for cell in cells}
    for cell_id in _gone_from(matrix, entries):
        if cell_id not in present:
            result.append(_gone_cell(cell_id, entries[cell_id]))
    if not any(cell.recorded for cell in result):
        raise MatrixError(nothing_in_common(entries))
    return result


def _gone_cell(cell_id: str, entry: Mapping[str, Any]) -> Cell:
    """Return a stand-in for a cell that is only in the baseline, so that a check can report that it has gone."""
    model_name, target_name = cell_id.split("/")
    source = Source(hub_id=str(entry["provenance"].get("source")))
    model = ModelEntry(model_name, source, targets=())
    return Cell(model, Foreign(target_name, Path()), recorded=entry, gone=True)


def nothing_in_common(entries: Entries) -> str:
    """Return the message for a baseline that has none of a run's cells."""
    names = list(entries)[:_CELLS_NAMED]
    if len(entries) > _CELLS_NAMED:
        names.append("...")
    held = ", ".join(names) or "none"
    cure = "Use the same names, or add these cells to it with --save-baseline and no --baseline."
    return f"The baseline has none of this run's cells (it has {held}). {cure}"


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Return what differs between two provenances, in words."""
    differences = [part for part in (*SOURCE_PARTS, "inputs") if not is_same(old, new, part)]
    for name, (before, after) in _readable_values(old, new).items():
        if before == after:
            continue
        if name == "revision":
            before = str(before)[:_REVISION_LENGTH]
            after = str(after)[:_REVISION_LENGTH]
        differences.append(f"{name} {before} -> {after}")
    if not differences and old.get("files") != new.get("files"):
        differences.append("the artifact's files")
    return differences


def _readable_values(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[object, object]]:
    """Return the old and the new value of each part of a provenance that is not a digest."""
    values: dict[str, tuple[object, object]] = {}
    for name in ("source", "revision", "hardware"):
        values[name] = (old.get(name), new.get(name))
    for group in ("libraries", "options"):
        before = old.get(group, {})
        after = new.get(group, {})
        for name in {**before, **after}:
            values[name] = (before.get(name), after.get(name))
    return values
