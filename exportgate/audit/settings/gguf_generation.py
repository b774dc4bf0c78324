"""Holds the end tokens and the sampling settings in a GGUF file against the source's generation settings."""

import math
from collections.abc import Collection
from typing import Any

from exportgate.audit.settings.generation_settings import end_tokens, generation_behaviour, token_ids
from exportgate.core.findings import Findings
from exportgate.llamacpp.converter import END_TOKEN_KEYS
from exportgate.llamacpp.engine import EngineModel
from exportgate.llamacpp.header import GgufFile
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.config_files import model_config
from exportgate.sources.pretrained import load_tokenizer

# llama-server takes its defaults from these keys, where a file has them. Each is given with transformers' name.
_SAMPLING_KEYS = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
}
# A float is stored in 32 bits.
_RELATIVE_TOLERANCE = 1e-6


def compare_generation(gguf: GgufFile, source: Checkpoint) -> Findings:
    """Return where llama.cpp would end a reply, or sample, otherwise than the source does."""
    wanted = list(end_tokens(source.folder) or ())
    engine = EngineModel(gguf.parts[0], only_vocabulary=True)
    of_engine = engine.end_tokens()
    declared = {key: gguf.metadata[key] for key in END_TOKEN_KEYS if key in gguf.metadata}

    problems = []
    tokenizer = load_tokenizer(source.folder, source.trust_remote_code)
    accepted = {*wanted, *_other_end_tokens(source, tokenizer)}
    for key, token in declared.items():
        # The converter adds a model's own mark for the end of a turn, such as Gemma's, which the source may lack.
        is_further_mark = key != END_TOKEN_KEYS[0] and token in getattr(tokenizer, "added_tokens_decoder", ())
        if token not in accepted and not is_further_mark:
            problems.append(f"{key} is {_spelt(gguf, [token])}, and the source ends a reply at {_spelt(gguf, wanted)}.")
    lacking = [token for token in wanted if token not in of_engine and 0 <= token < engine.vocabulary_size]
    if lacking and not problems:
        keys = ", ".join(f"{key} is {token}" for key, token in declared.items()) or f"{END_TOKEN_KEYS[0]} is absent"
        problems.append(
            f"llama.cpp does not end a reply at {_spelt(gguf, lacking)}: {keys}, and the source's eos_token_id is "
            f"{wanted}. Put each that is missing into {' or '.join(END_TOKEN_KEYS[1:])}."
        )

    settings = generation_behaviour(source.folder, source.folder) or {}
    sampling = {key: name for key, name in _SAMPLING_KEYS.items() if key in gguf.metadata}
    for key, name in sampling.items():
        of_source = settings.get(name)
        if isinstance(of_source, int | float) and not _is_same_number(gguf.metadata[key], of_source):
            problems.append(f"{key} is {gguf.metadata[key]!r}, and the source's {name} is {of_source!r}.")

    further = [token for token in of_engine if token not in wanted]
    notes = [f"llama.cpp also ends a reply at {_spelt(gguf, further)}"] if further and not problems else []
    return Findings(len({*wanted, *of_engine}) + len(sampling), problems, notes=notes)


def _other_end_tokens(source: Checkpoint, tokenizer: Any) -> set[int]:
    """Return the end tokens that the source's tokenizer and config name, which is where converters take theirs from."""
    of_config = (model_config(source.folder) or {}).get("eos_token_id")
    return {*token_ids(getattr(tokenizer, "eos_token_id", None)), *token_ids(of_config)}


def _is_same_number(found: object, wanted: float) -> bool:
    return isinstance(found, int | float) and math.isclose(found, wanted, rel_tol=_RELATIVE_TOLERANCE)


def _spelt(gguf: GgufFile, ids: Collection[int]) -> str:
    """Return ids with their tokens, such as "2 ('<|im_end|>')"."""
    tokens = gguf.metadata.get("tokenizer.ggml.tokens", [])
    spelt = [f"{token} ({tokens[token]!r})" if 0 <= token < len(tokens) else str(token) for token in ids]
    return " and ".join(spelt) or "no token"
