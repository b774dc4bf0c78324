"""Reads what a vision-language model's processor makes of images, and the prompts that it puts them in."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from exportgate.audit.settings.behaviour import Behaviour, Crash, SampleResults
from exportgate.audit.settings.exempt import without_exempt
from exportgate.audit.settings.processor import noise_images
from exportgate.core.arrays import Array

# A tiled image has millions of values. This many, evenly spread, show any change as well.
_VALUES_KEPT = 100_000


def chat_processor_behaviour(processor: Any, make_prompt: Callable[..., Any]) -> Behaviour:
    """Return the prompt and the image tensors that the processor makes for each sample image, for none and for two.

    `make_prompt` takes the processor, a list of images and a question, and returns the model's inputs.
    """
    images = noise_images()
    cases = {label: [image] for label, image in images.items()}
    cases["no image"] = []
    cases["two images"] = list(images.values())[:2]

    results: dict[str, object] = {}
    for label, case_images in cases.items():
        try:
            prompt = make_prompt(processor, case_images, "What is here?")
            inputs = {name: np.asarray(value) for name, value in prompt.items()}
        except Exception as error:
            results[f"the prompt for {label}"] = Crash.of(error)
            continue
        results[f"the prompt for {label}"] = processor.tokenizer.decode(inputs.pop("input_ids")[0])
        for name, array in inputs.items():
            results[f"the shape of {name} for {label}"] = str(list(array.shape))
            results[f"{name} for {label}"] = _evenly_spread_values(array)
    return {"processing": SampleResults(results, _stated_settings(processor))}


def _evenly_spread_values(array: Array) -> Array:
    # An odd stride does not keep landing on the same columns of an image whose width is a power of two.
    stride = (array.size // _VALUES_KEPT) | 1
    return array.ravel()[::stride].astype(np.float32)


def _stated_settings(processor: Any) -> Behaviour:
    settings = json.loads(processor.image_processor.to_json_string())
    settings["chat_template"] = processor.chat_template
    for name, value in vars(processor).items():
        if isinstance(value, int | float | str):
            settings[name] = value
    return without_exempt(settings)
