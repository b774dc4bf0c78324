"""Prompts with none, one or several images in them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from exportgate.audit.settings.vision_processor import chat_processor_behaviour
from exportgate.core.arrays import Array
from exportgate.core.digests import file_digest
from exportgate.core.errors import GateError, summarise
from exportgate.core.private import private
from exportgate.inputs.files import read_texts
from exportgate.inputs.image_questions import ImageQuestion, is_plain_text, read_image_questions
from exportgate.pipelines.facts import PromptImage, Samples
from exportgate.pipelines.image_tokens import token_of
from exportgate.pipelines.items import ImageItem, PromptItem, as_type
from exportgate.pipelines.pipeline import Pipeline
from exportgate.pipelines.probe import Probe
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import Behaviour
from exportgate.tasks.modalities.media import CALIBRATION_SEED_OFFSET, own_file
from exportgate.tasks.modalities.prompts import Prompts

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import PreTrainedModel

# The built-in images' widths and heights. The first three are narrow, so a processor that tiles images makes few tiles.
_SIZES = ((380, 90), (75, 310), (330, 150), (224, 224), (37, 29), (640, 480), (130, 190), (500, 61), (97, 101))
# Images beyond the fewest are added while their pixel values, times the vision encoder's parameters, stay under this.
_FEWEST_IMAGES = 3
_MOST_WORK = 2e14
# The indices of some images, a question about them, and a reply to force on the model.
_QUESTIONS = (
    ((0,), "What is in this picture?", " A few flat shapes lie on a background whose colours blend into one another."),
    ((1, 0), "How do these two differ?", " The first is tall and narrow, and the second is wide, with other colours."),
    ((2,), "Name its colours, and count its shapes.", " It has soft patches of red, green and blue, and some stripes."),
)


class Chats(Prompts):
    """Prompts for a vision-language model: those of any language model, and questions about images."""

    libraries = ("pillow",)

    def read(self, checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline, own: Path | None) -> Samples:
        from exportgate.pipelines.vision_calling import placeholder_of

        processor = self.processor(checkpoint)
        placeholder = placeholder_of(model)
        if placeholder is None:
            raise GateError(
                f"{type(model).__name__} is not supported: its prompts have no tokens that stand for images."
            )
        # The built-in prompts without images. The user's inputs may name images, so they are read below.
        plain = super().read(checkpoint, model, pipeline, None)
        reader = _ChatReader(processor, placeholder, own)

        vision_parameters = model.num_parameters() - model.get_decoder().num_parameters()
        drawn = reader.drawn_images(most_values=_MOST_WORK / max(1, vision_parameters))
        asked = []
        for indices, question, reply in _QUESTIONS:
            asked.append(reader.item([drawn[index] for index in indices], question, reply))
        own_questions, notes = read_chats(own) if own else ([], ())
        own_items = tuple(map(reader.own_item, own_questions))

        _, first_question, first_reply = _QUESTIONS[0]
        # Calibration gets an image that no score uses.
        unscored = reader.image(ImageItem("another picture", seed=CALIBRATION_SEED_OFFSET, size=_SIZES[0]))
        black = reader.image(ImageItem("a black picture", seed=len(_SIZES), size=_SIZES[0], constant=0))
        return replace(
            plain,
            blank=(reader.item([black], first_question),),
            builtin=(plain.builtin[0], *asked, *plain.builtin[1:]),
            own=own_items,
            calibration=(reader.item([unscored], first_question, first_reply), *plain.calibration),
            images=tuple(reader.images.values()),
            alone=tuple(reader.item([image], first_question) for image in drawn),
            notes=plain.notes + notes,
        )

    def feeds(self, probe: Probe, checkpoint: Checkpoint, own: Path | None, pad_id: int) -> dict[str, Array]:
        """Return what the processor makes of the one image that is the probe's item."""
        from exportgate.tasks.modalities.chat_processor import prompt

        image = image_of(as_type(probe.items[0], ImageItem), own)
        processed = prompt(self.processor(checkpoint), [image], "")
        return {name: value for name, value in processed.items() if isinstance(value, np.ndarray)}

    def behaviour(self, checkpoint: Checkpoint) -> Behaviour | None:
        from exportgate.tasks.modalities.chat_processor import load_processor, prompt

        processor = load_processor(checkpoint.folder, checkpoint.trust_remote_code)
        return None if processor is None else chat_processor_behaviour(processor, prompt)

    def processor(self, checkpoint: Checkpoint) -> Any:
        """Return the processor in a checkpoint's folder, which must have one."""
        from exportgate.tasks.modalities.chat_processor import load_processor

        processor = load_processor(checkpoint.folder, checkpoint.trust_remote_code)
        if processor is None:
            raise GateError(f"{checkpoint.folder} has no processor_config.json. Save the model's processor there too.")
        return processor


def read_chats(path: Path) -> tuple[list[ImageQuestion], tuple[str, ...]]:
    """Return the user's questions, and then notes. Each line of plain text is a question with no image."""
    if not is_plain_text(path):
        return read_image_questions(path)
    given = read_texts(path)
    questions = [ImageQuestion((), text, origin) for (text,), origin in given.with_origins]
    return questions, (*given.notes, "your inputs have no images")


def image_of(item: ImageItem, own: Path | None) -> "Image":
    """Return an image of a prompt: the user's file, or shapes that are drawn at the item's width and height."""
    from exportgate.tasks.modalities import image_files

    if item.file:
        return image_files.open_image(own_file(item, own))
    width, height = item.size
    if item.constant is not None:
        return image_files.blank_image(item.constant, item.seed).resize((width, height))
    return image_files.draw_image(item.seed).resize((width, height))


class _ChatReader:
    """Turns images and questions into prompts, in which an image's placeholders are replaced by its negative token."""

    def __init__(self, processor: Any, placeholder: int, own: Path | None) -> None:
        self._processor = processor
        self._placeholder = placeholder
        self._own = own
        # Every image that has been read, by its token, and how many pixel values the processor made of them all.
        self.images: dict[int, PromptImage] = {}
        self._pixel_values = 0

    def drawn_images(self, most_values: float) -> list[PromptImage]:
        """Return built-in images of different sizes, until they have more than `most_values` pixel values."""
        images: list[PromptImage] = []
        for seed, (width, height) in enumerate(_SIZES):
            if len(images) >= _FEWEST_IMAGES and self._pixel_values > most_values:
                break
            images.append(self.image(ImageItem(f"a {width} x {height} picture", seed=seed, size=(width, height))))
        return images

    def image(self, item: ImageItem) -> PromptImage:
        """Return an image with the number and the grid of the placeholder tokens that stand for it in a prompt."""
        token = token_of(item)
        if token in self.images:
            return self.images[token]
        processed = self._process([item], "")
        count = int((processed["input_ids"] == self._placeholder).sum())
        if not count:
            raise GateError(f"The processor keeps no tokens with the config's id {self._placeholder} for an image.")
        self.images[token] = PromptImage(token, item, count, _token_grid(processed, count))
        self._pixel_values += max(np.size(value) for value in processed.values())
        return self.images[token]

    def item(self, images: Sequence[PromptImage], question: str, reply: str = "") -> PromptItem:
        """Return the prompt for a question about some images."""
        items = [image.item for image in images]
        label = _label(items, question)
        ids = self._process(items, question)["input_ids"][0]
        is_image = ids == self._placeholder
        image_tokens = [image.token for image in images for _ in range(image.count)]
        if is_image.sum() != len(image_tokens):
            raise GateError(
                f"The prompt for {_quoted(label)} has other image tokens than its images make. Remove them."
            )
        ids[is_image] = image_tokens
        reply_ids = self._processor.tokenizer(reply, add_special_tokens=False)["input_ids"]
        return PromptItem(label, opening=tuple(ids.tolist()), reply=tuple(reply_ids))

    def own_item(self, asked: ImageQuestion) -> PromptItem:
        """Return the prompt for one of the user's questions."""
        images = []
        for name in asked.images:
            item = ImageItem(name, file=name, own=True)
            digest = file_digest(own_file(item, self._own))
            images.append(self.image(replace(item, digest=digest)))
        return replace(self.item(images, asked.question), own=True, origin=asked.origin)

    def _process(self, items: Sequence[ImageItem], question: str) -> Any:
        from exportgate.tasks.modalities.chat_processor import prompt

        images = [image_of(item, self._own) for item in items]
        try:
            return prompt(self._processor, images, question)
        except (ValueError, StopIteration) as error:
            refused = _quoted(_label(items, question))
            advice = "Write the question without image tokens, and give images that the model takes."
            raise GateError(f"The processor refuses {refused}: {summarise(error, 200)}. {advice}") from None


def _token_grid(processed: Any, count: int) -> tuple[int, int]:
    """Return the rows and columns of an image's `count` tokens. Without a grid of patches, they are one row."""
    if "image_grid_thw" not in processed:
        return 1, count
    _, height, width = processed["image_grid_thw"][0].tolist()
    # A token stands for a square of patches.
    side = math.isqrt(height * width // count) or 1
    return height // side, width // side


def _label(images: Sequence[ImageItem], question: str) -> str:
    return " + ".join([*(image.label for image in images), question])


def _quoted(label: str) -> str:
    return private(repr(label[:80]), instead="a question")
