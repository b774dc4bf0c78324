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


class Absent:
    """In place of a processor's part for video or sound. Those need torchvision or more, and are never used."""

    model_input_names: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return "absent"


def without_type_checks() -> Any:
    """While a processor is made with parts that are `Absent`."""
    made = {"check_argument_for_proper_class": mock.DEFAULT, "__repr__": lambda self: type(self).__name__}
    return mock.patch.multiple(transformers.ProcessorMixin, **made)


@cache
def load_processor(folder: Path, trusted: bool) -> Any:
    """None if the folder has none."""
    if not has_processor(folder):
        return None
    unused = dict.fromkeys(("video_processor", "feature_extractor", "audio_processor"), Absent())
    try:
        with without_type_checks():
            processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=trusted, **unused)
    except (ImportError, OSError, ValueError) as error:
        raise GateError(f"Cannot load the processor in {folder}: {summarise(error)}") from None
    if not (hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")):
        raise GateError(f"{folder} has no processor for both images and text. Save the model's AutoProcessor there.")
    return processor


def prompt(processor: Any, images: Sequence[Image], question: str, tensors: str = "np") -> Any:
    """All of the model's inputs for one row, with the images before the question."""
    if processor.chat_template:
        content = [*({"type": "image"} for _ in images), {"type": "text", "text": question}]
        chat = [{"role": "user", "content": content}]
        text = processor.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    else:
        text = str(getattr(processor, "boi_token", None) or processor.image_token) * len(images) + question
    opened = bool((first := processor.tokenizer.bos_token) and text.startswith(first))
    given = {"images": [list(images)]} if images else {}
    return processor(text=[text], **given, add_special_tokens=not opened, return_tensors=tensors)
