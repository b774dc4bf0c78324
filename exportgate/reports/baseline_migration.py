"""Brings a baseline of format 1 up to format 2, as it is loaded. Nothing else knows of format 1.

Format 2 holds none of the user's text and no absolute path, and says which inputs each score is of. What a file of
format 1 holds that no longer means what it did is left out, and the checks treat it as unknown.
"""

from dataclasses import replace
from typing import Any

from exportgate.core.escaping import map_texts
from exportgate.core.private import public_path
from exportgate.metrics.fingerprint import word_digests
from exportgate.reports.snapshot import BUILTIN, OWN, read_fingerprint, stored_answer

Stored = dict[str, Any]
# Format 1 has answers to so many single inputs at most, and to as many pairs.
_MOST_ANSWERS = 64
_NOW_CALIBRATED = ("onnx-int4", "openvino-int4")


def from_format_1(old: Stored) -> Stored:
    cells, answers = {}, {}
    for cell_id, entry in old["cells"].items():
        # The reader reports an entry whose answers are missing.
        if entry["answers"] not in old["answers"]:
            cells[cell_id] = {**entry, "scores": {}}
            continue
        cells[cell_id], answers[entry["answers"]] = _migrate_cell(entry, old["answers"][entry["answers"]])
    return {**old, "cells": cells, "answers": answers}


def _migrate_cell(old: Stored, answers: list[Stored]) -> tuple[Stored, list[Stored]]:
    provenance = {name: value for name, value in old["provenance"].items() if name != "embedding"}
    provenance = map_texts(provenance, public_path)
    artifact = {**old["artifact"], "path": public_path(old["artifact"]["path"]), "bytes": old["artifact"]["bytes"]}
    entry = {**old, "provenance": provenance, "artifact": artifact, "scores": _migrate_scores(old["scores"], answers)}
    entry["by_other_exporters"] = True
    is_first_release = "tensors" not in provenance
    if is_first_release and set(provenance.get("chain", ())) & set(_NOW_CALIBRATED):
        # That release rounded each weight to the nearest value, and had no option for it.
        provenance["options"] = {"calibrate": False, **provenance["options"]}
    if is_first_release and any("vector" in answer for answer in answers):
        # That release pooled the states by itself, with no prompt or Dense layer, and exported neither.
        del artifact["bytes"]
        return {**entry, "scores": {}, "may_gain": ["sentence_embedding"]}, []
    has_own_inputs = bool(provenance.get("inputs"))
    return entry, [_migrate_answer(answer, place, has_own_inputs) for place, answer in enumerate(answers, 1)]


def _migrate_answer(old: Stored, place: int, is_own: bool) -> Stored:
    answer = read_fingerprint(old)
    if answer.transcript:
        answer = replace(answer, transcript=word_digests(answer.transcript))
    return stored_answer(old["id"], answer, f"input {place}" if is_own else "")


def _migrate_scores(old: Stored, answers: list[Stored]) -> Stored:
    """Format 1 told by a group's name whether it had pairs in it."""
    scores = {}
    if "with_pairs" in old:
        scores[BUILTIN] = {"kind": "mixed" if "natural" in old else "pairs", "values": old["with_pairs"]}
    elif "natural" in old:
        scores[BUILTIN] = {"kind": "single", "values": old["natural"]}
    singles = [answer["id"] for answer in answers if "query" not in answer]
    pairs = [answer["id"] for answer in answers if "query" in answer]
    if "own_pairs" in old:
        kind = "pairs" if pairs else "single"
        if singles and pairs:
            kind = "mixed"
        scores[OWN] = {"kind": kind, "values": old["own_pairs"]}
    elif "own" in old:
        # Any answers to pairs are to built-in ones.
        pairs = []
        scores[OWN] = {"kind": "single", "values": old["own"]}
    if OWN in scores and max(len(singles), len(pairs)) < _MOST_ANSWERS:
        scores[OWN]["inputs"] = " ".join(dict.fromkeys(singles + pairs))
    return scores
