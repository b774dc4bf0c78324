"""Images that come with labels to choose from, for a model with an image tower and a text tower, such as CLIP."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError
from exportgate.core.files import read_text
from exportgate.pipelines.facts import BATCH, LENGTH, TEXTS, Samples, Tokens
from exportgate.pipelines.items import ImageItem, Item, TextItem, ZeroShotImageItem
from exportgate.pipelines.pipeline import Pipeline
from exportgate.pipelines.probe import Probe
from exportgate.samples import task_texts, texts
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.modalities.images import Images
from exportgate.tasks.modalities.text import padded_texts
from exportgate.tasks.tokenizing import refuse_unknown_ids, tokenizer_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

# What transformers' pipeline makes of a label.
_TEMPLATE = "This is a photo of {}."
_LABELS_FILE = "labels.txt"
_MOST_LABELS = 1000


class ZeroShotImages(Images):
    """Images with texts to match. The user's labels are the lines of labels.txt in the folder of images."""

    inputs = ("pixel_values", "input_ids", "attention_mask")
    also_read = (_LABELS_FILE,)

    def free_axes(self, name: str, samples: Samples) -> Mapping[int, str]:
        return {0: BATCH} if name == "pixel_values" else {0: TEXTS, 1: LENGTH}

    def read(self, checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline, own: Path | None) -> Samples:
        samples = super().read(checkpoint, model, pipeline, own)
        tokenizer = tokenizer_of(checkpoint)
        config = model.config.get_text_config()
        own_labels = _read_labels(own) if own else []
        notes = samples.notes
        if own and not own_labels:
            notes += ("no labels.txt, so built-in labels are used",)

        def with_texts(items: Sequence[Item], candidates: Sequence[str]) -> tuple[ZeroShotImageItem, ...]:
            rows = _tokenize(candidates, tokenizer, config)
            return tuple(_zero_shot_item(image, rows) for image in self.typed(items))

        builtin = with_texts(samples.builtin, _captions(task_texts.LABELS))
        return replace(
            samples,
            builtin=builtin,
            own=with_texts(samples.own, _captions(own_labels or task_texts.LABELS)),
            natural=builtin[: self.natural_count],
            calibration=with_texts(samples.calibration, texts.OPENINGS),
            multilingual=with_texts(samples.builtin[:1], texts.MULTILINGUAL),
            passage=tuple(tokenizer(texts.PASSAGE, verbose=False)["input_ids"]),
            vocabulary=config.vocab_size,
            notes=notes,
        )

    def feeds(self, probe: Probe, checkpoint: Checkpoint, own: Path | None, pad_id: int) -> dict[str, Array]:
        image_feeds = super().feeds(probe, checkpoint, own, pad_id)
        text_feeds = padded_texts([TextItem("", ids) for ids in probe.texts], pad_id)
        return {**image_feeds, "input_ids": text_feeds["input_ids"], "attention_mask": text_feeds["attention_mask"]}

    def miniature(self, config: "PreTrainedConfig") -> "tuple[ProcessorMixin, tuple[int, ...]]":
        return super().miniature(config.vision_config)


def _captions(labels: Sequence[str]) -> list[str]:
    return [_TEMPLATE.format(label) for label in labels]


def _tokenize(
    candidates: Sequence[str], tokenizer: "PreTrainedTokenizerBase", config: "PreTrainedConfig"
) -> tuple[Tokens, ...]:
    options = {}
    if "attention_mask" not in tokenizer.model_input_names:
        # SigLIP has learnt on texts that are padded to its whole length, with no mask.
        options = {"padding": "max_length", "max_length": config.max_position_embeddings}
    rows = tuple(tuple(ids) for ids in tokenizer(list(candidates), **options)["input_ids"])
    refuse_unknown_ids(max(map(max, rows)), config.vocab_size)
    return rows


def _zero_shot_item(image: ImageItem, rows: tuple[Tokens, ...]) -> ZeroShotImageItem:
    return ZeroShotImageItem(
        image.label,
        own=image.own,
        origin=image.origin,
        file=image.file,
        digest=image.digest,
        seed=image.seed,
        texts=rows,
    )


def _read_labels(own: Path) -> list[str]:
    """Return the different labels in the user's labels.txt, or nothing if there is no such file."""
    if not own.is_dir():
        return []
    file = next((file for file in own.iterdir() if file.name.lower() == _LABELS_FILE), None)
    if file is None:
        return []
    lines = [line.strip() for line in read_text(file).split("\n")]
    labels = list(dict.fromkeys(line for line in lines if line))
    if not 2 <= len(labels) <= _MOST_LABELS:
        raise GateError(f"{file} holds {len(labels)} labels. Write from 2 to {_MOST_LABELS:,}, one on each line.")
    return labels
