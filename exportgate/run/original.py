"""The source as transformers serves it, which a client's replies are held against. This runs in a worker."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any
from unittest import mock

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError
from exportgate.metrics.comparison import scale
from exportgate.models.base import Features, Query, Reply
from exportgate.models.clients.base import Serving
from exportgate.models.clients.like_transformers import LikeTransformers
from exportgate.models.source import SourceModel
from exportgate.probes.queries import Cases, make_cases

# Stands for half a character, or for an id that the tokenizer lacks.
ILLEGIBLE = "\ufffd"


@dataclass(frozen=True)
class Step:
    """One token of a reply, as some scores see it after the source's generation settings."""

    token: int
    best: int
    # How far its score is under the best, and the usual size of the scores.
    gap: float
    unit: float


@dataclass(frozen=True)
class Trail:
    # What the decoder started from.
    opening: tuple[int, ...]
    # Up to the source's first end token. A reply that is short and shows none gets the likeliest.
    steps: Sequence[Step]
    ended_unseen: bool
    # Whether the reply has tokens after that.
    overran: bool
    # The source's decoding of the reply's tokens.
    text: str


class _Enough(Exception):
    pass


class Original(LikeTransformers):
    def __init__(self, source: SourceModel) -> None:
        from exportgate.models.pytorch.loading import load_model
        from exportgate.sources.pretrained import load_tokenizer

        checkpoint, modality = source.checkpoint, source.task.modality
        super().__init__(Serving(checkpoint.folder, checkpoint.folder, source.task.name))
        self._source, self.model = source, load_model(source.task, checkpoint)
        self.tokenizer = load_tokenizer(checkpoint.folder, checkpoint.trust_remote_code)
        self.processor = modality.processor(checkpoint) if hasattr(modality, "processor") else None
        if self.tokenizer is None and self.processor is None:
            raise GateError(f"{checkpoint.folder} has no tokenizer, so no library can serve it text. Save one there.")

    def cases(self) -> Cases:
        return make_cases(self._source, self.model, self.tokenizer, self.processor)

    def tokens_by_file(self, query: Query) -> list[int]:
        """Return the ids by the source's tokenizer.json as it is written. transformers 5.27 drops steps of some."""
        from tokenizers import Tokenizer

        file = self._source.checkpoint.folder / "tokenizer.json"
        if not file.is_file() or not hasattr(self.tokenizer, "backend_tokenizer"):
            return self.tokens(query)
        with mock.patch.object(self.tokenizer, "_tokenizer", Tokenizer.from_file(str(file))):
            return self.tokens(query)

    def words(self, ids: Sequence[int]) -> list[str]:
        return [self.tokenizer.decode([id]) if 0 <= id < len(self.tokenizer) else f"<id {id}>" for id in ids]

    def feeds(self, queries: Sequence[Query]) -> Mapping[str, Any]:
        if not self._source.task.pipeline.has_vision:
            return super().feeds(queries)
        from PIL import Image

        from exportgate.tasks.modalities.chat_processor import prompt

        return dict(prompt(self.processor, list(map(Image.fromarray, queries[0].images)), queries[0].text, "pt"))

    def expected_features(self, query: Query, served: Sequence[Features]) -> list[Array]:
        """Return the source's features of the recording or of each image, with the engine's known deviations."""
        if served[0].zero_padded:
            # Padding by less than one hop adds no frame.
            rate, length = self.processor.sampling_rate, self.processor.n_samples + self.processor.hop_length - 1
            return [np.asarray(self.processor(query.sound, sampling_rate=rate, max_length=length)[served[0].name])]
        if query.sound is not None:
            return [each.values for each in self.features(query)]
        from PIL import Image

        expected = []
        for image, features in zip(query.images, served, strict=True):
            if features.resized_to:
                image = np.asarray(Image.fromarray(image).resize(features.resized_to, Image.Resampling.BICUBIC))
            expected.append(self._pixel_values(image))
        return expected

    def pixel_level(self) -> float:
        """Return how far an image's features move when its pixels are one level of 255 brighter."""
        black, white = (self._pixel_values(np.full((224, 224, 3), level, np.uint8)) for level in (0, 255))
        return float(np.abs(white - black).max()) / 255

    def _pixel_values(self, image: Array) -> Array:
        return np.asarray(self.feeds([Query(images=(image,))])["pixel_values"])

    def follow(self, query: Query, reply: Reply, limit: int) -> Trail:
        """`generate`, made to take the reply's tokens, so that each is judged even after a near-tie."""
        ids, ends = self._ids(query, reply, limit), self.stop_ids()
        steps: list[Step] = []
        opening: list[int] = []

        def force(so_far: Any, scores: Any) -> Any:
            opening.extend(() if steps else so_far[0].tolist())
            row = scores[0].numpy()
            token = ids[len(steps)] if len(steps) < len(ids) else max(ends, key=row.__getitem__, default=-1)
            steps.append(_step(row, token))
            if token in ends or len(steps) == limit or not 0 <= token < len(row):
                raise _Enough
            return scores.new_full(scores.shape, -np.inf).index_fill(1, so_far.new_tensor([token]), 0)

        with suppress(_Enough):
            self.generated([query], limit, force)
        known = list(takewhile(range(len(self.tokenizer)).__contains__, ids))
        text = self.tokenizer.decode(known, skip_special_tokens=True) + ILLEGIBLE * (len(known) < len(ids))
        return Trail(tuple(opening), steps, len(steps) > len(ids), len(steps) < len(ids), text)

    def follow_by(self, query: Query, trail: Trail, limit: int, logits: Array) -> list[Step]:
        """The same steps by a graph's `logits`. `generate` is begun only for the rules that it sets up."""
        import torch

        made, make = [], self.model._get_logits_processor

        def keep(*arguments: Any, **named: Any) -> None:
            made.append(make(*arguments, **named))
            raise _Enough

        with mock.patch.object(self.model, "_get_logits_processor", keep), suppress(_Enough):
            self.generated([query], limit, lambda _, scores: scores)
        row, steps = torch.tensor([[*trail.opening, *(step.token for step in trail.steps)]]), []
        for index, (step, scores) in enumerate(zip(trail.steps, torch.tensor(logits), strict=True)):
            steps.append(_step(made[0](row[:, : len(trail.opening) + index], scores[None])[0].numpy(), step.token))
        return steps

    def _ids(self, query: Query, reply: Reply, limit: int) -> Sequence[int]:
        if reply.ids is not None:
            return reply.ids
        # Text alone can be spelt in several ways, and the model's own is the likeliest.
        own = self.generate([query], limit)[0]
        spelt: list[int] = self.tokenizer(reply.text, add_special_tokens=False)["input_ids"]
        return own.ids or () if own.text.strip() == reply.text.strip() else spelt[:limit]


def _step(scores: Array, token: int) -> Step:
    gap = float(scores.max() - scores[token]) if 0 <= token < len(scores) else np.inf
    unit = max(float(scale(scores[np.isfinite(scores)])), 1e-3)
    return Step(token, int(scores.argmax()), gap if np.isfinite(gap) else np.inf, unit)
