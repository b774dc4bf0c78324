"""Reads the facts of a checkpoint, by loading it and running each of its stages. This runs in a worker."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from exportgate.audit.settings import end_tokens
from exportgate.core.errors import GateError
from exportgate.models.module.study import study_module
from exportgate.models.pytorch import config_lengths
from exportgate.models.pytorch.decoder_study import study_causal_decoder, study_decoder_after_encoder
from exportgate.models.pytorch.encoder_study import Prepare, notes_on_weights, other_outputs, study_encoder
from exportgate.models.pytorch.loading import load_model, without_pooler
from exportgate.models.pytorch.parameter_counts import count_parameters
from exportgate.models.pytorch.sample_replies import with_replies
from exportgate.models.pytorch.twin import is_gelu
from exportgate.models.pytorch.vision_study import notes_on_other_towers, study_vision
from exportgate.pipelines import calling
from exportgate.pipelines.facts import Facts, Samples, Tokens
from exportgate.pipelines.items import Item
from exportgate.pipelines.pipeline import Pipeline
from exportgate.pipelines.probe import Probe
from exportgate.sources.checkpoint import Checkpoint
from exportgate.sources.contents import preprocessing_digest
from exportgate.sources.pretrained import load_tokenizer
from exportgate.tasks.base import Task
from exportgate.tasks.modalities.chats import Chats


@torch.no_grad()
def study(task: Task, checkpoint: Checkpoint, inputs: Path | None) -> Facts:
    """Return the facts of a checkpoint for a task. Their samples include the user's own `inputs`."""
    if checkpoint.module and inputs:
        return study_module(task, checkpoint, inputs)
    task = task.suiting(checkpoint)
    pipeline = task.pipeline
    model = load_model(task, checkpoint, whole=True)
    tokenizer = load_tokenizer(checkpoint.folder, checkpoint.trust_remote_code)
    if tokenizer is None and _needs_tokenizer(pipeline):
        raise GateError(f"{checkpoint.folder} has no tokenizer. Save the model's tokenizer there too.")
    samples = task.modality.read(checkpoint, model, pipeline, inputs)
    stop_ids = end_tokens(checkpoint.folder) or ()

    # These two look at the pooler, so they come before it is taken out.
    further_outputs = other_outputs(task, checkpoint, model)
    weight_notes = notes_on_weights(task, checkpoint, model) if pipeline.encoder else []
    model = without_pooler(task, model)
    facts = Facts(
        samples=samples,
        parameters=count_parameters(pipeline, model),
        pad_id=_pad_id(pipeline, tokenizer, stop_ids, samples),
        preprocessing=preprocessing_digest(checkpoint.folder, tokenizer),
        notes=(*samples.notes, *weight_notes, *notes_on_other_towers(pipeline, checkpoint)),
        layer_stack=_layer_stack(model),
        has_gelu=any(map(is_gelu, model.modules())),
    )

    if pipeline.encoder:
        prepare = _preparer(task, checkpoint, inputs, model, facts)
        encoder, states = study_encoder(task, model, samples, prepare)
        facts = replace(facts, encoder=replace(encoder, other_outputs=further_outputs))
        if task.head.labels:
            facts = _with_labels(facts, model)
        if pipeline.decoder:
            decoder = study_decoder_after_encoder(model, tokenizer, states, stop_ids)
            facts = replace(facts, decoder=decoder, samples=with_replies(samples, model, tokenizer, decoder, prepare))
    else:
        facts = replace(facts, decoder=study_causal_decoder(model, samples.passage, stop_ids))
    if isinstance(task.modality, Chats):
        facts = replace(facts, vision=study_vision(model, task.modality.processor(checkpoint), samples))
    return _with_token_facts(facts, model, tokenizer, stop_ids)


def _layer_stack(model: PreTrainedModel) -> str:
    """Return the name of the list of modules that has the most parameters, or "" if there is no list."""
    sizes = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.ModuleList):
            sizes[name] = sum(parameter.numel() for parameter in module.parameters())
    return max(sizes, key=lambda name: sizes[name], default="")


def _needs_tokenizer(pipeline: Pipeline) -> bool:
    """Return whether a model cannot be checked without its tokenizer. A causal one can, on ids alone."""
    if pipeline.encoder is None:
        return False
    return bool(pipeline.decoder) or "input_ids" in pipeline.encoder.inputs


def _pad_id(
    pipeline: Pipeline, tokenizer: PreTrainedTokenizerBase | None, stop_ids: Sequence[int], samples: Samples
) -> int:
    """Return the id that fills padding: the tokenizer's own, or else a causal model's end token, or else 0."""
    candidates: list[int | None] = [getattr(tokenizer, "pad_token_id", None)]
    if pipeline.encoder is None:
        candidates += stop_ids
    for token in candidates:
        if token is None or token < 0:
            continue
        if not samples.vocabulary or token < samples.vocabulary:
            return token
    return 0


def _preparer(task: Task, checkpoint: Checkpoint, inputs: Path | None, model: PreTrainedModel, facts: Facts) -> Prepare:
    """Return the function that makes the encoder's inputs for some items."""
    names = [name for name in calling.encoder_inputs(task.pipeline, model) if name not in facts.samples.unmade]

    def prepare(items: tuple[Item, ...]) -> dict[str, torch.Tensor]:
        feeds = task.modality.feeds(Probe("", items), checkpoint, inputs, facts.pad_id)
        return {name: torch.from_numpy(feeds[name]) for name in names}

    return prepare


def _with_labels(facts: Facts, model: PreTrainedModel) -> Facts:
    """Return the facts with a classifier's labels, and the function that makes probabilities of its logits."""
    labels = tuple(str(label) for _, label in sorted(model.config.id2label.items()))
    facts = replace(facts, labels=labels, is_regression=model.config.problem_type == "regression")
    if len(labels) == 1 or model.config.problem_type == "multi_label_classification":
        return replace(facts, probabilities="sigmoid")
    return facts


def _with_token_facts(
    facts: Facts, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, stop_ids: Tokens
) -> Facts:
    """Return the facts with the special ids and the longest length, if the model reads or writes tokens."""
    vocabulary = facts.samples.vocabulary
    if not vocabulary and facts.decoder:
        vocabulary = facts.decoder.vocabulary
    if not vocabulary:
        return facts

    special = set(stop_ids)
    if tokenizer:
        special.update(tokenizer.all_special_ids, tokenizer.added_tokens_decoder)
    special_ids = tuple(sorted(token for token in special if 0 <= token < vocabulary))
    max_length = config_lengths.encoder_max_length(model) if facts.encoder else config_lengths.causal_max_length(model)
    return replace(facts, special_ids=special_ids, max_length=max_length)
