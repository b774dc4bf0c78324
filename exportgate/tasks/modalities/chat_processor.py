"""A vision-language model's processor: from images and a question to its prompt. This runs in a worker."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import transformers
from PIL.Image import Image

from exportgate.core.errors import GateError, summarise
from exportgate.tasks.modalities.media import has_processor

# Loading these needs torchvision or more, and they are never used.
_UNUSED_PARTS = ("video_processor", "feature_extractor", "audio_processor")


class Absent:
    """Stands in for a processor's part for video or sound."""

    model_input_names: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return "absent"


def without_type_checks() -> Any:
    """Return a context in which a processor can be made with parts that are `Absent`."""
    # transformers 5.27 checks the class of each part, and logs the processor by a repr that serialises them all.
    return mock.patch.multiple(
        transformers.ProcessorMixin,
        check_argument_for_proper_class=mock.DEFAULT,
        __repr__=lambda self: type(self).__name__,
    )


@cache
def load_processor(folder: Path, trust_remote_code: bool) -> Any:
    """Return the processor for images and text in a folder, or None if the folder has no processor."""
    if not has_processor(folder):
        return None
    absent_parts = dict.fromkeys(_UNUSED_PARTS, Absent())
    try:
        with without_type_checks():
            processor = transformers.AutoProcessor.from_pretrained(
                folder, trust_remote_code=trust_remote_code, **absent_parts
            )
    except (ImportError, OSError, ValueError) as error:
        raise GateError(f"Cannot load the processor in {folder}: {summarise(error)}") from None
    if not (hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")):
        raise GateError(f"{folder} has no processor for both images and text. Save the model's AutoProcessor there.")
    return processor


def prompt(processor: Any, images: Sequence[Image], question: str, tensors: str = "np") -> Any:
    """Return all of the model's inputs for one row, with the images before the question."""
    text = _prompt_text(processor, len(images), question)
    # A template may have written the first token already.
    bos_token = processor.tokenizer.bos_token
    has_bos = bool(bos_token) and text.startswith(bos_token)
    image_arguments = {"images": [list(images)]} if images else {}
    return processor(text=[text], **image_arguments, add_special_tokens=not has_bos, return_tensors=tensors)


def _prompt_text(processor: Any, image_count: int, question: str) -> str:
    if not processor.chat_template:
        image_token = getattr(processor, "boi_token", None) or processor.image_token
        return str(image_token) * image_count + question
    content = [{"type": "image"} for _ in range(image_count)]
    content.append({"type": "text", "text": question})
    chat = [{"role": "user", "content": content}]
    return str(processor.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
