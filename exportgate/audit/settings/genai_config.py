"""Holds genai_config.json against the source. onnxruntime-genai reads that file, and none of transformers' own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exportgate.audit.settings.behaviour import AnyOf, compare
from exportgate.audit.settings.generation_settings import GENAI_CONFIG, generation_behaviour, token_ids
from exportgate.core.errors import GateError
from exportgate.core.findings import Findings
from exportgate.pipelines.facts import DecoderFacts, Facts
from exportgate.sources.config_files import model_config, read_json

# The engine's settings under `search`, with its defaults, by when they have an effect. transformers has the same names.
_ALWAYS = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "min_length": 0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
}
_WHEN_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}
_WITH_BEAMS = {"length_penalty": 1.0, "early_stopping": True, "diversity_penalty": 0.0}

Section = Mapping[str, Any]


def compare_genai_config(folder: Path, source: Path, facts: Facts, longest: int | None) -> Findings:
    """Return how a folder's genai_config.json differs from the source. Nothing is compared if there is none.

    `longest` is the most tokens that the artifact is meant to take.
    """
    config = read_json(folder / GENAI_CONFIG)
    if config is None or facts.decoder is None:
        return Findings(0)
    model = _section(config, "model")
    search = _section(config, "search")
    generation = generation_behaviour(source, source) or {}

    wanted = _wanted_tokens(source, generation, facts) | _wanted_sizes(facts.decoder)
    stated = {f"model.{key}": value for key, value in model.items()}
    stated |= {f"model.decoder.{key}": value for key, value in _section(model, "decoder").items()}
    # A value that is left out cannot be wrong, apart from the end tokens.
    stated["model.eos_token_id"] = list(token_ids(model.get("eos_token_id")))
    found = {key: stated[key] for key in wanted if key in stated}
    wanted = {key: wanted[key] for key in found}

    for key, default in _settings_in_effect(search, generation).items():
        found[f"search.{key}"] = search.get(key, default)
        wanted[f"search.{key}"] = generation.get(key, default)
    # For the engine, a top_p of 0 is off too.
    if found.get("search.top_p") == 0:
        found["search.top_p"] = 1.0

    differences = compare(found, wanted)
    too_short = _too_short(model, search, read_json(source / "generation_config.json") or {}, longest)
    return Findings(differences.compared, [*differences.problems, *too_short])


def _section(parent: Section, name: str) -> Section:
    section = parent.get(name, {})
    if not isinstance(section, dict):
        raise GateError(f"{name} must be a JSON object, not {section!r}.")
    return section


def _wanted_tokens(source: Path, generation: Section, facts: Facts) -> dict[str, object]:
    """Return the token ids that the file may have. The engine needs all three, though a source may have none."""
    assert facts.decoder
    config = model_config(source) or {}
    wanted: dict[str, object] = {}
    if facts.decoder.stop_ids:
        wanted["model.eos_token_id"] = list(facts.decoder.stop_ids)
    if generation.get("bos_token_id") is not None:
        # The engine never adds it to a prompt, and exporters take it from the config or from the tokenizer.
        wanted["model.bos_token_id"] = AnyOf(
            generation["bos_token_id"], (config.get("bos_token_id"), *facts.special_ids)
        )
    if facts.special_ids:
        # In a batch the engine masks every such token, so it must not be one that ordinary text has.
        wanted["model.pad_token_id"] = AnyOf(facts.pad_id, (config.get("pad_token_id"), *facts.special_ids))
    return wanted


def _wanted_sizes(decoder: DecoderFacts) -> dict[str, object]:
    """Return the sizes by which the engine lays out the logits and the cache."""
    wanted: dict[str, object] = {"model.vocab_size": decoder.vocabulary}
    keys = [shape for name, shape in decoder.cache.items() if name.endswith("key") and ".encoder." not in name]
    if keys:
        heads, _, head_sizes = zip(*keys, strict=True)
        wanted["model.decoder.num_key_value_heads"] = AnyOf(heads[0], heads)
        wanted["model.decoder.head_size"] = AnyOf(head_sizes[0], head_sizes)
        wanted["model.decoder.num_hidden_layers"] = AnyOf(decoder.layers, (len(keys),))
    return wanted


def _settings_in_effect(search: Section, generation: Section) -> dict[str, object]:
    """Return the engine's defaults for those of its settings that act on what both sides do by default.

    Its own builder writes `top_k: 1` for a greedy model, so what is turned off is not compared.
    """
    settings: dict[str, object] = dict(_ALWAYS)
    if search.get("do_sample") and generation.get("do_sample"):
        settings |= _WHEN_SAMPLING
    if search.get("num_beams", 1) != 1 and generation.get("num_beams", 1) != 1:
        settings |= _WITH_BEAMS
    return settings


def _too_short(model: Section, search: Section, generation: Section, longest: int | None) -> list[str]:
    """Return a sentence on the first of the engine's two limits that refuses prompts which the artifact should take.

    `generation` is what the source's file states, without transformers' default max_length of 20.
    """
    limits = {"model.context_length": model.get("context_length")}
    # A source may end its replies early by itself.
    if search.get("max_length") != generation.get("max_length"):
        limits["search.max_length"] = search.get("max_length")
    for key, limit in limits.items():
        if longest and isinstance(limit, int) and 0 < limit < longest:
            return [
                f"{key} is {limit}, and the model takes {longest} tokens, so the engine refuses longer prompts. "
                f"Raise it, or declare the limit max_length = {limit}."
            ]
    return []
