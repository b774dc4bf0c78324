"""Reads what an image processor or an audio feature extractor makes of inputs that reach each of its steps."""

import json
from typing import Any

import numpy as np

from exportgate.audit.settings.behaviour import Behaviour, Crash, SampleResults
from exportgate.audit.settings.exempt import without_exempt
from exportgate.core.arrays import Array

# The width, height and mode of images that get enlarged, reduced, cropped on either axis, or converted.
_IMAGE_FORMS = (
    (37, 23, "RGB"),
    (640, 480, "RGB"),
    (150, 1400, "RGB"),
    (224, 224, "RGB"),
    (90, 70, "L"),
    (70, 90, "RGBA"),
)
# The length in samples and the amplitude of sounds that get padded or cut, and are loud or near silence.
_SOUND_FORMS = ((8_000, 0.5), (40_000, 0.001), (500_000, 0.1))

# How many of the first samples make a batch.
_BATCH = 2


def processor_behaviour(processor: Any, input_name: str) -> Behaviour:
    """Return what the processor makes of each sample alone, and of a batch. `input_name` is such as `pixel_values`."""
    results: dict[str, object] = {}
    if hasattr(processor, "sampling_rate"):
        results["the rate that recordings are resampled to"] = processor.sampling_rate
        options = {"sampling_rate": processor.sampling_rate}
        batch_options = {**options, "padding": True}
        samples = _noise_sounds()
    else:
        options = batch_options = {}
        samples = noise_images()
    for label, sample in samples.items():
        results[f"{input_name} for {label}"] = _process(processor, [sample], options, input_name)[input_name]
    # Padding, its value and its side act only where sizes differ.
    batch = list(samples.values())[:_BATCH]
    for name, value in _process(processor, batch, batch_options, input_name).items():
        results[f"{name} for a batch of different sizes"] = value

    settings = without_exempt(json.loads(processor.to_json_string()))
    return {"processing": SampleResults(results, settings)}


def noise_images() -> dict[str, Any]:
    """Return PIL images of noise, by label. Noise tells any two resampling filters apart."""
    from PIL import Image

    generator = np.random.RandomState(0)
    images = {}
    for width, height, mode in _IMAGE_FORMS:
        channels = len(mode)
        pixels = generator.bytes(width * height * channels)
        images[f"a {width} x {height} {mode} image"] = Image.frombytes(mode, (width, height), pixels)
    return images


def _noise_sounds() -> dict[str, Array]:
    generator = np.random.RandomState(0)
    sounds = {}
    for length, amplitude in _SOUND_FORMS:
        # The range is lopsided, so that removing the mean has an effect.
        noise = generator.uniform(-0.8, 1, length)
        sounds[f"a sound of {length} samples"] = (noise * amplitude).astype(np.float32)
    return sounds


def _process(processor: Any, samples: list[Any], options: dict[str, Any], input_name: str) -> dict[str, Array | Crash]:
    """Return each tensor that the processor makes of some samples. If it raises, the main input is a `Crash`."""
    import torch
    import transformers

    # A feature extractor may dither.
    transformers.set_seed(0)
    try:
        made = processor(samples, return_tensors="pt", **options)
        names = [input_name, *(name for name, value in made.items() if torch.is_tensor(value))]
        return {name: np.asarray(made[name], np.float32) for name in names}
    except Exception as error:
        return {input_name: Crash.of(error)}
