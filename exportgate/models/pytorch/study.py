"""Reads the facts of a checkpoint. This runs in a worker."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from exportgate.audit.settings import end_tokens
from exportgate.core.errors import GateError
from exportgate.graphs.ports import is_replaced
from exportgate.models.pytorch.encoder_study import Prepare, left_out, study_encoder
from exportgate.models.pytorch.loading import load_model, without_pooler
from exportgate.models.pytorch.vision_study import graph_parts, other_towers, study_vision
from exportgate.pipelines import calling
from exportgate.pipelines.facts import DecoderFacts, Facts, Parameters, Samples, Tokens
from exportgate.pipelines.items import Item, transcript_of
from exportgate.pipelines.pipeline import PROBABILITIES, Pipeline
from exportgate.pipelines.probe import Probe
from exportgate.samples import texts
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.pretrained import load_tokenizer
from exportgate.tasks.base import Task
from exportgate.tasks.modalities.chats import Chats

_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size", "attention_window_size", "sliding_window_size")
# How far two passes in fp32 may differ, as a share of the logits' usual size.
_FP32_NOISE = 1e-4
_LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions", "block_size")


@torch.no_grad()
def study(task: Task, checkpoint: Checkpoint, inputs: Path | None) -> Facts:
    task = task.suiting(checkpoint)
    pipeline, model = task.pipeline, load_model(task, checkpoint, whole=True)
    tokenizer = load_tokenizer(checkpoint.folder, checkpoint.trust_remote_code)
    if tokenizer is None and pipeline.encoder and (pipeline.decoder or "input_ids" in pipeline.encoder.inputs):
        raise GateError(f"{checkpoint.folder} has no tokenizer. Save the model's tokenizer there too.")
    samples, stop_ids = task.modality.read(checkpoint, model, pipeline, inputs), end_tokens(checkpoint.folder) or ()
    config, pads = (
        _text_config(model),
        [getattr(tokenizer, "pad_token_id", None), *stop_ids * (not pipeline.encoder), 0],
    )
    pad_id = next(id for id in pads if id is not None and 0 <= id < (samples.vocabulary or id + 1))
    others = _other_outputs(task, checkpoint, model)
    unused = tuple(left_out(task, checkpoint, model)) if pipeline.encoder else ()
    facts, states = (
        Facts(samples, _parameters(pipeline, without_pooler(task, model)), pad_id=pad_id, notes=samples.notes),
        None,
    )

    def prepare(items: tuple[Item, ...]) -> dict[str, torch.Tensor]:
        feeds = task.modality.feeds(Probe("", items), checkpoint, inputs, pad_id)
        names = (name for name in calling.encoder_inputs(pipeline, model) if name not in samples.unmade)
        return {name: torch.from_numpy(feeds[name]) for name in names}

    if pipeline.encoder:
        encoder, states = study_encoder(task, model, samples, prepare)
        facts = replace(facts, encoder=replace(encoder, other_outputs=others), notes=(*facts.notes, *unused))
        if task.head.labels:
            facts = replace(facts, labels=tuple(str(label) for _, label in sorted(model.config.id2label.items())))
            if len(facts.labels) == 1 or model.config.problem_type == "multi_label_classification":
                facts = replace(facts, probabilities="sigmoid")
    if pipeline.decoder:
        first, passage = calling.first_step(model, states), samples.passage
        vocabulary, cache = first.logits.shape[-1], calling.cached_tensors(first.cache, cross=states is not None)
        if states is not None:
            encode = partial(_encoded, tokenizer, vocabulary)
            passage = encode(texts.PASSAGE)
            facts = replace(facts, samples=_with_replies(samples, partial(_opening, model, prepare), encode, passage))
        recurrent = states is None and calling.replaces_state(model)
        decoder = DecoderFacts(
            vocabulary=vocabulary,
            passage=passage,
            stop_ids=stop_ids,
            layers=_size(config, "num_hidden_layers") or 0,
            cache={name: _empty_shape(name, tensor) for name, tensor in cache.items()},
            incremental=first.cache is not None,
            replaces_state=recurrent,
            boundaries=tuple(sorted(set(_boundaries(config)))),
            ignored=calling.ignored_inputs(model) if states is None and not recurrent else (),
            takes_gaps=states is None and _takes_gaps(model, passage, _max_length(config, None)),
            depends_only_on_prefix=states is None and (recurrent or _depends_only_on_prefix(model, passage)),
            recomputes_past=_recomputed_switch(model, config),
        )
        facts = replace(facts, decoder=decoder)
    if isinstance(task.modality, Chats):
        facts = replace(facts, vision=study_vision(model, task.modality.processor(checkpoint), samples))
    facts = replace(facts, notes=(*facts.notes, *other_towers(pipeline, checkpoint)))
    size = samples.vocabulary or (facts.decoder.vocabulary if facts.decoder else 0)
    special = {*stop_ids, *([*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder] if tokenizer else ())}
    length = _max_length(config, model if pipeline.encoder else None) if size else None
    return replace(facts, max_length=length, special_ids=tuple(sorted(id for id in special if 0 <= id < size)))


def _empty_shape(name: str, tensor: torch.Tensor) -> Tokens:
    return tuple(tensor.shape[1:]) if is_replaced(name) else (tensor.shape[1], 0, tensor.shape[3])


def _other_outputs(task: Task, checkpoint: Checkpoint, model: PreTrainedModel) -> tuple[str, ...]:
    if task.pipeline.decoder:
        return ()
    stage = task.pipeline.stages[0]
    pooled = getattr(model, "pooler", None) is not None and stage.output == "last_hidden_state" and not stage.optional
    known = ["pooler_output"] * pooled + [PROBABILITIES] * (stage.output == "logits")
    return (*task.head.derived_outputs(checkpoint.folder), *known)


def _takes_gaps(model: PreTrainedModel, passage: Tokens, limit: int | None) -> bool:
    """A model may take position_ids and never read them, or have a table of them that ends before its limit."""
    ids = torch.tensor([passage[:3]])
    feeds = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    try:
        near, far = (
            calling.decode(model, feeds | {"position_ids": torch.tensor([[0, 1, last]])}, None, use_cache=False).logits
            for last in (2, (limit or 3) - 1)
        )
    except (IndexError, RuntimeError, ValueError):
        return False
    return not torch.equal(near, far)


def _depends_only_on_prefix(model: PreTrainedModel, passage: Tokens) -> bool:
    """Return whether a short row, padded on the left and on the right, gets the logits that begin a longer one's."""
    longer, length = torch.tensor([passage[:8]]), 4
    if longer.shape[1] <= length:
        return False
    mask = torch.tensor([[0, 0] + [1] * length, [1] * length + [0, 0]])
    padded = torch.zeros_like(mask).masked_scatter(mask.bool(), longer[0, :length].repeat(2))

    def logits(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        feeds = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp_min(0)}
        return calling.decode(model, feeds, None, use_cache=False).logits[mask.bool()]

    try:
        expected = logits(longer, torch.ones_like(longer))[:length].repeat(2, 1)
        actual = logits(padded, mask)
    except (IndexError, RuntimeError, ValueError):
        return False
    return bool((actual - expected).abs().max() <= _FP32_NOISE * expected.square().mean().sqrt())


def _text_config(model: PreTrainedModel) -> PreTrainedConfig:
    config = getattr(model, "config", None)
    if config is None or getattr(config, "is_encoder_decoder", False):
        return getattr(config, "decoder", None) or config
    return config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else config


def _size(config: PreTrainedConfig, name: str) -> int | None:
    value = getattr(config, name, None)
    return value if isinstance(value, int) and value > 0 else None


def _max_length(config: PreTrainedConfig, encoder: PreTrainedModel | None) -> int | None:
    if encoder is None:
        return next((size for name in _LENGTHS if (size := _size(config, name))), None)
    size = _size(config, "max_position_embeddings") or _size(config, "max_target_positions")
    # RoBERTa and its like count positions from just after the id of their padding token.
    skipped = getattr(getattr(encoder.base_model, "embeddings", None), "padding_idx", None)
    return size and size - (0 if skipped is None else skipped + 1)


def _boundaries(config: PreTrainedConfig) -> Iterator[tuple[int, str]]:
    for layer in list(getattr(config, "per_layer_config", None) or []) or [config]:
        yield from ((size, "window") for name in _WINDOWS if (size := _size(layer, name)))
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if size := parameters.get("original_max_position_embeddings"):
            yield size, "RoPE switch"
        if parameters.get("rope_type") == "dynamic":
            # Past it, transformers' own answers depend on which lengths it has seen before, so probes stop here.
            yield config.max_position_embeddings, "dynamic RoPE switch"


def _recomputed_switch(model: PreTrainedModel, config: PreTrainedConfig) -> int | None:
    """Return the length past which `generate()` recomputes the cache. Without a RoPE switch that changes nothing."""
    if not calling.recomputes_cache(model):
        return None
    size = _size(config, "original_max_position_embeddings")
    switches = [length for length, kind in _boundaries(config) if kind == "RoPE switch"]
    return size if size in switches else None


def _parameters(pipeline: Pipeline, model: PreTrainedModel) -> Parameters:
    """By graph. An embedding that an encoder shares with its decoder is rightly in both."""
    graphs = [[model]]
    if pipeline.decoder and pipeline.encoder:
        bridge = [model.enc_to_dec_proj] if hasattr(model, "enc_to_dec_proj") else []
        graphs = [[model.get_encoder()], [model.get_decoder(), model.get_output_embeddings(), *bridge]]
    elif pipeline.has_vision:
        graphs = graph_parts(model)
    elif pipeline.decoder and hasattr(model, "get_decoder") and hasattr(model.config, "text_config"):
        graphs = [[model.get_decoder(), model.get_output_embeddings()]]
    values, uses = list[torch.Tensor](), 0
    for parts in graphs:
        modules = {id(module): module for part in parts for module in part.modules()}.values()
        held = [value for module in modules for value in module.parameters(recurse=False)]
        values, uses = [*values, *{id(value): value for value in held}.values()], uses + sum(map(torch.numel, held))
    needed, total = sum(map(torch.numel, values)), sum(map(torch.numel, model.parameters()))
    # Weights that are saved alone include the parts that are never run.
    matrices = (
        value.numel()
        for value in (values if pipeline.encoder or pipeline.has_vision else model.parameters())
        if value.dim() > 1
    )
    return Parameters(needed, uses - needed, total, tuple(matrices))


def _encoded(tokenizer: PreTrainedTokenizerBase, vocabulary: int, text: str) -> Tokens:
    return tuple(id for id in tokenizer(text, add_special_tokens=False)["input_ids"] if id < vocabulary)


def _with_replies(
    samples: Samples, opening: Callable[[Item], Tokens], encode: Callable[[str], Tokens], passage: Tokens
) -> Samples:
    """A decoder is made to say a built-in sample's own words, and after any other input, some natural text."""
    said = zip(samples.builtin, texts.SENTENCES, strict=False)
    replies = {item: encode(transcript_of(item) or sentence)[:48] for item, sentence in said}

    def answered(items: tuple[Item, ...]) -> tuple[Item, ...]:
        starts = zip(items, map(opening, items), strict=True)
        return tuple(
            replace(item, opening=ids, reply=replies.get(item, passage[: 16 - len(ids)])) for item, ids in starts
        )

    groups = ("builtin", "own", "natural", "calibration", "multilingual", "pairs")
    return replace(samples, **{name: answered(getattr(samples, name)) for name in groups})  # type: ignore[arg-type]


def _opening(model: PreTrainedModel, prepare: Prepare, item: Item) -> Tokens:
    """A multilingual Whisper is told the language, which it first guesses for the user's recordings, and its task."""
    settings = model.generation_config
    starts = (
        settings.decoder_start_token_id,
        getattr(model.config, "decoder_start_token_id", None),
        settings.bos_token_id,
    )
    if (start := next((id for id in starts if id is not None), None)) is None:
        raise GateError("The checkpoint does not say how its decoder starts. Set decoder_start_token_id in its config.")
    forced = [getattr(settings, name, None) for name in ("no_timestamps_token_id", "forced_bos_token_id")]
    if getattr(settings, "lang_to_id", None) and getattr(settings, "is_multilingual", True):
        language = (
            int(model.detect_language(*prepare((item,)).values())[0]) if item.own else settings.lang_to_id["<|en|>"]
        )
        forced = [language, settings.task_to_id["transcribe"], *forced]
    return start, *(id for id in forced if id is not None)
