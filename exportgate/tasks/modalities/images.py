"""Images: images to classify, and lines of print to read."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from exportgate.core.arrays import Array
from exportgate.inputs.folders import IMAGES, Says
from exportgate.pipelines.facts import Samples
from exportgate.pipelines.items import ImageItem, Item, MediaItem, as_type, transcript_of
from exportgate.pipelines.pipeline import Pipeline
from exportgate.samples import texts
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.modalities.media import Media, own_file

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin


class Images(Media):
    inputs: tuple[str, ...] = ("pixel_values",)
    libraries = ("pillow",)
    item_type = ImageItem
    suffixes = IMAGES
    processor_class = "AutoImageProcessor"

    def builtin(self) -> list[MediaItem]:
        return [ImageItem(f"picture {seed + 1}", seed=seed) for seed in range(32)]

    def process(self, processor: "ProcessorMixin", items: Sequence[MediaItem], own: Path | None) -> Array:
        # timm's gives nothing but PyTorch's tensors.
        pixels: Array = processor([image_of(item, own) for item in items], return_tensors="pt")[self.inputs[0]].numpy()
        return pixels

    def preview(self, item: Item, own: Path | None) -> str:
        from exportgate.tasks.modalities.image_files import thumbnail

        return thumbnail(image_of(item, own))

    def miniature(self, config: "PreTrainedConfig") -> "tuple[ProcessorMixin, tuple[int, ...]]":
        import transformers

        size = getattr(config, "image_size", None) or 32
        height, width = size if isinstance(size, list | tuple) else (size, size)
        processor = transformers.ViTImageProcessorPil(size={"height": height, "width": width})
        return processor, (getattr(config, "num_channels", 3), height, width)


class ClassifiedImages(Images):
    """An item's `transcript` is the label that the user gave it, as the model spells that."""

    says: Says = "label"

    def read(self, checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline, own: Path | None) -> Samples:
        samples, labels = super().read(checkpoint, model, pipeline, own), model.config.id2label.items()
        # By its number, or by its name in any case. A name wins, and an exact one most of all.
        known = {str(number): str(name) for number, name in labels}
        known |= {str(name).casefold(): str(name) for _, name in labels} | {str(name): str(name) for _, name in labels}
        given = [transcript_of(item) or "" for item in samples.own]
        found = [known.get(label) or known.get(label.casefold()) for label in given]
        notes = list(samples.notes)
        if strange := [item for item, label, name in zip(samples.own, given, found, strict=True) if label and not name]:
            notes.append(
                f"{len(strange)} of your labels, such as that of {strange[0].name}, are not the model's: not scored"
            )
        items = tuple(
            replace(as_type(item, ImageItem), transcript=name) for item, name in zip(samples.own, found, strict=True)
        )
        return replace(samples, own=items, notes=tuple(notes))


class PrintedLines(Images):
    def builtin(self) -> list[MediaItem]:
        return [ImageItem(text, seed=seed, transcript=text) for seed, text in enumerate(texts.LINES)]


def image_of(given: Item, own: Path | None) -> "Image":
    from exportgate.tasks.modalities import image_files

    item = as_type(given, ImageItem)
    if item.file:
        return image_files.open_image(own_file(item, own))
    return image_files.render_line(item.label, item.seed) if item.transcript else image_files.draw_image(item.seed)
