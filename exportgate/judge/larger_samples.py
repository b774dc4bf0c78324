"""The samples that a budget is judged on: the usual one, and larger ones for when that cannot tell."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from exportgate.core.precision import EXACT
from exportgate.judge.comparing import as_much_as, comparison
from exportgate.judge.tolerances import FP32_LIMITS, Tolerances
from exportgate.metrics.answer import Answer
from exportgate.metrics.comparison import Comparison, compare
from exportgate.metrics.measure import MAX_ERROR, MEAN_ERROR, MEAN_KL
from exportgate.metrics.odds import Losses
from exportgate.models.capabilities import Returns
from exportgate.pipelines.probe import Probe
from exportgate.plan import early_look
from exportgate.plan.answers import Answers
from exportgate.plan.pairing import Pairing
from exportgate.plan.probe_requests import LossesAgainst, NextTokenOdds
from exportgate.plan.readings import MakeFurtherInputs, ReadJudgingTexts
from exportgate.plan.setup import Setup
from exportgate.probes.groups import further_probes
from exportgate.probes.judging_reader import JudgingText, judging_pieces, usual_sample
from exportgate.probes.probe_maker import MOST_KEPT_VALUES
from exportgate.scoring.scores import Passage, Scored, passage_of, score_answers, score_passages, with_wider_intervals

# At how many positions of the user's own texts a language model is scored, at most.
_MOST_POSITIONS = 20_000
# How many texts get their routers' near-ties tried. More are no accident, and their whole logits are large.
_MOST_REROUTED = 20


def score_on(setup: Setup, answers: Answers, probes: Sequence[Probe]) -> Scored:
    """Return the artifact's score against the source. All the probes count as one text, or as one set of inputs."""
    pairing = setup.original

    def compute() -> Scored:
        answers.need([*map(pairing.expected, probes), *map(pairing.actual, probes)])
        if pairing.is_recorded and setup.source.task.head.reads_on:
            return _score_from_odds(pairing, answers, probes)
        ours = answers.get_all(map(pairing.actual, probes))
        theirs = [
            as_much_as(actual, _expected(pairing, answers, probe)) for probe, actual in zip(probes, ours, strict=True)
        ]
        return score_answers(setup.source, probes, ours, theirs)

    return answers.derived(("score", tuple(probes)), compute)


def growing_samples(setup: Setup, answers: Answers, probes: Sequence[Probe]) -> Iterator[Scored]:
    """Yield scores on ever larger samples, for as long as the caller needs more and there is more.

    Built-in inputs are followed by further ones, and a language model's own texts are scored at more positions. On
    built-in input, a language model's samples are of the judging texts (`probes/judging_reader.py`), not of the probes.
    """
    first = score_on(setup, answers, probes)
    is_builtin = tuple(probes) == setup.probes.scored
    if not setup.source.task.head.reads_on:
        yield first
        items = answers.get(MakeFurtherInputs()) if is_builtin else ()
        if more := further_probes(setup.source.facts, setup.capabilities.limits, items, like=probes[0]):
            yield score_on(setup, answers, [*probes, *more])
    elif setup.capabilities.returns is not Returns.VALUES:
        yield first
    elif is_builtin:
        for score in _on_judging_texts(setup, answers, probes[0], first):
            yield _with_errors_of(first, score)
    else:
        yield first
        if fuller := _at_more_positions(setup, answers, probes, first):
            yield _with_errors_of(first, fuller)


def _score_from_odds(pairing: Pairing, answers: Answers, probes: Sequence[Probe]) -> Scored:
    """Return a language model's score against a recording, which has samples of the source's logits and not all."""
    found = Comparison.joined([comparison(answers, pairing.actual(probe), pairing.expected(probe)) for probe in probes])
    errors = {metric: found.metrics()[metric] for metric in (MAX_ERROR, MEAN_ERROR)}
    score = score_passages(list(map(passage_of, probes, _losses(pairing, answers, probes))))
    return replace(score, values={**errors, **score.values})


def _expected(pairing: Pairing, answers: Answers, probe: Probe) -> Answer:
    """Return the source's answer, with its routers' near-ties broken as the artifact's are, if those are no loss."""
    expected = answers.get(pairing.expected(probe))
    is_generated = len(expected.tokens) > 0
    if is_generated or not _router_ties_are_free(pairing):
        return expected
    return answers.get(Tolerances(pairing, answers).judge(probe, pairing.actual(probe)).expected)


def _router_ties_are_free(pairing: Pairing) -> bool:
    """Return whether a router's near-tie may fall either way at no cost to the score.

    That is so only in fp32. In a lossy artifact, a token that goes to another expert is part of the loss.
    """
    return pairing.is_moe and pairing.precision.twin == EXACT and not pairing.is_recorded


def _with_errors_of(first: Scored, score: Scored) -> Scored:
    """Return a larger sample's score with the errors in the logits, which only the first sample keeps."""
    return replace(score, values={**first.values, **score.values})


def _on_judging_texts(setup: Setup, answers: Answers, natural: Probe, first: Scored) -> Iterator[Scored]:
    """Yield the score on some of the judging texts, and then on all of them. A very large model starts with fewer."""
    every_text = answers.get(ReadJudgingTexts())
    replies_to_images = [passage for passage in first.passages if passage.kind == "pictures"]

    def score(texts: Sequence[JudgingText]) -> Scored:
        pieces = judging_pieces(texts, natural)
        probes = [probe for _, probe, _ in pieces]
        passages = [
            Passage(text.kind, text.label, probe.plan.rows[0] if probe.plan else (), losses.since(start))
            for (text, probe, start), losses in zip(pieces, _losses(setup.original, answers, probes), strict=True)
        ]
        return score_passages([*passages, *replies_to_images])

    if setup.early_texts:
        early = score(setup.early_texts)
        # With no interval, a value would count as settled.
        if MEAN_KL in early.intervals:
            yield with_wider_intervals(early, early_look.WIDENING)
    for texts in dict.fromkeys([tuple(usual_sample(every_text)), every_text]):
        yield score(texts)


def _at_more_positions(setup: Setup, answers: Answers, probes: Sequence[Probe], first: Scored) -> Scored | None:
    """Return the score at more positions of many or long inputs, or None if the first score has all that fit."""
    decoder = setup.source.facts.decoder
    assert decoder
    keep = min(MOST_KEPT_VALUES // decoder.vocabulary, _MOST_POSITIONS // len(probes))
    if not any(probe.plan and probe.plan.keep < min(keep, probe.plan.width) for probe in probes):
        return None
    fuller = [replace(probe, plan=probe.plan and replace(probe.plan, keep=keep)) for probe in probes]
    found = zip(first.passages, _losses(setup.original, answers, fuller), strict=True)
    return score_passages([replace(passage, losses=losses) for passage, losses in found])


def _losses(pairing: Pairing, answers: Answers, probes: Sequence[Probe]) -> list[Losses]:
    """Return the losses at each kept position of some texts, for which the source's whole logits are not stored."""
    all_odds = answers.get_all(NextTokenOdds(pairing.reference, probe) for probe in probes)
    requests = [LossesAgainst(pairing.artifact, probe, odds) for probe, odds in zip(probes, all_odds, strict=True)]
    losses = answers.get_all(requests)
    if not _router_ties_are_free(pairing):
        return losses
    beyond_noise = [index for index, each in enumerate(losses) if each.kl.mean() > FP32_LIMITS[MEAN_KL]]
    retried = beyond_noise[:_MOST_REROUTED]
    answers.need(request(probes[index]) for request in (pairing.expected, pairing.actual) for index in retried)
    for index in retried:
        ours = answers.get(pairing.actual(probes[index]))
        theirs = _expected(pairing, answers, probes[index])
        losses[index] = Losses.exact(ours, theirs, compare(ours, theirs))
    return losses
