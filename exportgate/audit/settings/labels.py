"""What a folder's config.json makes of a classifier's logits."""

from pathlib import Path

from exportgate.audit.settings.behaviour import Behaviour, Either, Outputs
from exportgate.core.errors import GateError
from exportgate.sources.config_files import read_json


def label_behaviour(folder: Path) -> Behaviour | None:
    if (config := read_json(folder / "config.json")) is None:
        return None
    try:
        # timm has other words for both.
        count = config.get("num_labels") or config.get("num_classes") or 2
        listed = config.get("label_names") or [f"LABEL_{id}" for id in range(count)]
        stated = config.get("id2label") or dict(enumerate(listed))
        names = {int(id): str(label) for id, label in stated.items()}
        ids = {label: int(id) for label, id in (config.get("label2id") or {}).items()}
    except (AttributeError, TypeError, ValueError):
        raise GateError(
            f"id2label or label2id in {folder / 'config.json'} is not a map between ids and names. Save it again."
        ) from None
    # As transformers' pipelines choose it.
    kind = config.get("problem_type")
    several = len(names) > 1 and kind != "multi_label_classification"
    function = "none" if kind == "regression" else "softmax" if several else "sigmoid"
    # As sentence-transformers' CrossEncoder chooses it, under its present name and its former one.
    activation = (config.get("sentence_transformers") or {}).get("activation_fn")
    activation = activation or config.get("sbert_ce_default_activation_function")
    return {
        "id2label": [names.get(id) for id in range(len(names))],
        "label2id": Either(ids, ({}, {label: id for id, label in names.items()})),
        "scoring": Outputs({"the function on the logits": function}, {"problem_type": kind}),
        "activation_fn": str(activation or ("Identity" if len(names) > 1 else "Sigmoid")).rpartition(".")[2],
    }
