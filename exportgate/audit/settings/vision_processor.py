"""What a vision-language model's processor makes of images, and the prompts that it puts them in."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from exportgate.audit.settings.behaviour import Behaviour, Outputs, Refusal
from exportgate.audit.settings.exempt import is_exempt
from exportgate.audit.settings.processor import noise_images
from exportgate.core.errors import summarise

# A tiled image has millions of values, of which evenly spread ones show any change as well.
_MOST_VALUES = 100_000


def chat_processor_behaviour(processor: Any, prompt: Callable[..., Any]) -> Behaviour:
    images = noise_images()
    cases = {label: [image] for label, image in images.items()}
    results: dict[str, object] = {}
    for label, shown in (cases | {"no image": [], "two images": list(images.values())[:2]}).items():
        try:
            made = {name: np.asarray(value) for name, value in prompt(processor, shown, "What is here?").items()}
        except Exception as error:
            results[f"the prompt for {label}"] = Refusal(summarise(error, 80))
            continue
        results[f"the prompt for {label}"] = processor.tokenizer.decode(made.pop("input_ids")[0])
        for name, value in made.items():
            results[f"the shape of {name} for {label}"] = str(list(value.shape))
            results[f"{name} for {label}"] = value.ravel()[:: value.size // _MOST_VALUES | 1].astype(np.float32)
    stated = json.loads(processor.image_processor.to_json_string()) | {"chat_template": processor.chat_template}
    stated |= {name: value for name, value in vars(processor).items() if isinstance(value, int | float | str)}
    return {"processing": Outputs(results, {key: value for key, value in stated.items() if not is_exempt(key)})}
