"""Images that the processor brings to one size: drawn shapes, or lines of print to read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from exportgate.core.arrays import Array
from exportgate.inputs.folders import IMAGE_SUFFIXES, Annotation
from exportgate.pipelines.facts import Samples
from exportgate.pipelines.items import ImageItem, Item, as_type
from exportgate.pipelines.pipeline import Pipeline
from exportgate.samples import texts
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.modalities.media import Media, own_file

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin

# In pixels, for a miniature whose config names no size.
_MINIATURE_SIDE = 32


class Images(Media[ImageItem]):
    """Images. The built-in ones are drawn shapes."""

    inputs: tuple[str, ...] = ("pixel_values",)
    libraries = ("pillow",)
    item_type = ImageItem
    suffixes = IMAGE_SUFFIXES
    processor_class = "AutoImageProcessor"
    natural_count = 16
    builtin_count = 32

    def builtin(self) -> list[ImageItem]:
        return [ImageItem(f"picture {seed + 1}", seed=seed) for seed in range(self.builtin_count)]

    def process(self, processor: "ProcessorMixin", items: Sequence[ImageItem], own: Path | None) -> Array:
        images = [image_of(item, own) for item in items]
        # timm's processor gives nothing but PyTorch's tensors.
        pixels: Array = processor(images, return_tensors="pt")[self.inputs[0]].numpy()
        return pixels

    def preview(self, item: Item, own: Path | None) -> str:
        from exportgate.tasks.modalities.image_files import thumbnail

        return thumbnail(image_of(as_type(item, ImageItem), own))

    def miniature(self, config: "PreTrainedConfig") -> "tuple[ProcessorMixin, tuple[int, ...]]":
        import transformers

        size = getattr(config, "image_size", None) or _MINIATURE_SIDE
        height, width = size if isinstance(size, list | tuple) else (size, size)
        processor = transformers.ViTImageProcessorPil(size={"height": height, "width": width})
        return processor, (getattr(config, "num_channels", 3), height, width)


class ClassifiedImages(Images):
    """Images with classes. An item's `transcript` is the label that the user gave it, as the model spells that."""

    annotation: Annotation = "label"

    def read(self, checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline, own: Path | None) -> Samples:
        samples = super().read(checkpoint, model, pipeline, own)
        spellings = _label_spellings(model.config.id2label)
        items = []
        with_unknown_label = []
        for item in self.typed(samples.own):
            given = item.transcript or ""
            label = spellings.get(given) or spellings.get(given.casefold())
            if given and not label:
                with_unknown_label.append(item)
            items.append(replace(item, transcript=label))
        notes = list(samples.notes)
        if with_unknown_label:
            count = len(with_unknown_label)
            example = with_unknown_label[0].name
            notes.append(f"{count} of your labels, such as that of {example}, are not the model's: not scored")
        return replace(samples, own=tuple(items), notes=tuple(notes))


def _label_spellings(id2label: Mapping[int, object]) -> dict[str, str]:
    """Return each label by its number, and by its name in any case. A name wins, and an exact one most of all."""
    by_number = {str(number): str(name) for number, name in id2label.items()}
    by_folded_name = {name.casefold(): name for name in by_number.values()}
    by_name = {name: name for name in by_number.values()}
    return by_number | by_folded_name | by_name


class PrintedLines(Images):
    """Images of text. The built-in ones are rendered lines of print."""

    annotation: Annotation = "transcript"
    natural_count = 4

    def builtin(self) -> list[ImageItem]:
        return [ImageItem(text, seed=seed, transcript=text) for seed, text in enumerate(texts.LINES)]


def image_of(item: ImageItem, own: Path | None) -> "Image":
    """Return an item's image, as it is before the processor. `own` is the user's `inputs`."""
    from exportgate.tasks.modalities import image_files

    if item.file:
        return image_files.open_image(own_file(item, own))
    # Among the built-in images, only the lines of print have a transcript.
    if item.transcript:
        return image_files.render_line(item.label, item.seed)
    return image_files.draw_image(item.seed)
