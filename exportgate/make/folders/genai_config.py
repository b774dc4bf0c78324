"""genai_config.json, by which onnxruntime-genai runs a causal model's graph."""

import re
from pathlib import Path
from typing import Any

import onnx_ir as ir

from exportgate.audit.settings import end_tokens
from exportgate.graphs.ports import CONV, PAST, PRESENT, RECURRENT
from exportgate.models.clients.onnxruntime_genai import ROPE_SWITCH
from exportgate.models.source import SourceModel
from exportgate.sources.config_files import model_config, read_json

_PLAIN = ("input_ids", "attention_mask", "position_ids")
_STATE = {"key": "key", "value": "value", CONV: "conv", RECURRENT: "recurrent"}
# Those of transformers' settings that it has, with transformers' defaults.
_SEARCH = {
    **{"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0},
    **{"num_beams": 1, "length_penalty": 1.0, "min_length": 0, "no_repeat_ngram_size": 0},
}
# It needs a limit, and some models state none.
_UNLIMITED = 4096


def genai_config(file: Path, source: SourceModel, tokenizer: Any) -> dict[str, Any] | None:
    """None if the engine cannot drive the graph."""
    graph, facts, folder = ir.load(file).graph, source.facts, file.parent
    shapes = {value.name: list(value.shape) for value in graph.inputs}
    state = {name: re.sub(rf"{PAST}\d+\.", "", name) for name in shapes if name not in _PLAIN}
    kinds, keys = {*state.values()}, [name for name, kind in state.items() if kind == "key"]
    ends = list(end_tokens(folder) or ())
    if kinds not in ({"key", "value"}, {*_STATE}) or not facts.decoder or not tokenizer:
        return None
    if any(shapes[key][1::2] != shapes[key.removesuffix("key") + "value"][1::2] for key in keys):
        return None
    config, settings = model_config(folder) or {}, read_json(folder / "generation_config.json") or {}
    _, heads, _, width = shapes[keys[0]]
    pad, length = _padding(tokenizer, ends, facts.decoder.vocabulary), facts.max_length or _UNLIMITED
    decoder = {
        "filename": file.name,
        "session_options": {"provider_options": []},
        "inputs": {name: name for name in _PLAIN if name in shapes} | _names("past", PAST, kinds),
        "outputs": {"logits": "logits"} | _names("present", PRESENT, kinds),
        "head_size": width,
        "hidden_size": config.get("hidden_size") or heads * width,
        "num_attention_heads": config.get("num_attention_heads") or heads,
        "num_key_value_heads": heads,
        "num_hidden_layers": facts.decoder.layers or len(keys),
    }
    model = {
        # The type is what makes the engine recompute the cache at the RoPE switch.
        "type": "phi3" if facts.decoder.recomputes_past == ROPE_SWITCH else "decoder",
        "decoder": decoder,
        "context_length": length,
        "vocab_size": facts.decoder.vocabulary,
        "bos_token_id": pad if tokenizer.bos_token_id is None else tokenizer.bos_token_id,
        "eos_token_id": ends or [pad],
        "pad_token_id": pad,
    }
    search = {name: default if settings.get(name) is None else settings[name] for name, default in _SEARCH.items()}
    in_place = any(node.op_type == "GroupQueryAttention" for node in graph)
    return {"model": model, "search": search | {"max_length": length, "past_present_share_buffer": in_place}}


def _names(side: str, prefix: str, kinds: set[str]) -> dict[str, str]:
    return {f"{side}_{word}_names": f"{prefix}%d.{kind}" for kind, word in _STATE.items() if kind in kinds}


def _padding(tokenizer: Any, ends: list[int], vocabulary: int) -> int:
    """In a batch it takes this token for padding, so one that prompts hold, like an end of turn, is avoided."""
    added = [id for id, token in tokenizer.added_tokens_decoder.items() if token.special]
    ids: list[int] = [id for id in (tokenizer.pad_token_id, *added, *ends, 0) if id is not None and id < vocabulary]
    framing, template = {*tokenizer("")["input_ids"], *ends}, str(tokenizer.chat_template or "")
    framing |= {tokenizer.bos_token_id, tokenizer.eos_token_id}
    return next((id for id in ids if id not in framing and tokenizer.decode([id]) not in template), ids[0])
