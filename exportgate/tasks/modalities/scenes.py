"""Images that keep their shape, and images that come with labels to choose from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError
from exportgate.core.files import read_text
from exportgate.pipelines.facts import BATCH, LENGTH, TEXTS, Samples, Tokens
from exportgate.pipelines.items import ImageItem, Item, MediaItem, TextItem, ZeroShotImageItem, as_type, size_of
from exportgate.pipelines.pipeline import Pipeline
from exportgate.pipelines.probe import Probe
from exportgate.samples import task_texts, texts
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.heads.finder import tokenizer_of
from exportgate.tasks.modalities.images import Images, image_of
from exportgate.tasks.modalities.text import Text

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin

# In pixels.
_LEAST, _STEP = 32, 3
# What transformers' pipeline makes of a label.
_TEMPLATE = "This is a photo of {}."
_MOST_LABELS = 1000


class Scenes(Images):
    """Height and width are free if the processor makes images of different sizes."""

    inputs = ("pixel_values", "pixel_mask")

    def builtin(self) -> list[MediaItem]:
        return super().builtin()[:12]

    def free_axes(self, name: str, samples: Samples) -> Mapping[int, str]:
        first = 2 if name == "pixel_values" else 1
        return {0: BATCH, **({first: "height", first + 1: "width"} if samples.step else {})}

    def read(self, checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline, own: Path | None) -> Samples:
        samples, processor = super().read(checkpoint, model, pipeline, own), self.processor(checkpoint)
        assert processor is not None

        def measured(items: Sequence[Item]) -> tuple[ImageItem, ...]:
            images = [as_type(item, ImageItem) for item in items]
            return tuple(
                replace(each, size=self.process(processor, [each], own).shape[2:], least=_LEAST) for each in images
            )

        builtin, made = measured(samples.builtin), processor([image_of(samples.builtin[0], None)])
        samples = replace(samples, natural=samples.builtin[:4], unmade=() if "pixel_mask" in made else ("pixel_mask",))
        if len({item.size for item in builtin}) == 1:
            return samples
        groups = {"own": measured(samples.own), "calibration": measured(samples.calibration), "natural": builtin[:3]}
        largest = max(8 * _LEAST, *(side for item in builtin for side in item.size))
        return replace(samples, builtin=builtin, step=_STEP, largest=largest, **groups)  # type: ignore[arg-type]

    def feeds(self, probe: Probe, checkpoint: Checkpoint, own: Path | None, pad_id: int) -> dict[str, Array]:
        processor, images = self.processor(checkpoint), [image_of(item, own) for item in probe.items]
        assert processor is not None
        if resized := any(as_type(item, ImageItem).resized for item in probe.items):
            images = [image.resize([*size_of(item)[::-1]]) for image, item in zip(images, probe.items, strict=True)]
        made = processor(images, return_tensors="np", **({"do_resize": False} if resized else {}))
        pixels = np.asarray(made["pixel_values"], np.float32)
        return {
            "pixel_values": pixels,
            "pixel_mask": np.asarray(made.get("pixel_mask", np.ones_like(pixels[:, 0])), np.int64),
        }

    def miniature(self, config: "PreTrainedConfig") -> "tuple[ProcessorMixin, tuple[int, ...]]":
        import transformers

        kind = (
            transformers.YolosImageProcessorPil if config.model_type == "yolos" else transformers.DetrImageProcessorPil
        )
        return kind(size={"shortest_edge": 96, "longest_edge": 160}), (3, 96, 128)


class Labelled(Images):
    """The user's labels are the lines of labels.txt in the folder of images."""

    beside = ("labels.txt",)
    inputs = ("pixel_values", "input_ids", "attention_mask")

    def free_axes(self, name: str, samples: Samples) -> Mapping[int, str]:
        return {0: BATCH} if name == "pixel_values" else {0: TEXTS, 1: LENGTH}

    def read(self, checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline, own: Path | None) -> Samples:
        samples, tokenizer = super().read(checkpoint, model, pipeline, own), tokenizer_of(checkpoint)
        config, labels = model.config.get_text_config(), _labels(own) if own else []
        # SigLIP has learnt on texts that are filled to its whole length, with no mask.
        masked = "attention_mask" in tokenizer.model_input_names
        filling = {} if masked else {"padding": "max_length", "max_length": config.max_position_embeddings}

        def against(items: Sequence[Item], said: Sequence[str]) -> tuple[Item, ...]:
            rows: tuple[Tokens, ...] = tuple(map(tuple, tokenizer(list(said), **filling)["input_ids"]))
            if max(map(max, rows)) >= config.vocab_size:
                raise GateError(
                    f"The tokenizer has more than the model's {config.vocab_size} tokens. Save the two together."
                )
            images = [as_type(item, ImageItem) for item in items]
            return tuple(
                ZeroShotImageItem(
                    image.label,
                    file=image.file,
                    digest=image.digest,
                    seed=image.seed,
                    own=image.own,
                    origin=image.origin,
                    texts=rows,
                )
                for image in images
            )

        usual = list(map(_TEMPLATE.format, task_texts.LABELS))
        builtin = against(samples.builtin, usual)
        return replace(
            samples,
            builtin=builtin,
            own=against(samples.own, list(map(_TEMPLATE.format, labels)) or usual),
            natural=builtin[: len(samples.natural)],
            calibration=against(samples.calibration, texts.OPENINGS),
            multilingual=against(samples.builtin[:1], texts.MULTILINGUAL),
            passage=tuple(tokenizer(texts.PASSAGE, verbose=False)["input_ids"]),
            vocabulary=config.vocab_size,
            notes=samples.notes + ("no labels.txt, so built-in labels are used",) * bool(own and not labels),
        )

    def feeds(self, probe: Probe, checkpoint: Checkpoint, own: Path | None, pad_id: int) -> dict[str, Array]:
        said = Text().feeds(Probe("", tuple(TextItem("", ids) for ids in probe.texts)), checkpoint, own, pad_id)
        return super().feeds(probe, checkpoint, own, pad_id) | {name: said[name] for name in self.inputs[1:]}

    def miniature(self, config: "PreTrainedConfig") -> "tuple[ProcessorMixin, tuple[int, ...]]":
        return super().miniature(config.vision_config)


def _labels(own: Path) -> list[str]:
    files = [file for file in own.iterdir() if file.name.lower() == "labels.txt"] if own.is_dir() else []
    labels = list(dict.fromkeys(filter(None, map(str.strip, read_text(files[0]).split("\n"))))) if files else []
    if files and not 2 <= len(labels) <= _MOST_LABELS:
        raise GateError(f"{files[0]} holds {len(labels)} labels. Write from 2 to {_MOST_LABELS:,}, one on each line.")
    return labels
