"""Images: pictures to classify, and lines of print to read."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from exportgate.core.arrays import Array
from exportgate.pipelines.facts import Item
from exportgate.tasks import texts
from exportgate.tasks.modalities.media import Media, own_file

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import PreTrainedConfig, ProcessorMixin


class Pictures(Media):
    inputs: tuple[str, ...] = ("pixel_values",)
    libraries = ("pillow",)
    suffixes = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")
    processor_class = "AutoImageProcessor"

    def builtin(self) -> list[Item]:
        return [Item(f"picture {seed + 1}", seed=seed) for seed in range(32)]

    def process(self, processor: "ProcessorMixin", items: Sequence[Item], own: Path | None) -> Array:
        pixels: Array = processor([image_of(item, own) for item in items], return_tensors="np")[self.inputs[0]]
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


class PrintedLines(Pictures):
    def builtin(self) -> list[Item]:
        return [Item(text, seed=seed, transcript=text) for seed, text in enumerate(texts.LINES)]


def image_of(item: Item, own: Path | None) -> "Image":
    from exportgate.tasks.modalities import image_files

    if item.file:
        return image_files.open_image(own_file(item, own))
    return image_files.render_line(item.label, item.seed) if item.transcript else image_files.draw_picture(item.seed)
