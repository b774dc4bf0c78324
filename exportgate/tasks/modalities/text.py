"""Text for an encoder, alone or in pairs."""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError
from exportgate.core.private import private
from exportgate.inputs.class_labels import ModelLabels, classes_of
from exportgate.inputs.files import Texts, read_texts
from exportgate.inputs.rows import Row
from exportgate.pipelines.facts import BATCH, LENGTH, Samples
from exportgate.pipelines.gold import Classes
from exportgate.pipelines.items import TextItem, TextPairItem, as_type
from exportgate.pipelines.pipeline import Pipeline
from exportgate.pipelines.probe import Probe
from exportgate.samples import texts
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import Modality
from exportgate.tasks.tokenizing import tokenizer_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# Matches the labels that show that a classifier reads two texts.
OF_PAIRS = re.compile("entail|contradict|relevan|duplicate|equivalent|paraphrase", re.IGNORECASE)
# Matches the labels that do not tell what a classifier is for.
_GENERIC_LABEL = re.compile(r"(label_)?\d+|yes|no|true|false", re.IGNORECASE)
# Indices into `texts.SENTENCES`. Each of these sentences makes a pair with the next.
_PAIRED_SENTENCES = (0, 4, 8)
_CALIBRATION_TOKENS = 96
# A decoder has many positions for each input, so this many inputs give a steady mean.
_NATURAL_SOURCES = 12


class TextReader:
    """Turns text into items with a checkpoint's tokenizer."""

    def __init__(self, checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline) -> None:
        from exportgate.pipelines.calling import encoder_inputs

        self.checkpoint = checkpoint
        self.model = model
        self.tokenizer = tokenizer_of(checkpoint)
        self.vocabulary: int = model.get_input_embeddings().weight.shape[0]
        self._has_token_types = "token_type_ids" in encoder_inputs(pipeline, model)

    def item(self, *parts: str, origin: str = "") -> TextItem:
        """Return the item for one text, or for a pair. With an `origin`, it is one of the user's."""
        encoded = self.tokenizer(*parts, return_token_type_ids=True, return_special_tokens_mask=True)
        ids = tuple(encoded["input_ids"])
        if not ids or max(ids) >= self.vocabulary:
            text = private(repr(parts[0][:60]), instead=origin or "an input")
            raise GateError(f"The tokenizer makes no ids of {text} that the model has. Save the two together.")
        token_types = list(encoded["token_type_ids"])
        # The index at which token type 1 begins, or 0 if the model is to see only type 0.
        second = token_types.index(1) if self._has_token_types and 1 in token_types else 0
        places = [place for place, is_special in enumerate(encoded["special_tokens_mask"]) if not is_special]
        label = " / ".join(parts)
        if len(parts) == 1:
            return TextItem(label, ids, second, _spans(places), own=bool(origin), origin=origin)
        # Without token types, only the first text's length tells where the second lies.
        first_length = len(self.tokenizer(parts[0], add_special_tokens=False)["input_ids"])
        spans = _spans(places[:first_length], places[first_length:])
        return TextPairItem(label, ids, second, spans, query=parts[0], own=bool(origin), origin=origin)

    def own_items(self, given: Texts) -> tuple[TextItem, ...]:
        """Return an item for each of the user's inputs."""
        return tuple(self.item(*parts, origin=origin) for parts, origin in given.with_origins)

    def samples(self, builtin: Sequence[TextItem], own: Sequence[TextItem], notes: Sequence[str]) -> Samples:
        """Return these inputs, with the further samples that every encoder of text gets."""
        multilingual = tuple(map(self.item, texts.MULTILINGUAL))
        pairs = tuple(self.item(*texts.SENTENCES[start : start + 2]) for start in _PAIRED_SENTENCES)
        passage = self.item(texts.PASSAGE)
        return Samples(
            builtin=tuple(builtin),
            own=tuple(own),
            natural=tuple(builtin),
            calibration=(*multilingual, *pairs, passage.cut(_CALIBRATION_TOKENS)),
            multilingual=multilingual,
            pairs=pairs,
            passage=passage.ids,
            vocabulary=self.vocabulary,
            notes=tuple(notes),
        )


def _spans(*places_of_texts: list[int]) -> tuple[tuple[int, int], ...]:
    """Return where each text that has any tokens starts and stops."""
    return tuple((places[0], places[-1] + 1) for places in places_of_texts if places)


def search_pairs() -> list[tuple[str, ...]]:
    """Return each built-in query with each of its passages."""
    return [(query, passage) for query, *passages in texts.SEARCHES for passage in passages]


def padded_texts(items: Sequence[TextItem], pad_id: int, extra: int = 0, left: bool = False) -> dict[str, Array]:
    """Return an encoder's inputs for a batch of texts, with `extra` columns of padding beyond the longest."""
    width = max(len(item.ids) for item in items) + extra
    ids = np.full((len(items), width), pad_id, np.int64)
    mask = np.zeros_like(ids)
    token_types = np.zeros_like(ids)
    for row, item in enumerate(items):
        start = width - len(item.ids) if left else 0
        stop = start + len(item.ids)
        ids[row, start:stop] = item.ids
        mask[row, start:stop] = 1
        if item.second:
            token_types[row, start + item.second : stop] = 1
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": token_types}


class Text(Modality):
    """Text for an encoder. A subclass says which texts its task needs."""

    inputs = ("input_ids", "attention_mask", "token_type_ids")

    @abstractmethod
    def read_with(self, reader: TextReader, own: Path | None) -> Samples:
        """Return the built-in inputs and the user's `own`, as the reader tokenizes them."""

    def read(self, checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline, own: Path | None) -> Samples:
        return self.read_with(TextReader(checkpoint, model, pipeline), own)

    def feeds(self, probe: Probe, checkpoint: Checkpoint, own: Path | None, pad_id: int) -> dict[str, Array]:
        items = [as_type(item, TextItem) for item in probe.items]
        return padded_texts(items, pad_id, probe.extra, probe.left)

    def free_axes(self, name: str, samples: Samples) -> Mapping[int, str]:
        return {0: BATCH, 1: LENGTH}


class SourceText(Text):
    """Single texts to which a decoder replies."""

    def read_with(self, reader: TextReader, own: Path | None) -> Samples:
        given = read_texts(own, "never")
        prefix = _translation_prefix(reader.model)
        builtin = tuple(reader.item(prefix + text) for text in texts.SENTENCES)
        samples = reader.samples(builtin, reader.own_items(given), given.notes)
        return replace(samples, natural=builtin[:_NATURAL_SOURCES])


def _translation_prefix(model: "PreTrainedModel") -> str:
    """Return the prefix of a task in the config, if any. T5 has learnt its tasks so, and says little without one."""
    tasks = getattr(model.config, "task_specific_params", None) or {}
    for name, settings in tasks.items():
        if "translation" in name and "prefix" in settings:
            return str(settings["prefix"])
    return ""


class ClassifiedText(Text):
    """Single texts or pairs, for a classifier whose labels suggest which of the two it is for."""

    def read_with(self, reader: TextReader, own: Path | None) -> Samples:
        labels = [str(label) for label in reader.model.config.id2label.values()]
        expects_pairs = len(labels) == 1 or any(map(OF_PAIRS.search, labels))
        given = read_texts(own, "expected" if expects_pairs else "possible")
        gold = _classes_of_inputs(given, reader.model.config)
        notes = list(given.notes)
        if expects_pairs and own and not given.has_pairs:
            notes.append("your inputs hold no pairs, so built-in ones are added")
        builtin = [reader.item(text) for text in texts.SENTENCES]
        samples = replace(reader.samples(builtin, reader.own_items(given), notes), gold=gold)

        purpose_is_unknown = not own and all(map(_GENERIC_LABEL.fullmatch, labels))
        if expects_pairs or given.has_pairs or purpose_is_unknown:
            return replace(samples, ranked=tuple(reader.item(*pair) for pair in search_pairs()))
        return samples


def _classes_of_inputs(given: Texts, config: "PreTrainedConfig") -> tuple[Classes | None, ...]:
    """Return each input's classes. A row that makes several inputs gives them none. A regression model has none."""
    if config.problem_type == "regression":
        return ()
    rows: list[Row | None] = []
    for row, inputs in given.by_row:
        rows += [row] if len(inputs) == 1 else [None] * len(inputs)
    is_multi_label = config.problem_type == "multi_label_classification"
    return tuple(classes_of(rows, ModelLabels(config.id2label or {}), is_multi_label))
