"""Tells a cross-encoder, which reads two texts as one input, from a classifier of single texts."""

from pathlib import Path

from exportgate.sources.config_files import read_json
from exportgate.tasks.heads.sentence_modules import settings_of


def is_cross_encoder(folder: Path) -> bool:
    """Return whether the sequence classifier in `folder` was saved by CrossEncoder, or looks like a reranker."""
    config = read_json(folder / "config.json") or {}
    # sentence-transformers 2 and 3 write the first of these, 4 and 5 the second, and later releases of 5 the third.
    if "sbert_ce_default_activation_function" in config:
        return True
    if "activation_fn" in (config.get("sentence_transformers") or {}):
        return True
    if settings_of(folder).get("model_type") == "CrossEncoder":
        return True
    return _looks_like_a_reranker(config)


def _looks_like_a_reranker(config: dict[str, object]) -> bool:
    """Return whether it is an encoder with one unnamed score, as BGE's rerankers are.

    A scorer of single texts has a name for its label, or the problem_type that training a regression leaves. A
    decoder with one score is more often a reward model.
    """
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    if config.get("problem_type") or config.get("id2label") != {"0": "LABEL_0"}:
        return False
    return config.get("model_type") in MODEL_FOR_MASKED_LM_MAPPING_NAMES
