"""Brings a baseline of format 1 up to format 2, as it is loaded. Nothing else knows of format 1.

Format 2 holds none of the user's text and no absolute path, and says which inputs each score is of. What a file of
format 1 holds that no longer means what it did is left out, and the checks treat it as unknown.
"""

from dataclasses import replace
from typing import Any

from exportgate.core.escaping import map_texts
from exportgate.core.private import public_path
from exportgate.metrics.fingerprint import word_digests
from exportgate.reports.baseline_answers import BUILTIN, OWN, read_fingerprint, stored_answer

JsonObject = dict[str, Any]
# Format 1 has answers to at most this many single inputs, and to as many pairs.
_MOST_ANSWERS = 64
# Targets that calibrate by default, and did not in the first release.
_CALIBRATED_TARGETS = ("onnx-int4", "openvino-int4")


def from_format_1(old: JsonObject) -> JsonObject:
    """Return the contents of a baseline's file of format 1, as format 2 has them."""
    cells = {}
    answers = {}
    for cell_id, entry in old["cells"].items():
        answers_name = entry["answers"]
        if answers_name in old["answers"]:
            cells[cell_id], answers[answers_name] = _migrate_cell(entry, old["answers"][answers_name])
        else:
            # The reader reports an entry whose answers are missing.
            cells[cell_id] = {**entry, "scores": {}}
    return {**old, "cells": cells, "answers": answers}


def _migrate_cell(old: JsonObject, answers: list[JsonObject]) -> tuple[JsonObject, list[JsonObject]]:
    """Return a cell's entry and its model's answers, as format 2 has them."""
    provenance = {name: value for name, value in old["provenance"].items() if name != "embedding"}
    provenance = map_texts(provenance, public_path)
    # Format 1 requires `bytes`, so a file that lacks it fails here as damaged.
    artifact = {**old["artifact"], "path": public_path(old["artifact"]["path"]), "bytes": old["artifact"]["bytes"]}
    entry = {
        **old,
        "provenance": provenance,
        "artifact": artifact,
        "scores": _migrate_scores(old["scores"], answers),
        "by_other_exporters": True,
    }
    is_first_release = "tensors" not in provenance
    if is_first_release and set(provenance.get("chain", ())) & set(_CALIBRATED_TARGETS):
        # That release rounded each weight to the nearest value, and had no option for it.
        provenance["options"] = {"calibrate": False, **provenance["options"]}
    if is_first_release and any("vector" in answer for answer in answers):
        # That release pooled the states by itself, with no prompt or Dense layer, and exported neither.
        del artifact["bytes"]
        return {**entry, "scores": {}, "may_gain": ["sentence_embedding"]}, []
    has_own_inputs = bool(provenance.get("inputs"))
    return entry, [_migrate_answer(answer, place, has_own_inputs) for place, answer in enumerate(answers, 1)]


def _migrate_answer(old: JsonObject, place: int, is_own: bool) -> JsonObject:
    answer = read_fingerprint(old)
    if answer.transcript:
        answer = replace(answer, transcript=word_digests(answer.transcript))
    return stored_answer(old["id"], answer, f"input {place}" if is_own else "")


def _migrate_scores(old: JsonObject, answers: list[JsonObject]) -> JsonObject:
    """Return the scores with the kind of each stated. Format 1 told by a group's name whether it had pairs in it."""
    scores = {}
    if "with_pairs" in old:
        scores[BUILTIN] = {"kind": "mixed" if "natural" in old else "pairs", "values": old["with_pairs"]}
    elif "natural" in old:
        scores[BUILTIN] = {"kind": "single", "values": old["natural"]}
    single_ids = [answer["id"] for answer in answers if "query" not in answer]
    pair_ids = [answer["id"] for answer in answers if "query" in answer]
    if "own_pairs" in old:
        scores[OWN] = _own_score(old["own_pairs"], single_ids, pair_ids)
    elif "own" in old:
        # Any answers to pairs are to built-in ones.
        scores[OWN] = _own_score(old["own"], single_ids, pair_ids=[])
    return scores


def _own_score(values: JsonObject, single_ids: list[str], pair_ids: list[str]) -> JsonObject:
    """Return the score on the user's inputs. Those are known only if the file had room for an answer to each."""
    if single_ids and pair_ids:
        kind = "mixed"
    elif pair_ids:
        kind = "pairs"
    else:
        kind = "single"
    score: JsonObject = {"kind": kind, "values": values}
    if max(len(single_ids), len(pair_ids)) < _MOST_ANSWERS:
        score["inputs"] = " ".join(dict.fromkeys(single_ids + pair_ids))
    return score
