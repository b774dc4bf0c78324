"""The source in eager PyTorch, as a Model. Probes go through our loop, and queries through transformers."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any
from unittest import mock

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError
from exportgate.core.precision import Rounding
from exportgate.metrics.answer import Answer
from exportgate.models.base import Features, Query
from exportgate.models.clients.base import Serving
from exportgate.models.clients.like_transformers import LikeTransformers
from exportgate.models.pytorch.forced_logits import ForcedLogits
from exportgate.models.source import SourceModel
from exportgate.pipelines.probe import Probe
from exportgate.timing.workload import Workload

if TYPE_CHECKING:
    from exportgate.audit.weights.exact_twin import TwinLoad

# The shape of the black and the white image on which `pixel_level` is measured.
_PLAIN_IMAGE = (224, 224, 3)


class ReferenceModel(LikeTransformers):
    """The source in eager PyTorch. Probes go to `loop`, which is a GraphModel of it, and queries to transformers."""

    def __init__(
        self, source: SourceModel, model: Any, taps: bool = False, twin_load: "TwinLoad | None" = None
    ) -> None:
        """`model` has been loaded from the source's checkpoint, and may have been rounded into a twin.

        An exact twin has a `twin_load`, which says how many of the artifact's weights it holds.
        """
        folder = source.checkpoint.folder
        super().__init__(Serving(folder, folder, source.task.name))
        self.source = source
        self.model = model
        self.twin_load = twin_load
        self.loop = source.eager_model(model, taps)
        self.forced_logits = ForcedLogits(model, self.loop)

    def rounded(self, rounding: Rounding) -> "ReferenceModel":
        """Return its twin. The model is rounded in place, so this reference must not be asked again."""
        from exportgate.models.pytorch.twin import apply_rounding

        model = apply_rounding(self.model, rounding, bool(self.source.facts.module))
        return ReferenceModel(self.source, model, twin_load=self.twin_load)

    def on_same_weights(self) -> "ReferenceModel":
        """Return another reference, with a cache of its own, so that both can be halfway through a probe at once."""
        return ReferenceModel(self.source, self.model, twin_load=self.twin_load)

    @cached_property
    def tokenizer(self) -> Any:
        from exportgate.sources.pretrained import load_tokenizer

        return load_tokenizer(self.source.checkpoint.folder, self.source.checkpoint.trust_remote_code)

    @cached_property
    def processor(self) -> Any:
        modality = self.source.task.modality
        return modality.processor(self.source.checkpoint) if hasattr(modality, "processor") else None

    # Probes.

    def answer(self, probe: Probe) -> Answer:
        return self.loop.answer(probe)

    def token_losses(self, probe: Probe) -> Array:
        return self.loop.token_losses(probe)

    def trace(self, probe: Probe) -> dict[str, Array]:
        return self.loop.trace(probe)

    def last_logits(self, probe: Probe) -> list[Array]:
        return self.loop.last_logits(probe)

    def serve(self, workload: Workload) -> Iterator[str]:
        return self.loop.serve(workload)

    def reroute(self, probe: Probe, wanted: Answer, usual_error: float, limit: float) -> Answer:
        """Return its answer with its routers' near-ties broken in the way that comes nearest to `wanted`."""
        from exportgate.models.pytorch.rerouting import reroute

        return reroute(self.loop, probe, wanted, usual_error, limit)

    # Queries.

    def require_preprocessing(self) -> None:
        """Raise a GateError if the source has neither a tokenizer nor a processor with which to prepare queries."""
        if self.tokenizer is None and self.processor is None:
            folder = self.source.checkpoint.folder
            raise GateError(f"{folder} has no tokenizer, so no library can serve it text. Save one there.")

    def feeds(self, queries: Sequence[Query]) -> Mapping[str, Any]:
        if not self.source.task.pipeline.has_vision:
            return super().feeds(queries)
        from PIL import Image

        from exportgate.tasks.modalities.chat_processor import prompt

        images = [Image.fromarray(image) for image in queries[0].images]
        return dict(prompt(self.processor, images, queries[0].text, "pt"))

    def tokens_by_file(self, query: Query) -> list[int]:
        """Return the ids by the source's tokenizer.json as it is written. transformers 5.27 drops steps of some."""
        from tokenizers import Tokenizer

        file = self.source.checkpoint.folder / "tokenizer.json"
        if not file.is_file() or not hasattr(self.tokenizer, "backend_tokenizer"):
            return self.tokens(query)
        with mock.patch.object(self.tokenizer, "_tokenizer", Tokenizer.from_file(str(file))):
            return self.tokens(query)

    def decode_each(self, ids: Sequence[int]) -> list[str]:
        """Return the text of each token."""
        size = len(self.tokenizer)
        return [self.tokenizer.decode([token]) if 0 <= token < size else f"<id {token}>" for token in ids]

    def expected_features(self, query: Query, served: Sequence[Features]) -> list[Array]:
        """Return its features of the recording or of each image, to hold a library's `served` ones against.

        Where those say that the library resizes or pads in a way of its own, these are made in that way too.
        """
        if query.sound is None:
            return [self._image_features(image, own) for image, own in zip(query.images, served, strict=True)]
        if not served[0].zero_padded:
            return [features.values for features in self.features(query)]
        # Padding by less than one hop adds no frame.
        length = self.processor.n_samples + self.processor.hop_length - 1
        made = self.processor(query.sound, sampling_rate=self.processor.sampling_rate, max_length=length)
        return [np.asarray(made[served[0].name])]

    def pixel_level(self) -> float:
        """Return how far an image's features move when its pixels are one level of 255 brighter."""
        black = self._pixel_values(np.full(_PLAIN_IMAGE, 0, np.uint8))
        white = self._pixel_values(np.full(_PLAIN_IMAGE, 255, np.uint8))
        return float(np.abs(white - black).max()) / 255

    def _image_features(self, image: Array, served: Features) -> Array:
        from PIL import Image

        if served.resized_to:
            image = np.asarray(Image.fromarray(image).resize(served.resized_to, Image.Resampling.BICUBIC))
        return self._pixel_values(image)

    def _pixel_values(self, image: Array) -> Array:
        return np.asarray(self.feeds([Query(images=(image,))])["pixel_values"])
