"""Images that keep their shape, as a detector's do."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from exportgate.core.arrays import Array
from exportgate.pipelines.facts import BATCH, Samples
from exportgate.pipelines.items import ImageItem, Item
from exportgate.pipelines.pipeline import Pipeline
from exportgate.pipelines.probe import Probe
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.modalities.images import Images, image_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin

# The shortest side that a probe's image has, in pixels. It is a ResNet's stride.
_LEAST_SIDE = 32
# Probes count their lengths in positions, as for text. Each position adds this many pixels to a side.
_SIDE_STEP = 3
# Probes' sides go up to at least this, even if every built-in image is smaller.
_LEAST_REACH = 8 * _LEAST_SIDE
# Images of different sizes are padded to the largest, which makes a batch of them costly.
_NATURAL_COUNT_OF_FREE_SIZE = 3


class DetectionImages(Images):
    """Images whose height and width are free, if the processor makes them of different sizes."""

    inputs = ("pixel_values", "pixel_mask")
    natural_count = 4
    builtin_count = 12

    def free_axes(self, name: str, samples: Samples) -> Mapping[int, str]:
        # `read` sets a step only where the processor makes images of different sizes.
        if not samples.step:
            return {0: BATCH}
        # The mask has no axis for channels.
        height = 2 if name == "pixel_values" else 1
        return {0: BATCH, height: "height", height + 1: "width"}

    def read(self, checkpoint: Checkpoint, model: "PreTrainedModel", pipeline: Pipeline, own: Path | None) -> Samples:
        samples = super().read(checkpoint, model, pipeline, own)
        processor = self.processor(checkpoint)
        assert processor is not None

        def with_sizes(items: Sequence[Item]) -> tuple[ImageItem, ...]:
            sized = []
            for item in self.typed(items):
                _, _, *size = self.process(processor, [item], own).shape
                sized.append(replace(item, size=tuple(size), least=_LEAST_SIDE))
            return tuple(sized)

        builtin = with_sizes(samples.builtin)
        if "pixel_mask" not in processor([image_of(builtin[0], None)]):
            samples = replace(samples, unmade=("pixel_mask",))
        if len({item.size for item in builtin}) == 1:
            return samples
        longest_side = max(side for item in builtin for side in item.size)
        return replace(
            samples,
            builtin=builtin,
            own=with_sizes(samples.own),
            natural=builtin[:_NATURAL_COUNT_OF_FREE_SIZE],
            calibration=with_sizes(samples.calibration),
            step=_SIDE_STEP,
            largest=max(_LEAST_REACH, longest_side),
        )

    def feeds(self, probe: Probe, checkpoint: Checkpoint, own: Path | None, pad_id: int) -> dict[str, Array]:
        processor = self.processor(checkpoint)
        assert processor is not None
        items = self.typed(probe.items)
        images = [image_of(item, own) for item in items]
        options = {}
        if any(item.resized for item in items):
            # Pillow takes the width first.
            images = [image.resize((item.size[1], item.size[0])) for image, item in zip(images, items, strict=True)]
            options["do_resize"] = False
        processed = processor(images, return_tensors="np", **options)
        pixels = np.asarray(processed["pixel_values"], np.float32)
        mask = processed.get("pixel_mask", np.ones_like(pixels[:, 0]))
        return {"pixel_values": pixels, "pixel_mask": np.asarray(mask, np.int64)}

    def miniature(self, config: "PreTrainedConfig") -> "tuple[ProcessorMixin, tuple[int, ...]]":
        import transformers

        size = {"shortest_edge": 96, "longest_edge": 160}
        shape = (3, 96, 128)
        if config.model_type == "yolos":
            return transformers.YolosImageProcessorPil(size=size), shape
        return transformers.DetrImageProcessorPil(size=size), shape
