"""Reads the facts of a checkpoint. This runs in a worker."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from exportgate.core.errors import GateError
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.loading import load_tokenizer
from exportgate.tasks import texts as samples
from exportgate.tasks.miniatures.tokenizer import GREETING
from exportgate.tasks.settings import generation_behaviour
from exportgate.tasks.text_generation.calling import cached_tensors, first_call, load_model
from exportgate.tasks.text_generation.facts import Facts, Tokens
from exportgate.tasks.user_files import read_prompts

_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size", "attention_window_size", "sliding_window_size")
_FEWEST_DISTINCT = 12
_LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions", "block_size")


def study(checkpoint: Checkpoint, inputs: Path | None) -> Facts:
    prompts = read_prompts(inputs) if inputs else []
    model = load_model(checkpoint)
    config: Any = getattr(model, "config", None)
    config = config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else config
    first = first_call(model)
    vocabulary = first.logits.shape[-1]
    tokenizer = load_tokenizer(checkpoint.folder, checkpoint.trust_remote_code)
    if tokenizer is None and prompts:
        raise GateError(f"{checkpoint.folder} has no tokenizer to read {inputs} with. Add one, or remove `inputs`.")

    # A toy tokenizer reads all our text as one unknown token, on which most faults would not show.
    literate = tokenizer is not None and len(set(tokenizer(samples.PASSAGE)["input_ids"])) >= _FEWEST_DISTINCT

    def read(text: str, framed: bool = True) -> Tokens:
        ids = list(tokenizer(text, add_special_tokens=framed)["input_ids"])
        if max(ids, default=0) >= vocabulary:
            raise GateError(f"The tokenizer has more than the model's {vocabulary} tokens. Save the two together.")
        return ids

    def encode(text: str, framed: bool = True) -> Tokens:
        return (literate and read(text, framed)) or random.Random(text).choices(range(vocabulary), k=len(text) // 4)

    if unread := [prompt for prompt in prompts if not read(prompt)]:
        raise GateError(f"The tokenizer makes nothing of {unread[0][:60]!r}. Remove it from {inputs}.")
    stop_ids = (generation_behaviour(checkpoint.folder) or {}).get("eos_token_id", [])
    special = {*stop_ids, *(tokenizer.all_special_ids + list(tokenizer.added_tokens_decoder) if tokenizer else [])}
    pads = [getattr(tokenizer, "pad_token_id", None), *stop_ids, 0]
    parameters, tied = _parameters(model)
    return Facts(
        vocabulary=vocabulary,
        max_length=next((size for name in _LENGTHS if (size := _size(config, name))), None),
        layers=_size(config, "num_hidden_layers") or 0,
        parameters=parameters,
        tied_parameters=tied,
        all_parameters=sum(value.numel() for value in model.parameters()),
        matrix_sizes=[value.numel() for value in model.parameters() if value.dim() > 1],
        pad_id=next(id for id in pads if id is not None and 0 <= id < vocabulary),
        stop_ids=stop_ids,
        special_ids=sorted(id for id in special if 0 <= id < vocabulary),
        boundaries=sorted(set(_boundaries(config))),
        cache={name: (tensor.shape[1], tensor.shape[3]) for name, tensor in cached_tensors(first.cache).items()},
        incremental=first.cache is not None,
        passage=encode(samples.PASSAGE),
        scripts=[encode(text) for text in samples.SCRIPTS],
        prompts=[*map(encode, (GREETING, *samples.OPENINGS)), *(encode(text, False) for text in _questions(tokenizer))],
        inputs=[read(prompt) for prompt in prompts],
        notes=[] if literate else ["no tokenizer for our text, so random ids stand in for it"],
    )


def _size(config: Any, name: str) -> int | None:
    value = getattr(config, name, None)
    return value if isinstance(value, int) and value > 0 else None


def _questions(tokenizer: Any) -> list[str]:
    if tokenizer is None or not tokenizer.chat_template:
        return []
    chats = [[{"role": "user", "content": question}] for question in samples.QUESTIONS]
    return list(tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True))


def _boundaries(config: Any) -> Iterator[tuple[int, str]]:
    for layer in list(getattr(config, "per_layer_config", None) or []) or [config]:
        yield from ((size, "window") for name in _WINDOWS if (size := _size(layer, name)))
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if size := parameters.get("original_max_position_embeddings"):
            yield size, "RoPE switch"
        if parameters.get("rope_type") == "dynamic":
            # Past it, transformers' own answers depend on which lengths it has seen before, so probes stop here.
            yield config.max_position_embeddings, "dynamic RoPE switch"


def _parameters(model: Any) -> tuple[int, int]:
    """How many parameters the text decoder has, and how many of those it uses twice."""
    parts = [model]
    if hasattr(model, "get_decoder") and hasattr(model.config, "text_config"):
        parts = [model.get_decoder(), model.get_output_embeddings()]
    uses = [value for part in parts for _, value in part.named_parameters(remove_duplicate=False)]
    distinct = sum({id(value): value.numel() for value in uses}.values())
    return distinct, sum(value.numel() for value in uses) - distinct
