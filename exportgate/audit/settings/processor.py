"""What an image processor or a feature extractor makes of inputs that reach each of its steps."""

import json
from typing import Any

import numpy as np

from exportgate.audit.settings.behaviour import Behaviour, Outputs, Refusal
from exportgate.audit.settings.exempt import is_exempt
from exportgate.core.errors import summarise

# Enlarged and reduced, cropped on either axis, and in the modes that need converting.
_IMAGES = (
    (37, 23, "RGB"),
    (640, 480, "RGB"),
    (150, 1400, "RGB"),
    (224, 224, "RGB"),
    (90, 70, "L"),
    (70, 90, "RGBA"),
)
# Padded and cut, loud and near silence.
_SOUNDS = ((8_000, 0.5), (40_000, 0.001), (500_000, 0.1))


def processor_behaviour(processor: Any, name: str) -> Behaviour:
    """`name` is the model's input. Noise tells any two resampling filters apart."""
    chance = np.random.RandomState(0)
    results: dict[str, object] = {}
    inputs: dict[str, object] = {}
    options = {"sampling_rate": processor.sampling_rate} if hasattr(processor, "sampling_rate") else {}
    if options:
        results["the rate that recordings are resampled to"] = processor.sampling_rate
        for count, level in _SOUNDS:
            inputs[f"a sound of {count} samples"] = (chance.uniform(-0.8, 1, count) * level).astype(np.float32)
    else:
        inputs |= noise_images()
    results |= {f"{name} for {label}": _process(processor, each, name, options) for label, each in inputs.items()}
    stated = json.loads(processor.to_json_string())
    return {"processing": Outputs(results, {key: value for key, value in stated.items() if not is_exempt(key)})}


def noise_images() -> dict[str, Any]:
    from PIL import Image

    noise = np.random.RandomState(0).bytes
    return {
        f"a {w} x {h} {mode} image": Image.frombytes(mode, (w, h), noise(w * h * len(mode))) for w, h, mode in _IMAGES
    }


def _process(processor: Any, given: object, name: str, options: dict[str, int]) -> object:
    import transformers

    # A feature extractor may dither.
    transformers.set_seed(0)
    try:
        return np.asarray(processor([given], return_tensors="pt", **options)[name], np.float32)
    except Exception as error:
        return Refusal(summarise(error, 80))
