"""Vectors for images: alone, or matched against the vectors of some labels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from exportgate.core.arrays import Array
from exportgate.metrics.answer import Answer
from exportgate.metrics.fingerprint import OutputFingerprint, logits_of, odds_of, vector_of
from exportgate.metrics.measure import MEAN_KL, TOP1, Metric
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import Item, ZeroShotImageItem, as_type
from exportgate.pipelines.pipeline import Pipeline, Stage
from exportgate.pipelines.transforms import transformed
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import Compared, Head, Score
from exportgate.tasks.heads.embedding import COSINE, Embedding, cosines_of_rows
from exportgate.tasks.heads.error_rates import most_different
from exportgate.tasks.tokenizing import tokenizer_of

_POOLED = "pooler_output"
_IMAGE_COSINE = Metric("image_cosine", best=1)
_TEXT_COSINE = Metric("text_cosine", best=1)


class ImageEmbedding(Embedding):
    """An image's vector: the model's pooled one, or else the mean over its patches."""

    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        return Pipeline((Stage("model", inputs, "last_hidden_state", optional=(_POOLED,)),))

    def score(self, compared: Compared) -> Score:
        # If the artifact has no pooler_output, the reference's is left out too, so that like is compared with like.
        use_pooled = _POOLED in compared.artifact[0].extras
        artifact = [_as_one_vector(answer, use_pooled) for answer in compared.artifact]
        reference = [_as_one_vector(answer, use_pooled) for answer in compared.reference]
        return super().score(replace(compared, artifact=artifact, reference=reference))

    def fingerprint(self, facts: Facts, checkpoint: Checkpoint, label: str, answer: Answer) -> OutputFingerprint:
        vector = _as_one_vector(answer, use_pooled=_POOLED in answer.extras).sketch[0]
        return OutputFingerprint(label, "", vector=vector_of(vector))


def _as_one_vector(answer: Answer, use_pooled: bool) -> Answer:
    """Return the answer with one position, which holds its pooler_output or else the mean over its patches."""
    vector = answer.extras[_POOLED] if use_pooled else answer.sketch.mean(0, keepdims=True)
    return replace(answer, where=answer.where[:1], sketch=vector, extras={})


class ZeroShotLabel(Head):
    """The label that suits an image best, as CLIP chooses it. `cosine` is the lower of the image and text towers'."""

    metrics = (MEAN_KL, TOP1, COSINE)

    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        optional = ("logits_per_text", "text_embeds", "image_embeds")
        return Pipeline((Stage("model", inputs, "logits_per_image", per_position=False, optional=optional),))

    def tell(self, facts: Facts, checkpoint: Checkpoint, item: Item, answer: Answer) -> str:
        texts = as_type(item, ZeroShotImageItem).texts
        # A lone logit is recorded after a column of zeros.
        best = texts[answer.logits[0, -len(texts) :].argmax()]
        return str(tokenizer_of(checkpoint).decode(list(best), skip_special_tokens=True))

    def score(self, compared: Compared) -> Score:
        outputs = compared.artifact[0].extras
        cosines = {}
        if "image_embeds" in outputs:
            cosines[_IMAGE_COSINE] = _tower_cosines(compared, "image_embeds", [1] * len(compared.items))
        if "text_embeds" in outputs:
            text_counts = [len(as_type(item, ZeroShotImageItem).texts) for item in compared.items]
            cosines[_TEXT_COSINE] = _tower_cosines(compared, "text_embeds", text_counts)
        if cosines:
            cosines[COSINE] = min(cosines.values(), key=lambda of_tower: np.concatenate(of_tower).mean())
        return Score(examples=most_different(compared.items, *self.both_in_words(compared))).with_means(cosines)

    def fingerprint(self, facts: Facts, checkpoint: Checkpoint, label: str, answer: Answer) -> OutputFingerprint:
        return OutputFingerprint(label, answer.text, odds_of(answer), logits=logits_of(answer, softmax=True))


def _tower_cosines(compared: Compared, output: str, counts: Sequence[int]) -> list[Array]:
    """Return, for each input, the cosines between both sides' vectors in an output. Input i has `counts[i]` vectors."""

    def unit_vectors(answers: Sequence[Answer]) -> Array:
        vectors = [answer.extras[output].reshape(count, -1) for answer, count in zip(answers, counts, strict=True)]
        return transformed("l2", np.concatenate(vectors))

    cosines = cosines_of_rows(unit_vectors(compared.artifact), unit_vectors(compared.reference))
    return np.split(cosines.astype(float), np.cumsum(counts)[:-1])
