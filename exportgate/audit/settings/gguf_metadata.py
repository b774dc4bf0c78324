"""Holds the keys by which llama.cpp builds a GGUF file's model, such as llama.rope.freq_base, against the source.

Only llama.cpp's converter knows what each architecture's keys must be. So a value is right if the converter writes it
for the source, or if the source's config states it. Where the converter itself is wrong, the logits show that.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from exportgate.core.findings import Findings
from exportgate.llamacpp.converter import ConversionError, plan_conversion
from exportgate.llamacpp.header import GgufFile
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.pretrained import load_config

# All keys in this file are without the architecture's name that they begin with.
# The names that a config may have for a key.
_CONFIG_NAMES = {
    "block_count": ("num_hidden_layers",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "layer_norm_epsilon"),
    "attention.sliding_window": ("sliding_window",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "expert_used_count": ("num_experts_per_tok",),
}
# What the engine takes where a file lacks one of these keys. Any other's default depends on the architecture.
_ENGINE_DEFAULTS = {"rope.freq_base": 10000.0, "rope.scaling.factor": 1.0, "attention.sliding_window": 0}
# These are compared elsewhere: with the artifact's limits, with the logits' width, and with the embedder's modules.
_COMPARED_ELSEWHERE = ("context_length", "vocab_size", "pooling_type")
# The engine takes the last of every so many layers to have no sliding window.
_PERIODS_OF_GLOBAL_LAYERS = {"gemma2": 2, "gemma3": 6}
# A float is stored in 32 bits.
_RELATIVE_TOLERANCE = 1e-6


def compare_metadata(gguf: GgufFile, source: Checkpoint, longest: int | None) -> Findings:
    """Return each key that is not the source's. `longest` is the most tokens that the file is meant to take.

    The notes name the keys that may or may not matter, for the diagnosis of a wrong answer.
    """
    found = _model_keys(gguf.metadata)
    config = load_config(source).get_text_config()
    stated = _stated_in_config(config)
    try:
        metadata = plan_conversion(source).metadata
    except ConversionError:
        metadata = {}
    is_converted_alike = metadata.get("general.architecture") == gguf.architecture
    converted = _ENGINE_DEFAULTS | _model_keys(metadata) if is_converted_alike else {}

    problems = [*_too_short(gguf, longest), *_lost_window(gguf, stated, longest)]
    notes = list(_without_a_key(config, found, gguf.architecture))
    keys = [key for key in {**converted, **stated, **found} if key not in _COMPARED_ELSEWHERE]
    for key in keys:
        name = f"{gguf.architecture}.{key}"
        right_values = [values[key] for values in (converted, stated) if key in values]
        value = found.get(key, _ENGINE_DEFAULTS.get(key) if is_converted_alike else None)
        if value is not None and right_values and not any(_is_same(value, right) for right in right_values):
            in_file = repr(value) if key in found else f"not in the file, so llama.cpp takes {value!r}"
            problems.append(f"{name} is {in_file}, and the source's is {right_values[0]!r}.")
        elif is_converted_alike and (oddity := _oddity(value, converted.get(key), stated.get(key))):
            notes.append(f"{name} {oddity}")

    if is_converted_alike:
        return Findings(len(keys), problems, notes=notes)
    if metadata:
        notes.append(f"general.architecture is {gguf.architecture!r}, not {metadata['general.architecture']!r}")
    unchecked = "most of its metadata, since the converter does not make such a file of the source"
    return Findings(len(keys), problems, not_checked=[unchecked], notes=notes)


def _oddity(in_file: Any, of_converter: Any, of_config: Any) -> str | None:
    """Return what is unusual about a key that is not plainly wrong. A value is None where its side lacks the key."""
    if in_file is None:
        return None if of_converter is None else f"is not in the file, and the converter writes {of_converter!r}"
    if of_converter is None and of_config is None:
        return f"is {in_file!r}, and the converter writes no such key"
    if of_config is not None and not _is_same(in_file, of_config):
        return f"is {in_file!r}, as the converter has it, and the source's config has {of_config!r}"
    return None


def _lost_window(gguf: GgufFile, stated: Mapping[str, Any], longest: int | None) -> list[str]:
    """Return a sentence if a model such as Mistral 7B has become a Llama, and so lost a window that it can reach."""
    window = stated.get("attention.sliding_window")
    if gguf.architecture != "llama" or not window or window >= (longest or 0):
        return []
    return [
        f"llama.cpp runs it as a Llama, with no sliding window, and the source's is {window}, so longer prompts get "
        f"other answers. If you serve none, declare the limit max_length = {window}."
    ]


def _model_keys(metadata: Mapping[str, Any]) -> dict[str, Any]:
    prefix = f"{metadata.get('general.architecture')}."
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def _stated_in_config(config: Any) -> dict[str, Any]:
    """Return the keys for which the source's config has a value under a usual name."""
    stated = {}
    for key, names in _CONFIG_NAMES.items():
        for name in names:
            if isinstance(getattr(config, name, None), int | float):
                stated[key] = getattr(config, name)
    rope = getattr(config, "rope_parameters", None) or {}
    if sliding := rope.get("sliding_attention"):
        stated["rope.freq_base_swa"] = sliding.get("rope_theta")
    rope = rope.get("full_attention") or rope
    stated["rope.freq_base"] = rope.get("rope_theta")
    if rope.get("rope_type") in ("linear", "yarn"):
        stated["rope.scaling.factor"] = rope.get("factor")
    return {key: value for key, value in stated.items() if value is not None}


def _without_a_key(config: Any, found: Mapping[str, Any], architecture: str) -> Iterator[str]:
    """Yield each setting of the config that llama.cpp or its converter is known to treat otherwise than the source."""
    scalar = getattr(config, "query_pre_attn_scalar", None)
    if scalar and scalar != found.get("attention.key_length") and "attention.scale" not in found:
        yield f"the source's query_pre_attn_scalar is {scalar}, and the file has no key for it"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        yield "llama.cpp chooses LongRoPE's factors by the size of its context, and the source by the prompt's length"
    layer_types = getattr(config, "layer_types", None) or []
    period = _PERIODS_OF_GLOBAL_LAYERS.get(architecture)
    if period and "attention.sliding_window_pattern" not in found:
        is_global = [kind == "full_attention" for kind in layer_types]
        if is_global != [number % period == 0 for number in range(1, len(layer_types) + 1)]:
            yield f"the file has no key for the source's layer_types, and llama.cpp makes one layer in {period} global"


def _too_short(gguf: GgufFile, longest: int | None) -> list[str]:
    """Return a sentence on a context length at which a server would refuse prompts that the model takes."""
    key = f"{gguf.architecture}.context_length"
    length = gguf.metadata.get(key)
    if not longest or not isinstance(length, int) or length >= longest:
        return []
    return [
        f"{key} is {length}, and the source's is {longest}, so a server refuses longer prompts. "
        f"Raise it, or declare the limit max_length = {length}."
    ]


def _is_same(found: Any, wanted: Any) -> bool:
    """Return whether two values are the same. One number stands for a list that has it for every layer."""
    if isinstance(found, list) != isinstance(wanted, list):
        values, number = (found, wanted) if isinstance(found, list) else (wanted, found)
        # A pattern of layers may be written as its period, which only the engine can spell out.
        is_pattern = all(isinstance(value, bool) for value in values) and not isinstance(number, bool)
        return is_pattern or all(_is_same(value, number) for value in values)
    if isinstance(found, list):
        return len(found) == len(wanted) and all(map(_is_same, found, wanted))
    if isinstance(found, str) or isinstance(wanted, str):
        return bool(found == wanted)
    return math.isclose(found, wanted, rel_tol=_RELATIVE_TOLERANCE)
