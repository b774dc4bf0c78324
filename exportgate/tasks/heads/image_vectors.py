"""Vectors for images: alone, or held against the vectors of some labels."""

from dataclasses import replace

import numpy as np

from exportgate.metrics.answer import Answer
from exportgate.metrics.fingerprint import OutputFingerprint, logits_of, odds_of, vector_of
from exportgate.metrics.measure import MEAN_KL, TOP1, Metric
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.items import Item, texts_of
from exportgate.pipelines.pipeline import Pipeline, Stage
from exportgate.pipelines.transforms import transformed
from exportgate.sources.checkpoint import Checkpoint
from exportgate.tasks.base import Compared, Head, Score
from exportgate.tasks.heads.embedding import COSINE, Embedding
from exportgate.tasks.heads.finder import tokenizer_of
from exportgate.tasks.heads.generation import most_different

_POOLED = "pooler_output"
_TOWERS = {"image_embeds": Metric("image_cosine", 1), "text_embeds": Metric("text_cosine", 1)}


class ImageEmbedding(Embedding):
    """An image's vector is the model's pooled one, or else the mean over its patches."""

    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        return Pipeline((Stage("model", inputs, "last_hidden_state", optional=(_POOLED,)),))

    def score(self, compared: Compared) -> Score:
        pooled = _POOLED in compared.ours[0].extras
        ours, theirs = ([_one_vector(each, pooled) for each in side] for side in (compared.ours, compared.theirs))
        return super().score(replace(compared, ours=ours, theirs=theirs))

    def fingerprint(self, facts: Facts, checkpoint: Checkpoint, label: str, answer: Answer) -> OutputFingerprint:
        return OutputFingerprint(label, "", vector=vector_of(_one_vector(answer, _POOLED in answer.extras).sketch[0]))


def _one_vector(answer: Answer, pooled: bool) -> Answer:
    vector = answer.extras[_POOLED] if pooled else answer.sketch.mean(0, keepdims=True)
    return replace(answer, where=answer.where[:1], sketch=vector, extras={})


class BestLabel(Head):
    """Its cosine is that of the worse tower."""

    metrics = (MEAN_KL, TOP1, COSINE)

    def pipeline(self, inputs: tuple[str, ...]) -> Pipeline:
        optional = ("logits_per_text", "text_embeds", "image_embeds")
        return Pipeline((Stage("model", inputs, "logits_per_image", per_position=False, optional=optional),))

    def tell(self, facts: Facts, checkpoint: Checkpoint, item: Item, answer: Answer) -> str:
        best = texts_of(item)[answer.logits[0, -len(texts_of(item)) :].argmax()]
        return str(tokenizer_of(checkpoint).decode(list(best), skip_special_tokens=True))

    def score(self, compared: Compared) -> Score:
        sides, towers = (compared.ours, compared.theirs), {}
        for name in (name for name in _TOWERS if name in compared.ours[0].extras):
            counts = [len(texts_of(item)) if name == "text_embeds" else 1 for item in compared.items]
            ours, theirs = (
                np.concatenate([each.extras[name].reshape(count, -1) for each, count in zip(side, counts, strict=True)])
                for side in sides
            )
            cosines = np.sum(transformed("l2", ours) * transformed("l2", theirs), axis=1)
            towers[_TOWERS[name]] = np.split(np.nan_to_num(cosines, nan=-1).astype(float), np.cumsum(counts)[:-1])
        said, meant = ([each.text for each in side] for side in sides)
        worse = {COSINE: min(towers.values(), key=lambda each: np.concatenate(each).mean())} if towers else {}
        return Score(examples=most_different(compared, said, meant)).with_means(towers | worse)

    def fingerprint(self, facts: Facts, checkpoint: Checkpoint, label: str, answer: Answer) -> OutputFingerprint:
        return OutputFingerprint(label, answer.text, odds_of(answer), logits=logits_of(answer, softmax=True))
