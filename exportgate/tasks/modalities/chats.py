"""Prompts with none, one or several images in them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from exportgate.audit.settings.vision_processor import chat_processor_behaviour
from exportgate.core.arrays import Array
from exportgate.core.digests import file_digest
from exportgate.core.errors import GateError, summarise
from exportgate.core.private import private
from exportgate.pipelines.facts import PromptImage, Samples
from exportgate.pipelines.image_tokens import token_of
from exportgate.pipelines.items import ImageItem, Item, PromptItem, as_type
from exportgate.pipelines.pipeline import Pipeline
from exportgate.pipelines.probe import Probe
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import Behaviour
from exportgate.tasks.modalities.chat_files import read_chats
from exportgate.tasks.modalities.prompts import Prompts

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import PreTrainedModel

# Widths and heights. The first three are narrow, which a processor that cuts images into tiles makes few of.
_SIZES = ((380, 90), (75, 310), (330, 150), (224, 224), (37, 29), (640, 480), (130, 190), (500, 61), (97, 101))
# Images past the third are used while all of them stay under this many values times the tower's parameters.
_FEWEST, _MOST_WORK = 3, 2e14
# A question about one image, about two, and about another; each with a reply to force on the model.
_ASKED = (
    ((0,), "What is in this picture?", " A few flat shapes lie on a background whose colours blend into one another."),
    ((1, 0), "How do these two differ?", " The first is tall and narrow, and the second is wide, with other colours."),
    ((2,), "Name its colours, and count its shapes.", " It has soft patches of red, green and blue, and some stripes."),
)


class Chats(Prompts):
    libraries = ("pillow",)

    def read(self, checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline, own: Path | None) -> Samples:
        from exportgate.pipelines.vision_calling import placeholder_of

        processor, placeholder = self.processor(checkpoint), placeholder_of(model)
        if placeholder is None:
            raise GateError(
                f"{type(model).__name__} is not supported: its prompts have no tokens that stand for images."
            )
        reader, samples = _Reader(processor, placeholder, own), super().read(checkpoint, model, pipeline, None)
        tower = model.num_parameters() - model.get_decoder().num_parameters()
        drawn = list(reader.affordable(_MOST_WORK / max(1, tower)))
        asked = [reader.item([drawn[n] for n in chosen], question, reply) for chosen, question, reply in _ASKED]
        chats, notes = read_chats(own) if own else ([], ())
        given = []
        for images, question, origin in chats:
            item = reader.item(list(map(reader.file, images)), question)
            given.append(replace(item, own=True, origin=origin))
        # Calibrating on the very images that are scored would flatter the result.
        other = reader.item([reader.image(ImageItem("another picture", seed=1000, size=_SIZES[0]))], *_ASKED[0][1:])
        return replace(
            samples,
            builtin=(samples.builtin[0], *asked, *samples.builtin[1:]),
            own=tuple(given),
            calibration=(other, *samples.calibration),
            images=tuple(reader.images.values()),
            alone=tuple(reader.item([image], _ASKED[0][1]) for image in drawn),
            notes=samples.notes + notes,
        )

    def feeds(self, probe: Probe, checkpoint: Checkpoint, own: Path | None, pad_id: int) -> dict[str, Array]:
        """For the one image that is the probe's item."""
        from exportgate.tasks.modalities.chat_processor import prompt

        made = prompt(self.processor(checkpoint), [image_of(as_type(probe.items[0], ImageItem), own)], "")
        return {name: value for name, value in made.items() if isinstance(value, np.ndarray)}

    def behaviour(self, checkpoint: Checkpoint) -> Behaviour | None:
        from exportgate.tasks.modalities.chat_processor import load_processor, prompt

        processor = load_processor(checkpoint.folder, checkpoint.trust_remote_code)
        return None if processor is None else chat_processor_behaviour(processor, prompt)

    def processor(self, checkpoint: Checkpoint) -> Any:
        from exportgate.tasks.modalities.chat_processor import load_processor

        if (processor := load_processor(checkpoint.folder, checkpoint.trust_remote_code)) is None:
            raise GateError(f"{checkpoint.folder} has no processor_config.json. Save the model's processor there too.")
        return processor


def image_of(item: ImageItem, own: Path | None) -> "Image":
    from exportgate.tasks.modalities import image_files
    from exportgate.tasks.modalities.media import own_file

    if item.file:
        return image_files.open_image(own_file(item, own))
    return image_files.draw_image(item.seed).resize((item.size[0], item.size[1]))


class _Reader:
    def __init__(self, processor: Any, placeholder: int, own: Path | None) -> None:
        self._processor, self._placeholder, self._own = processor, placeholder, own
        self.images: dict[int, PromptImage] = {}
        self._values = 0

    def affordable(self, values: float) -> Iterator[PromptImage]:
        for seed, size in enumerate(_SIZES):
            if seed >= _FEWEST and self._values > values:
                return
            yield self.image(ImageItem(f"a {size[0]} x {size[1]} picture", seed=seed, size=size))

    def file(self, name: str) -> PromptImage:
        from exportgate.tasks.modalities.media import own_file

        item = ImageItem(name, file=name, own=True)
        return self.image(replace(item, digest=file_digest(own_file(item, self._own))))

    def image(self, item: ImageItem) -> PromptImage:
        if (token := token_of(item)) not in self.images:
            made = self._prompt([item], "")
            if not (count := int((made["input_ids"] == self._placeholder).sum())):
                raise GateError(f"The processor keeps no tokens with the config's id {self._placeholder} for an image.")
            _, height, width = made["image_grid_thw"][0].tolist() if "image_grid_thw" in made else (1, 1, count)
            merge = math.isqrt(height * width // count) or 1
            self.images[token] = PromptImage(token, item, count, (height // merge, width // merge))
            self._values += max(np.size(value) for value in made.values())
        return self.images[token]

    def item(self, images: Sequence[PromptImage], question: str, reply: str = "") -> Item:
        ids = self._prompt([image.item for image in images], question)["input_ids"][0]
        label = " + ".join([*(image.item.label for image in images), question])
        tokens = list(itertools.chain(*([image.token] * image.count for image in images)))
        if (ids == self._placeholder).sum() != len(tokens):
            asked = private(repr(label[:80]), instead="a question")
            raise GateError(f"The prompt for {asked} has other image tokens than its images make. Remove them.")
        ids[ids == self._placeholder] = tokens
        said = self._processor.tokenizer(reply, add_special_tokens=False)["input_ids"]
        return PromptItem(label, opening=tuple(ids.tolist()), reply=tuple(said))

    def _prompt(self, items: Sequence[ImageItem], question: str) -> Any:
        from exportgate.tasks.modalities.chat_processor import prompt

        images = [image_of(item, self._own) for item in items]
        try:
            return prompt(self._processor, images, question)
        except (ValueError, StopIteration) as error:
            label = " + ".join([*(item.label for item in items), question])[:80]
            refused = private(repr(label), instead="a question")
            cure = "Write the question without image tokens, and give images that the model takes."
            raise GateError(f"The processor refuses {refused}: {summarise(error, 200)}. {cure}") from None
