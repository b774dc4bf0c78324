"""Holds a folder's config.json against the source's. Loaders read special ids, lengths and the cache's shape there."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from exportgate.audit.settings.behaviour import AnyOf, compare
from exportgate.audit.settings.exempt import is_exempt_in_config
from exportgate.core.errors import GateError, summarise
from exportgate.core.findings import Findings
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.config_files import read_json
from exportgate.sources.quantised.declared import without_quantization_config

CONFIG = "config.json"

# Exporters bring these into line with generation_config.json, or with the tokenizer.
_SHARED_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


def compare_model_config(folder: Path, source: Checkpoint) -> Findings:
    """Return how a folder's config.json differs from the source's, as transformers reads the two."""
    from exportgate.sources.pretrained import load_config

    stated = read_json(folder / CONFIG)
    of_source = read_json(source.folder / CONFIG)
    if stated is None or of_source is None:
        return Findings(0)
    if stated == of_source:
        return Findings(len(stated))

    if source.model_class or "model_type" not in stated:
        # No class of transformers loads it, so nothing fills its gaps, and only what both state can differ.
        found = dict(_flattened(stated))
        wanted = {key: value for key, value in _flattened(of_source) if key in found}
    else:
        # The source's class reads both, which evens out the spellings of other releases, and runs no foreign code.
        config_class = type(load_config(source))
        found = _as_read_by(config_class, stated)
        wanted = _as_read_by(config_class, of_source)

    # A key that only the export has is its exporter's own, and nothing that serves the source reads it.
    found = {key: found.get(key) for key in wanted}
    return compare(found, _with_shared_ids(wanted, found, source))


def _as_read_by(config_class: Any, stated: Mapping[str, Any]) -> dict[str, object]:
    try:
        config = config_class.from_dict(without_quantization_config(stated))
    except Exception as error:
        raise GateError(f"transformers cannot read it ({summarise(error, 200)}). Copy the source's there.") from None
    return dict(_flattened(config.to_dict()))


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield each setting that is not exempt, under a name such as "text_config.vocab_size"."""
    for key, value in config.items():
        if is_exempt_in_config(str(key)):
            continue
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", list(value) if isinstance(value, tuple) else value


def _with_shared_ids(
    wanted: Mapping[str, object], found: Mapping[str, object], source: Checkpoint
) -> dict[str, object]:
    """Return the source's settings, in which a special id may also be the one that its other files give."""
    from exportgate.sources.pretrained import load_tokenizer

    accepted = dict(wanted)
    for name, value in wanted.items():
        key = name.rpartition(".")[2]
        if key not in _SHARED_IDS or found[name] == value:
            continue
        generation = read_json(source.folder / "generation_config.json") or {}
        tokenizer = load_tokenizer(source.folder, source.trust_remote_code)
        others = [generation.get(key), getattr(tokenizer, key, None), [value]]
        if value is None and key == "pad_token_id":
            # An export may name a special token for padding where the source names none.
            others += getattr(tokenizer, "all_special_ids", ())
        accepted[name] = AnyOf(value, tuple(other for other in others if other is not None))
    return accepted
