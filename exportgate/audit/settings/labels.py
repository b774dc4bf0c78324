"""Reads how a folder's config.json turns a classifier's logits into labels and scores."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exportgate.audit.settings.behaviour import AnyOf, Behaviour, SampleResults
from exportgate.core.errors import GateError
from exportgate.sources.config_files import read_json

# transformers takes this many labels where a config does not say.
_DEFAULT_LABEL_COUNT = 2


def label_behaviour(folder: Path) -> Behaviour | None:
    """Return the labels and the functions that are applied to the logits, or None if there is no config.json."""
    config = read_json(folder / "config.json")
    if config is None:
        return None
    try:
        id2label = _id2label(config)
        label2id = {label: int(label_id) for label, label_id in (config.get("label2id") or {}).items()}
    except (AttributeError, TypeError, ValueError):
        raise GateError(
            f"id2label or label2id in {folder / 'config.json'} is not a map between ids and names. Save it again."
        ) from None
    inverse_of_id2label = {label: label_id for label_id, label in id2label.items()}
    # Some configs count from 1 or leave gaps, so the ids that a model gives are not all that are named.
    label_ids = sorted({*range(len(id2label)), *id2label})
    problem_type = config.get("problem_type")
    function = _pipeline_function(problem_type, len(id2label))
    return {
        "id2label": [id2label.get(label_id) for label_id in label_ids],
        "label2id": AnyOf(label2id, ({}, inverse_of_id2label)),
        "scoring": SampleResults({"the function on the logits": function}, {"problem_type": problem_type}),
        "activation_fn": _cross_encoder_activation(config, len(id2label)),
    }


def _id2label(config: Mapping[str, Any]) -> dict[int, str]:
    # `num_classes` and `label_names` are timm's.
    count = config.get("num_labels") or config.get("num_classes") or _DEFAULT_LABEL_COUNT
    names = config.get("label_names") or [f"LABEL_{label_id}" for label_id in range(count)]
    stated = config.get("id2label") or dict(enumerate(names))
    return {int(label_id): str(label) for label_id, label in stated.items()}


def _pipeline_function(problem_type: object, label_count: int) -> str:
    """Return the function that transformers' pipelines apply to the logits."""
    if problem_type == "regression":
        return "none"
    if label_count > 1 and problem_type != "multi_label_classification":
        return "softmax"
    return "sigmoid"


def _cross_encoder_activation(config: Mapping[str, Any], label_count: int) -> str:
    """Return the name of the class that sentence-transformers' CrossEncoder applies to the logits."""
    current = (config.get("sentence_transformers") or {}).get("activation_fn")
    stated = current or config.get("sbert_ce_default_activation_function")
    if stated:
        return str(stated).rpartition(".")[2]
    return "Identity" if label_count > 1 else "Sigmoid"
