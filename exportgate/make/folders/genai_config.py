"""genai_config.json, by which onnxruntime-genai ("the engine") runs a causal model's graph."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from exportgate.audit.settings import end_tokens
from exportgate.graphs.ports import CONV, PAST, PRESENT, RECURRENT
from exportgate.models.clients.onnxruntime_genai import ROPE_SWITCH
from exportgate.models.source import SourceModel
from exportgate.sources.config_files import model_config, read_json

_TOKEN_INPUTS = ("input_ids", "attention_mask", "position_ids")
# The kinds of state that the engine carries: our ports' word for each, and the engine's.
_STATE_WORDS = {"key": "key", "value": "value", CONV: "conv", RECURRENT: "recurrent"}
# Those of transformers' generation settings that the engine has, with transformers' defaults.
_SEARCH_DEFAULTS = {
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "num_beams": 1,
    "length_penalty": 1.0,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
}
# The engine needs a limit, and some models state none.
_FALLBACK_CONTEXT_LENGTH = 4096


def genai_config(file: Path, source: SourceModel, tokenizer: Any) -> dict[str, Any] | None:
    """Return the contents of genai_config.json for the graph in `file`, or None if the engine cannot drive it."""
    graph = ir.load(file).graph
    decoder = source.facts.decoder
    if not decoder or not tokenizer or not _has_state_that_the_engine_carries(graph):
        return None

    end_ids = list(end_tokens(file.parent) or ())
    pad_id = _padding_token(tokenizer, end_ids, decoder.vocabulary)
    context_length = source.facts.max_length or _FALLBACK_CONTEXT_LENGTH
    model = {
        # The type is what makes the engine recompute the cache at the RoPE switch.
        "type": "phi3" if decoder.recomputes_past == ROPE_SWITCH else "decoder",
        "decoder": _decoder_section(file, graph, decoder.layers),
        "context_length": context_length,
        "vocab_size": decoder.vocabulary,
        "bos_token_id": pad_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id,
        "eos_token_id": end_ids or [pad_id],
        "pad_token_id": pad_id,
    }
    search = _search_settings(file.parent)
    search["max_length"] = context_length
    search["past_present_share_buffer"] = any(node.op_type == "GroupQueryAttention" for node in graph)
    return {"model": model, "search": search}


def _state_kinds(graph: ir.Graph) -> dict[str, str]:
    """Return the kind of each input that holds state, such as "key" for past_key_values.0.key."""
    names = [port.name for port in graph.inputs if port.name not in _TOKEN_INPUTS]
    return {name: re.sub(rf"{PAST}\d+\.", "", name) for name in names}


def _input_shapes(graph: ir.Graph) -> dict[str, list[Any]]:
    return {port.name: list(port.shape) for port in graph.inputs}


def _key_inputs(graph: ir.Graph) -> list[str]:
    return [name for name, kind in _state_kinds(graph).items() if kind == "key"]


def _has_state_that_the_engine_carries(graph: ir.Graph) -> bool:
    """Return whether the state is keys and values of one shape, alone or with convolution and recurrent state."""
    kinds = set(_state_kinds(graph).values())
    if kinds not in ({"key", "value"}, set(_STATE_WORDS)):
        return False
    shapes = _input_shapes(graph)
    for key in _key_inputs(graph):
        value = key.removesuffix("key") + "value"
        if _heads_and_size(shapes[key]) != _heads_and_size(shapes[value]):
            return False
    return True


def _heads_and_size(cache_shape: Sequence[Any]) -> tuple[int, int]:
    _, heads, _, head_size = cache_shape
    return heads, head_size


def _decoder_section(file: Path, graph: ir.Graph, layers: int | None) -> dict[str, Any]:
    shapes = _input_shapes(graph)
    keys = _key_inputs(graph)
    kinds = set(_state_kinds(graph).values())
    heads, head_size = _heads_and_size(shapes[keys[0]])
    config = model_config(file.parent) or {}
    token_inputs = {name: name for name in _TOKEN_INPUTS if name in shapes}
    return {
        "filename": file.name,
        "session_options": {"provider_options": []},
        "inputs": {**token_inputs, **_port_patterns("past", PAST, kinds)},
        "outputs": {"logits": "logits", **_port_patterns("present", PRESENT, kinds)},
        "head_size": head_size,
        "hidden_size": config.get("hidden_size") or heads * head_size,
        "num_attention_heads": config.get("num_attention_heads") or heads,
        "num_key_value_heads": heads,
        "num_hidden_layers": layers or len(keys),
    }


def _port_patterns(side: str, prefix: str, kinds: Collection[str]) -> Mapping[str, str]:
    """Return entries such as "past_key_names": "past_key_values.%d.key", for each kind of state."""
    return {f"{side}_{word}_names": f"{prefix}%d.{kind}" for kind, word in _STATE_WORDS.items() if kind in kinds}


def _search_settings(folder: Path) -> dict[str, Any]:
    stated = read_json(folder / "generation_config.json") or {}
    settings: dict[str, Any] = dict(_SEARCH_DEFAULTS)
    for name in settings:
        if stated.get(name) is not None:
            settings[name] = stated[name]
    return settings


def _padding_token(tokenizer: Any, end_ids: list[int], vocabulary: int) -> int:
    """Return the id to pad with.

    In a batch the engine takes every such token for padding, so one that prompts hold, like an end of turn, is avoided.
    """
    special_ids = [token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special]
    preferred = [tokenizer.pad_token_id, *special_ids, *end_ids]
    candidates: list[int] = [token_id for token_id in preferred if token_id is not None and token_id < vocabulary]

    in_prompts = {*tokenizer("")["input_ids"], *end_ids, tokenizer.bos_token_id, tokenizer.eos_token_id}
    chat_template = str(tokenizer.chat_template or "")
    for token_id in candidates:
        if token_id not in in_prompts and tokenizer.decode([token_id]) not in chat_template:
            return token_id
    # An ordinary token would be worse still: GPT-2's id 0 is "!".
    return candidates[0] if candidates else 0
