"""Whether a server's embeddings are the source's: of short texts, of long ones, and in batches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import Inconclusive, Refused
from exportgate.judge.endpoint.asking import accepted
from exportgate.judge.endpoint.loss import looks_like, require_rounding_only
from exportgate.judge.endpoint.verdicts import of_comparison, of_score, own_inputs_left_out
from exportgate.judge.evidence import Evidence
from exportgate.metrics.measure import Measure
from exportgate.metrics.served_loss import Estimate, mean_over_inputs
from exportgate.models.http.replies import Embeddings, Refusal
from exportgate.pipelines.transforms import transformed
from exportgate.plan.answers import Answers
from exportgate.plan.probe_requests import Feed
from exportgate.plan.server_requests import Embed, EmbedTogether
from exportgate.plan.setup import EndpointSetup
from exportgate.plan.sides import REFERENCE
from exportgate.probes.script import TEXTS_FOR_MISTAKES, Prompt
from exportgate.scoring.budget_measures import budget_measures
from exportgate.tasks.heads.embedding import COSINE, cosines_of_rows
from exportgate.tasks.heads.sentence_modules import OUTPUT

# Servers compute attention in fp16 whatever their weights are, so no default budget is tighter than this.
FP32_COSINE = 0.9999
# Nor does any let a vector go further than this share of the way to an unrelated text's.
_SHARE_OF_CHANCE = 0.25
# On other texts, or in a batch, a vector may be this many times as far off as usual. The floor is never too far.
_TIMES_THE_USUAL = 4
_FLOOR = 1e-3
# A vector's length may differ from the source's by this share.
_LENGTH_TOLERANCE = 0.1
# How many texts are sent at once.
_AT_ONCE = 8


@dataclass(frozen=True)
class Vectors:
    """The server's and the source's vectors [text, column] for the same texts."""

    prompts: Sequence[Prompt]
    served: Array
    source: Array

    @property
    def cosines(self) -> Array:
        """The cosine between the two sides' vectors, for each text."""
        return _cosines(self.served, self.source)

    @property
    def distance(self) -> Estimate:
        """The mean of 1 - cosine."""
        return mean_over_inputs([[max(0.0, 1 - cosine)] for cosine in self.cosines.tolist()])

    def measure(self, limit: float, basis: str) -> Measure:
        """Return the mean cosine with a limit."""
        distance = self.distance
        return Measure(COSINE, 1 - distance.value, limit, basis, interval=(1 - distance.high, 1 - distance.low))

    @property
    def worst(self) -> str:
        """A line that names the text whose vector is furthest off."""
        return (
            f"  worst:     {self.prompts[int(self.cosines.argmin())].name}, with a cosine of {self.cosines.min():.4f}"
        )


def within_budget(setup: EndpointSetup, answers: Answers) -> Evidence:
    """Its vectors of the built-in texts are the source's within the budget, and are pooled and scaled alike."""
    vectors = usual_vectors(setup, answers)
    if mistake := _mistake_in_pooling(setup, answers, vectors):
        return Evidence(len(vectors.prompts), [f"Pooling: its vectors are the source's {mistake}."])
    if not _with_budget(setup, vectors).settled:
        vectors = _sent_alone(setup, answers, [*setup.script.scored, *setup.script.further])
    evidence = _of_vectors(setup, vectors, f"{len(vectors.prompts)} built-in texts")
    evidence.problems += _wrong_lengths(vectors)
    return evidence


def own_inputs_within_budget(setup: EndpointSetup, answers: Answers) -> Evidence:
    """Its vectors of the user's own inputs point as the source's do, within the budget."""
    if not setup.script.own:
        raise Inconclusive("Each of your inputs is longer than the source takes. Shorten them.")
    vectors = _sent_alone(setup, answers, setup.script.own)
    evidence = _of_vectors(setup, vectors, f"{len(vectors.prompts)} of your inputs")
    evidence.not_checked += own_inputs_left_out(setup, compared=len(vectors.prompts))
    return evidence


def holds_at_length(setup: EndpointSetup, answers: Answers) -> Evidence:
    """Its vectors of long texts are about as near to the source's as those of short ones."""
    for long in setup.script.at_length:
        results = answers.get_all(Embed((prompt.text,)) for prompt in long.prompts)
        if any(isinstance(result, Refusal) for result in results):
            continue
        advice = "See that it does not cut them, and compare its settings for positions with the source's config."
        vectors = _sent_alone(setup, answers, long.prompts)
        evidence = _against_the_usual(setup, answers, vectors, f"Weights: on texts of {long.length:,} tokens", advice)
        if long is not setup.script.at_length[0]:
            evidence.not_checked.append(f"its vectors past {long.length:,} tokens, since it refuses longer texts")
        return evidence
    length = setup.script.at_length[-1].length
    raise Inconclusive(f"It refuses a text of {length:,} tokens. Start it with a longer context, or a larger batch.")


def holds_under_load(setup: EndpointSetup, answers: Answers) -> Evidence:
    """Texts get their own vectors when they are sent in one request, and when they are sent at the same time."""
    prompts = setup.script.scored[:_AT_ONCE]
    texts = tuple(prompt.text for prompt in prompts)
    sendings: dict[str, Sequence[Embeddings | Refusal]] = {
        "in one request": [answers.get(Embed(texts))],
        "in requests at once": answers.get(EmbedTogether(texts)),
    }
    evidence = Evidence()
    for how, results in sendings.items():
        vectors = _beside_the_source(setup, answers, prompts, results)
        advice = "Its batching or its padding changes the vectors, or mixes them up."
        evidence.merge(_against_the_usual(setup, answers, vectors, f"Load: with {len(texts)} texts {how}", advice))
    return evidence


def usual_vectors(setup: EndpointSetup, answers: Answers) -> Vectors:
    """Return both sides' vectors of the first built-in texts, from which every other limit follows."""
    return _sent_alone(setup, answers, setup.script.scored)


def _sent_alone(setup: EndpointSetup, answers: Answers, prompts: Sequence[Prompt]) -> Vectors:
    return _beside_the_source(setup, answers, prompts, answers.get_all(Embed((prompt.text,)) for prompt in prompts))


def _beside_the_source(
    setup: EndpointSetup, answers: Answers, prompts: Sequence[Prompt], results: Sequence[Embeddings | Refusal]
) -> Vectors:
    """Return the vectors in some results, which cover the prompts in order, with the source's."""
    served = [row for result, prompt in zip(results, prompts, strict=False) for row in accepted(result, prompt).vectors]
    source = _source_vectors(setup, answers, prompts, OUTPUT)
    if wrong_widths := {len(row) for row in served} - {source.shape[1]}:
        raise Refused(f"Weights: its vectors have {min(wrong_widths)} columns, and the source's {source.shape[1]}.")
    return Vectors(prompts, np.array(served), source)


def _source_vectors(setup: EndpointSetup, answers: Answers, prompts: Sequence[Prompt], output: str) -> Array:
    found = answers.get_all(Feed(REFERENCE, prompt.embedding(output)) for prompt in prompts)
    return np.array([answer.sketch[0] for answer in found])


def _cosines(one: Array, other: Array) -> Array:
    return cosines_of_rows(transformed("l2", one.astype(np.float64)), transformed("l2", other.astype(np.float64)))


def _with_budget(setup: EndpointSetup, vectors: Vectors) -> Measure:
    """Return the mean cosine with its budget. With no precision stated, that is the loosest: int4's."""
    count = len(vectors.prompts)
    (budget,) = budget_measures([COSINE], {COSINE: 1}, count, setup.budgets, setup.precision or "int4")
    if COSINE.budget in setup.budgets:
        return vectors.measure(budget.limit, budget.basis)
    unrelated = float(_cosines(vectors.source, np.roll(vectors.source, count // 2, axis=0)).mean())
    short_of_chance = 1 - _SHARE_OF_CHANCE * (1 - unrelated)
    if budget.limit < short_of_chance < FP32_COSINE:
        return vectors.measure(short_of_chance, f"unrelated texts have {unrelated:.3g}")
    return vectors.measure(min(budget.limit, FP32_COSINE), budget.basis)


def _of_vectors(setup: EndpointSetup, vectors: Vectors, covers: str) -> Evidence:
    measure = _with_budget(setup, vectors)
    return of_score(
        setup,
        [measure],
        compared=len(vectors.prompts),
        covers=covers,
        evidence="its vectors, on /embeddings",
        looks_like=looks_like(COSINE, measure.value),
        worst=vectors.worst,
    )


def _against_the_usual(setup: EndpointSetup, answers: Answers, vectors: Vectors, opening: str, advice: str) -> Evidence:
    usual = usual_vectors(setup, answers).distance
    require_rounding_only(COSINE, 1 - usual.low)
    limit = 1 - max(_FLOOR, _TIMES_THE_USUAL * usual.high)
    # Vectors have no chance in them as tokens have, so one wrong text among right ones is enough.
    measure = Measure(COSINE, float(vectors.cosines.min()), limit, f"short texts alone have {1 - usual.value:.6g}")
    return of_comparison(measure, len(vectors.prompts), opening, f"{advice}\n{vectors.worst}")


def _mistake_in_pooling(setup: EndpointSetup, answers: Answers, vectors: Vectors) -> str | None:
    """Return the usual mistake that explains the server's vectors far better than the right pooling does, in words."""
    encoder = setup.source.facts.encoder
    assert encoder
    prompts, served = vectors.prompts[:TEXTS_FOR_MISTAKES], vectors.served[:TEXTS_FOR_MISTAKES]
    distance = 1 - float(vectors.cosines[:TEXTS_FOR_MISTAKES].mean())
    if distance < 1 - FP32_COSINE:
        return None
    for output in encoder.other_outputs:
        name, _, mistake = output.partition(": ")
        if name == OUTPUT and mistake:
            mistaken = _source_vectors(setup, answers, prompts, output)
            if mistaken.shape == served.shape and 1 - _cosines(served, mistaken).mean() < distance / 2:
                return mistake
    return None


def _wrong_lengths(vectors: Vectors) -> list[str]:
    """Return a problem if its vectors have neither the source's lengths nor the length 1, which the API promises."""
    served, source = (np.linalg.norm(each, axis=1) for each in (vectors.served, vectors.source))
    if any(np.allclose(served, right, rtol=_LENGTH_TOLERANCE) for right in (source, 1)):
        return []
    lengths = f"its vectors have a length of {served.mean():.3g}, and the source's {source.mean():.3g}"
    return [f"Pooling: {lengths}. Turn on its normalisation."]
