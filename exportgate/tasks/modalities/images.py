"""Images that the processor brings to one size: drawn shapes, or lines of print to read."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError
from exportgate.inputs.class_labels import ModelLabels, classes_of
from exportgate.inputs.folders import IMAGE_SUFFIXES, Annotation, Folder
from exportgate.pipelines.gold import Classes, Gold
from exportgate.pipelines.items import ImageItem, Item, as_type
from exportgate.samples import texts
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
    """Images with classes, which are in a metadata file or are the names of the images' folders."""

    annotation: Annotation = "label"

    def gold(self, folder: Folder, model: "PreTrainedModel") -> tuple[Gold | None, ...]:
        if model.config.problem_type == "regression":
            return ()
        labels = ModelLabels(model.config.id2label)
        if folder.labelled_rows:
            rows = [folder.labelled_rows.get(file) for file in folder.files]
            return tuple(classes_of(rows, labels, model.config.problem_type == "multi_label_classification"))
        return _classes_from_folders(folder.files, labels)


def _classes_from_folders(files: Sequence[Path], labels: ModelLabels) -> tuple[Classes, ...]:
    """Return the class that each file's folder is named for, if most of the folders have the name of one.

    Folders may be named for anything else, such as a year, and there are then no classes.
    """
    by_folded_name = {name.casefold(): name for name in labels.names}
    folders = {file.parent: by_folded_name.get(file.parent.name.casefold()) for file in files}
    unknown = [folder for folder, label in folders.items() if label is None]
    if len(folders) < 2 or 2 * len(unknown) >= len(folders):
        return ()
    if unknown:
        raise GateError(
            f"{unknown[0]} is not named for one of the model's labels, as the other folders of images are. "
            f"Rename it, or move its images. The labels are {labels.listed}."
        )
    return tuple(Classes((str(folders[file.parent]),)) for file in files)


class PrintedLines(Images):
    """Images of text. The built-in ones are rendered lines of print."""

    annotation: Annotation = "transcript"
    natural_count = 4

    def builtin(self) -> list[ImageItem]:
        return [ImageItem(text, seed=seed, transcript=text) for seed, text in enumerate(texts.LINES)]


def image_of(item: ImageItem, own: Path | None) -> "Image":
    """Return an item's image, as it is before the processor. `own` is the user's `inputs`."""
    from exportgate.tasks.modalities import image_files

    if item.constant is not None:
        return image_files.blank_image(item.constant, item.seed)
    if item.file:
        return image_files.open_image(own_file(item, own))
    # Among the built-in images, only the lines of print have a transcript.
    if item.transcript:
        return image_files.render_line(item.label, item.seed)
    return image_files.draw_image(item.seed)
